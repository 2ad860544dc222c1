"""An adapter names modules as its version of transformers did, and not as a checkpoint does."""

from __future__ import annotations

import re
from collections.abc import Iterable

WRAPPERS = re.compile(
    r"^(?:(?:base_model|model|language_model|text_model|transformer|backbone|gpt_neox|bert|roberta"
    r"|distilbert|electra|mpnet|_orig_mod|module)\.)+"
)
"""Which of these lead to the layers depends on the class that was trained or saved."""
RENAMED = {
    ".block_sparse_moe.input_linear.weight": ".mlp.experts.gate_up_proj",
    ".block_sparse_moe.output_linear.weight": ".mlp.experts.down_proj",
    ".block_sparse_moe.": ".mlp.",
    ".router.layer.": ".router.",
    ".moe.experts.": ".experts.",
    "vision_tower.vision_model.": "vision_tower.",
    "embed_out.": "lm_head.",
    ".LayerNorm.gamma": ".LayerNorm.weight",
    ".LayerNorm.beta": ".LayerNorm.bias",
}
NUMBERED = re.compile(r"(?<=\.experts\.)(\d+)\.(w[123])\.")
PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
TOWER = re.compile(
    r"(?:audio_tower|connector|embed_audio|embed_vision|multi_modal_projector|vision_model"
    r"|vision_tower|visual)\."
)
TABLES = "embed_tokens.weight", "decoder.embed_tokens.weight", "wte.weight", "embeddings.weight"
"""The embeddings to which an LM head may be tied."""
LM_HEAD = "lm_head.weight"
VOCABULARIES = *TABLES, LM_HEAD, "embeddings.word_embeddings.weight"


def common_name(tensor: str) -> str:
    """A tensor's name in a form that is the same in a checkpoint and in any class that loads it."""
    name = WRAPPERS.sub("", tensor)
    for old, new in RENAMED.items():
        name = name.replace(old, new)
    return NUMBERED.sub(lambda found: f"{found[1]}.{PROJECTIONS[found[2]]}.", name)


def by_common_name(tensors: Iterable[str]) -> dict[str, str]:
    return {common_name(name): name for name in tensors}


def in_tower(name: str) -> bool:
    return TOWER.match(common_name(name)) is not None
