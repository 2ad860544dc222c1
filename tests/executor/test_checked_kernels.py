"""A plugin's optional kernels are checked against the reference, and the result is cached."""

import functools
from collections import Counter
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from core.graph.functions import apply, linear, rope, route
from core.plugin import OPS, Buckets, Capabilities, Op, Rope, Route, State, Weight
from core.reference import KERNELS, TorchWorker
from core.testing import Chunk, Harness, table
from core.testing.conformance import cases
from core.testing.simulated import SimulatedDevice
from core.utils import disk_cache
from tests.executor.parts import default_parts
from tests.support import ROOT, run_python

HEADS, HEAD_SIZE = 6, 8
STEP = [Chunk([3, 1, 4, 1, 5], [1])]
calls = Counter()  # Global, since what a kernel closes over is part of its identity.


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path / "cache"))


def model(kv_heads=2, mean=0.0):
    """Applies rope to queries and keys, which differ in their number of heads."""
    rng, rotary = np.random.default_rng(0), Rope(HEAD_SIZE, (1.0, 0.3, 0.1, 0.03))

    def dense(x, heads):
        values = rng.normal(mean, 0.3, (heads * HEAD_SIZE, x.width))
        return linear(x, Weight.from_array("dense", values))

    x = table(rng.normal(size=(8, 16)))
    return dense(rope(dense(x, HEADS), rotary), 1) + dense(rope(dense(x, kv_heads), rotary), 1)


def load(kernels, output=None, capabilities=None, scope=torch.no_grad, **options):
    """Afterwards, `calls` holds only the calls that loading made."""
    worker = TorchWorker(default_parts(), capabilities, kernels=kernels, scope=scope)
    calls.clear()
    return worker, Harness(worker, model() if output is None else output, **options)


def is_tried(kernel, **options):
    load({"rope": kernel}, **options)
    return calls.total() > 0


def good(op, x, cos, sin, scale=1.0):
    calls["rope"] += 1
    return KERNELS["rope"](op, x, cos, sin) * scale


def without_grouped_queries(op, x, cos, sin):
    return good(op, x.view(len(x), HEADS, op.head_size).flatten(1), cos, sin)


def rotates_backwards(op, x, cos, sin):
    return good(op, x, cos, -sin)


def wrong_for_one_row(op, x, cos, sin):
    return good(op, x, cos, sin, scale=1.0 if len(x) > 1 else 1.01)


def wrong_for_a_full_step(op, x, cos, sin):
    return good(op, x, cos, sin, scale=1.0 if len(x) <= 64 else 1.01)


def gives_nan(op, x, cos, sin):
    return good(op, x, cos, sin, scale=float("nan"))


def raises(op, x, cos, sin):
    calls["rope"] += 1
    raise NotImplementedError("heads of 8 are too small")


def in_place(op, x, cos, sin):
    return x.copy_(good(op, x, cos, sin))


def keeps_heads_apart(op, x, cos, sin):
    return good(op, x, cos, sin).view(len(x), -1, op.head_size)


def widens(op, x, cos, sin):
    return good(op, x, cos, sin).double()


def overwrites_its_weight(op, x, weight, bias):
    result = KERNELS["linear"](op, x, weight, bias)
    weight.zero_()
    return result


@pytest.mark.parametrize(
    ("op", "kernel", "reason"),
    [
        ("rope", without_grouped_queries, "raised RuntimeError on inputs of [[1, 16]"),
        ("rope", rotates_backwards, "is off by"),
        ("rope", wrong_for_one_row, "is off by"),
        ("rope", wrong_for_a_full_step, "is off by"),
        ("rope", gives_nan, "is off by nan"),
        ("rope", raises, "heads of 8 are too small"),
        ("rope", in_place, "overwrote an input"),
        ("rope", keeps_heads_apart, "returned torch.float32 [1, 6, 8]"),
        ("rope", widens, "returned torch.float64"),
        ("linear", overwrites_its_weight, "overwrote an input"),
    ],
)
def test_a_faulty_kernel_is_replaced_and_named(op, kernel, reason, caplog):
    worker, harness = load({op: kernel})
    [warning] = caplog.messages
    assert f"Using the reference for {op}: the kernel {kernel.__name__} " in warning
    assert reason in warning and reason in worker.rejected_kernels[op]
    np.testing.assert_array_equal(harness.values(STEP), load({})[1].values(STEP))


@pytest.mark.simulated
def test_a_kernel_that_answers_on_the_host_is_replaced():
    device = SimulatedDevice()
    kernels = {"rope": lambda *args: good(*args).cpu(), "add": KERNELS["add"]}
    worker, _ = load(kernels, capabilities=Capabilities(device=device.name), scope=device.scope)
    assert list(worker.rejected_kernels) == ["rope"]
    assert "on cpu, not torch.float32 [1, 48] on privateuseone" in worker.rejected_kernels["rope"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_good_kernel_is_used(dtype, caplog):
    _, harness = load({"rope": good}, dtype=dtype)
    calls.clear()
    harness.values(STEP)
    assert calls["rope"] == 2
    assert not caplog.messages


def test_a_kernel_is_judged_on_this_models_shapes():
    kernels = {"rope": without_grouped_queries}
    assert not load(kernels, model(kv_heads=HEADS))[0].rejected_kernels
    assert load(kernels, model(kv_heads=2))[0].rejected_kernels


def test_the_log_names_only_the_kernels_in_use(caplog):
    with caplog.at_level("INFO", "core"):
        load({"rope": raises, "add": KERNELS["add"]})
    assert "own kernels: add)" in caplog.messages[-1]


def test_no_reference_stands_in_for_a_batch_invariant_kernel():
    capabilities = Capabilities(batch_invariant="on_request")
    worker, _ = load({"rope": good}, capabilities=capabilities, batch_invariant=True)
    assert not worker.rejected_kernels
    with pytest.raises(ValueError, match=r"rope kernel is off by .* set batch_invariant=False"):
        load({"rope": rotates_backwards}, capabilities=capabilities, batch_invariant=True)


def update_in_place(op, *arguments):
    result = KERNELS[op.name](op, *arguments)
    [store], meta = arguments[-2:]
    read, write = (torch.cat(meta[i::5]).long() for i in (4, 5))
    store[read] = store[write]
    return result


def write_to_a_copy(op, *arguments):
    *rest, cache, meta = arguments
    return KERNELS[op.name](op, *rest, tuple(each.clone() for each in cache), meta)


def trust_a_new_slot(op, *arguments):
    meta = [x + 1 if i % 5 == 3 else x for i, x in enumerate(arguments[-1])]
    return KERNELS[op.name](op, *arguments[:-1], meta)


def keep_padding(op, *arguments):
    meta = list(arguments[-1])
    meta[2] = torch.full_like(meta[2], meta[1].shape[1])
    return KERNELS[op.name](op, *arguments[:-1], meta)


def ties_to_last(op, logits, bias):
    return KERNELS["route"](op, logits.flip(1), bias if bias is None else bias.flip(0)).flip(1)


STATIC = Capabilities(buckets=Buckets(decode_sequences=(2,), prefill_tokens=(16,)))


@pytest.mark.parametrize(
    ("op", "kernel", "capabilities", "reason"),
    [
        ("gated_delta", update_in_place, None, "on [1, 1] tokens after [38, 3]"),
        ("ssm_scan", trust_a_new_slot, None, "off by nan on [19, 2] tokens after [0, 0]"),
        ("causal_conv", keep_padding, STATIC, "on [14] tokens after [14]"),
        ("latent_attention", write_to_a_copy, None, "off by nan on [19, 1] tokens after [19, 2]"),
        ("route", ties_to_last, None, "is off by"),
    ],
)
def test_a_faulty_kernel_of_a_newer_op_is_replaced(op, kernel, capabilities, reason):
    output = getattr(cases, op)(None)
    assert reason in load({op: kernel}, output, capabilities, context=40)[0].rejected_kernels[op]


@pytest.mark.parametrize("capabilities", [None, STATIC])
@pytest.mark.parametrize(("context", "sequences"), [(1, 1), (2, 2), (40, 1)])
def test_the_steps_of_a_trial_keep_to_the_limits(context, sequences, capabilities):
    def scan(op, *arguments):
        counts, cached = arguments[-1][2:4]
        assert (cached + counts).max() <= context and counts.count_nonzero() <= sequences
        return KERNELS["ssm_scan"](op, *arguments)

    options = {"context": context, "max_num_seqs": sequences}
    worker, _ = load({"ssm_scan": scan}, cases.ssm_scan(None), capabilities, **options)
    assert not worker.rejected_kernels


def test_experts_are_tried_on_valid_routing_weights():
    def every_weight(op, x, routing, *stacks):
        return KERNELS["routed_experts"](replace(op, chosen=len(op.up)), x, routing, *stacks)

    assert not load({"routed_experts": every_weight}, cases.routed_experts(None))[
        0
    ].rejected_kernels


def test_a_router_is_not_rejected_for_its_rounding():
    """Beside so large a bias, float32 keeps few of a score's digits."""

    def in_float64(op, logits, bias):
        scores = logits.double().sigmoid()
        places = (scores + bias).sort(dim=1, descending=True, stable=True).indices.argsort(1)
        return (scores * (places < op.chosen)).to(logits.dtype)

    bias = Weight.from_array("bias", np.full(64, 1000.0))
    output = route(table(np.zeros((8, 64))), Route("sigmoid", 8, False, bias=bias))
    assert not load({"route": in_float64}, output)[0].rejected_kernels


@dataclass(frozen=True)
class PlusPrevious(Op):
    """A model plugin's op, with a state and positions."""

    name, reads_positions, cache = "plus_previous", True, State(((1, 4),))

    def reference(self, x, positions, cache, meta):
        conv = SimpleNamespace(silu=False)
        return (
            KERNELS["causal_conv"](conv, x, torch.ones(4, 2), None, cache, meta)
            * positions[:, None]
        )


@dataclass(frozen=True)
class Twice(Op):
    name = "twice"

    def decompose(self, x):
        return x + x


def test_a_kernel_for_a_model_plugins_op_is_tried_against_its_reference():
    def forgetful(op, x, positions, cache, meta):
        return op.reference(x, positions, (torch.zeros_like(cache[0]),), meta)

    output = apply(PlusPrevious(), table(np.ones((8, 4))))
    named = Capabilities(ops=OPS | {"plus_previous"})
    assert not load({"plus_previous": PlusPrevious.reference}, output, named)[0].rejected_kernels
    assert load({"plus_previous": forgetful}, output, named)[0].rejected_kernels


def test_a_kernel_for_an_op_without_a_reference_runs_unchecked(caplog):
    output, named = apply(Twice(), table(np.ones((8, 4)))), Capabilities(ops=OPS | {"twice"})
    assert (load({"twice": lambda op, x: 2 * x}, output, named)[1].values(STEP) == 2).all()
    assert caplog.messages == ["The twice kernel runs unchecked, since its op has no reference"]
    with pytest.raises(ValueError, match=r"names twice .* offers no kernel"):
        load({}, output, named)


def test_a_kernel_for_an_unknown_op_is_an_error():
    with pytest.raises(ValueError, match=r"no op 'rop' .* \(did you mean 'rope'\?\)"):
        load({"rop": good})


def test_a_pass_is_cached_and_the_kernel_still_used():
    assert is_tried(good)
    _, harness = load({"rope": good})
    assert not calls
    harness.values(STEP)
    assert calls


@pytest.mark.parametrize("kernel", [rotates_backwards, raises, in_place, widens])
def test_a_repeatable_failure_is_cached_and_still_warns(kernel, caplog):
    assert is_tried(kernel)
    _, harness = load({"rope": kernel})
    harness.values(STEP)
    assert not calls
    first, second = caplog.messages
    folder = disk_cache.cache_folder() / "kernels"
    assert second == f"{first} (cached; delete {folder} to try it again)"


@pytest.mark.parametrize("error", [RuntimeError("out of memory"), MemoryError()])
def test_a_lack_of_memory_is_not_cached(error, monkeypatch):
    def exhausted(*args):
        raise error

    with monkeypatch.context() as patch:
        patch.setitem(globals(), "good", exhausted)
        assert load({"rope": without_grouped_queries}, model(HEADS))[0].rejected_kernels
    assert not load({"rope": without_grouped_queries}, model(HEADS))[0].rejected_kernels


def test_one_models_broken_weights_do_not_reject_a_kernel():
    kernels = {"linear": KERNELS["linear"]}
    assert not load(kernels, model(mean=np.nan))[0].rejected_kernels


@pytest.mark.parametrize(
    "change",
    [
        {"output": model(kv_heads=3)},
        {"dtype": "bfloat16"},
        {"context": 256},
        {"capabilities": Capabilities(description="a newer SDK")},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_cached_result_is_for_one_set_of_shapes_on_one_device(change):
    assert is_tried(good)
    assert is_tried(good, **change)
    assert not is_tried(good)


class Scaled(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, *args):
        return good(*args, scale=self.scale)


BINDINGS = {
    "partial": lambda scale: functools.partial(good, scale=scale),
    "closure": lambda scale: lambda *args: good(*args, scale),
    "keyword default": lambda scale: lambda *args, scale=scale: good(*args, scale),
    "constant": lambda scale: eval(f"lambda *args: good(*args, {scale})"),
    "object": Scaled,
    "method": lambda scale: Scaled(scale).forward,
}


@pytest.mark.parametrize("binding", BINDINGS)
def test_a_cached_result_goes_stale_with_a_value_bound_into_the_kernel(binding):
    first, same, wrong = map(BINDINGS[binding], (1.0, 1.0, 2.0))
    assert is_tried(first)
    assert not is_tried(same)
    assert load({"rope": wrong})[0].rejected_kernels


def test_a_cached_result_goes_stale_when_a_helper_in_the_kernels_file_changes(tmp_path):
    def kernel(scale):
        path, names = tmp_path / "kernels.py", {"good": good}
        path.write_text(f"def scale(): return {scale}\ndef rope(*a): return good(*a, scale())\n")
        exec(compile(path.read_text(), path, "exec"), names)
        return names["rope"]

    assert load({"rope": kernel(2.0)})[0].rejected_kernels
    assert not load({"rope": kernel(1.0)})[0].rejected_kernels
    assert not is_tried(kernel(1.0))


def test_a_cached_result_outlives_its_process():
    assert is_tried(good) and is_tried(Scaled(1.0))
    script = (
        "from tests.executor.test_checked_kernels import *\n"
        "print(is_tried(good), is_tried(Scaled(1.0)), is_tried(raises))"
    )
    result = run_python("-c", script, path=[ROOT])
    assert result.stdout.split() == ["False", "False", "True"], result.stderr


@pytest.mark.parametrize(
    "content", [b"", b"\xff\x00{", b"[]", b'{"passed": "yes"}', b'{"passed": false, "reason": 1}']
)
def test_a_corrupt_entry_is_checked_again_and_repaired(content, caplog):
    assert is_tried(good)
    [entry] = (disk_cache.cache_folder() / "kernels").iterdir()
    entry.write_bytes(content)
    assert is_tried(good)
    assert not is_tried(good)
    assert not caplog.messages


def test_an_unwritable_cache_costs_only_time(caplog):
    disk_cache.cache_folder().write_text("A file where the folder should be, which stops root too.")
    assert is_tried(good) and is_tried(good)
    assert not caplog.messages
    assert load({"rope": rotates_backwards})[0].rejected_kernels
