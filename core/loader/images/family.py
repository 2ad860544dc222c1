"""The settings of a processor, and the options by which users may change them."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError
from typing_extensions import Self

from core.errors import suggestion
from core.utils.validation import explain

FOR_VIDEOS = frozenset({"fps", "num_frames", "do_sample_frames", "videos_kwargs"})
"""Scripts pass these beside the options for images, on which they have no effect."""


class Layout(NamedTuple):
    """What an image of some size becomes."""

    text: str
    """Replaces the placeholder, with {0} for the image token."""
    tokens: int
    """How many image tokens the text has."""
    shape: tuple[int, ...]
    """Of `pixel_values`."""
    grid: tuple[int, ...] = ()
    """The rows and columns of its patches, if they vary."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)


class Family(BaseModel):
    """The settings of an image processor. The defaults are those of transformers."""

    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False, defer_build=True)

    processor: ClassVar[str]
    """The name of transformers' class."""
    adjustable: ClassVar[frozenset[str]]
    """The settings that `mm_processor_kwargs` may change. The others must suit the weights."""
    outer: ClassVar[tuple[str, ...]] = ()
    """The settings that are in processor_config.json, or among the tokenizer's named tokens."""
    in_chat: ClassVar[str] = "{}"
    """The placeholder, with any tokens that the prompt itself puts around it."""
    has_margins: ClassVar[bool] = False
    """Whether an image's tokens begin and end with plain text."""

    do_resize: bool = True

    @classmethod
    def of(cls, settings: Mapping[str, Any], outer: Mapping[str, Any], source: str) -> Self:
        given = {**settings, **{name: outer[name] for name in cls.outer if name in outer}}
        return cls._checked({}, given, source)

    def adjusted(self, options: Any) -> Self:
        """With the user's `mm_processor_kwargs`."""
        if not isinstance(options, Mapping | None):
            raise ValueError(f"mm_processor_kwargs must be a dict, not {reprlib.repr(options)}")
        if not options:
            return self
        given, own = {k: v for k, v in options.items() if k not in FOR_VIDEOS}, self.model_dump()
        if isinstance(given.get("images_kwargs"), Mapping):
            given |= given.pop("images_kwargs")
        for name, value in given.items():
            if not (name in self.adjustable or value is None or own.get(name) == value):
                hint = suggestion(str(name)[:64], self.adjustable)
                raise ValueError(
                    f"mm_processor_kwargs cannot set {name!r:.100}{hint}. "
                    f"This model takes {', '.join(sorted(self.adjustable))}"
                )
        changes = {name: value for name, value in given.items() if name in self.adjustable}
        return self._checked(own, changes, "mm_processor_kwargs")

    @classmethod
    def _checked(cls, old: dict[str, Any], new: dict[str, Any], source: str) -> Self:
        try:
            given = {name: value for name, value in new.items() if value is not None}
            return cls.model_validate(cls._merged(old, given))
        except ValidationError as error:
            raise ValueError(f"{source}: {explain(error)}") from None

    @classmethod
    def _merged(cls, old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        return old | new

    @property
    def placeholder(self) -> str | None:
        """What stands for an image in a prompt, if not the image token itself."""
        return None

    def arguments(self) -> dict[str, Any]:
        """For transformers' class."""
        return self.model_dump(exclude=set(self.outer))

    def layout(self, width: int, height: int) -> Layout:
        raise NotImplementedError

    def _unresized(self, width: int, height: int, cell: int) -> tuple[int, int]:
        if width % cell or height % cell:
            raise ValueError(f"with do_resize=False, its sides must be multiples of {cell}")
        return width, height
