"""The configs of GPTQ and AWQ, and of AutoRound, which saves in their layouts."""

from __future__ import annotations

from typing import Any

from pydantic import AliasChoices, Field

from core.loader.quantization.settings import Group, Method, Settings, Unsupported, require
from core.weights.quant.scheme import WHOLE, Packing, Quantization, Scheme

AUTO_ROUND_PACKINGS: dict[str, Packing] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
}


class Integers(Settings):
    """The settings of a whole model, or those that differ for some of its modules."""

    bits: int = Field(default=4, validation_alias=AliasChoices("bits", "w_bit", "wbits"))
    group_size: Group = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    sym: bool = False
    desc_act: bool = False
    static_groups: bool = False
    data_type: str = "int"

    def schemes(self, packing: Packing, others: dict[str, Integers]) -> frozenset[Scheme]:
        variants = [
            self.model_copy(update={key: getattr(other, key) for key in other.model_fields_set})
            for other in others.values()
        ]
        # AutoRound lists a module that it left alone as having 16 bits.
        return frozenset(each._scheme(packing) for each in (self, *variants) if each.bits < 16)

    def _scheme(self, packing: Packing) -> Scheme:
        require("bits", self.bits, [4] if packing == "awq" else [4, 8])
        require("data_type", self.data_type, ["int", "int_sym", "int_asym"])
        if self.desc_act and self.group_size != WHOLE and not self.static_groups:
            raise Unsupported("act-order (desc_act=true) in groups")
        return Scheme("int", self.bits, (1, self.group_size), self.sym)


class Gptq(Integers, Method):
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    dynamic: dict[str, Integers | bool] = Field(default={})
    meta: dict[str, Any] = Field(default={})

    def quantization(self) -> Quantization:
        require("is_marlin_format", self.is_marlin_format, [False])
        require("pack_dtype", self.pack_dtype.removeprefix("torch."), ["int32"])
        formats = {name.lower() for name in (self.checkpoint_format, self.format) if name}
        for name in formats:
            require("checkpoint_format", name, ["gptq", "gptq_v2"])
        if len(formats) > 1:
            raise Unsupported("a format and a checkpoint_format that differ")
        by_gptqmodel = "gptqmodel" in str(self.meta.get("quantizer"))
        packing: Packing = (
            "gptq_v2" if "gptq_v2" in formats else "gptq_wordwise" if by_gptqmodel else "gptq"
        )
        return Quantization("gptq", self.schemes(packing, _overrides(self.dynamic)), packing)


class Awq(Integers, Method):
    version: str = "gemm"
    format: str = "gemm"
    checkpoint_format: str = "gemm"
    backend: str = "autoawq"
    dynamic: dict[str, Integers | bool] = Field(default={})

    def quantization(self) -> Quantization:
        for key in "version", "format", "checkpoint_format":
            require(key, getattr(self, key), ["gemm"])
        if self.backend.lower() == "llm-awq":
            raise Unsupported("backend='llm-awq'")
        return Quantization("awq", self.schemes("awq", _overrides(self.dynamic)), "awq")


class AutoRound(Integers, Method):
    packing_format: str | None = None
    backend: str | None = None
    """Where early versions named the packing."""
    act_bits: int = 16
    extra_config: dict[str, Integers] = Field(default={})

    def quantization(self) -> Quantization:
        name = self.packing_format or self.backend
        require("packing_format", name, AUTO_ROUND_PACKINGS)
        packing = AUTO_ROUND_PACKINGS[str(name).lower()]
        schemes = self.schemes(packing, self.extra_config)
        return Quantization("auto-round", schemes, packing, self.act_bits < 16)


def _overrides(dynamic: dict[str, Integers | bool]) -> dict[str, Integers]:
    """A pattern that starts with "-:" names modules that are left alone."""
    return {
        pattern: each
        for pattern, each in dynamic.items()
        if isinstance(each, Integers) and not pattern.startswith("-:")
    }
