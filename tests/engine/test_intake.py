"""Requests that wait for an adapter's slot or for the tower, with no model behind them."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

from core.engine.adapter_turns import AdapterTurns
from core.engine.image_encoder import ImageEncoder
from core.engine.intake import Intake
from core.engine.plan_builder import TokenSpan, batch_of
from core.engine.request import Request
from core.models.vision.prompt_image import PromptImage
from tests.engine.test_scheduler import BLOCK, compute, make_scheduler


class Bench:
    """Does what the engine does. Its tower gives `100 * name + i` for token i of an image."""

    def __init__(self, slots=2, tiles=1, cache_bytes=1 << 20, **options):
        self.slots, self.loads, self.encoded, self.seen = {}, [], [], {}
        vision = SimpleNamespace(
            tiles=lambda pixels: [SimpleNamespace(inputs=pixels, starts=0, rows=0)] * tiles,
            features=lambda outputs: {"image": outputs[0]},
        )
        self.scheduler = make_scheduler(**options)
        images = ImageEncoder(vision, self.encode, cache_bytes, self.scheduler.prefill_budget)
        self.intake = Intake(self.scheduler, AdapterTurns(slots, self.load), images)
        self.open, self.ended = [], []

    def load(self, adapter, slot):
        if adapter == "gone":
            raise ValueError("It is gone")
        self.slots[slot] = adapter
        self.loads.append(adapter)

    def encode(self, pixels, starts, rows):
        if pixels["name"] < 0:
            raise ValueError("It is broken")
        self.encoded.append(pixels["name"])
        return 100 * pixels["name"] + np.arange(pixels["count"], dtype=np.float32)[:, None]

    def add(self, prompt=2, new=2, adapter=None, images=(), priority=0, whole=False, n=1):
        rules = SimpleNamespace(mask=None, grammar=None, params=SimpleNamespace(n=n))
        request = Request("0", None, [0] * prompt, rules, prompt + new, priority=priority)
        request.adapter, request.salt = adapter, (adapter or "").encode()
        request.images = tuple(image(name, run) for name, run in images)
        request.unbroken = tuple(run for _, run in images) if whole else ()
        request.start()
        self.intake.add(request)
        self.open.append(request)
        return request

    def step(self):
        for request in self.intake.advance():
            self.end(request)
        chunks = self.scheduler.schedule()
        self.intake.encode()
        if chunks:
            self.check(chunks)
        compute(self.scheduler, chunks)
        for request in [each for each in self.open if not each.open_sequences]:
            self.end(request)
        return chunks

    def check(self, chunks):
        """Every token gets its own adapter and image row, and no step is too large."""
        spans = [TokenSpan(s, s.cached, s.tokens[s.cached : s.cached + n]) for s, n in chunks]
        batch = batch_of(spans, BLOCK)
        assert len(batch.tokens) <= self.scheduler.settings.max_num_batched_tokens
        none = np.zeros((len(batch.tokens), 1))
        inputs = {"adapter": none, "image": none} | (self.intake.inputs(chunks, batch) or {})
        rows = zip(inputs["adapter"][:, 0], inputs["image"][:, 0], strict=True)
        for sequence, count in chunks:
            request = sequence.request
            assert count > 0
            assert not any(sequence.cached + count in run[1:] for run in request.unbroken)
            wanted = {
                position: 100 * each.pixels()["name"] + index
                for each in request.images
                for index, position in enumerate(each.positions)
            }
            for position, (slot, row) in enumerate(itertools.islice(rows, count), sequence.cached):
                assert (self.slots.get(slot), row) == (request.adapter, wanted.get(position, 0))

    def end(self, request):
        self.intake.remove(request)
        self.open.remove(request)
        self.ended.append(request)

    def drain(self):
        for steps in range(2000):
            if not self.open:
                assert self.intake.queued == self.scheduler.queued == 0
                return steps
            self.step()
        raise AssertionError("The requests never finished")


def image(name, run):
    pixels = {"name": name, "count": len(run)}
    return PromptImage(repr(pixels).encode(), np.array(run, np.int32), (), lambda: pixels)


def test_a_turn_serves_all_that_wait_for_its_adapter():
    bench = Bench(slots=2, sequences=64, tokens=64)
    for adapter in "abcd" * 10:
        bench.add(adapter=adapter)
    bench.drain()
    assert bench.loads == list("abcd")


def test_busy_adapters_do_not_starve_another():
    bench = Bench(slots=2, sequences=64, tokens=64)
    for number in range(40):
        bench.add(adapter="a", new=5), bench.add(adapter="b", new=5)
        if number == 10:
            late = bench.add(adapter="c")
        bench.step()
        assert number < 20 or late in bench.ended
    bench.drain()


def test_the_base_model_does_not_wait_for_a_slot():
    bench = Bench(slots=1)
    bench.add(adapter="a", new=50), bench.add(adapter="b")
    plain = bench.add()
    bench.step(), bench.step()
    assert bench.ended == [plain]


def test_an_urgent_request_takes_a_slot_at_once():
    bench = Bench(slots=1)
    slow = bench.add(adapter="a", new=50, priority=1)
    bench.step()
    urgent = bench.add(adapter="b")
    bench.drain()
    assert (bench.ended, bench.loads) == ([urgent, slow], list("aba"))


def test_requests_that_lose_their_slot_stop_none_that_began_in_the_same_turn():
    bench = Bench(slots=2)
    for adapter, priority in ("a", 5), ("z", 9), ("z", 9):
        bench.add(adapter=adapter, new=9, priority=priority)
    bench.step()
    for adapter, priority in ("u", 0), ("x", 6), ("a", 7):
        bench.add(adapter=adapter, priority=priority)
    bench.drain()
    assert len(bench.ended) == 6


def test_an_idle_adapter_keeps_its_slot_if_a_request_wants_it():
    bench = Bench(slots=2)
    for batch in "ab", "ca":
        for adapter in batch:
            bench.add(adapter=adapter)
        bench.drain()
    assert bench.loads == list("abc")


@pytest.mark.parametrize("bad", [{"adapter": "gone"}, {"images": [(-1, range(1))]}])
def test_what_cannot_be_loaded_fails_only_its_own_request(bad):
    bench = Bench(slots=1)
    failed, sound = bench.add(**bad), bench.add(adapter="a", images=[(1, range(1))])
    bench.drain()
    assert isinstance(failed.error, ValueError)
    assert (sound.error, len(sound.sequences[0].tokens)) == (None, 4)


def test_others_decode_while_an_image_is_encoded_and_it_is_encoded_once():
    bench = Bench(tiles=5)
    text = bench.add(new=4)
    for _ in range(3):
        bench.add(6, images=[(1, range(1, 5))])
    for _ in range(4):
        bench.step()
    assert (bench.ended, bench.encoded) == ([text], [1] * 4)
    bench.drain()
    assert bench.encoded == [1] * 5


def test_images_are_not_encoded_far_ahead_of_the_decoder():
    bench = Bench(sequences=1)
    for name in range(1, 30):
        bench.add(6, new=40, images=[(name, range(1, 5))])
    for _ in range(30):
        bench.step()
    assert len(bench.encoded) <= 3


def test_the_prefix_cache_tells_images_apart_and_spares_the_tower():
    bench, hits = Bench(caching=True, cache_bytes=0), []
    for name in 1, 2, 1:
        request = bench.add(4 * BLOCK + 1, images=[(name, range(BLOCK + 1, 3 * BLOCK))])
        bench.drain()
        hits.append(request.num_cached_tokens)
    assert (hits, bench.encoded) == ([0, BLOCK, 4 * BLOCK], [1, 2])


@pytest.mark.parametrize("seed", range(60))
def test_any_mixture_ends_with_the_right_inputs(seed):
    rng = random.Random(seed)
    bench = Bench(
        slots=rng.randint(1, 3),
        tiles=rng.randint(1, 3),
        cache_bytes=rng.choice([0, 1 << 20]),
        blocks=rng.choice([10, 100]),
        mixed=rng.random() < 0.7,
        caching=rng.random() < 0.5,
    )
    bench.scheduler.prefill_budget, whole = rng.choice([3, 8]), rng.random() < 0.5
    for _ in range(25):
        edges = list(itertools.accumulate(rng.randint(1, 8) for _ in range(2 * rng.randint(0, 2))))
        images = [(rng.randint(1, 3), range(*edges[i : i + 2])) for i in range(0, len(edges), 2)]
        length = max(edges, default=1) + rng.randint(0, 2)
        adapter, priority = rng.choice([None, *"abcd"]), rng.randint(0, 2)
        bench.add(length, rng.randint(1, 6), adapter, images, priority, whole, rng.randint(1, 2))
        for _ in range(rng.randint(0, 4)):
            bench.step()
    bench.drain()
    assert all(len(s.tokens) == r.max_length for r in bench.ended for s in r.sequences)
