"""Each planted fault fails the verification, which names its layer, op, position and phase."""

import pytest

from tests.support import SMOLLM

SHORT, BATCH, SAMPLING = ("-k", "short"), ("-k", "mixed"), ("-k", "sampling")
LONG = ("-k", "long decode", "--context", "280")


def fault(parts, flags, said="", slow=False, **named):
    marks = [pytest.mark.slow] if slow else []
    return pytest.param(parts, flags, said, named, id=next(iter(parts.values())), marks=marks)


FAULTS = [
    fault({"worker": "RopePositionsInBfloat16"}, LONG, op="rope", layer=0, position=257),
    fault({"attention": "SeesLast150"}, LONG, op="attention", position=150, phase="prefill"),
    fault({"attention": "SlotsIn16Bits"}, ("-k", "far"), op="attention", layer=0),
    fault({"worker": "GivesNan"}, SHORT, "NaN", op="silu", layer=0),
    fault({"worker": "OffersWrongSilu"}, ("-k", "prefix"), "ran in its place", op="silu"),
    fault({"worker": "IgnoresTopP"}, SAMPLING, "top_p=0.5", op="sampler"),
    fault({"worker": "DoesNotLoad"}, (), "the compiler crashed", op=None),
    fault({"generator": "SeedIn32Bits"}, SAMPLING, "a seed of 64 bits", slow=True, op="sampler"),
    fault({"worker": "SwapsFusedGate"}, SHORT, slow=True, op="multiply", fused_with=["silu"]),
    fault({"worker": "WrongThirdNorm"}, SHORT, slow=True, op="rms_norm", layer=1, confirmed=False),
    fault({"worker": "FalselyInvariant"}, BATCH, "other bits", slow=True, op="linear", layer=0),
    fault(
        {"attention": "DecodesWithWrongScale"},
        SHORT,
        "only in decode",
        slow=True,
        op="attention",
        position=100,
    ),
    fault(
        {"worker": "WrongEpsilonInLayerOne"},
        (*BATCH, "--dtype", "bfloat16"),
        "epsilon",
        slow=True,
        op="rms_norm",
        weight="model.layers.1.post_attention_layernorm.weight",
    ),
]


@pytest.mark.parametrize(("parts", "flags", "said", "named"), FAULTS)
def test_a_fault_is_named(verify, tiny_folder, parts, flags, said, named):
    report = verify(tiny_folder, *flags, **parts)
    [finding] = report["findings"]
    assert not report["passed"]
    assert said in finding["message"]
    assert {key: finding[key] for key in named} == named


@pytest.mark.slow
def test_smollm2_is_right_until_a_fault_beyond_2048_tokens(verify):
    flags = "-k", "short", "-k", "long decode", "--context", "2400"
    attention = "core_plugin_cpu.attention:PagedAttention"
    report = verify(SMOLLM, *flags, worker="NativeSeesLast2048", attention=attention)
    assert (report["model"]["name"], report["judge"]["name"]) == (SMOLLM, "transformers")
    assert [case["outcome"] for case in report["cases"][:2]] == ["pass", "fail"]
    [finding] = report["findings"]
    assert finding["op"] == "attention" and finding["confirmed"]
    assert finding["position"] >= 2048
