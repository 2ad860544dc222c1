"""Running a model on devices: finding a backend, negotiating settings, and stepping workers."""
