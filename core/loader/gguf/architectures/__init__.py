"""What llama.cpp's converter does to each architecture, and how to undo it."""

from __future__ import annotations

from core.loader.gguf.architectures import gemma, gpt2, gpt_oss, lfm2, llama, qwen3_5
from core.loader.gguf.architectures.base import Architecture
from core.weights.gguf import Contents

ARCHITECTURES: dict[str, type[Architecture]] = {
    "gemma2": gemma.Gemma2,
    "gemma3": gemma.Gemma3,
    "gemma4": gemma.Gemma4,
    "gpt-oss": gpt_oss.GptOss,
    "gpt2": gpt2.Gpt2,
    "lfm2": lfm2.Lfm2,
    "llama": llama.Llama,
    "phi3": llama.Phi3,
    "qwen2": llama.Qwen2,
    "qwen3": llama.Qwen3,
    "qwen35": qwen3_5.Qwen35,
    "qwen35moe": qwen3_5.Qwen35Moe,
    "qwen3moe": llama.Qwen3Moe,
    "smollm3": llama.SmolLm3,
}


def read_architecture(file: Contents) -> Architecture:
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise ValueError(f"{file.path} is a GGUF file of type {kind!r:.40}; pass one of a model")
    if file.architecture not in ARCHITECTURES:
        raise ValueError(
            f"{file.path} has the architecture {file.architecture!r:.40}. From GGUF, core reads "
            f"only {', '.join(ARCHITECTURES)}; try the model as transformers saves it"
        )
    model = ARCHITECTURES[file.architecture](file)
    if model.keys.block_count > len(file.tensors):
        raise ValueError(
            f"{file.path} claims {model.keys.block_count:,} layers, but holds {len(file.tensors)} "
            "tensors; it is damaged, or only a vocabulary or a draft head"
        )
    return model
