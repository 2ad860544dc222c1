"""The probe looks for the compiler by this name."""
