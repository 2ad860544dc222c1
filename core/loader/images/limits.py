"""The limits on images. Each is checked before the work that it bounds."""

MAX_FILE_BYTES = 48 << 20
MAX_PROMPT_BYTES = 256 << 20
"""Of all the files that one prompt names."""
MAX_PIXELS = 1 << 26
MAX_PROMPT_PIXELS = 1 << 30
MAX_ASPECT_RATIO = 200
MAX_JPEG_SCANS = 500
"""A progressive JPEG usually has ten. Each takes a few bytes, and a pass over the whole image."""
MAX_SENT_BYTES = 1 << 30
"""Of the resized pixels that one call sends to an engine's process."""
FETCH_SECONDS = 30
MAX_REDIRECTS = 5


class Allowance:
    """The bytes and the time that the files of one prompt may still take."""

    def __init__(self) -> None:
        self._left = MAX_PROMPT_BYTES
        self.seconds: float = FETCH_SECONDS

    def take(self, more: int, of_file: int) -> None:
        """Count `more` bytes of a file, which then has `of_file` in all."""
        self._left -= more
        if of_file > MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB; shrink it")
        if self._left < 0:
            raise ValueError(
                f"the images are over the limit of {MAX_PROMPT_BYTES >> 20} MiB in all; send fewer"
            )
