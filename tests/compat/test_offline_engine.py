"""`LLM.get_metrics`, a request's timestamps, and `LLMEngine`."""

import time

import pytest

from core import LLM, BackendError, LLMEngine, SamplingParams
from core.metrics import Counter, Histogram
from core.sampling_params import RequestOutputKind

LONG = list(range(3, 203))


def sampled(**options):
    return SamplingParams(**{"max_tokens": 5, "ignore_eos": True, "seed": 1} | options)


def by_name(llm):
    return {
        " ".join(
            [each.name.removeprefix("vllm:"), each.labels.get("finished_reason", "")]
        ).strip(): each
        for each in llm.get_metrics()
    }


def test_metrics_count_what_callers_got(tiny_folder):
    llm = LLM(tiny_folder, device="cpu")
    results = llm.generate(LONG, sampled(n=2)) + llm.generate(LONG, sampled(max_tokens=30))
    stream = llm.stream([1, 2, 3], sampled(max_tokens=500))
    streamed = len(next(stream).outputs[0].token_ids)
    assert by_name(llm)["num_requests_running"].value == 1
    assert by_name(llm)["kv_cache_usage_perc"].value > 0
    stream.close()

    found = by_name(llm)
    counts = {name: each.value for name, each in found.items() if isinstance(each, Counter)}
    assert (counts["prompt_tokens"], counts["generation_tokens"]) == (403, 40 + streamed)
    assert counts["prefix_cache_hits"] == results[1].num_cached_tokens > 0
    assert (counts["request_success length"], counts["request_success abort"]) == (3, 1)
    assert found["num_requests_running"].value == 0
    sizes = found["request_generation_tokens"]
    assert isinstance(sizes, Histogram) and (sizes.count, sizes.sum) == (3, 40)
    assert [sizes.buckets[bound] for bound in ("2.0", "5.0", "50.0", "+Inf")] == [0, 2, 3, 3]
    assert sizes.labels == {"model_name": str(tiny_folder), "engine": "0"}
    whole = sum(each.metrics.finished_time - each.metrics.arrival_time for each in results)
    assert found["e2e_request_latency_seconds"].sum == pytest.approx(whole)


def test_metrics_of_speculation(tiny_folder):
    """With one token allowed, every draft is right."""
    llm = LLM(tiny_folder, device="cpu", spec_method="ngram", spec_tokens=3)
    llm.generate([9] * 20, sampled(max_tokens=60, allowed_token_ids=[9]))
    found = by_name(llm)
    drafts, positions = (
        found["spec_decode_num_drafts"],
        found["spec_decode_num_accepted_tokens_per_pos"],
    )
    assert len(positions.values) == 3 and positions.values[0] == drafts.value > 0
    assert sum(positions.values) == found["spec_decode_num_draft_tokens"].value


def test_a_request_has_vllms_timestamps(tiny):
    before = time.monotonic()
    times = tiny.generate([1, 2], sampled(n=2))[0].metrics
    assert times.queued_ts <= times.scheduled_ts <= times.first_token_ts <= times.last_token_ts
    assert times.queued_ts == pytest.approx(before, abs=600) and times.num_generation_tokens == 10


def test_stepping_gives_what_generate_does(tiny):
    engine, outputs = LLMEngine(tiny), {}
    todo = [*RequestOutputKind]
    while todo or engine.has_unfinished_requests():
        if todo:
            kind = todo.pop()
            engine.add_request(kind.name, [4, 5], sampled(output_kind=kind))
        for output in engine.step():
            outputs.setdefault(output.request_id, []).append(output.outputs[0].token_ids)
    tokens = tiny.generate([4, 5], sampled())[0].outputs[0].token_ids
    assert outputs["FINAL_ONLY"] == [tokens] and outputs["DELTA"] == [[each] for each in tokens]
    assert outputs["CUMULATIVE"] == [tokens[: count + 1] for count in range(5)]


def test_an_aborted_request_gives_no_output_and_frees_its_id(tiny):
    engine = LLMEngine(tiny)
    engine.add_request("running", [4], sampled())
    engine.step()
    engine.add_request("new", [4], sampled())
    with pytest.raises(ValueError, match="still running"):
        engine.add_request("new", [4], sampled())
    engine.abort_request(["running", "new", "unknown"])
    assert not engine.has_unfinished_requests() and engine.step() == []
    engine.add_request("new", [4], sampled(max_tokens=1))
    assert [(each.request_id, each.finished) for each in engine.step()] == [("new", True)]


def test_a_step_is_one_step_of_the_model_however_many_requests_wait(tiny_folder):
    engine = LLMEngine(LLM(tiny_folder, device="cpu", max_num_seqs=1, spec_tokens=0))
    lengths = []
    for name in "abcd":
        engine.add_request(name, [4], sampled())
        lengths += [len(each.outputs[0].token_ids) for each in engine.step()]
    assert lengths == [1, 2, 3, 4]


def test_requests_outlive_a_step_that_raises_and_a_refused_one_is_not_counted(tiny_folder):
    llm = LLM(tiny_folder, device="cpu")
    engine = LLMEngine(llm)
    engine.add_request("kept", [4], sampled(output_kind=RequestOutputKind.FINAL_ONLY))
    engine.step()
    llm.sleep(mode="keep")
    for call in engine.step, lambda: engine.add_request("refused", [4], sampled()):
        with pytest.raises(BackendError, match="asleep"):
            call()
    llm.wake_up()
    (result,) = [each for _ in range(4) for each in engine.step()]
    assert result.outputs[0].token_ids == llm.generate([4], sampled())[0].outputs[0].token_ids
    assert not engine.has_unfinished_requests()
    assert by_name(llm)["request_success abort"].value == 0


def test_what_llm_engine_lacks_is_named(tiny):
    with pytest.raises(AttributeError, match=r"^vllm_config is not provided: .* model_config"):
        _ = tiny.llm_engine.vllm_config
