"""Small tokenizers and processors for the models of `towers.py`, and transformers' use of them."""

import base64
import importlib
import io
import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np

FAMILIES = "idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "mistral3"
MERGES = [("Ċ", "Ċ"), ("ĊĊ", "Ċ"), ("ĊĊ", "ĊĊ"), ("Ġ", "H"), ("Ġ", "t"), ("h", "e"), ("Ġt", "he")]
TILED = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"] + [
    f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)
]
GEMMA = {
    "image_token": "<image_soft_token>", "pad": "<unused>", "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
}  # fmt: skip
CLIP = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
TEXT_TEMPLATE = "{% for m in messages %}{{ m.role + ' says ' + m.content }}{% endfor %}"


def _tiled(name, edge, tokens):
    inner = {"size": {"longest_edge": 2 * edge}, "max_image_size": {"longest_edge": edge}}
    return name, name, TILED, "<image>", inner, {"image_seq_len": tokens}


def _qwen(name, inner):
    specials = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    return name, "Qwen2VL", specials, placeholder, inner | CLIP | {"patch_size": 4}, {}


SPECS = {
    "idefics3": _tiled("Idefics3", 24, 9),
    "smolvlm": _tiled("SmolVLM", 26, 4),
    "qwen2_vl": _qwen("Qwen2VL", {"min_pixels": 256, "max_pixels": 1600}),
    "qwen2_5_vl": _qwen("Qwen2_5_VL", {"min_pixels": 256, "max_pixels": 1600}),
    **dict.fromkeys(
        ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"],
        _qwen("Qwen3VL", {"size": {"shortest_edge": 256, "longest_edge": 1600}}),
    ),
    "gemma3": (
        "Gemma3", "Gemma3", [*GEMMA.values()], "<start_of_image>",
        {"size": {"height": 24, "width": 24}, "do_pan_and_scan": None}, {"image_seq_length": 9},
    ),
    "mistral3": (
        "Pixtral", "Pixtral", ["[IMG]", "[IMG_BREAK]", "[IMG_END]"], "[IMG]",
        CLIP | {"size": {"longest_edge": 48}, "patch_size": 4},
        {"patch_size": 4, "spatial_merge_size": 2},
    ),
}  # fmt: skip
"""The processor, its image processor, the tokens from 300 on, and the two files' settings."""
PLACEHOLDERS = {family: spec[3] for family, spec in SPECS.items()}
"""What a user writes in a prompt for an image."""


def save_processor(family, folder):
    """Add a tokenizer and a processor's files to a model's folder, as their makers spell them."""
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel

    name, images, specials, placeholder, inner, outer = SPECS[family]
    tokens = ["<pad>", "<s>", "</s>", *sorted(ByteLevel.alphabet()), *map("".join, MERGES)]
    tokens += [f"<spare{number}>" for number in range(len(tokens), 300)] + specials
    tokens += [f"<spare{number}>" for number in range(len(tokens), 333)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, MERGES))
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([*tokens[:3], *specials])
    if family in ("gemma3", "mistral3"):
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 1)]
        )
    backend.save(str(folder / "tokenizer.json"))
    named = {k: v for k, v in GEMMA.items() if k.endswith("token") and family == "gemma3"}
    files = {
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEXT_TEMPLATE,
            "pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>",
            "extra_special_tokens": named,
        },
        "preprocessor_config": inner | {"image_processor_type": f"{images}ImageProcessor"},
        "processor_config": outer | {"processor_class": f"{name}Processor"},
        "chat_template": {"chat_template": TEMPLATE.replace("IMAGE", placeholder)},
    }  # fmt: skip
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))


def hf_processor(family, folder):
    """What `AutoProcessor` loads, less its half for videos, which needs torchvision."""
    import transformers

    name, images, *_, outer = SPECS[family]
    package = {"Qwen3VL": "qwen3_vl", "Pixtral": "pixtral"}.get(name, family)
    pixtral = "transformers.models.pixtral.image_processing_{}pixtral".format
    sys.modules.setdefault(pixtral(""), importlib.import_module(pixtral("pil_")))
    module = importlib.import_module(f"transformers.models.{package}.processing_{package}")
    kind = getattr(module, f"{name}Processor")
    parts = {
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
        "image_processor": getattr(transformers, f"{images}ImageProcessorPil").from_pretrained(
            folder
        ),
        **json.loads((folder / "chat_template.json").read_text()),
    }
    if "video_processor" in kind.get_attributes():
        parts["video_processor"] = SimpleNamespace(num_frames=None, fps=None)
    with (
        mock.patch.object(kind, "check_argument_for_proper_class"),
        mock.patch.object(module, "num2words", True, create=True),
    ):
        return kind(**parts, **outer)


def picture(width, height, seed=0):
    """Smooth colours and a little noise, different for each seed."""
    from PIL import Image

    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 224, (4, 5, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + rng.integers(0, 32, smooth.shape, np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(saved(image)).decode()
