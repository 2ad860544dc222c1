"""Each family through `LLM.generate` against transformers, however its prompts are scheduled."""

import functools
from contextlib import closing

import numpy as np
import pytest
import torch

from core import LLM, SamplingParams
from core.config import NO_SPECULATION
from core.engine.scheduler import Scheduler
from core.models import TOWERS
from tests.frozen.test_frozen import installed  # noqa: F401
from tests.images import processors
from tests.images.processors import PLACEHOLDERS, hf_processor, picture, save_processor
from tests.images.towers import CONFIGS, logits_with_images, tiny_tower_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_torch_thread")]

NEW_TOKENS = 20
LIMITS = {
    "max_model_len": 256, "block_size": 16, "max_num_batched_tokens": 11, "max_num_seqs": 4,
    "speculative_config": NO_SPECULATION,
}  # fmt: skip


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        model = tiny_tower_model(family, folder)
        save_processor(family, folder)
        return folder, model, hf_processor(family, folder)

    return save


def prompts_of(family, question="Which?"):
    """Two images of different sizes, text alone, and another image of the first one's size."""
    mark = PLACEHOLDERS[family]
    return [
        (f"See {mark} and {mark}. {question}", [picture(56, 24), picture(24, 40, seed=1)]),
        ("No picture is needed to answer this.", []),
        (f"See {mark}{question}", [picture(56, 24, seed=2)]),
    ]


def assert_agrees(llm, model, processor, prompts, **params):
    """One pass over prompt and output proves that transformers would choose each token too."""
    requests = [
        {"prompt": text} | ({"multi_modal_data": {"image": images}} if images else {})
        for text, images in prompts
    ]
    params |= {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": 5}
    banned = dict.fromkeys(range(300, 333), -100)  # transformers would want an image for them.
    results = llm.generate(requests, SamplingParams(**params, logit_bias=banned), use_tqdm=False)
    for (text, images), result in zip(prompts, results, strict=True):
        prompt, output = result.prompt_token_ids, result.outputs[0]
        assert prompt == list(processor(text=text, images=images or None)["input_ids"][0])
        pixels = [processor(text=_mark(model), images=[each]) for each in images]
        pixels = [{key: np.asarray(each[key]) for key in each} for each in pixels]
        logits = logits_with_images(model, prompt + output.token_ids[:-1], pixels)
        expected = torch.as_tensor(logits).log_softmax(-1).numpy()
        assert output.token_ids == expected[-NEW_TOKENS:, :300].argmax(-1).tolist()
        positions = (result.prompt_logprobs or [None])[1:] + output.logprobs
        for entries, row in zip(positions, expected[-len(positions) :], strict=True):
            ours = [entry.logprob for entry in entries.values()]
            np.testing.assert_allclose(ours, row[list(entries)], atol=1e-3, rtol=0)
    return results


def _mark(model):
    return PLACEHOLDERS[model.config.model_type]


@pytest.mark.parametrize("family", TOWERS)
@pytest.mark.parametrize("device", ["cpu", "frozen"])
def test_in_chunks_in_a_mixed_batch_and_after_a_prefix_hit(family, device, saved, installed):  # noqa: F811
    folder, *judge = saved(family)
    with closing(LLM(folder, device=device, **LIMITS)) as llm:
        first, *_ = assert_agrees(llm, *judge, prompts_of(family), prompt_logprobs=2)
        (again,) = assert_agrees(llm, *judge, prompts_of(family, "And now?")[:1])
    if "qwen3_5" not in family:  # A recurrent state is kept only at some positions.
        assert again.num_cached_tokens > len(first.prompt_token_ids) - 32


@pytest.mark.parametrize(
    ("family", "outer", "tower", "inner", "joined"),
    [
        # Its last row and column of patches are in no group, and a run exceeds the step.
        (
            "gemma3",
            {"mm_tokens_per_image": 16},
            {"image_size": 18, "patch_size": 2},
            {"size": {"height": 18, "width": 18}},
            {"image_seq_length": 16},
        ),
        ("smolvlm", {"scale_factor": 6}, {}, {}, {"image_seq_len": 1}),
        ("mistral3", {"spatial_merge_size": 3}, {}, {}, {"spatial_merge_size": 3}),
        (
            "qwen3_vl",
            {},
            {"spatial_merge_size": 3, "temporal_patch_size": 1, "patch_size": 3},
            {"merge_size": 3, "temporal_patch_size": 1, "patch_size": 3},
            {},
        ),
    ],
)
def test_odd_sizes_with_only_the_files_of_the_image_processor(
    family, outer, tower, inner, joined, tmp_path, monkeypatch, caplog
):
    *names, own, others = processors.SPECS[family]
    monkeypatch.setitem(processors.SPECS, family, (*names, own | inner, others | joined))
    tower = CONFIGS[family]["vision_config"] | tower
    model = tiny_tower_model(family, tmp_path, **outer, vision_config=tower)
    save_processor(family, tmp_path)
    processor = hf_processor(family, tmp_path)
    (tmp_path / "processor_config.json").unlink()
    processor.image_processor.save_pretrained(tmp_path)
    limits = LIMITS | {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
    with closing(LLM(tmp_path, device="cpu", **limits)) as llm:
        assert_agrees(llm, model, processor, prompts_of(family))
    assert ("max_num_batched_tokens is 20 instead of 11" in caplog.text) == (family == "gemma3")


@pytest.mark.parametrize("family", processors.FAMILIES)
def test_after_preemption(family, saved, monkeypatch):
    folder, model, processor = saved(family)
    preempted, preempt = [], Scheduler._preempt_last
    monkeypatch.setattr(Scheduler, "_preempt_last", lambda s: preempted.append(1) or preempt(s))
    text, images = prompts_of(family)[2]
    length = len(processor(text=text, images=images)["input_ids"][0])
    limits = LIMITS | {"block_size": 4, "enable_prefix_caching": False}
    limits |= {"max_model_len": length + NEW_TOKENS, "num_gpu_blocks_override": length // 2 + 6}
    with closing(LLM(folder, device="cpu", **limits)) as llm:
        assert_agrees(llm, model, processor, [(text, [picture(56, 24, seed)]) for seed in range(3)])
    assert preempted


@pytest.mark.parametrize(
    ("family", "split"),
    [
        ("qwen3_vl", {"tensor_parallel_size": 2}),
        ("qwen3_vl", {"pipeline_parallel_size": 2}),
        ("gemma3", {"tensor_parallel_size": 2}),
    ],
)
def test_on_several_ranks(family, split, saved):
    folder, *judge = saved(family)
    with closing(LLM(folder, device="cpu", **LIMITS | split)) as llm:
        assert_agrees(llm, *judge, prompts_of(family), prompt_logprobs=2)
