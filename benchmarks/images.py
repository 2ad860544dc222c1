"""The time from a 1024 by 768 JPEG to the first token, on core, llama.cpp and transformers.

core and llama.cpp get the picture through their servers, and transformers in this process. Every
request has a new picture, and every engine must count about the same tokens. The peers run at
each of their settings, in 16 and 32 bits. The target is 1.5 times the speed of the fastest, and a
fifth of the time for a second question about the same picture. Exits 1 on a miss.

Run `python -m benchmarks.setup_peers FOLDER --images` first.
"""

from __future__ import annotations

import argparse
import base64
import contextlib
import io
import itertools
import json
import os
import statistics
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import peers
from benchmarks.paired import Ratio
from benchmarks.serving import serving

TARGET, REPEAT_TARGET = 1.5, 0.2
QUESTIONS = "Describe this picture.", "Which colour is on the left?"
FAR_BEHIND = 1.5
"""A peer's setting that is this many times slower than another of its own is timed only once."""

Engine = Callable[[bytes, str], int]
"""Answers a question about a JPEG with one token, and returns the length of the prompt."""


def picture(seed: int) -> bytes:
    coarse = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((1024, 768), Image.Resampling.BICUBIC).save(file, "JPEG")
    return file.getvalue()


def client(port: int) -> Engine:
    def ask(jpeg: bytes, question: str) -> int:
        url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
        parts = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": question},
        ]
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "temperature": 0}
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return int(json.load(reply)["usage"]["prompt_tokens"])

    return ask


def transformers(folder: Path, dtype: str, compiled: bool) -> Engine:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor: Any = AutoProcessor.from_pretrained(folder)
    model: Any = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    if compiled:
        for layer in model.model.vision_model.encoder.layers:
            layer.compile()

    def ask(jpeg: bytes, question: str) -> int:
        parts = [{"type": "image"}, {"type": "text", "text": question}]
        chat = [{"role": "user", "content": parts}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(io.BytesIO(jpeg))], return_tensors="pt")
        with torch.inference_mode():
            model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)
        return int(inputs["input_ids"].shape[1])

    return ask


def start(arguments: argparse.Namespace, running: contextlib.ExitStack) -> dict[str, Engine]:
    root = arguments.folder.resolve()
    folder = root / peers.IMAGE_FOLDER
    commands: dict[str, list[object]] = {
        f"core {dtype}": [sys.executable, "-m", "core", "serve", folder / "hf", "--dtype", dtype]
        for dtype in arguments.dtypes
    }
    kinds = [] if arguments.alone else peers.IMAGE_GGUF_TYPES
    for kind, flash in itertools.product(kinds, ["on", "off"]):
        commands[f"llama.cpp {kind} -fa {flash}"] = [
            *(root / "llama-build/bin/llama-server", "-m", folder / f"{kind}.gguf", "-fa", flash),
            *("--mmproj", folder / f"mmproj-{kind}.gguf", "-t", arguments.threads, "-c", 4096),
            *("-np", 1, "--cache-ram", 0, "--log-disable"),
        ]
    engines = {name: client(running.enter_context(serving(*w))) for name, w in commands.items()}
    for dtype, compiled in [] if arguments.alone else peers.IMAGE_TRANSFORMERS:
        name = f"transformers {dtype}{' compiled' * compiled}"
        engines[name] = transformers(folder / "hf", dtype, compiled)
    return engines


def race(engines: dict[str, Engine], rounds: int) -> tuple[dict[str, list[float]], dict[str, int]]:
    times: dict[str, list[float]] = {name: [] for name in engines}
    tokens: dict[str, int] = {}
    seeds, racing = itertools.count(), list(engines)

    def seconds(name: str, jpeg: bytes, question: str) -> float:
        time.sleep(0.25)  # The last engine's threads may still be spinning.
        began = time.perf_counter()
        count = engines[name](jpeg, question)
        tokens.setdefault(name, count)
        return time.perf_counter() - began

    for name in racing:  # llama-server warms itself up.
        if not name.startswith("llama.cpp"):
            seconds(name, picture(next(seeds)), QUESTIONS[0])
    for _ in range(rounds):
        for name in racing:
            jpeg = picture(next(seeds))
            times[name].append(seconds(name, jpeg, QUESTIONS[0]))
            if name.startswith("core"):
                again = seconds(name, jpeg, QUESTIONS[1])
                times.setdefault(f"again {name}", []).append(again)
        best = {name: min(times[name]) for name in racing}
        racing = [
            name
            for name in reversed(racing)  # So that none always follows the same engine.
            if name.startswith("core")
            or all(best[name] < FAR_BEHIND * t for n, t in best.items() if n[:5] == name[:5])
        ]
    return times, tokens


def report(times: dict[str, list[float]], tokens: dict[str, int]) -> bool:
    for name in sorted(tokens, key=lambda name: statistics.median(times[name])):
        print(f"{statistics.median(times[name]):7.2f} s  {tokens[name]:5} tokens  {name}")
    if max(tokens.values()) - min(tokens.values()) >= peers.IMAGE_TILE_TOKENS:
        raise RuntimeError("The engines cut the picture into different numbers of tiles")
    ours = [name for name in tokens if name.startswith("core")]
    met = []
    for name in ours:
        own = np.array(times[name])
        share = Ratio.of(list(times[f"again {name}"] / own))
        print(f"{name}: a second question takes {share} of the time; the target is {REPEAT_TARGET}")
        leads = [
            Ratio.of([theirs / mine for mine, theirs in zip(own, times[peer], strict=False)])
            for peer in tokens.keys() - ours
        ]
        if leads:
            print(f"{name}: leads the fastest peer by {min(leads)}; the target is {TARGET}")
        met.append(share.median <= REPEAT_TARGET and all(x.median >= TARGET for x in leads))
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder given to setup_peers")
    parser.add_argument("--dtypes", nargs="+", default=["auto"], help="core's")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    arguments = parser.parse_args()
    threads = str(arguments.threads)
    os.environ.update(
        peers.NO_TELEMETRY, CORE_DEVICE="cpu", CORE_CPU_THREADS=threads, OMP_NUM_THREADS=threads
    )
    with contextlib.ExitStack() as running:
        return int(not report(*race(start(arguments, running), arguments.rounds)))


if __name__ == "__main__":
    sys.exit(main())
