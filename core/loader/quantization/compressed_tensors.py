"""The config of compressed-tensors, in which llm-compressor saves."""

from __future__ import annotations

from typing import Any

from pydantic import ConfigDict, Field, field_validator

from core.loader.quantization.settings import (
    MXFP4,
    NVFP4,
    Group,
    Method,
    Settings,
    Size,
    Unsupported,
    require,
)
from core.weights.quant.scheme import WHOLE, Quantization, Scheme

FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
)  # fmt: skip
FOLDED = "weight_input", "weight_output"
"""Where a transform was multiplied into the weights, and so takes no work when the model runs."""
HARMLESS = {"observer", "observer_kwargs", "scale_dtype", "zp_dtype"}


class Weights(Settings):
    model_config = ConfigDict(extra="allow")

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: Group | None = None
    block_structure: tuple[Size, Size] | None = None
    dynamic: bool | str = False
    actorder: bool | str = False

    @field_validator("block_structure", mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return given.split("x") if isinstance(given, str) else given

    def scheme(self) -> Scheme:
        require("type", self.type, ["int", "float"])
        require("num_bits", self.num_bits, [4, 8])
        require("dynamic", self.dynamic, [False])
        require("actorder", self.actorder, [False, "weight", "static"])
        for key, value in (self.model_extra or {}).items():
            if value and key not in HARMLESS:
                raise Unsupported(f"weights that have {key}")
        if self.type.lower() == "int":
            return Scheme("int", self.num_bits, self._block(), self.symmetric)
        if not self.symmetric:
            raise Unsupported("floats that have zero points (symmetric=false)")
        scheme = Scheme("fp8" if self.num_bits == 8 else "fp4", self.num_bits, self._block())
        if scheme.kind == "fp4" and scheme not in (MXFP4, NVFP4):
            raise Unsupported(str(scheme))
        return scheme

    def _block(self) -> tuple[int, int]:
        implied = {None: "tensor", WHOLE: "channel"}.get(self.group_size, "group")
        match strategy := (self.strategy or implied).lower():
            case "tensor":
                return WHOLE, WHOLE
            case "channel":
                return 1, WHOLE
            case "group" | "tensor_group" if self.group_size:
                return 1, self.group_size
            case "block" if self.block_structure:
                return self.block_structure
        raise Unsupported(f"strategy={strategy!r:.60} and group_size={self.group_size}")


class ConfigGroup(Settings):
    weights: Weights | None = None
    input_activations: Any = None
    output_activations: Any = None
    format: str | None = None


class Sparsity(Settings):
    format: str = "dense"
    global_sparsity: Any = None
    sparsity_structure: Any = None


class Application(Settings):
    location: str


class Transform(Settings):
    apply: list[Application] = Field(default=[])


class Transforms(Settings):
    config_groups: dict[str, Transform] = Field(default={})


class CompressedTensors(Method):
    config_groups: dict[str, ConfigGroup] = Field(default={})
    format: str = "dense"
    kv_cache_scheme: Any = None
    sparsity_config: Sparsity = Sparsity()
    transform_config: Transforms = Transforms()

    def quantization(self) -> Quantization:
        require("a sparsity_config of format", self.sparsity_config.format, ["dense"])
        for transform in self.transform_config.config_groups.values():
            for each in transform.apply:
                require("an online transform (transform_config) at location", each.location, FOLDED)
        groups, schemes = self.config_groups.values(), set()
        for group in groups:
            if group.weights:
                require("format", group.format or self.format, FORMATS)
                schemes.add(group.weights.scheme())
        activations = any(group.input_activations or group.output_activations for group in groups)
        wanted = activations or bool(self.kv_cache_scheme)
        return Quantization("compressed-tensors", frozenset(schemes), quantizes_activations=wanted)
