"""32 streaming clients on core's server and on llama.cpp's, beside core offline.

The load is the batch workload. The servers alternate, and each of llama.cpp's figures is the best
of any of its settings. The targets are 95 percent of offline throughput, 1.4 times llama.cpp's, and
no longer a time to first token (TTFT) or p99 inter-token latency (ITL). Exits 1 on a miss.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import peers
from benchmarks.clients import Figures, stream_all
from benchmarks.contenders import PythonEngine
from core.cli.workloads import WORKLOADS
from core.config import NO_SPECULATION
from core.utils.json_files import read_object

WORKLOAD = WORKLOADS["batch"]
OFFLINE_SHARE = 0.95
TARGETS = {"throughput": 1.4, "ttft": 1.0, "p99_itl": 1.0}
"""The least lead over llama.cpp in each of these `Figures`."""


@contextlib.contextmanager
def serving(*command: object) -> Iterator[int]:
    """The port of a server that is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_healthy(port):
                if server.poll() is not None:
                    raise RuntimeError(f"This did not start; run it to see why: {' '.join(words)}")
                time.sleep(0.2)
            yield port
        finally:
            server.kill()


def _is_healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except ConnectionError:
            return False


def commands(root: Path, threads: int, alone: bool) -> dict[str, list[object]]:
    slots = WORKLOAD.requests
    llama = [
        *(root / "llama-build/bin/llama-server", "-m", peers.gguf_of(root, 16)),
        *("-t", threads, "-np", slots, "-c", slots * 256, "--threads-http", slots + 2),
        *("--cache-ram", 0, "--log-disable"),
    ]
    settings = [] if alone else peers.LLAMA_SERVER_SETTINGS
    ours = [sys.executable, "-m", "core", "serve", peers.model_of(root, "core"), "--device", "cpu"]
    ours += ["--speculative-config", json.dumps(NO_SPECULATION)]
    return {"core": ours} | {f"llama.cpp {flags}": [*llama, *flags.split()] for flags in settings}


def measure(arguments: argparse.Namespace) -> tuple[list[float], dict[str, list[Figures]]]:
    root, rng = arguments.folder.resolve(), random.Random(1)
    model = peers.model_of(root, "core")
    vocab = read_object(model / "config.json")["vocab_size"]
    with contextlib.ExitStack() as running:
        offline = PythonEngine("core", Path(sys.executable), model, arguments.threads, vocab, {})
        running.callback(offline.close)
        servers = commands(root, arguments.threads, arguments.alone)
        ports = {name: running.enter_context(serving(*words)) for name, words in servers.items()}
        for port in ports.values():
            stream_all(port, [prompt[:32] for prompt in WORKLOAD.prompts(vocab, rng)], 8)
        rates = []
        served: dict[str, list[Figures]] = {name: [] for name in ports}
        for _ in range(arguments.rounds):
            time.sleep(0.25)  # The last engine's threads may still be spinning.
            rates.append(WORKLOAD.requests * WORKLOAD.output_tokens / offline.time(WORKLOAD))
            for name, port in ports.items():
                time.sleep(0.25)
                prompts = WORKLOAD.prompts(vocab, rng)
                served[name].append(stream_all(port, prompts, WORKLOAD.output_tokens))
    return rates, served


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder given to setup_peers")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--alone", action="store_true", help="leave llama.cpp out")
    arguments = parser.parse_args()
    os.environ.update(peers.NO_TELEMETRY, CORE_CPU_THREADS=str(arguments.threads))
    rates, served = measure(arguments)

    print(f"{statistics.median(rates):6.1f} tok/s  core offline")
    for name, rounds in served.items():
        rate, first, gap, longest = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{rate:6.1f} tok/s  TTFT {first:5.2f} s  p99 ITL {gap * 1e3:4.0f} ms  "
            f"max ITL {longest * 1e3:4.0f} ms  {name}"
        )
    ours = served.pop("core")
    shares = [own.throughput / rate for own, rate in zip(ours, rates, strict=True)]
    share = statistics.median(shares)
    print(f"served: {share:.1%} of offline ({min(shares):.1%} to {max(shares):.1%})")
    met = share >= OFFLINE_SHARE
    for figure in TARGETS if served else ():
        place = Figures._fields.index(figure)
        power = 1 if figure == "throughput" else -1
        lead = min(
            statistics.median(
                (a[place] / b[place]) ** power for a, b in zip(ours, each, strict=True)
            )
            for each in served.values()
        )
        print(f"{figure}: {lead:.2f}x as good as llama.cpp's best; the target is {TARGETS[figure]}")
        met &= lead >= TARGETS[figure]
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
