"""Options are resolved against capabilities before anything is loaded."""

from dataclasses import dataclass, replace
from unittest.mock import Mock

import numpy as np
import pytest

from core.graph.functions import activate, attention
from core.plugin import OPS, Attention, Buckets, Capabilities, Footprint, Memory, Op, Worker
from core.testing import Harness, table

BUCKETS = Buckets(
    prefill_tokens=(32, 64), prefill_context=(200,), decode_sequences=(4,), decode_context=(100,)
)
SHORT_BY_DEFAULT = Buckets(default_max_model_len=40)


@pytest.fixture
def worker():
    worker = Mock(Worker)
    worker.memory.return_value = Memory(total=1 << 30, free=1 << 30)
    worker.load.return_value = Footprint(fixed=0, per_block=1)
    return worker


def resolve_settings(worker, capabilities, context=96, **options):
    """For a float32 model with heads of size 8."""
    x = activate(table(np.zeros((4, 16))), "gelu")
    output = attention(x, x, x, Attention(2, 2, 8, 1.0))
    worker.capabilities.return_value = Capabilities(**capabilities)
    context = options.get("max_model_len", context)
    return Harness(worker, output, context=context, blocks=512, device="npu", **options).settings


@pytest.mark.parametrize(
    ("capabilities", "options", "field", "value", "warning"),
    [
        ({"dtypes": ("bfloat16",)}, {}, "dtype", "bfloat16", "cannot run float32; using bfloat16"),
        ({"block_sizes": (32, 128)}, {"block_size": 40}, "block_size", 32, "=40; using 32"),
        ({"block_sizes": (8, 24)}, {"block_size": 16}, "block_size", 24, "=16; using 24"),
        ({"buckets": BUCKETS}, {"max_num_seqs": 9}, "max_num_seqs", 4, "max_num_seqs=9 is beyond"),
        (
            {"buckets": BUCKETS},
            {"max_num_batched_tokens": 65},
            *("max_num_batched_tokens", 64, "largest bucket; using 64"),
        ),
        ({"buckets": BUCKETS}, {"context": 256}, "max_model_len", 100, "max_model_len to 100"),
        ({"buckets": SHORT_BY_DEFAULT}, {}, "max_model_len", 40, "set it to go up to 96"),
        (
            {},
            {"max_num_seqs": 9, "max_num_batched_tokens": 5},
            *("max_num_seqs", 5, "limits max_num_seqs to 5"),
        ),
    ],
)
def test_each_adaptation_warns_once(worker, caplog, capabilities, options, field, value, warning):
    warned_before_loading = []

    def load(graph, settings):
        warned_before_loading.extend(caplog.messages)
        return Footprint(fixed=0, per_block=1)

    worker.load.side_effect = load
    assert getattr(resolve_settings(worker, capabilities, **options), field) == value
    [message] = warned_before_loading
    assert warning in message


@pytest.mark.parametrize(
    ("capabilities", "options", "cause", "remedy"),
    [
        ({}, {"dtype": "float16"}, "cannot run dtype='float16'", "one of float32, bfloat16"),
        ({"ops": OPS - {"gelu"}}, {}, "needs gelu", "needs only add, all_gather"),
        ({"head_sizes": (64, 128)}, {}, "heads of size 8", "only [64, 128]"),
        ({"buckets": BUCKETS}, {"max_model_len": 256}, "max_model_len=256", "to 100 or less"),
        ({"buckets": Buckets(decode_context=(0, 128))}, {}, "[0, 128]", "1 or more"),
    ],
)
def test_each_error_names_what_would_work(worker, capabilities, options, cause, remedy):
    with pytest.raises(ValueError, match="npu plugin") as raised:
        resolve_settings(worker, capabilities, **options)
    assert cause in str(raised.value) and remedy in str(raised.value)
    worker.load.assert_not_called()
    worker.close.assert_called_once()


@dataclass(frozen=True)
class Later(Op):
    name = "later"


def test_an_op_of_a_later_release_reaches_only_a_worker_that_names_it(worker):
    x = table(np.zeros((4, 16)))
    output = replace(x, op=Later(), inputs=(x,))
    for old in Capabilities(), Capabilities(ops=OPS - {"transformers"}):
        worker.capabilities.return_value = old
        with pytest.raises(ValueError, match="needs later"):
            Harness(worker, output)
    worker.capabilities.return_value = Capabilities(ops=OPS | {"later"})
    Harness(worker, output).close()
    worker.load.assert_called_once()


def test_defaults_come_from_the_plugin_and_bend_without_a_warning(worker, caplog):
    settings = resolve_settings(worker, {"buckets": BUCKETS, "block_sizes": (32, 128)})
    assert (settings.max_num_seqs, settings.max_num_batched_tokens) == (4, 64)
    assert (settings.block_size, settings.dtype) == (32, "float32")
    assert not caplog.messages


def test_supported_options_are_kept(worker, caplog):
    options = {
        "dtype": "bfloat16",
        "block_size": 128,
        "max_model_len": 100,
        "max_num_seqs": 3,
        "max_num_batched_tokens": 50,
        "enforce_eager": True,
    }
    capabilities = {"buckets": BUCKETS, "block_sizes": (32, 128), "head_sizes": (8,)}
    settings = resolve_settings(worker, capabilities, **options)
    assert {name: getattr(settings, name) for name in options} == options
    assert not caplog.messages


@pytest.mark.parametrize(
    ("options", "context"), [({"max_model_len": 80}, 80), ({"context": 30}, 30)]
)
def test_the_default_context_overrides_neither_max_model_len_nor_a_short_model(
    worker, caplog, options, context
):
    assert (
        resolve_settings(worker, {"buckets": SHORT_BY_DEFAULT}, **options).max_model_len == context
    )
    assert not caplog.messages
