"""Finds a checkpoint's quantisation config, and checks it against the user's `quantization`."""

from __future__ import annotations

import pkgutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from core.config import EngineConfig
from core.loader.hf_config import QUANTISATION_FILES, QUANTISATION_KEYS, read_config
from core.loader.quantization.settings import Method, Unsupported
from core.utils.json_files import read_object
from core.utils.validation import explain
from core.weights.quant.scheme import Quantization

METHODS = {
    "gptq": "integers:Gptq",
    "awq": "integers:Awq",
    "auto-round": "integers:AutoRound",
    "fp8": "floats:Fp8",
    "fbgemm_fp8": "floats:Fp8",
    "compressed-tensors": "compressed_tensors:CompressedTensors",
    "mxfp4": "floats:Mxfp4",
    "modelopt": "floats:ModelOpt",
}
"""Each method's class in this package. They are imported on use, since schemas slow a start."""
SPELLINGS = {
    "compressed_tensors": "compressed-tensors",
    "sparseml": "compressed-tensors",
}
TELLTALES = {
    "quant_algo": "modelopt",
    "kv_cache_quant_algo": "modelopt",
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "w_bit": "awq",
    "desc_act": "gptq",
}
"""Keys that show the method of a config which names none."""
KERNELS = {
    **dict.fromkeys(["awq_marlin", "auto_awq"], ("awq",)),
    **dict.fromkeys(["gptq_marlin", "auto_gptq"], ("gptq",)),
    **dict.fromkeys(["modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"], ("modelopt",)),
    "moe_wna16": ("gptq", "awq"),
    "inc": ("auto-round",),
    "gpt_oss_mxfp4": ("mxfp4",),
}
"""Values of `quantization` that choose a kernel in vLLM, each with the methods that it is for."""
CONV1D = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"


def read_quantization(folder: Path, overrides: dict[str, Any]) -> Quantization | None:
    """A variant that core cannot compute exactly is refused."""
    given = read_config(folder)
    config, texts = given | overrides, [each.get("text_config") for each in (given, overrides)]
    config["text_config"] = {
        k: v for text in texts if isinstance(text, dict) for k, v in text.items()
    }
    if not (found := _descriptions(config, folder)):
        return None
    where, first = found[0]
    method = first["quant_method"]
    # A tool's own file may have keys that transformers left out of config.json.
    same = [each for _, each in reversed(found) if each["quant_method"] == method]
    try:
        if method not in METHODS:
            raise Unsupported
        kind: type[Method] = pkgutil.resolve_name(f"{__package__}.{METHODS[method]}")
        settings = kind.model_validate({k: v for each in same for k, v in each.items()})
        quantization = settings.quantization()
    except Unsupported as variant:
        what = f"{method or f'see its {where}'}{f', with {variant}' if variant.args else ''}"
        raise ValueError(
            f"{folder} is a quantised checkpoint ({what}), which core cannot read; use the 16-bit "
            "original, or one of the formats in docs/quantization.md"
        ) from None
    except ValidationError as error:
        raise ValueError(f"The {where} of {folder} is unusable: {explain(error)}") from None
    return replace(quantization, conv1d=CONV1D if config.get("model_type") == "gpt2" else ())


def _descriptions(config: dict[str, Any], folder: Path) -> list[tuple[str, dict[str, Any]]]:
    """Each with where it was found, and with its `quant_method` spelled as in `METHODS`."""
    parts = config, config["text_config"]
    found = [(key, part[key]) for part in parts for key in QUANTISATION_KEYS if part.get(key)]
    files = [name for name in QUANTISATION_FILES if (folder / name).is_file()]
    found += [(name, read_object(folder / name)) for name in files]
    found.sort(key=lambda each: each[0] != "quantization")  # MLX may keep the original's config.
    return [(where, _with_method(where, given)) for where, given in found]


def _with_method(where: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        return {"quant_method": None}
    inner = given.get("quantization")  # As in hf_quant_config.json.
    keys: dict[str, Any] = given | inner if isinstance(inner, dict) else given
    name = keys.get("quant_method") or keys.get("method")
    name = name or next((method for key, method in TELLTALES.items() if key in keys), None)
    if name:
        name = str(name).strip().lower().rpartition("/")[2][:60]  # It may name its publisher.
        methods = KERNELS.get(name, ())  # Some configs name a kernel, to make vLLM choose it.
        name = methods[0] if len(methods) == 1 else SPELLINGS.get(name, name)
    elif "bits" in keys:
        name = {"quantize_config.json": "gptq", "quantization": "MLX"}.get(where)
    return keys | {"quant_method": name}


def check_option(config: EngineConfig, found: Quantization | None) -> None:
    """As in vLLM, `quantization` may name the checkpoint's method, which then changes nothing."""
    if config.rounding or not (asked := config.quantization):
        return
    if found is None:
        raise ValueError(
            f"quantization={asked!r} is for a checkpoint that is stored so, and {config.model} is "
            'not; leave it out, or quantise at load with "int8" or "int4"'
        )
    names = found.method, found.packing and found.packing.partition("_")[0]
    if set(names).isdisjoint(KERNELS.get(asked, [asked])):
        raise ValueError(
            f"quantization={asked!r}, but {config.model} is quantised with {found.method}; "
            "leave it out, since the checkpoint's config decides"
        )
