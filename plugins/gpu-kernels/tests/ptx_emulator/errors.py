class Fault(Exception):
    """The kernel did something that is wrong, or undefined, on a GPU."""


class Unsupported(Exception):
    """The kernel needs something that the emulator has not been taught."""
