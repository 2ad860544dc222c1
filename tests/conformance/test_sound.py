"""Sound plugins pass, however little they declare."""

import gc

import pytest
from transformers import CONFIG_MAPPING

from core.testing.conformance.checks import CHECKS

GROUPS = {check.name.partition("/")[0] for check in CHECKS}
IN_PROCESS = GROUPS - {"collectives"}
LARGE = ("scale/", "memory/", "layers/", "tower/large", "quantized/large", "sampling/large")


def small(*starts):
    """The checks that start so, without those that take long."""
    names = [check.name for check in CHECKS]
    return [name for name in names if name.startswith(starts) and not name.startswith(LARGE)]


def having(outcome, found):
    return {name: result.message for name, result in found.items() if result.outcome == outcome}


def test_the_default_parts_pass_with_every_kernel_offered(results):
    checks = small(*IN_PROCESS, "collectives/two")
    found = results(*checks, worker="tests.conformance.sound:OwnKernels")
    assert having("fail", found) == {}
    newer = [each for each in ("gemma3_text", "qwen3_5_text") if each not in CONFIG_MAPPING]
    assert set(having("skip", found).values()) == {
        *(f"the installed transformers is older than {each}" for each in newer),
        "float16 is not among the declared dtypes",
        "batch_invariant is not declared",
        "buckets are not declared",
        "overlaps is not declared",
        "the quantization is not declared",
    }


@pytest.mark.slow
def test_a_narrow_worker_is_given_only_the_real_sizes_that_it_declares(results):
    found = results(*LARGE, worker="tests.conformance.sound:Static")
    assert having("fail", found) == {}
    passed = having("pass", found).keys()
    assert passed >= {"scale/context[bfloat16]", "memory/close_frees[linear]"}


@pytest.mark.slow
def test_a_narrow_worker_is_given_only_what_it_declares(results):
    groups = IN_PROCESS - {"generator", "scale", "memory", "layers"}  # The first runs no worker.
    found = results(*small(*groups), worker="tests.conformance.sound:Static")
    assert having("fail", found) == {}
    skipped = having("skip", found)
    assert skipped["attention/windows[bfloat16]"] == "the declared ops lack window_attention"
    assert skipped["models/against_transformers[opt-bfloat16]"] == "the declared ops lack relu"
    assert skipped["attention/chunked_attention[bfloat16]"].startswith("the declined ops include")
    assert "mixed_batches is not declared" in skipped["attention/mixed_batches[bfloat16]"]
    assert "capabilities/buckets[captured]" not in skipped
    passed = {name.partition("/")[0] for name in having("pass", found)}
    assert passed == groups - {"overlap", "windows"}


def test_a_worker_without_mixed_batches_is_given_none(results):
    """Steps are split as for static shapes, so the checks that could mix them are enough."""
    starts = "attention", "state", "named", "capabilities", "models/against_transformers[llama"
    found = results(*starts, worker="tests.conformance.sound:Unmixed")
    assert having("fail", found) == {}
    skipped = having("skip", found)
    assert "mixed_batches is not declared" in skipped["attention/mixed_batches[bfloat16]"]
    assert skipped["capabilities/buckets[captured]"] == "buckets are not declared"
    assert len({name.partition("/")[0] for name in having("pass", found)}) == len(starts)


def test_a_worker_of_the_first_release_is_skipped_for_what_it_cannot_know(results):
    checks = "windows/pools", "state/causal_conv[float32]"
    found = results(*checks, worker="tests.conformance.sound:Wrapper")
    assert having("skip", found) == dict.fromkeys(checks, "the worker has no size_groups")

    checks += "named/inputs[float32]", "named/outputs[float32]"
    skipped = having("skip", results(*checks, worker="tests.conformance.sound:Rebuilding"))
    fields = "Footprint.windows", "Batch.state_slots", "StepPlan.inputs", "StepResult.outputs"
    assert all(field in skipped[check] for check, field in zip(checks, fields, strict=True))


def test_an_op_that_runs_by_its_reference_is_checked_without_a_warning(results, caplog):
    check = "ops/sigmoid[float32]"
    assert having("pass", results(check)) == {check: ""}
    assert not caplog.messages


def test_a_worker_that_overlaps_passes(results):
    found = results("overlap", worker="core.testing.simulated:overlapping_worker")
    assert having("pass", found).keys() == found.keys(), having("fail", found)


def test_a_worker_that_overlaps_need_not_redraw(results):
    found = results("overlap", worker="tests.conformance.sound:Overlapping")
    assert having("fail", found) == {}
    checks = "overlap/redraw", "overlap/redraw_from_raw_logits"
    assert having("skip", found) == dict.fromkeys(checks, "the worker has no redraw")


def test_a_machine_with_one_device_skips_the_collectives(results):
    found = results("collectives", devices=1)
    assert having("skip", found).keys() == found.keys()


def test_a_worker_without_the_ops_of_sharding_skips_them(results):
    found = results("collectives", worker="tests.conformance.sound:Unsharded")
    assert having("skip", found).keys() == found.keys()
    assert found["collectives/two_ranks[all_gather]"].message == "the declared ops lack all_gather"


def test_a_kernel_that_refuses_a_shape_is_skipped_and_named(results):
    whole, partial = "ops/rope[float32]", "ops/partial_rope[float32]"
    found = results(whole, partial, worker="tests.conformance.sound:Declining")
    assert having("pass", found) == {whole: ""}
    assert "rope_of_whole_heads raised NotImplementedError" in having("skip", found)[partial]
    assert "the reference ran instead" in found[partial].message


@pytest.mark.simulated
def test_collectives_run_on_a_strict_device(results):
    found = results("collectives/two", worker="core.testing.simulated:dynamic_worker")
    assert having("pass", found).keys() == found.keys(), having("fail", found)


@pytest.mark.slow
def test_the_default_sum_does_not_depend_on_the_batch_as_gloos_own_does(results):
    check, worker = "collectives/four_ranks[all_reduce]", "tests.conformance.sound:Invariant"
    assert having("pass", results(check, worker=worker)) == {check: ""}
    gloos = "tests.conformance.faulty.communicators:SumsInGloosOrder"
    failed = having("fail", results(check, worker=worker, communicator=gloos))
    assert "depends on the batch" in failed[check]


def test_the_last_bit_of_an_angle_is_the_workers_choice(results):
    checks = "scale/positions[by_head-float32]", "scale/context[float32]"
    found = results(*checks, worker="tests.conformance.sound:dividing_by_periods")
    assert having("pass", found).keys() == found.keys(), having("fail", found)


def test_a_check_gets_the_memory_that_garbage_holds(results):
    gc.disable()
    try:
        found = results(
            "ops/add[float32]",
            "ops/linear[float32]",
            "ops/rope[float32]",
            worker="tests.conformance.sound:ClosesIntoACycle",
        )
    finally:
        gc.enable()
    assert having("pass", found).keys() == found.keys(), having("fail", found)


def test_weights_that_are_expanded_give_no_warning(results, caplog):
    results("quantized/experts", worker="core.numpy_reference:NumpyWorker")
    assert not caplog.messages


def test_a_worker_that_fuses_its_short_steps_passes(results):
    found = results("ops/fused", "updates/floats", worker="tests.conformance.sound:Projecting")
    assert having("fail", found) == {}
    assert "ops/fused_short_steps[attention-bfloat16]" in having("pass", found)
