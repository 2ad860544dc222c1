"""The tensors that adapters treat apart, by their names in `common_form`."""

from __future__ import annotations

import re

from core.loader.updates.names import EMBEDDING, HEAD, common_form

TOWER = re.compile(
    r"(?:audio_tower|connector|embed_audio|embed_vision|multi_modal_projector|vision_model"
    r"|vision_tower|visual)\."
)


def in_tower(name: str) -> bool:
    return TOWER.match(common_form(name)) is not None


def has_vocabulary(form: str) -> bool:
    """Whether a matrix has a row for each token."""
    return form in (HEAD, "embeddings.word_embeddings.weight") or bool(EMBEDDING.fullmatch(form))
