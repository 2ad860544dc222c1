"""Limits on the size of a constraint, and a sandbox process that bounds its compile time.

llguidance recurses along chains of rules and references, and some short regexes take it gigabytes.
Neither can be told from the text, and neither can be caught. So a constraint that is long enough
to do harm is first tried in a separate, limited process.
"""

from __future__ import annotations

import os
import resource
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from core.utils.locks import ProcessLock
from core.utils.processes import Channel, Child

T = TypeVar("T")

MAX_CHARACTERS = 1_000_000
MAX_NESTING = 100
"""How deeply a schema's objects and arrays may nest."""
MAX_RULES = 50_000
MAX_COMBINATIONS = 200_000
MAX_PATTERN_TESTS = 2_000

HARMLESS_CHARACTERS = 2_000
"""A grammar of this length needs 1.5 MB of stack at the worst."""
HARMLESS_RULES = 1_000
"""The most rules of a harmless grammar. A short schema can make many, through references."""
SANDBOX_SECONDS = 3
SANDBOX_MEMORY = 512 << 20
SANDBOX_STACK = 4 << 20
STACK = 4 * SANDBOX_STACK

_stack_size_lock = ProcessLock()


def check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise ValueError(f"it has more than {MAX_CHARACTERS:,} characters; shorten it")


def with_stack(size: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` with a stack of `size` bytes, however small the caller's may be."""
    outcome: Future[T] = Future()

    def call() -> None:
        try:
            outcome.set_result(function(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    with _stack_size_lock.held():
        usual = threading.stack_size(size)
        try:
            threading.Thread(target=call, name="grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return outcome.result()


def in_sandbox(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in another process. Raises `ValueError` if it does, or exceeds a limit."""
    child = Child(f"{__name__}:{_serve_sandbox.__name__}")
    try:
        child.channel.send((function, arguments))
        outcome: T | ValueError = child.channel.receive()
    except (EOFError, ConnectionError):
        status = child.process.wait()
        if status == -signal.SIGXCPU:
            cause = f"it takes more than {SANDBOX_SECONDS} seconds to compile"
        elif status in (-signal.SIGSEGV, -signal.SIGBUS):
            cause = "its chain of rules or references is too long"
        elif status == -signal.SIGABRT:
            cause = f"it takes more than {SANDBOX_MEMORY >> 20} MiB to compile"
        else:
            raise RuntimeError(f"The process that tries grammars {child.exit_reason()}") from None
        raise ValueError(f"{cause}; simplify it") from None
    finally:
        child.stop(patience=0)
    if isinstance(outcome, ValueError):
        raise outcome
    return outcome


def _serve_sandbox(channel: Channel) -> None:
    function, arguments = channel.receive()
    for kind, limit in [
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, SANDBOX_SECONDS),  # Wall time would depend on the machine's load.
        (resource.RLIMIT_DATA, SANDBOX_MEMORY),
    ]:
        hard = resource.getrlimit(kind)[1]
        if hard == resource.RLIM_INFINITY or limit < hard:
            resource.setrlimit(kind, (limit, hard))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A crash's message would alarm the user.
    try:
        channel.send(with_stack(SANDBOX_STACK, function, *arguments))
    except ValueError as error:
        channel.send(error)
    except MemoryError:
        os.abort()
