"""The adapters that a server offers, each under a model name of its own."""

from __future__ import annotations

import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pydantic import Field

from core.engine.input_processor import InputProcessor
from core.entrypoints.serving.body import Body
from core.entrypoints.serving.errors import ApiError
from core.lora_request import LoRARequest

log = logging.getLogger(__name__)

MAX_ADAPTERS = 1 << 16


class UnloadAdapter(Body):
    lora_name: str = Field(min_length=1, max_length=1024)

    harmless = frozenset({"lora_int_id"})


class LoadAdapter(Body):
    lora_name: str = Field(min_length=1, max_length=1024)
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False

    harmless = frozenset({"is_3d_lora_weight"})


class ServedAdapters:
    """Only the operator gives paths. A request's `model` is looked up here, and nowhere else."""

    def __init__(self, processor: InputProcessor, base_names: Sequence[str]) -> None:
        self._processor, self._base_names = processor, base_names
        self._lock = threading.Lock()
        self.by_name: Mapping[str, LoRARequest] = {}
        """Each change replaces it, so any thread may read it."""

    def load(self, request: LoRARequest) -> None:
        """Reads and checks the adapter, which may take a download."""
        self._processor.check_generates()
        self._check_free(request)
        self._processor.adapters.get(request)
        with self._lock:
            self._check_free(request)
            self.by_name = {**self.by_name, request.name: replace(request, load_inplace=False)}
        log.info("Serving the adapter %r from %r", request.name, request.path)

    def unload(self, name: str) -> None:
        """Requests that use it go on."""
        with self._lock:
            if name not in self.by_name:
                raise ApiError(
                    404, f"There is no adapter {name!r:.200}; see /v1/models", "lora_name"
                )
            self.by_name = {other: each for other, each in self.by_name.items() if other != name}
        log.info("No longer serving the adapter %r", name)

    def digests(self) -> dict[str, str]:
        loaded = ((name, self._processor.adapters.get(each)) for name, each in self.by_name.items())
        return {name: adapter.digest.hex() for name, adapter in loaded}

    def _check_free(self, request: LoRARequest) -> None:
        name = request.name
        if name in self._base_names:
            raise ValueError(f"{name!r:.200} names the base model; give the adapter another name")
        if name in self.by_name and not request.load_inplace:
            raise ValueError(
                f"The adapter {name!r:.200} has already been loaded; set load_inplace to replace it"
            )
        if name not in self.by_name and len(self.by_name) >= MAX_ADAPTERS:
            raise ValueError(f"The server has its limit of {MAX_ADAPTERS:,} adapters; unload some")
