"""The formats of quantised checkpoints. Each is a `Source`, so no model's code knows of it."""
