"""What one constraint may cost.

llguidance recurses along chains of rules and references, and some short regexes take it gigabytes.
Neither can be told from the text, and neither can be caught. So a constraint that is long enough
to do harm is first tried in a process that can be lost.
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
"""Of a schema's objects and arrays."""
MAX_RULES = 50_000
MAX_COMBINATIONS = 200_000
MAX_PATTERN_TESTS = 2_000

HARMLESS_CHARACTERS = 2_000
"""A grammar of this length needs 1.5 MB of stack at the worst."""
HARMLESS_RULES = 1_000
"""That a schema makes. A short one can make many, by intersecting references."""
TRIAL_SECONDS = 3
TRIAL_MEMORY = 512 << 20
TRIAL_STACK = 4 << 20
STACK = 4 * TRIAL_STACK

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


def on_trial(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in another process. Raises `ValueError` if it does, or exceeds a limit."""
    child = Child(f"{__name__}:_serve_trial")
    try:
        child.channel.send((function, arguments))
        outcome: T | ValueError = child.channel.receive()
    except (EOFError, ConnectionError):
        status = child.process.wait()
        if status == -signal.SIGXCPU:
            cause = f"it takes more than {TRIAL_SECONDS} seconds to compile"
        elif status in (-signal.SIGSEGV, -signal.SIGBUS):
            cause = "its chain of rules or references is too long"
        elif status == -signal.SIGABRT:
            cause = f"it takes more than {TRIAL_MEMORY >> 20} MiB to compile"
        else:
            raise RuntimeError(f"The process that tries grammars {child.exit_reason()}") from None
        raise ValueError(f"{cause}; simplify it") from None
    finally:
        child.stop(patience=0)
    if isinstance(outcome, ValueError):
        raise outcome
    return outcome


def _serve_trial(channel: Channel) -> None:
    function, arguments = channel.receive()
    for kind, limit in [
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, TRIAL_SECONDS),  # Not the clock, which depends on the machine's load.
        (resource.RLIMIT_DATA, TRIAL_MEMORY),
    ]:
        hard = resource.getrlimit(kind)[1]
        if hard == resource.RLIM_INFINITY or limit < hard:
            resource.setrlimit(kind, (limit, hard))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Its last words would alarm the user.
    try:
        channel.send(with_stack(TRIAL_STACK, function, *arguments))
    except ValueError as error:
        channel.send(error)
    except MemoryError:
        os.abort()
