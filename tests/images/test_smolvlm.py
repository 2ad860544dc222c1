"""SmolVLM-256M in float32 gives the greedy tokens of transformers."""

import gc
from types import SimpleNamespace

import pytest
import torch

from core import LLM, SamplingParams
from tests.frozen.test_frozen import installed  # noqa: F401
from tests.images.processors import data_url
from tests.server.running import Server

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
OPTIONS = {"do_image_splitting": False}
ENGINE = {"dtype": "float32", "max_model_len": 256, "mm_processor_kwargs": OPTIONS}
QUESTION = {"type": "text", "text": "What is in this picture?"}
GREEDY = SamplingParams(temperature=0, max_tokens=6)


def drawings():
    """They have one size, so their prompts have the same tokens."""
    from PIL import Image, ImageDraw

    images = [Image.new("RGB", (320, 240), colour) for colour in ("white", "black")]
    ImageDraw.Draw(images[0]).ellipse((90, 50, 230, 190), "red")
    ImageDraw.Draw(images[1]).text((40, 70), "STOP", "white", font_size=90)
    return images


def asking(part):
    return [{"role": "user", "content": [part, QUESTION]}]


@pytest.fixture(scope="module")
def cases():
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    text = processor.apply_chat_template(asking({"type": "image"}), add_generation_prompt=True)
    cases = []
    for image in drawings():
        inputs = processor(text=text, images=[image], return_tensors="pt", **OPTIONS)
        whole = model.generate(**inputs, max_new_tokens=GREEDY.max_tokens, do_sample=False)[0]
        prompt, new = whole.tensor_split([inputs["input_ids"].shape[1]])
        tokens = prompt.tolist(), new.tolist()
        cases.append(SimpleNamespace(text=text, image=image, tokens=tokens))
    assert len({tuple(case.tokens[1]) for case in cases}) == len(cases)
    del model
    gc.collect()
    return cases


def tokens_of(result):
    return result.prompt_token_ids, list(result.outputs[0].token_ids)


def test_offline_and_only_the_same_picture_hits_the_cache(cases):
    llm = LLM(MODEL, device="cpu", **ENGINE)
    for case in cases:
        (first,) = llm.generate(
            {"prompt": case.text, "multi_modal_data": {"image": case.image}}, GREEDY
        )
        assert (tokens_of(first), first.num_cached_tokens) == (case.tokens, 0)
    chats = [asking({"type": "image_pil", "image_pil": case.image.copy()}) for case in cases]
    for case, again in zip(cases, llm.chat(chats, GREEDY), strict=True):
        assert tokens_of(again) == case.tokens and again.num_cached_tokens >= 64


def test_through_the_openai_client(cases):
    with Server(MODEL, "--device=cpu", "--dtype=float32", "--max-model-len=256") as server:
        reply = server.client.chat.completions.create(
            model=MODEL,
            messages=asking({"type": "image_url", "image_url": {"url": data_url(cases[0].image)}}),
            max_tokens=GREEDY.max_tokens,
            temperature=0,
            extra_body={"return_token_ids": True, "mm_processor_kwargs": OPTIONS},
        )
    assert (reply.prompt_token_ids, reply.choices[0].token_ids) == cases[0].tokens


@pytest.mark.usefixtures("installed")
def test_on_the_frozen_plugin(cases):
    llm = LLM(MODEL, device="frozen", **ENGINE)
    (result,) = llm.chat(asking({"type": "image", "image": cases[1].image}), GREEDY)
    assert tokens_of(result) == cases[1].tokens
