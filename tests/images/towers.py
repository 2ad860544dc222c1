"""The families that take images, shrunk, with configs spelled as their makers published them."""

import copy
import itertools
import json
import re
from dataclasses import replace

import numpy as np
import torch

from core.config import EngineConfig
from core.loader.model_info import load_model_info
from core.models.vision.prompt_image import PromptImage
from core.testing import Chunk, Harness

CONTEXT = 64
BLOCKS = [3, 1, 4, 2]
IMAGE = 300
TEXT = {
    "vocab_size": 333, "hidden_size": 48, "intermediate_size": 52, "num_hidden_layers": 3,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
TOWER = {
    "hidden_size": 40, "intermediate_size": 44, "num_hidden_layers": 2, "num_attention_heads": 2,
    "patch_size": 4,
}  # fmt: skip
QWEN = {
    "image_token_id": IMAGE, "video_token_id": 301, "vision_start_token_id": 302,
    "vision_end_token_id": 303,
}  # fmt: skip
QWEN2 = QWEN | TEXT | {
    "rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 3]},
    "sliding_window": 16, "use_sliding_window": False, "max_window_layers": 1,
}  # fmt: skip
QWEN_TOWER = {
    "depth": 3, "hidden_size": 40, "intermediate_size": 44, "num_heads": 2, "patch_size": 4,
    "out_hidden_size": 48,
}  # fmt: skip
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 25}
INTERLEAVED = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]}
QWEN3 = TEXT | {"head_dim": 16, "rope_theta": 100.0, "rope_scaling": INTERLEAVED}
QWEN35 = TEXT | {
    "head_dim": 32, "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
    "rope_parameters": INTERLEAVED | {"rope_theta": 100.0, "partial_rotary_factor": 0.5},
}  # fmt: skip
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}

CONFIGS = {
    "idefics3": {
        "image_token_id": IMAGE, "scale_factor": 2,
        "text_config": TEXT | {"model_type": "llama", "tie_word_embeddings": True},
        "vision_config": TOWER | {"image_size": 24},
    },
    "smolvlm": {
        "image_token_id": IMAGE, "scale_factor": 3,
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": TOWER | {"image_size": 26},  # Its last two pixels are dropped.
    },
    "qwen2_vl": QWEN2 | {
        "vision_config": {
            "depth": 2, "embed_dim": 40, "mlp_ratio": 2, "num_heads": 2, "in_chans": 3,
            "hidden_size": 48, "patch_size": 4, "spatial_patch_size": 4,
        },
    },
    "qwen2_5_vl": QWEN2 | {
        "tie_word_embeddings": True,
        "vision_config": QWEN_TOWER | {
            "in_chans": 3, "window_size": 16, "fullatt_block_indexes": [1], "tokens_per_second": 2,
        },
    },
    "qwen3_vl": QWEN | {
        "tie_word_embeddings": True,
        "text_config": QWEN3 | {"model_type": "qwen3_vl_text"},
        "vision_config": QWEN3_TOWER | {"deepstack_visual_indexes": [2, 0, 1]},
    },
    "qwen3_vl_moe": QWEN | {
        "text_config": QWEN3 | EXPERTS | {"model_type": "qwen3_vl_moe_text"},
        "vision_config": QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": QWEN | {
        "text_config": QWEN35 | {"model_type": "qwen3_5_text"},
        "vision_config": QWEN3_TOWER | {"deepstack_visual_indexes": []},
    },
    "qwen3_5_moe": QWEN | {
        "text_config": QWEN35 | EXPERTS | {
            "model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 20,
        },
        "vision_config": QWEN3_TOWER | {"deepstack_visual_indexes": []},
    },
    "gemma3": {
        "image_token_index": IMAGE, "boi_token_index": 302, "eoi_token_index": 303,
        "mm_tokens_per_image": 9,
        "text_config": TEXT | {
            "model_type": "gemma3_text", "head_dim": 16, "query_pre_attn_scalar": 13,
            "sliding_window": 6, "sliding_window_pattern": 2,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        "vision_config": TOWER | {
            "model_type": "siglip_vision_model", "image_size": 24, "vision_use_head": False,
        },
    },
    "mistral3": {
        "image_token_index": IMAGE, "multimodal_projector_bias": True,
        "tie_word_embeddings": False,
        "text_config": TEXT | {"model_type": "mistral", "head_dim": 16, "sliding_window": None},
        "vision_config": TOWER | {
            "model_type": "pixtral", "image_size": 64, "head_dim": 20, "hidden_act": "silu",
            "rope_theta": 50.0,
        },
    },
}  # fmt: skip

_LLAVA = {
    r"^model\.language_model": "language_model.model",
    r"^lm_head": "language_model.lm_head",
    r"^model\.": "",
}
_QWEN2 = {r"^model\.visual": "visual", r"^model\.language_model": "model"}
PUBLISHED_NAMES = {
    "gemma3": _LLAVA | {r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."},
    "mistral3": _LLAVA,
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": _QWEN2,
}
"""How the published checkpoints' names differ from those of transformers' modules."""


def tiny_tower_model(family, folder, **config):
    """Save a random float32 model as transformers does, and return it. It has no processor."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    settings = AutoConfig.for_model(family, **copy.deepcopy(CONFIGS[family] | config))
    model = AutoModelForImageTextToText.from_config(
        settings, attn_implementation="eager", experts_implementation="eager"
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith("A_log"):
            mean, spread = -2.0, 1.0
        elif parameter.ndim == 1:  # A gain is 1 at first, or 0 in a norm that adds 1 to it.
            mean, spread = float(name.endswith("weight") and parameter.all()), 0.2
        elif re.search("position_embedding|pos_embed", name):
            mean, spread = 0.0, 1.0
        else:
            inputs = parameter.shape[-1] if parameter.ndim == 3 else parameter[0].numel()
            mean, spread = 0.0, 1.2 * inputs**-0.5
        parameter.normal_(mean, spread, generator=generator)
    model.save_pretrained(folder)
    return model.eval()


def save_as_published(model, folder, keep=lambda name: True):
    from safetensors.torch import save_file

    family, tensors = model.config.model_type, {}
    for name, parameter in model.named_parameters():
        for pattern, published in PUBLISHED_NAMES.get(family, {}).items():
            name = re.sub(pattern, published, name)
        if keep(name):
            tensors[name] = parameter
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIGS[family] | {"model_type": family}))


def random_pixels(family, which):
    """What the family's processor would give for one of two images, and its runs of tokens."""
    rng = np.random.default_rng(which)
    rows, columns = [(6, 10), (10, 4)][which]  # In patches. Neither fills its last windows.

    def values(*shape):
        return rng.normal(size=shape).astype(np.float32)

    if family.startswith("qwen"):
        grid = np.array([[1, rows, columns]])
        pixels = {"pixel_values": values(rows * columns, 96), "image_grid_thw": grid}
        return pixels, [rows * columns // 4]
    if family == "mistral3":
        size = 4 * rows, 4 * columns
        pixels = {"pixel_values": values(1, 3, *size), "image_sizes": np.array([size])}
        return pixels, [columns // 2] * (rows // 2)
    size, count = CONFIGS[family]["vision_config"]["image_size"], 2 - which
    batch = () if family == "gemma3" else (1,)
    pixels = {"pixel_values": values(*batch, count, 3, size, size)}
    return pixels, [4 if family == "smolvlm" else 9] * count


def logits_with_images(model, tokens, images):
    """transformers' logits for every token. `images` has the pixels of each, as numpy arrays."""
    family, ids = model.config.model_type, torch.tensor([tokens])
    values, inputs = [torch.as_tensor(image["pixel_values"]) for image in images], {}
    if family == "mistral3" and images:
        height, width = (max(each.shape[axis] for each in values) for axis in (2, 3))
        padding = [(0, width - each.shape[3], 0, height - each.shape[2]) for each in values]
        values = list(map(torch.nn.functional.pad, values, padding))
    if images:
        inputs["pixel_values"] = torch.cat(values, 1 if values[0].ndim == 5 else 0)
        for key in images[0].keys() & {"image_grid_thw", "image_sizes"}:
            inputs[key] = torch.cat([torch.as_tensor(image[key]) for image in images])
        if family == "gemma3" or family.startswith("qwen"):
            key = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
            inputs[key] = (ids == model.config.image_token_id).long()
    model.model.rope_deltas = None  # Qwen keeps those of the last prompt.
    with torch.no_grad():
        return model(input_ids=ids, use_cache=False, **inputs).logits[0].numpy()


def load(folder, **options):
    options = {"skip_tokenizer_init": True, "max_model_len": CONTEXT} | options
    return load_model_info(EngineConfig(model=folder, **options))


def prompt_of(family):
    """Two images of different sizes, with text around them and between their runs of tokens."""
    rng, tokens, images = np.random.default_rng(0), [5, 6, 7], []
    for which in range(2):
        (pixels, runs), positions = random_pixels(family, which), []
        for run in runs:
            positions += range(len(tokens), len(tokens) + run)
            tokens += [IMAGE] * run + rng.integers(3, IMAGE, 2).tolist()
        grid = tuple(pixels["image_grid_thw"][0, 1:]) if "image_grid_thw" in pixels else ()
        images.append(PromptImage(b"", np.array(positions, np.int32), grid, pixels.copy))
    return tokens + rng.integers(3, IMAGE, 9).tolist(), images


def features_of(vision, images, worker, **options):
    options |= dict.fromkeys(["context", "max_num_batched_tokens"], min(vision.max_rows, CONTEXT))
    with Harness(worker(), vision.tower.output, **options) as tower:

        def encode(tile):
            plan = tower.plan([Chunk([0] * tile.starts[-1], BLOCKS)], tile.rows)
            return tower.run(replace(plan, inputs=tile.inputs, return_logits=True)).logits

        pictures = [image.pixels() for image in images]
        return [vision.features(list(map(encode, vision.tiles(each)))) for each in pictures]


def logits_of(family, vision, worker, **options):
    """In chunks that end inside images wherever they may. The last three tokens are generated."""
    (tokens, images), options = prompt_of(family), options | {"block_size": 16}
    length = len(tokens) - 3
    inputs = {
        label: values.take(range(len(tokens)), 0, mode="clip")
        for label, values in vision.token_inputs(length, images).items()
    }
    for image, features in zip(images, features_of(vision, images, worker, **options), strict=True):
        assert vision.count_tokens(image.pixels()) == len(image.positions)
        for label, values in features.items():
            empty = np.zeros((len(tokens), values.shape[1]), np.float32)
            inputs.setdefault(label, empty)[image.positions] = values
    assert inputs.keys() == vision.decoder.inputs.keys()

    edges = [*range(0, length, 7), *range(length, len(tokens) + 1)]
    if vision.unbroken_tokens:
        edges = [0, 2, 13, 24, 36, *range(length, len(tokens) + 1)]
    found = []
    with Harness(worker(), vision.decoder.output, context=CONTEXT, **options) as decoder:
        for start, stop in itertools.pairwise(edges):
            plan = decoder.plan([Chunk(tokens[start:stop], BLOCKS, start)])
            own = {label: values[start:stop] for label, values in inputs.items()}
            found.append(decoder.run(replace(plan, inputs=own, return_logits=True)).logits)
    return np.concatenate(found)
