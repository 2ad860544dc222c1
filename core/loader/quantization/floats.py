"""The configs of the methods that store FP8 or FP4: transformers' own, and ModelOpt."""

from __future__ import annotations

from typing import Any

from pydantic import Field

from core.loader.quantization.settings import (
    FP8_BY_ROW,
    FP8_BY_TENSOR,
    MXFP4,
    NVFP4,
    Method,
    Settings,
    Size,
    require,
)
from core.weights.quant.scheme import WHOLE, Quantization, Scheme

FP8_BY_BLOCK = Scheme("fp8", 8, (128, 128))
MODELOPT_SCHEMES = {
    "fp8": FP8_BY_TENSOR,
    "fp8_per_channel_per_token": FP8_BY_ROW,
    "fp8_pb_wo": FP8_BY_BLOCK,
    "fp8_block_scales": FP8_BY_BLOCK,
    "mxfp8": Scheme("fp8", 8, (1, 32)),
    "w8a16": Scheme("int", 8, (1, WHOLE)),
    "nvfp4": NVFP4,
    "w4a16_nvfp4": NVFP4,
}


class Fp8(Method):
    weight_block_size: tuple[Size, Size] | None = None
    fmt: str = "e4m3"
    format: str = "float8_e4m3fn"
    expert_dtype: str = "fp8"
    weight_scale_semantics: str | None = None
    """GPTQModel sets it, and divides by its scales."""

    def quantization(self) -> Quantization:
        require("fmt", self.fmt, ["e4m3", "e4m3fn", "float8_e4m3fn"])
        require("format", self.format, ["fp8", "e4m3", "float8_e4m3fn"])
        require("expert_dtype", self.expert_dtype, ["fp8"])
        require("weight_scale_semantics", self.weight_scale_semantics, [None])
        if self.weight_block_size:
            schemes = {Scheme("fp8", 8, self.weight_block_size)}
        else:  # To transformers, a config that leaves the key out has blocks.
            schemes = {FP8_BY_TENSOR, FP8_BY_ROW, FP8_BY_BLOCK}
        return Quantization(self.quant_method, frozenset(schemes), quantizes_activations=True)


class Mxfp4(Method):
    def quantization(self) -> Quantization:
        return Quantization("mxfp4", frozenset([MXFP4]))


class ModelOptLayer(Settings):
    quant_algo: str | None = None
    group_size: Size | None = None
    pre_quant_scale: bool = False
    has_zero_point: bool = False

    def scheme(self) -> Scheme:
        require("quant_algo", self.quant_algo, MODELOPT_SCHEMES)
        require("pre_quant_scale", self.pre_quant_scale, [False])
        require("has_zero_point", self.has_zero_point, [False])
        scheme = MODELOPT_SCHEMES[str(self.quant_algo).lower()]
        if scheme.block[1] != WHOLE:
            require("group_size", self.group_size, [None, scheme.block[1]])
        return scheme


class ModelOpt(ModelOptLayer, Method):
    quantized_layers: dict[str, ModelOptLayer] = Field(default={})
    kv_cache_quant_algo: Any = None
    kv_cache_scheme: Any = None

    def quantization(self) -> Quantization:
        is_mixed = str(self.quant_algo).lower() == "mixed_precision"
        layers = [*self.quantized_layers.values()] if is_mixed else [self]
        algorithms = {layer.quant_algo.lower() for layer in layers if layer.quant_algo}
        schemes = frozenset(layer.scheme() for layer in layers if layer.quant_algo)
        activations = algorithms - {"w8a16", "w4a16_nvfp4", "fp8_pb_wo"}
        wanted = bool(activations or self.kv_cache_quant_algo or self.kv_cache_scheme)
        return Quantization("modelopt", schemes, quantizes_activations=wanted)
