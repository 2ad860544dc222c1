"""The first-contact kit; see docs/gpu-kit.md.

The command runs before anything is installed. So it imports only `install`, `plan`, `cases`,
`processes`, `results` and `summary`, and those only the standard library.
"""
