"""The messages between an engine process and its parent, and how they are pickled."""

from __future__ import annotations

import dataclasses
import io
import operator
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from core.config import EngineConfig
from core.engine.client.wire import setting_aside
from core.engine.pooling.request import PooledOutput
from core.engine.request import Request
from core.loader.tokenizer import Tokenizer
from core.loader.updates.updater import Update
from core.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput

HEARTBEAT = 1.0
"""Seconds between the reports of an idle engine."""


class Start(NamedTuple):
    config: EngineConfig
    replica: int
    log_level: int
    verified: bool
    """Whether `Ready` is to give the digest of the model's files."""


class Packed(NamedTuple):
    pickled: bytes
    arrays: list[pickle.PickleBuffer]
    """The large ones, such as an image's pixels. They are not copies."""


class Submit(NamedTuple):
    ids: list[str]
    requests: Packed
    slow: bool
    """Whether unpacking has a grammar to compile."""


class Abort(NamedTuple):
    ids: list[str]


class ResetPrefixCache(NamedTuple):
    pass


class Order(NamedTuple):
    """Change the weights, and be asleep or awake. The engine answers `Busy`, and then `Done`."""

    update: Update | None
    asleep: bool

    def then(self, later: Order) -> Order:
        first, second = self.update, later.update
        return Order(first.then(second) if first and second else first or second, later.asleep)


class Busy(NamedTuple):
    """The next message may take as long as loading the model does."""


class Done(NamedTuple):
    error: Exception | None
    """Why the order changed nothing, if it did not."""


class Ready(NamedTuple):
    device: str
    max_model_len: int
    max_num_seqs: int
    block_size: int
    blocks: int
    dtype: str = ""
    digest: str | None = None
    step_tokens: int = 0
    """The most tokens of prompts in a step."""
    caches_prefixes: bool = True
    """False for most pooling models, whatever the options say."""
    images_refusal: str | None = None

    @property
    def capacity(self) -> int:
        return self.blocks * self.block_size


class EngineStats(NamedTuple):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    step_tokens: int = 0
    """The tokens that the step computed, or 0 if the report follows none."""
    preemptions: int = 0
    """This and the fields below count events since the last report."""
    compilations: int = 0
    drafted: int = 0
    accepted: int = 0


class Report(NamedTuple):
    """The engine sends one after every step."""

    outputs: list[RequestOutput]
    """The outputs omit their prompts, which the parent already has."""
    errors: dict[str, Exception]
    stats: EngineStats


class Failed(NamedTuple):
    """The error that ends an engine process."""

    error: Exception
    traceback: str


def _by_position(kind: Any) -> Callable[[Any], Any]:
    values = operator.attrgetter(*(field.name for field in dataclasses.fields(kind)))
    return lambda record: (kind, values(record))


class _ReportPickler(pickle.Pickler):
    """Pickles outputs as tuples. The engine waits for it, and slots are several times slower."""

    dispatch_table = {  # noqa: RUF012
        kind: _by_position(kind)
        for kind in (RequestOutput, PooledOutput, CompletionOutput, RequestMetrics, Logprob)
    }


def dump_report(report: Report) -> bytes:
    dumped = io.BytesIO()
    _ReportPickler(dumped, pickle.HIGHEST_PROTOCOL).dump(report)
    return dumped.getvalue()


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (_own_tokenizer, ()) if isinstance(value, Tokenizer) else NotImplemented


class _Unpacker(pickle.Unpickler):
    tokenizer: Tokenizer | None

    def find_class(self, module: str, name: str) -> Any:
        found, tokenizer = super().find_class(module, name), self.tokenizer
        return (lambda: tokenizer) if found is _own_tokenizer else found


def pack(requests: list[Request]) -> Packed:
    """Pickle requests without the tokenizer, since each process has its own."""
    packed, arrays = io.BytesIO(), list[pickle.PickleBuffer]()
    _Packer(packed, pickle.HIGHEST_PROTOCOL, buffer_callback=setting_aside(arrays)).dump(requests)
    return Packed(packed.getvalue(), arrays)


def unpack(packed: Packed, tokenizer: Tokenizer | None) -> list[Request]:
    unpacker = _Unpacker(io.BytesIO(packed.pickled), buffers=packed.arrays)
    unpacker.tokenizer = tokenizer
    requests: list[Request] = unpacker.load()
    return requests


def _own_tokenizer() -> Tokenizer:
    raise pickle.UnpicklingError("Only `unpack` has a tokenizer to give")
