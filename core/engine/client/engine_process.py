"""The engine process's main loop: handle commands, run a step, report the outputs."""

from __future__ import annotations

import atexit
import contextlib
import gc
import logging
import operator
import queue
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import QueueHandler
from types import SimpleNamespace
from typing import Any, NamedTuple

from core.engine.client import messages, wire
from core.engine.engine import Engine, take_outputs
from core.engine.launch import launch
from core.engine.lifecycle import sleep_engine, update_engine
from core.engine.request import PendingOutputs, Request
from core.errors import BackendError
from core.loader.model_info import ModelInfo
from core.outputs import RequestOutput
from core.utils.logs import capture_libraries
from core.utils.processes import Channel


def main(channel: Channel) -> None:
    start: messages.Start = channel.receive()
    to_parent: Any = SimpleNamespace(put_nowait=channel.send)
    logging.root.addHandler(QueueHandler(to_parent))
    capture_libraries()
    logging.getLogger("core").setLevel(start.log_level)
    logging.getLogger("core.loader").setLevel(logging.ERROR)  # The parent logs the same warnings.
    try:
        device, model, engine = launch(start.config, start.replica, interactive=True)
        with contextlib.closing(engine):
            runner, settings = engine.runner, engine.runner.settings
            sizes = settings.max_model_len, settings.max_num_seqs, settings.block_size
            gc.freeze()  # A full collection would pause to walk all of transformers.
            atexit.register(gc.unfreeze)  # Native libraries report what is left as leaked.
            digest = model.files.digest() if start.verified else None
            model.files.check_unchanged()
            steps = engine.scheduler.prefill_budget, engine.scheduler.cache.prefix_caching
            ready = messages.Ready(device, *sizes, runner.blocks, settings.dtype, digest, *steps)
            channel.send(ready._replace(images_refusal=model.images_refusal))
            EngineProcess(engine, model, channel).serve()
    except Exception as error:
        with contextlib.suppress(ConnectionError):  # The error may be that the parent has exited.
            channel.send(messages.Failed(_portable(error), traceback.format_exc()))


def _portable(error: Exception) -> Exception:
    """Convert to a class that the parent can unpickle without importing a device's libraries."""
    for kind in ValueError, BackendError:
        if isinstance(error, kind):
            return kind(str(error))
    return BackendError(f"{type(error).__name__}: {error}")


class Unpacked(NamedTuple):
    ids: list[str]
    requests: list[Request] | Exception


class EngineProcess:
    def __init__(self, engine: Engine, model: ModelInfo, channel: Channel) -> None:
        self._engine = engine
        self._model = model
        self._channel = channel
        self._commands: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._pending: PendingOutputs = {}
        self._unpacking: set[str] = set()
        """Ids of requests still being unpacked. An abort that overtakes one removes it."""
        self._totals = (0, 0, 0, 0)

    def serve(self) -> None:
        threading.Thread(target=self._listen, name="commands", daemon=True).start()
        while self._run_commands():
            tokens = self._engine.step() if self._engine.busy and not self._pending else 0
            self._report(*take_outputs(self._pending), tokens)

    def _listen(self) -> None:
        with ThreadPoolExecutor(2, "grammars") as grammar_pool:
            try:
                while True:
                    command = wire.receive(self._channel)
                    self._commands.put(command)
                    if isinstance(command, messages.Submit) and command.slow:
                        grammar_pool.submit(self._unpack, command)
                    elif isinstance(command, messages.Submit):
                        self._unpack(command)
                    del command  # It may hold weights, which must go once they are replaced.
            except EOFError:
                pass
            finally:
                self._commands.put(None)

    def _unpack(self, command: messages.Submit) -> None:
        try:
            requests = messages.unpack(command.requests, self._model.tokenizer)
            self._commands.put(Unpacked(command.ids, requests))
        except Exception as error:  # Fail only these requests, and not the engine.
            self._commands.put(Unpacked(command.ids, error))

    @property
    def _busy(self) -> bool:
        return self._engine.busy or bool(self._pending)

    def _run_commands(self) -> bool:
        """Run the queued commands, waiting for one if the engine is idle. False means stop."""
        wait = not self._busy
        while wait or not self._commands.empty():
            wait = False
            try:
                command = self._commands.get(timeout=messages.HEARTBEAT)
            except queue.Empty:
                self._engine.runner.check()
                break
            match command:
                case None:
                    return False
                case messages.Submit(ids):
                    self._unpacking.update(ids)
                case Unpacked(ids, Exception() as error):
                    self._unpacking.difference_update(ids)
                    self._report([], dict.fromkeys(ids, error))
                case Unpacked(ids, list(requests)):
                    wanted = [request for request in requests if request.id in self._unpacking]
                    self._unpacking.difference_update(ids)
                    self._engine.add(wanted, self._pending, streamed=True)
                case messages.Abort(ids):
                    self._unpacking.difference_update(ids)
                    self._engine.abort(ids)
                case messages.ResetPrefixCache():
                    self._engine.reset_prefix_cache()
                case messages.Order():
                    self._channel.send(messages.Busy())
                    self._channel.send(messages.Done(self._follow(command)))
        return True

    def _follow(self, order: messages.Order) -> Exception | None:
        """A failure is not fatal: a wake may find no memory, and succeed later."""
        engine = self._engine
        try:
            if order.asleep and not engine.asleep:
                sleep_engine(engine)
            if order.update:
                update_engine(engine, self._model, order.update)
            if engine.asleep and not order.asleep:
                engine.wake_up()
        except Exception as error:
            return _portable(error)
        return None

    def _report(
        self, outputs: list[RequestOutput], errors: dict[str, Exception], step_tokens: int = 0
    ) -> None:
        for output in outputs:
            output.prompt, output.prompt_token_ids = None, []
        errors = {id: _portable(error) for id, error in errors.items()}
        scheduler, speculator = self._engine.scheduler, self._engine.speculator
        drafts = (speculator.drafted, speculator.accepted) if speculator else (0, 0)
        totals = (scheduler.preemptions, self._engine.runner.compilations, *drafts)
        stats = messages.EngineStats(
            len(scheduler.running),
            self._engine.queued + len(self._unpacking),
            scheduler.cache.usage,
            step_tokens,
            *map(operator.sub, totals, self._totals),
        )
        self._totals = totals
        self._channel.send_bytes(messages.dump_report(messages.Report(outputs, errors, stats)))
