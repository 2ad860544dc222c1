"""Replaces each quantised module's tensors by the one weight that they stand for."""

from __future__ import annotations

import re
from dataclasses import replace

from core.weights.dtypes import ELEMENTS, STORAGE
from core.weights.quant.awq import after_scaled_activation, awq
from core.weights.quant.fp4 import fp4, mxfp4_blocks
from core.weights.quant.fp8 import fp8
from core.weights.quant.gptq import gptq
from core.weights.quant.integers import byte_integers, packed_integers
from core.weights.quant.module import REMEDY, Module
from core.weights.quant.scheme import Quantization
from core.weights.stored import Stored

ACTIVATION_SCALES = re.compile(
    r"(\.|_proj_)((input|output)_(scale|zero_point|global_scale|scale_ub)|activation_scale)$"
    r"|\.([qkv]|kv|prob_output)_(scale|zero_point)$|_proj\.[kv]_bias$"
)
"""What an engine needs in order to quantise activations or the KV cache as the checkpoint asks."""
SCALES = "_scale_inv", "_weight_scale", "_scale"


def with_plain_weights(
    tensors: dict[str, Stored], quantization: Quantization
) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors, and what is wrong with some. That matters only if the model reads them."""
    left = {name: each for name, each in tensors.items() if not ACTIVATION_SCALES.search(name)}
    weights, faults = {}, {}
    for name in tensors:
        if name in left and _holds_codes(name, tensors):
            plain = _plain_name(name)
            try:
                stored = _weight(name, tensors, Module(left, name, quantization))
            except ValueError as error:
                faults[plain], stored = str(error), tensors[name]
                left.pop(name, None)
            if plain in left:
                raise ValueError(f"The checkpoint holds both {plain} and {name}; {REMEDY}")
            if plain.removesuffix(".weight").endswith(quantization.conv1d):
                stored = replace(stored, shape=stored.shape[::-1], strides=stored.strides[::-1])
            weights[plain] = stored
    if quantization.packing == "awq":
        for name in [n for n in left if n.endswith(".scales") and len(left[n].shape) == 1]:
            module = Module(left, name.removesuffix("scales"), quantization)
            weights |= after_scaled_activation(module, weights)
    if quantization.schemes and not weights:
        raise ValueError(
            f"The config says that the checkpoint is quantised ({quantization.method}), but none "
            "of its tensors is; if they are the real weights, remove quantization_config from "
            "config.json, and any file such as quantize_config.json"
        )
    return left | weights, faults


def refuse_undeclared(tensors: dict[str, Stored]) -> None:
    for name, stored in tensors.items():
        if stored.dtype not in STORAGE and _holds_codes(name, tensors):
            raise ValueError(
                f"Tensor {name} is quantised (it is stored as {stored.dtype}), but config.json has "
                f"no quantization_config to say how; {REMEDY}"
            )


def spare_biases(tensors: dict[str, Stored]) -> set[str]:
    """AutoGPTQ has saved a bias of zeros for each layer that has none."""
    names = (f"{name[:-7]}bias" for name in tensors if name.endswith(".qweight"))
    biases = {name: tensors[name] for name in names if name in tensors}
    return {
        name
        for name, bias in biases.items()
        if bias.dtype in STORAGE and not bias.read(ELEMENTS[bias.dtype], name).any()
    }


def _holds_codes(name: str, tensors: dict[str, Stored]) -> bool:
    if name.endswith((".qweight", ".weight_packed", "_proj_packed")):
        return True
    if name.endswith("_blocks"):
        return tensors[name].dtype == "uint8"
    return name.endswith((".weight", "_proj")) and any(name + each in tensors for each in SCALES)


def _plain_name(name: str) -> str:
    return re.sub("_(blocks|packed)$", "", re.sub(r"\.qweight$", ".weight", name))


def _weight(name: str, tensors: dict[str, Stored], module: Module) -> Stored:
    dtype = tensors[name].dtype
    if name.endswith(".qweight"):
        module = replace(module, stem=name.removesuffix("qweight"))
        if (packing := module.quantization.packing) is None:
            raise module.error("has a qweight, as GPTQ and AWQ do")
        return awq(module) if packing == "awq" else gptq(module)
    module = replace(module, stem=_plain_name(name))
    if name.endswith("_blocks"):
        return mxfp4_blocks(module)
    if name.endswith("_packed"):
        return fp4(module, "_packed", "_scale") if dtype == "uint8" else packed_integers(module)
    scale = next(suffix for suffix in SCALES if suffix in module)
    if dtype == "float8_e4m3fn":
        return fp8(module, scale, _is_transposed(name, tensors, 1))
    if dtype == "uint8":
        return fp4(module, "", scale, _is_transposed(name, tensors, 2))
    if dtype == "int8":
        return byte_integers(module)
    raise module.error(
        f"has scales, but is stored as {dtype}, which core cannot run",
        "use a checkpoint that was saved compressed, in integers, e4m3 or e2m1",
    )


def _is_transposed(name: str, tensors: dict[str, Stored], per_byte: int) -> bool:
    """Whether it is a stack of experts that lie [inputs, outputs], as the pair of stacks shows."""
    prefix, _, leaf = name.rpartition(".")
    both, down = (tensors.get(f"{prefix}.{each}") for each in ("gate_up_proj", "down_proj"))
    if leaf == "weight" or not (both and down and len(both.shape) == len(down.shape) == 3):
        return False
    return (per_byte * both.shape[1], both.shape[2]) == (
        down.shape[2],
        2 * per_byte * down.shape[1],
    )
