"""Mixed load on two replicas whose caches are too small, while one is killed again and again.

Exits 1 if a request is lost, a seeded output changes, KV cache blocks leak, nothing is preempted,
or memory grows beyond 1.03x. The other replica lives throughout, so that a leak in it would show.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import random
import statistics
import sys
import time
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Generator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.peers import MODEL
from benchmarks.serving import serving

FLAGS = "--device cpu -dp 2 --max-model-len 256 --block-size 16 --num-gpu-blocks-override 32"
CLIENTS = 24
TIMEOUT_SECONDS = 300
MAX_GROWTH = 1.03
WORDS = ["the", "quick", "brown", "🍕", "fox", "über", "東京", "jumps\n"]


def request_for(seed: int) -> tuple[str, dict[str, Any]]:
    rng = random.Random(seed)
    words = rng.choices(WORDS, k=rng.randint(1, 30))
    text = "A shared start. " * rng.choice([0, 10]) + " ".join(words)
    body = {"seed": seed, "max_tokens": rng.randint(1, 64)}
    return mixed_request(rng, text, body, stop=["ing", "?"], most_letters=99)


def mixed_request(
    rng: random.Random, text: str, body: dict[str, Any], stop: list[str], most_letters: int
) -> tuple[str, dict[str, Any]]:
    """The path and body of a chat or a completion, with some features chosen at random."""
    extras: list[dict[str, Any]] = [
        {"stream": True},
        {"n": 2},
        {"top_p": 0.8, "top_k": 50},
        {"stop": stop},
        {"repetition_penalty": 1.3, "min_p": 0.1},
        {"structured_outputs": {"regex": f"[a-z ]{{{rng.randint(1, 9)},{most_letters}}}"}},
    ]
    for extra in extras:
        body = body | (extra if rng.random() < 0.3 else {})
    if rng.random() < 0.5:
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}
    scores = {"echo": True, "logprobs": 2} if rng.random() < 0.1 else {}
    return "/v1/completions", body | scores | {"prompt": text}


class Clients:
    """Clients that send new and repeated requests, and sometimes disconnect. Any fault raises."""

    def __init__(self, port: int) -> None:
        self.counts = Counter[str]()
        self.answers: dict[int, dict[int, str]] = {}
        self.is_open = True
        self._url = f"http://127.0.0.1:{port}"
        self._direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def client(self, number: int) -> None:
        rng = random.Random(number)
        while self.is_open:
            kind = rng.random()
            if kind < 0.1:
                path, body = request_for(rng.getrandbits(31))
                with contextlib.closing(self._choices(path, body | {"stream": True})) as choices:
                    next(choices)
                self.counts["disconnected"] += 1
            elif kind < 0.5 and self.answers:
                self.ask(rng.choice(list(self.answers)))
            else:
                self.ask(rng.getrandbits(31))

    def ask(self, seed: int) -> None:
        texts, ends = defaultdict[int, str](str), 0
        path, body = request_for(seed)
        for choice in self._choices(path, body):
            message = choice.get("delta") or choice.get("message") or {}
            texts[choice["index"]] += choice.get("text") or message.get("content") or ""
            ends += choice["finish_reason"] in ("stop", "length")
        if ends != body.get("n", 1):
            raise RuntimeError(f"This request did not finish: {body}")
        self.counts["repeated" if seed in self.answers else "new"] += 1
        if (first := self.answers.setdefault(seed, texts)) != texts:
            raise RuntimeError(f"The output for {body} was {first}, and is now {texts}")

    def metric(self, name: str) -> float:
        with self._direct.open(f"{self._url}/metrics", timeout=TIMEOUT_SECONDS) as response:
            families = text_string_to_metric_families(response.read().decode())
        return sum(s.value for each in families for s in each.samples if s.name == f"vllm:{name}")

    def _choices(self, path: str, body: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._url + path, json.dumps(body).encode(), headers)
        with self._direct.open(request, timeout=TIMEOUT_SECONDS) as response:
            for line in response:
                if line.startswith((b"{", b"data: {")):
                    yield from json.loads(line.removeprefix(b"data: "))["choices"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--minutes", type=int, default=20, help="and as many kills")
    arguments = parser.parse_args()
    command = sys.executable, "-m", "core", "serve", arguments.model, *FLAGS.split()
    with serving(*command) as port, ThreadPoolExecutor(CLIENTS) as pool:
        (server,) = psutil.Process().children()
        survivor, crowd, sizes = server.children()[0], Clients(port), []
        lasting = server, survivor, *survivor.children(recursive=True)  # With its ranks.
        clients = [pool.submit(crowd.client, number) for number in range(CLIENTS)]
        try:
            for minute in range(1, arguments.minutes + 1):
                for failed in wait(clients, 60, FIRST_EXCEPTION).done:
                    failed.result()
                sizes.append([each.memory_info().rss / 2**20 for each in lasting])
                (victim,) = set(server.children()) - {survivor}
                victim.kill()
                print(minute, dict(crowd.counts), "MiB:", *map(round, sizes[-1]), flush=True)
        finally:
            crowd.is_open = False
        for client in clients:
            client.result()
        for seed in random.Random(0).sample(list(crowd.answers), 20):  # Now each one alone.
            crowd.ask(seed)
        time.sleep(1)
        held, preempted = map(crowd.metric, ("kv_cache_usage_perc", "num_preemptions_total"))

    # The first quarter is left for caches to fill.
    quarter = max(len(sizes) // 4, 1)
    growth = max(
        statistics.median(each[-quarter:]) / statistics.median(each[quarter : 2 * quarter])
        for each in zip(*sizes, strict=True)
    )
    print(f"{dict(crowd.counts)}, {preempted:.0f} preemptions; none lost and none changed")
    print(f"Memory grew {growth:.3f}x (at most {MAX_GROWTH}); {held:.0%} of the KV cache is in use")
    return int(growth > MAX_GROWTH or held > 0 or not preempted)


if __name__ == "__main__":
    sys.exit(main())
