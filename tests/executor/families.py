"""The families that need the newer ops, for the tests of each torch plugin."""

import contextlib
import os

import numpy as np

from core import LLM, SamplingParams
from core.testing import tiny_model
from tests.models.oracle import TOLERANCE, logprobs_of

FAMILIES = (
    "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "gpt_oss", "gemma4_text", "llama4_text",
    "deepseek_v2", "deepseek_v3", "glm4_moe", "lfm2", "granitemoehybrid", "nemotron_h",
)  # fmt: skip
LIMITS = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 16, "block_size": 16}


def selected(*usual):
    """The families for a slow stand-in: all of them if TEST_FAMILIES is `all`."""
    wanted = os.environ.get("TEST_FAMILIES", "")
    assert wanted in ("", "all"), f"TEST_FAMILIES is {wanted!r}; set it to all, or unset it"
    return FAMILIES if wanted else usual


def check_family(family, folder, device, decoded=3, **options):
    """Checks the top logprobs of a chunked prompt, a batch and a prefix hit against transformers.

    The long prompt leaves its first block behind every window.
    """
    model = tiny_model(family, folder)
    prompt = np.random.default_rng(0).integers(3, 333, 35).tolist()
    params = SamplingParams(temperature=0, max_tokens=decoded, ignore_eos=True, logprobs=5)
    given = {"device": device, "dtype": "float32", "skip_tokenizer_init": True, **LIMITS, **options}
    with contextlib.closing(LLM(folder, **given)) as llm:
        outputs = llm.generate([prompt, [9, 4, 7]], params, use_tqdm=False)
        history = [*prompt, *outputs[0].outputs[0].token_ids]
        outputs += llm.generate([history], params, use_tqdm=False)  # As a chat's next turn.
        assert llm._engine.runner.compilations == 0
    assert outputs[2].num_cached_tokens >= 16  # A recurrent model resumes where a chunk has ended.

    for output in outputs:
        [choice] = output.outputs
        expected = logprobs_of(model, [*output.prompt_token_ids, *choice.token_ids[:-1]], -decoded)
        assert list(choice.token_ids) == expected.argmax(-1).tolist()
        for found, row in zip(choice.logprobs, expected, strict=True):
            logprobs = [each.logprob for each in found.values()]
            np.testing.assert_allclose(logprobs, row[list(found)], rtol=0, atol=TOLERANCE)
