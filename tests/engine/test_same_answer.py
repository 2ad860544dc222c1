"""However requests are mixed, chunked, cached, preempted or aborted, each gets the same bits."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from core import LLM, SamplingParams
from core.config import NO_SPECULATION
from core.testing.models import tiny_model
from tests.engine import overlapping

VOCABULARY = 61
LONGEST = 640


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    for family in "llama", "opt", "gpt2", "mistral":
        context = "n_positions" if family == "gpt2" else "max_position_embeddings"
        tiny_model(family, root / family, vocab_size=VOCABULARY, **{context: LONGEST})
    return root


def random_params(rng):
    greedy = rng.random() < 0.3
    extras = {
        "n": 1 if greedy else rng.randint(2, 3),
        "top_k": rng.randint(1, 30),
        "top_p": rng.uniform(0.3, 1),
        "min_p": 0.05,
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.4,
        "presence_penalty": -0.5,
        "logit_bias": {rng.randrange(VOCABULARY): 3.0},
        "allowed_token_ids": rng.sample(range(VOCABULARY), 20),
        "stop_token_ids": [rng.randrange(VOCABULARY)],
        "min_tokens": 1,
        "prompt_logprobs": -1,
    }
    return SamplingParams(
        temperature=0 if greedy else rng.uniform(0.3, 2),
        seed=rng.getrandbits(70) % 2**64,
        max_tokens=rng.choice([1, 5, 40, 70, 70]),
        ignore_eos=rng.random() < 0.8,
        logprobs=-1,
        **{name: value for name, value in extras.items() if rng.random() < 0.25},
    )


def random_requests(rng, longest, params):
    """Prompts that share stems, so that the prefix cache has something to find."""
    stems = [rng.choices(range(VOCABULARY), k=longest) for _ in range(2)]
    lengths = [longest, *(rng.choice([1, 16, 17, 32, 49, 65, longest]) for _ in range(13))]
    return [
        (
            rng.choice(stems)[:length] + rng.choices(range(VOCABULARY), k=rng.choice([0, 0, 9])),
            params(rng),
        )
        for length in lengths
    ]


@dataclass
class Answer:
    """A request's pieces put together, and what it got when it ran alone."""

    expected: object
    aborted: bool = False
    prompt_logprobs: list | None = None
    cached: int = 0
    logprobs: dict = field(default_factory=dict)
    endings: dict = field(default_factory=dict)

    def add(self, piece):
        assert piece.outputs
        self.cached = piece.num_cached_tokens
        self.prompt_logprobs = self.prompt_logprobs or piece.prompt_logprobs
        for output in piece.outputs:
            assert output.index not in self.endings
            assert [next(iter(entries)) for entries in output.logprobs] == output.token_ids
            self.logprobs.setdefault(output.index, []).extend(output.logprobs)
            if output.finished():
                self.endings[output.index] = output.finish_reason, output.stop_reason

    def check(self):
        for output in self.expected.outputs:
            found, expected = self.logprobs.get(output.index, []), output.logprobs
            if not self.aborted:
                assert self.endings[output.index] == (output.finish_reason, output.stop_reason)
                assert len(found) == len(expected)
            assert [next(iter(entries)) for entries in found] == output.token_ids[: len(found)]
            assert found == expected[: len(found)]
        if not self.aborted:
            assert self.prompt_logprobs == self.expected.prompt_logprobs


def insist_that_the_oldest_advances(engine, monkeypatch):
    scheduler, schedule = engine.scheduler, engine.scheduler.schedule

    def checked_schedule():
        queued = [*scheduler.waiting]
        chunks = schedule()
        first = next(iter(scheduler.running))
        assert first in dict(chunks)
        # Only a prompt much shorter than a running one may have passed one that still waits.
        longest = max(len(each.tokens) for each in scheduler.running)
        for place, each in enumerate(queued):
            if each in scheduler.running and any(s in scheduler.waiting for s in queued[:place]):
                assert len(each.tokens) < longest / 2
        return chunks

    monkeypatch.setattr(scheduler, "schedule", checked_schedule)


def draft_boldly(monkeypatch):
    monkeypatch.setattr("core.engine.spec_decode.ngram.LOWEST_CHANCE", 0.01)
    monkeypatch.setattr("core.engine.spec_decode.costs.DraftCosts.price", lambda *_: 0)


def run_mixture(
    seed, folder, dtype, monkeypatch, overlap=False, redraws=False, params=random_params, **options
):
    rng = random.Random(f"{seed} {folder.name} {dtype}")
    longest = 550 if seed == 0 else 70
    requests = random_requests(rng, longest, params)
    common = {"device": "cpu", "dtype": dtype, "max_logprobs": -1}
    common["logprobs_mode"] = options.pop("logprobs_mode", "raw_logprobs")
    monkeypatch.setenv("CORE_CPU_THREADS", "1")
    alone = LLM(folder, enable_prefix_caching=False, speculative_config=NO_SPECULATION, **common)
    waiting = [(*request, alone.generate(*request)[0]) for request in requests]

    monkeypatch.setenv("CORE_CPU_THREADS", str(rng.choice([1, 2, 3, 5])))
    block_size = rng.choice([16, 16, 32, 48])
    crowded = seed % 2 == 0
    spare_blocks, sequences = (0, 64) if crowded else (rng.choice([1, 3, 40]), rng.choice([2, 5]))
    if overlap:
        overlapping.install(monkeypatch, redraws)
    llm = LLM(
        folder,
        block_size=block_size,
        num_gpu_blocks_override=-(-(longest + 80) // block_size) + spare_blocks,
        max_num_batched_tokens=rng.choice([3, 7, 33, 100, 1024]),
        max_num_seqs=sequences,
        enable_prefix_caching=seed != 1,
        **options,
        **common,
    )
    ranked = "scheduling_policy" in options
    if not overlap and not ranked:  # With overlap, the oldest may sit out a step.
        insist_that_the_oldest_advances(llm._engine, monkeypatch)

    answers, streams = [], {}  # A request's id is its place among all that the LLM was given.
    while waiting or streams:
        if waiting and (not streams or rng.random() < 0.3):
            count = rng.randint(1, 5)
            prompts, params, expected = zip(*waiting[:count], strict=True)
            del waiting[:count]
            priority = [rng.randint(-2, 2) for _ in prompts] if ranked else None
            streams[llm.stream(prompts, params, priority=priority)] = [*map(Answer, expected)]
            answers += [*streams.values()][-1]
        stream, action = rng.choice(list(streams)), rng.random()
        if action < 0.004:
            stream.close()
            for answer in streams[stream]:
                answer.aborted = True
        elif action < 0.035 and (live := list(llm._engine.requests)):
            victim = int(rng.choice(live))
            answers[victim].aborted = True
            llm.abort(str(victim))
        if piece := next(stream, None):
            answers[int(piece.request_id)].add(piece)
        else:
            del streams[stream]

    seen = Counter()
    for answer in answers:
        answer.check()
        seen.update(
            aborts=("abort", None) in answer.endings.values(), prefix_hits=answer.cached > 0
        )
    scheduler = llm._engine.scheduler
    assert not scheduler.running and not scheduler.waiting
    assert scheduler.cache.usage == 0
    assert scheduler.cache.prefix_caching or not seen["prefix_hits"]
    if speculator := llm._engine.speculator:
        seen.update(right=speculator.accepted, wrong=speculator.drafted - speculator.accepted)
    if overlap:
        seen.update(llm._engine.runner.worker.events)
    return seen + Counter(preemptions=scheduler.preemptions)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", ["llama", "opt", "gpt2"])
def test_identical_bits_no_leak_and_no_starvation(family, dtype, folders, monkeypatch):
    seen = Counter()
    for seed in range(3):
        seen += run_mixture(seed, folders / family, dtype, monkeypatch)
    assert seen["preemptions"] and seen["prefix_hits"] and seen["aborts"]


def test_the_same_with_steps_that_overlap(folders):
    seen = Counter()
    for seed in range(1, 7):
        with pytest.MonkeyPatch.context() as patch:
            seen += run_mixture(seed, folders / "llama", "float32", patch, overlap=True)
    assert seen["preemptions"] and seen["prefix_hits"] and seen["aborts"]


@pytest.mark.parametrize("draft", ["ngram", "llama", "opt"])
def test_the_same_with_speculation(folders, draft, monkeypatch):
    draft_boldly(monkeypatch)
    wanted = {"model": draft if draft == "ngram" else folders / draft, "prompt_lookup_min": 1}
    seen = Counter()
    for seed in range(1, 4):
        seen += run_mixture(
            seed, folders / "llama", "float32", monkeypatch, speculative_config=wanted
        )
    assert seen["preemptions"] and seen["prefix_hits"] and seen["right"] and seen["wrong"]


@pytest.mark.parametrize(
    "options",
    [{"overlap": True}, {"speculative_config": {"model": "ngram", "prompt_lookup_min": 1}}],
)
def test_the_same_with_windows_that_free_their_blocks(folders, options, monkeypatch):
    draft_boldly(monkeypatch)
    seen = run_mixture(2, folders / "mistral", "float32", monkeypatch, **options)
    assert seen["preemptions"] and seen["prefix_hits"]


@pytest.mark.parametrize(
    "options",
    [{}, {"overlap": True}, {"speculative_config": {"model": "ngram", "prompt_lookup_min": 1}}],
)
def test_the_same_with_priorities(folders, options, monkeypatch):
    draft_boldly(monkeypatch)
    options = {"scheduling_policy": "priority", **options}
    assert run_mixture(3, folders / "mistral", "float32", monkeypatch, **options)["preemptions"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid", "gpt_oss"])
def test_the_same_with_cache_groups(family, tmp_path):
    folder, seen = tmp_path / family, Counter()
    tiny_model(family, folder, vocab_size=VOCABULARY, max_position_embeddings=LONGEST)
    for seed, dtype in enumerate(["float32", "bfloat16", "float32"]):
        with pytest.MonkeyPatch.context() as patch:
            seen += run_mixture(seed, folder, dtype, patch, overlap=seed == 2)
    assert seen["preemptions"] and seen["prefix_hits"] and seen["aborts"]


@pytest.mark.slow
def test_speculation_is_declined_for_a_recurrent_model(folders, tmp_path):
    tiny_model("lfm2", tmp_path, vocab_size=VOCABULARY)
    assert LLM(tmp_path, device="cpu")._engine.speculator is None
    for model, draft in (tmp_path, "ngram"), (folders / "llama", tmp_path):
        with pytest.raises(
            ValueError, match=r"speculative_config .* recurrent layers \(causal_conv"
        ):
            LLM(model, device="cpu", speculative_config={"model": draft})


def test_a_real_model_under_pressure(smol_folder, monkeypatch):
    """Wide layers take paths in the kernels that tiny ones do not."""
    prompts = [list(range(100, 100 + length)) for length in (1, 30, 47, 90)]
    params = SamplingParams(seed=5, max_tokens=20, ignore_eos=True, logprobs=20)
    monkeypatch.setenv("CORE_CPU_THREADS", "1")
    alone = LLM(smol_folder, device="cpu", enable_prefix_caching=False)
    expected = [alone.generate(prompt, params)[0].outputs for prompt in prompts]
    monkeypatch.setenv("CORE_CPU_THREADS", "3")
    llm = LLM(
        smol_folder,
        device="cpu",
        block_size=16,
        num_gpu_blocks_override=7,
        max_num_batched_tokens=23,
    )
    results = llm.generate(prompts, params)
    assert [result.outputs for result in results] == expected
    assert llm._engine.scheduler.preemptions and results[-1].num_cached_tokens
