"""Naming a LoRA adapter in a request."""

from __future__ import annotations

import os
from dataclasses import dataclass
from numbers import Integral


@dataclass
class LoRARequest:
    """An adapter that peft saved, with the arguments of vLLM's class.

    An adapter is known by the contents of its files, so a name or an id may be used again.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    """A folder, or a name on the Hugging Face Hub."""
    base_model_name: str | None = None
    load_inplace: bool = False
    """Look a name up on the Hub again. A folder that was overwritten is always read again."""
    is_3d_lora_weight: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.lora_path, os.PathLike):
            self.lora_path = os.fspath(self.lora_path)
        if not isinstance(self.lora_name, str):
            raise TypeError(f"lora_name must be a string, not {self.lora_name!r:.40}")
        if not isinstance(self.lora_int_id, Integral) or self.lora_int_id < 1:
            raise ValueError(
                f"lora_int_id must be an integer from 1 on, not {self.lora_int_id!r:.40}"
            )
        if not self.lora_path or not isinstance(self.lora_path, str):
            raise ValueError("lora_path must be the adapter's folder, or its name on the Hub")

    def __hash__(self) -> int:
        return hash(self.lora_name)

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return self.lora_path
