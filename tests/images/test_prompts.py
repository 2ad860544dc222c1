"""A prompt with images becomes the tokens and pixels that transformers' processor gives."""

import functools
import gc
import json
import pickle
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest

from core import SamplingParams
from core.config import EngineConfig
from core.engine.input_processor import InputProcessor
from core.entrypoints.chat.offline import OfflineChat
from core.loader.images import files, limits
from core.loader.images import processor as module
from core.loader.images.pixels import Resized
from core.loader.model_info import load_model_info
from tests.images.processors import (
    FAMILIES,
    PLACEHOLDERS,
    data_url,
    hf_processor,
    picture,
    save_processor,
    saved,
)
from tests.images.towers import IMAGE, tiny_tower_model

pytestmark = pytest.mark.slow
every_family = pytest.mark.parametrize("family", FAMILIES)

PAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
TILED = [{"size": {"longest_edge": 61}}, {"do_image_splitting": False}, {"do_resize": False}]
EXACT = {"size": {"height": 30, "width": 61}}
QWEN = [
    {"max_pixels": 700},
    {"min_pixels": 1400},
    {"size": {"shortest_edge": 64, "longest_edge": 4000}},
]
OPTIONS = {
    "idefics3": [*TILED, EXACT],
    "smolvlm": TILED,
    "gemma3": [PAN, PAN | {"pan_and_scan_max_num_crops": 2}],
    "mistral3": [{"size": {"longest_edge": 70}}, EXACT],
}


class Model:
    def __init__(self, folder, family, **options):
        config = EngineConfig(model=folder, **options)
        self.folder, self.family, self.image = folder, family, PLACEHOLDERS[family]
        self.processor = InputProcessor(load_model_info(config), config, 512, 512)

    @functools.cached_property
    def oracle(self):
        return hf_processor(self.family, self.folder)

    def expected(self, text, images, **options):
        return list(map(int, self.oracle(text=text, images=images, **options)["input_ids"][0]))

    def admit(self, prompt, images, options=None, **params):
        key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
        prompt = {
            key: prompt,
            "multi_modal_data": {"image": images},
            "mm_processor_kwargs": options,
        }
        return self.processor.admit([prompt], [SamplingParams(**params)])[0]

    def chat(self, messages, template=None, **options):
        chat = OfflineChat(self.processor, "m", None, None, None)
        return chat.admit(chat.inputs(messages, template, options), [SamplingParams()], None)[0][0]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def folder_of(family):
        folder = tmp_path_factory.mktemp(family)
        tiny_tower_model(family, folder)
        save_processor(family, folder)
        return folder

    return lambda family, **options: Model(folder_of(family), family, **options)


@pytest.fixture
def resizes(monkeypatch):
    """The sizes of the images that have gone through transformers' processor."""
    sizes, resize = [], module.resize
    monkeypatch.setattr(module, "resize", lambda i, *rest: sizes.append(i.size) or resize(i, *rest))
    return sizes


@every_family
@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
def test_tokens_and_pixels_are_those_of_transformers(model_of, family):
    model, rng = model_of(family), random.Random(0)
    for options in [{}, *OPTIONS.get(family, QWEN)]:
        for size in [
            (3, 3),
            (24, 24),
            *((rng.randint(4, 90), rng.randint(4, 90)) for _ in range(12)),
        ]:
            image, text = picture(*size), f"the {model.image}\nHe"
            expected = model.oracle(text=text, images=[image], return_tensors="np", **options)
            request = model.admit(text, image, options)
            assert request.prompt_tokens == expected["input_ids"][0].tolist(), (size, options)
            (found,) = request.images
            assert (
                found.positions.tolist() == np.flatnonzero(expected["input_ids"] == IMAGE).tolist()
            )
            for name in expected.keys() - {"input_ids", "attention_mask", "pixel_attention_mask"}:
                if "type_ids" not in name:
                    assert np.array_equal(found.pixels()[name], expected[name]), (size, name)
            if "image_grid_thw" in expected:
                assert found.grid == tuple(expected["image_grid_thw"][0, 1:])


@every_family
def test_token_ids_give_what_their_text_does(model_of, family):
    model, images = model_of(family), [picture(50, 20), picture(20, 45, 1), picture(30, 30, 2)]
    options = PAN if family == "gemma3" else {}
    for text in "{0}{0}{0}", "a\n{0}\n{0}\n\nb {0}", "the{0} {0}\n\n{0}\n":
        text = text.format(model.image)
        expected = model.expected(text, images, **options)
        ids = model.oracle.tokenizer.encode(text)
        for prompt in text, ids, expected:
            request = model.admit(prompt, images, options)
            assert request.prompt_tokens == expected
            places = np.concatenate([each.positions for each in request.images]).tolist()
            assert places == [at for at, token in enumerate(expected) if token == IMAGE]


@every_family
def test_a_chat_uses_the_template_of_the_processor(model_of, family):
    model, images = model_of(family), [picture(50, 20), picture(20, 45, 1)]

    def messages(first, second):
        return [
            {"role": "user", "content": [first, {"type": "text", "text": "Who?"}]},
            {"role": "assistant", "content": "Me."},
            {"role": "user", "content": [{"type": "text", "text": "And"}, second]},
        ]

    theirs = messages(*({"type": "image", "image": each} for each in images))
    expected = model.oracle.apply_chat_template(theirs, add_generation_prompt=True, tokenize=True)
    for part in (
        lambda image: {"type": "image", "image": image},
        lambda image: {"type": "image", "url": data_url(image)},
        lambda image: {"type": "image_pil", "image_pil": image},
        lambda image: {"type": "image_url", "image_url": {"url": data_url(image), "detail": "low"}},
        lambda image: {"image_url": data_url(image)},
    ):
        assert model.chat(messages(*map(part, images))).prompt_tokens == list(expected[0])


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3", "mistral3"])
def test_text_that_spells_an_image_stays_text(model_of, family):
    model, image = model_of(family), {"type": "image", "image": picture(30, 20)}
    tokenizer = model.oracle.tokenizer
    spelt = model.image + tokenizer.decode([IMAGE]) * 2
    call = {"function": {"name": "f", "arguments": json.dumps({spelt: spelt})}}
    messages = [
        {"role": "assistant", "content": spelt, "tool_calls": [call]},
        {"role": "user", "content": [spelt, "|", image, "|", spelt]},
    ]
    request, alone = model.chat(messages), model.chat([{"role": "user", "content": [image]}])
    (found,), tokens = request.images, request.prompt_tokens
    assert tokens.count(IMAGE) == len(found.positions) == alone.prompt_tokens.count(IMAGE)
    before, after = tokens[: found.positions[0]], tokens[found.positions[-1] + 1 :]
    assert [tokenizer.decode(each).count(spelt) for each in (before, after)] == [4, 1]
    assert request.prompt.count(spelt) == 5


def test_the_tokenizer_names_the_tokens_around_an_image(model_of, tmp_path):
    folder = shutil.copytree(model_of("gemma3").folder, tmp_path / "m")
    for path in folder.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("_of_image>", "_of_photo>"))
    model, case = Model(folder, "gemma3"), ("a<start_of_photo>b", [picture(9, 9)])
    assert model.admit(*case).prompt_tokens == model.expected(*case)


def test_a_template_for_strings_gets_the_placeholder_and_none_may_drop_an_image(model_of):
    model, image = model_of("qwen2_5_vl"), {"type": "image", "image": picture(30, 20)}
    messages = [{"role": "user", "content": [image, "Hi"]}]
    plain = "{{ '> ' + messages[0].content }}"
    assert model.chat(messages, plain).prompt == f"> {model.image}\nHi"
    only_text = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    with pytest.raises(ValueError, match=r"0 times for 1 image|leaves out"):
        model.chat(messages, only_text)
    ends = [{"role": "user", "content": ["Hi", image]}]
    request = model.chat(ends, add_generation_prompt=False, continue_final_message=True)
    assert request.prompt.endswith(f"Hi{model.image}")


def test_placeholders_must_match_the_images_and_survive_truncation(model_of):
    model, image = model_of("idefics3"), picture(50, 20)
    whole = model.admit("abc<image>def", image).prompt_tokens
    scattered = [IMAGE] * whole.count(IMAGE)
    for prompt, count in ("a", 1), ("<image>" * 2, 1), ("<image>", 2), ([5], 1), (scattered, 1):
        with pytest.raises(ValueError, match=f"placeholder <image> for {count} image"):
            model.admit(prompt, [image] * count)
    with pytest.raises(ValueError, match="write <start_of_image> for an image"):
        model_of("gemma3").admit("<start_of_image><image_soft_token>", image)
    for prompt in "abc<image>def", whole:
        cut = functools.partial(model.admit, prompt, image)
        assert cut(truncate_prompt_tokens=len(whole) - 2).prompt_tokens == whole[2:]
        for keep, side in (2, "left"), (20, "left"), (20, "right"):
            with pytest.raises(ValueError, match="would cut into an image"):
                cut(truncate_prompt_tokens=keep, truncation_side=side)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("qwen3_vl", {"max_pixel": 9}, "did you mean 'max_pixels'"),
        ("qwen3_vl", {"patch_size": 1}, "cannot set 'patch_size'"),
        ("qwen3_vl", {"min_pixels": 10**7}, "beyond the limit"),
        ("qwen3_vl", {"min_pixels": 10**30}, "less than or equal"),
        ("qwen3_vl", {"max_pixels": 0}, "greater than or equal"),
        ("qwen3_vl", {"size": {"height": 10**5}}, "height"),
        ("qwen3_vl", {"size": 5}, "size=5"),
        ("qwen3_vl", {"do_resize": False}, "multiples of 8"),
        ("idefics3", {"size": {"longest_edge": 4096}}, "maximum context length is 512"),
        ("idefics3", {"max_image_size": {"longest_edge": 1}}, "cannot set"),
        ("idefics3", {"image_seq_len": 1}, "cannot set"),
        ("gemma3", {"size": {"height": 8000, "width": 8000}}, "cannot set"),
        ("gemma3", {"do_pan_and_scan": "maybe"}, "boolean"),
        ("mistral3", {"size": {"longest_edge": 1}}, "too narrow"),
        ("mistral3", ["size"], "must be a dict"),
    ],
)
def test_wrong_options_are_refused_before_any_work(model_of, resizes, family, options, reason):
    model = model_of(family)
    with pytest.raises(ValueError, match=reason):
        model.admit(model.image, picture(30, 20), options)
    assert resizes == []


def test_the_options_of_the_engine_are_defaults_and_are_checked_at_the_start(model_of):
    model = model_of("qwen2_5_vl", mm_processor_kwargs={"max_pixels": 300, "fps": 1})
    given = None, {"images_kwargs": {"max_pixels": 1100}, "patch_size": 4}
    grids = [model.admit(model.image, picture(64, 64), each).images[0].grid for each in given]
    assert grids == [(4, 4), (8, 8)]
    with pytest.raises(ValueError, match="cannot set 'crops'"):
        model_of("qwen2_5_vl", mm_processor_kwargs={"crops": 2})


def test_the_count_and_the_pixels_of_a_prompt_have_limits(model_of, resizes, monkeypatch):
    model = model_of("mistral3", limit_mm_per_prompt={"image": 2})
    with pytest.raises(ValueError, match="At most 2 image"):
        model.admit("[IMG]" * 3, [b"never read"] * 3)
    monkeypatch.setattr(limits, "MAX_PROMPT_PIXELS", 1000)
    with pytest.raises(ValueError, match="1,200 pixels, over the limit"):
        model.admit("[IMG]" * 2, [picture(30, 20), saved(picture(30, 20))])
    assert resizes == []


def test_the_digest_covers_all_that_changes_the_pixels(model_of):
    model, image = model_of("qwen3_vl"), picture(40, 40)
    dot, palette = image.copy(), image.quantize()
    dot.putpixel((39, 39), (1, 2, 3))
    recoloured = palette.copy()
    recoloured.putpalette(palette.getpalette()[::-1])
    turned = image.copy()
    turned.getexif()[0x0112] = 3
    cases = [(each, None) for each in (image, dot, palette, recoloured, turned)]
    cases += [(image, {"max_pixels": 300}), (saved(dot), None), (saved(turned), None)]
    digests = [model.admit(model.image, *case).images[0].digest for case in cases]
    assert len(set(digests)) == len(cases)
    assert model.admit(model.image, np.array(image)).images[0].digest == digests[0]


def test_a_repeated_image_is_resized_once_while_the_cache_has_room(model_of, resizes):
    model = model_of("gemma3", mm_processor_cache_gb=2 * 2.5 * (24 * 24 * 3 + 3072) / 2**30)
    for width in 10, 11, 10, 12, 10, 11:
        model.admit(model.image, picture(width, 9)).images[0].pixels()
    assert [width for width, _ in resizes] == [10, 11, 12, 11]


def test_a_large_call_holds_few_pixels_and_a_changed_image_poisons_nothing(model_of, monkeypatch):
    model, images = (
        model_of("gemma3", mm_processor_cache_gb=0),
        [picture(9, 9, n) for n in range(40)],
    )
    monkeypatch.setattr(module, "EARLY_BYTES", 3 * 24 * 24 * 3)
    expected = [model.oracle.image_processor(each)["pixel_values"] for each in images]

    def held():
        return sum(type(each) is Resized for each in gc.get_objects())

    gc.collect()
    before = held()
    prompts = [{"prompt": model.image, "multi_modal_data": {"image": each}} for each in images]
    found = [r.images[0] for r in model.processor.admit(prompts, [SamplingParams()] * 40)]
    for changed in images[0], images[39]:
        changed.paste((0, 0, 0), (0, 0, 5, 5))
    for image, values in zip(found[:39], expected, strict=False):
        assert np.array_equal(image.pixels()["pixel_values"], values)
    assert held() - before == 3
    with pytest.raises(ValueError, match="changed while its request waited"):
        found[39].pixels()
    data = pickle.dumps(found[38].pixels)
    assert len(data) < 24 * 24 * 3 + 3072 + 1000 and b"PIL" not in data
    assert np.array_equal(pickle.loads(data)()["pixel_values"], expected[38])
    with pytest.raises(ValueError, match="Prompt 39: Image 1 cannot be used: it cannot be decoded"):
        prompts[39]["multi_modal_data"]["image"] = saved(images[0])[:-40]
        model.processor.admit(prompts, [SamplingParams()] * 40)


def test_for_another_process_every_image_is_resized_at_once(model_of, resizes, monkeypatch):
    model = model_of("gemma3")
    model.processor.prepare_to_send()
    monkeypatch.setattr(module, "EARLY_BYTES", 0)
    monkeypatch.setattr(limits, "MAX_SENT_BYTES", 24 * 24 * 3)
    model.admit(model.image, picture(9, 9))
    assert resizes == [(9, 9)]
    with pytest.raises(ValueError, match="resized images are over the limit"):
        model.admit(model.image * 2, [picture(9, 9), picture(8, 8)])


def test_what_is_missing_is_named_and_text_still_works(model_of, tmp_path, monkeypatch):
    def refusal(folder):
        model = Model(folder, "gemma3")
        assert model.admit("a", None).prompt_tokens
        with pytest.raises(ValueError) as raised:
            model.chat([{"role": "user", "content": [{"type": "image", "image": b""}]}])
        return str(raised.value)

    folder = model_of("gemma3").folder
    bare = shutil.copytree(folder, tmp_path / "m", ignore=shutil.ignore_patterns("prepro*"))
    assert "preprocessor_config.json" in refusal(bare)
    monkeypatch.setattr(files, "transformers_version", lambda: "4.9.1")
    assert "transformers 4.57 or later, not 4.9.1" in refusal(folder)
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert "Images need Pillow; run: pip install 'Pillow>=10.1' " in refusal(folder)


def test_a_start_imports_neither_pillow_nor_transformers(model_of):
    script = """if True:
        import sys
        from core.config import EngineConfig
        from core.engine.input_processor import InputProcessor
        from core.loader.model_info import load_model_info
        config = EngineConfig(model=sys.argv[1])
        assert not InputProcessor(load_model_info(config), config, 9, 9).images_refusal
        assert not {"PIL", "transformers", "aiohttp"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script, model_of("idefics3").folder], check=True)
