"""Which of a checkpoint's tensors a name stands for.

transformers renames tensors as it loads them, differently in each version. So both sides are
brought to a common form, which lacks the wrappers around a decoder and has the newest names.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection

WRAPPERS = re.compile(
    r"^(?:(?:_orig_mod|module|model|transformer|backbone|language_model|text_model|gpt_neox"
    r"|bert|distilbert|mpnet|roberta)\.)+"
)
RENAMES = [
    (re.compile(old), new)
    for old, new in [
        (r"^vision_tower\.vision_model\.", "vision_tower."),
        (r"^embed_out\.", "lm_head."),
        (r"\.block_sparse_moe\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
        (r"\.block_sparse_moe\.output_linear\.weight$", ".mlp.experts.down_proj"),
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.moe\.experts\.", ".experts."),
        (r"\.router\.layer\.", ".router."),
        (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
        (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
        (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
        (r"LayerNorm\.gamma$", "LayerNorm.weight"),
        (r"LayerNorm\.beta$", "LayerNorm.bias"),
    ]
]
HEAD = "lm_head.weight"
EMBEDDING = re.compile(
    r"(decoder\.)?(embed_tokens|embed_in|embeddings|(tok|word)_embeddings|wte)\.weight"
)


def common_form(name: str) -> str:
    name = WRAPPERS.sub("", name)
    for old, new in RENAMES:
        name = old.sub(new, name)
    return name


class Names:
    def __init__(self, stored: Collection[str], is_tied: bool) -> None:
        forms = {name: common_form(name) for name in stored}
        counts = Counter(forms.values())
        self._stored, self._is_tied = stored, is_tied
        self._by_form = {form: name for name, form in forms.items() if counts[form] == 1}
        self.head = self._by_form.get(HEAD)
        self.embedding = next((n for n, form in forms.items() if EMBEDDING.fullmatch(form)), None)

    def find(self, name: str) -> str | None:
        """A tied matrix is found under either of its names, whichever one it is stored under."""
        if name in self._stored:
            return name
        form = common_form(name)
        if self._is_tied and form == HEAD:
            return self.head or self.embedding
        if self._is_tied and not self.embedding and EMBEDDING.fullmatch(form):
            return self.head
        return self._by_form.get(form)
