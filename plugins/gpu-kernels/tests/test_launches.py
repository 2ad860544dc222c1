"""What a layer launches in a short step, counted on the simulated device."""

import contextlib
import itertools
from unittest import mock

import numpy as np
import pytest

from core import LLM, SamplingParams
from core.testing import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

LAYERS = 2
LAYER = ["_project_qkv", "_attend", "_project", "_project", "_project"]
PARAMS = SamplingParams(temperature=0, max_tokens=2, logprobs=0, ignore_eos=True)
ODD = {"hidden_size": 42, "intermediate_size": 75, "num_attention_heads": 3, "head_dim": 22}
ODD |= {"num_key_value_heads": 1, "tie_word_embeddings": True}


@contextlib.contextmanager
def launches(device):
    """The names of Triton's kernels, and of torch's ops but for views and allocations."""
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def running(kernel, *arguments, **options):
        names.append(kernel.__name__)
        return run(kernel, *arguments, **options)

    with device.watch() as names, mock.patch.object(InterpretedFunction, "run", running):
        yield names


def decode(folder, gpu, sequences, device="cuda", **options):
    """The launches of a prefill and a decode, and each request's logprob."""
    options |= {"max_model_len": 16, "max_num_seqs": 17, "max_num_batched_tokens": 34}
    llm = LLM(folder, device=device, enforce_eager=True, skip_tokenizer_init=True, **options)
    with contextlib.closing(llm), launches(gpu) as names:
        outputs = llm.generate([[5, 6 + i] for i in range(sequences)], PARAMS, use_tqdm=False)
    return names, [each.outputs[0].cumulative_logprob for each in outputs]


def layers(names):
    """The launches of each layer in the last step. The last layer's are followed by the head's."""
    starts = [i for i, name in enumerate(names) if name == "_project_qkv"][-LAYERS:]
    assert names[starts[0] - 1] != "_norm"
    return [names[start:stop] for start, stop in itertools.pairwise([*starts, None])]


@pytest.mark.parametrize(
    ("family", "config", "options", "sequences"),
    [
        ("llama", {}, {"dtype": "bfloat16"}, 1),
        ("llama", ODD | {"attention_bias": True, "mlp_bias": True}, {"dtype": "float32"}, 16),
        ("llama", {"intermediate_size": 96}, {"dtype": "float16", "quantization": "int4"}, 2),
        ("phi3", {"partial_rotary_factor": 0.5}, {"dtype": "float32"}, 3),
        ("qwen3", {}, {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}, 3),
    ],
)
def test_a_layer_decodes_in_five_launches(installed, tmp_path, family, config, options, sequences):
    tiny_model(family, tmp_path, num_hidden_layers=LAYERS, **config)
    with installed("cuda") as gpu:
        names, logprobs = decode(tmp_path, gpu, sequences, **options)
        first, last = layers(names)
        assert first == LAYER and last[:6] == [*LAYER, "_project"] and "_norm" not in last
        if options == {"dtype": "float32"}:
            expected = decode(tmp_path, gpu, sequences, "cpu", **options)[1]
            np.testing.assert_allclose(logprobs, expected, atol=1e-3)


def test_no_kernel_is_left_for_a_request_to_compile(installed, tmp_path):
    tiny_model("llama", tmp_path, num_hidden_layers=1)
    options = {"max_model_len": 16, "max_num_seqs": 2, "skip_tokenizer_init": True}
    with installed("cuda") as gpu, launches(gpu) as names:
        with contextlib.closing(LLM(tmp_path, device="cuda", **options)) as llm:
            count = len(names)
            llm.generate([[5, 6]], PARAMS, use_tqdm=False)
        assert "_score" in names[count:] and {*names[count:]} <= {*names[:count]}


def test_a_norm_after_a_product_takes_one_launch_more(installed, tmp_path):
    tiny_model("gemma3_text", tmp_path, num_hidden_layers=LAYERS)
    with installed("cuda") as gpu:
        names, _ = decode(tmp_path, gpu, 1, dtype="bfloat16")
    assert layers(names)[0] == [*LAYER[:2], "mm", "_norm", "_project", "mm", "_norm"]


@pytest.mark.parametrize(
    ("sequences", "invariant", "fuse"), [(17, False, "1"), (1, True, ""), (1, False, "0")]
)
def test_other_steps_keep_their_own_kernels(
    installed, tmp_path, monkeypatch, sequences, invariant, fuse
):
    monkeypatch.setenv("CORE_GPU_FUSE", fuse)
    tiny_model("llama", tmp_path, num_hidden_layers=1)
    with installed("cuda") as gpu:
        names, _ = decode(tmp_path, gpu, sequences, batch_invariant=invariant)
    assert "_activation" in names and not {*names} & {"_project", "_project_qkv"}
