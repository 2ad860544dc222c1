"""neuronx-cc, which torch-xla runs for each new graph: its flags, its cache and its failures."""

from __future__ import annotations

import contextlib
import importlib.metadata
import logging
import os
import re
import subprocess
import sysconfig
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from core.plugin import BackendError, Batch, cache_folder, host_cores, host_memory
from core_plugin_neuron.capabilities import DECODE, PREFILL
from core_plugin_neuron.host import PAIRING

FLAGS = "NEURON_CC_FLAGS"
DEFAULT_FLAGS: dict[str, tuple[str, ...]] = {
    "--model-type=transformer": ("--model-type",),
    "--auto-cast=none": ("--auto-cast",),
    "--enable-saturate-infinity": ("--enable-saturate-infinity",),
    # Otherwise the cache replays a failure for ever, even one that Ctrl-C caused.
    "--retry_failed_compilation": ("--retry_failed_compilation",),
}
"""Each default flag, with the spellings by which a user overrides it."""
LEVELS = ("--optlevel", "-O", "-O1", "-O2", "-O3")

JOBS = "CORE_NEURON_COMPILE_JOBS"
MOST_JOBS = 8  # As in AWS's vLLM plugin.
JOB_BYTES = 8 << 30
"""The host memory that is set aside for each run of the compiler."""

WRAPPER = "NEURON_CC_WRAPPER"
"""The logger of the library that runs the compiler. It has the details that the exception lacks."""
FAILED = re.compile(r"RunNeuronCCImpl|neuronx-cc|Compilation failed")
CODE = re.compile(r"\[(?:NCC_)?([A-Z]{1,4}\d{3})\].*")
WORK_FOLDER = re.compile(r"--output\W+?(/[^\s']+)/[^/\s']+\.neff")
TOO_LARGE = ("EVRF009", "EOOM001", "EOOM002", "EXSP001")
TOO_LONG = ("EVRF007", "EBVF030", "EXTP004")
CACHE_SIZE = "kv_cache_memory_bytes"


def configure() -> None:
    """Set the compiler's flags, cache and path, keeping whatever the user has set."""
    flags = os.environ.get(FLAGS, "")
    given, defaults = _options(flags), dict(DEFAULT_FLAGS)
    if pairing := os.environ.get(PAIRING):  # The compiler and the runtime must agree.
        defaults[f"--logical-nc-config={pairing}"] = ("--logical-nc-config", "--lnc", "-lnc")
    added = [flag for flag, spellings in defaults.items() if given.isdisjoint(spellings)]
    os.environ[FLAGS] = " ".join([flags, *added]).strip()
    os.environ.setdefault("NEURON_COMPILE_CACHE_URL", str(cache_folder() / "neuron"))
    put_on_path()


def put_on_path() -> None:
    """The compiler is run by name, and an environment that was not activated is not on the path."""
    path, scripts = os.get_exec_path(), sysconfig.get_path("scripts")
    if scripts not in path:
        os.environ["PATH"] = os.pathsep.join([*path, scripts])


def _options(flags: str) -> set[str]:
    return set(re.split(r"[\s=]+", flags))


@contextlib.contextmanager
def optimised_for(batch: Batch) -> Iterator[None]:
    """Unless the user has chosen a level: 1 compiles sooner, but its calls slow decoding down.

    The variable is read for each graph.
    """
    flags = os.environ.get(FLAGS, "")
    if _options(flags).isdisjoint(LEVELS):
        level = 2 if len(batch.tokens) == len(batch.cached) else 1
        os.environ[FLAGS] = f"{flags} --optlevel={level}"
    try:
        yield
    finally:
        os.environ[FLAGS] = flags


def jobs(ranks: int) -> int:
    """How many compilers each of a host's `ranks` may run at once."""
    if given := os.environ.get(JOBS):
        if not re.fullmatch(r"[1-9][0-9]*", given):
            raise ValueError(f"{JOBS} is {given!r}; it must be a positive integer, or be unset")
        return int(given)
    room = min(host_cores(), host_memory().free // JOB_BYTES)
    return max(min(room // ranks, MOST_JOBS), 1)


def version() -> str:
    try:
        return f"neuronx-cc {importlib.metadata.version('neuronx-cc')}"
    except importlib.metadata.PackageNotFoundError:
        return "neuronx-cc of unknown version"


class _Errors(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []
        self._thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:  # Other threads compile other graphs.
            self.messages.append(record.getMessage())


@contextlib.contextmanager
def explained(batch: Batch | None = None) -> Iterator[None]:
    """Turn a compiler failure into one error with the bucket, log, flags and remedy."""
    logger, errors = logging.getLogger(WRAPPER), _Errors()
    logger.addHandler(errors)
    try:
        yield
    except BackendError:  # It is explained already.
        raise
    except (RuntimeError, subprocess.CalledProcessError) as error:
        if not errors.messages and not FAILED.search(str(error)):
            raise
        output = "\n".join([*errors.messages, str(getattr(error, "stderr", None) or error)])
        raise BackendError(_report(batch, output)) from error
    finally:
        logger.removeHandler(errors)


def _report(batch: Batch | None, output: str) -> str:
    found = CODE.search(output)
    code, message = (found[1], found[0]) if found else ("", " ".join(output.split()))
    if batch is None:
        graph = "a small graph that comes before the model's"
        remedy = f"check that `neuronx-cc --version` runs, check {FLAGS}, or lower {CACHE_SIZE}"
    else:
        (sequences, blocks), tokens = batch.block_table.shape, len(batch.tokens)
        decode = tokens == sequences
        if batch.shape and batch.shape.total_blocks:
            blocks = batch.shape.total_blocks
        size = f"{sequences} sequence{'s' * (sequences > 1)}" if decode else f"{tokens} tokens"
        graph = f"the {'decode' if decode else 'prefill'} bucket of {size}"
        graph += f" and a context of {blocks * batch.block_size}"
        remedy = _remedy(code, decode)
    return (
        f"{version()} failed to compile {graph}: {message[:1000]}\n"
        f"Its log: {_log(output)}\n"
        f"Its flags: {os.environ.get(FLAGS, '')}\n"
        f"What to try: {remedy}. The next start compiles this graph again, and takes those that "
        "succeeded from the cache"
    )


def _remedy(code: str, decode: bool) -> str:
    limit, variable = ("max_num_seqs", DECODE) if decode else ("max_num_batched_tokens", PREFILL)
    smaller = f"{limit} or max_model_len, or raise tensor_parallel_size"
    if code in TOO_LARGE:
        return f"the graph needs too much memory, so lower {CACHE_SIZE}, {smaller}"
    if code in TOO_LONG:
        return f"the graph has too many instructions, so lower {smaller} or pipeline_parallel_size"
    return (
        f"other lengths in {variable}, a lower {limit}, another --optlevel in {FLAGS}, or a newer "
        "neuronx-cc. If the compiler was killed, give the host more memory"
    )


def _log(output: str) -> str:
    """The compiler's own file if it is still there, and otherwise a copy of what it said."""
    for folder in WORK_FOLDER.findall(output):
        if os.path.isfile(path := Path(folder, "log-neuron-cc.txt")):
            return str(path)
    try:
        with tempfile.NamedTemporaryFile(
            "w", prefix="neuronx-cc-", suffix=".log", encoding="utf-8", delete=False
        ) as copy:
            copy.write(output)
    except OSError as error:
        return f"none, since it could not be written ({error})"
    return copy.name
