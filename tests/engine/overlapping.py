"""A worker that poses as a device whose steps overlap."""

import json
import string
from dataclasses import replace

import numpy as np

from core.plugin import Rank
from core_plugin_cpu.worker import CpuWorker

DISTINCT = {
    "json": {
        "type": "array",
        "items": {"type": "integer", "minimum": 0, "maximum": 9},
        "uniqueItems": True,
        "minItems": 8,
    }
}
"""Its matcher refuses many of the tokens that its masks allow."""


class Drawing(Rank):
    @property
    def samples(self):
        return self.stages == 1 or super().samples


class Overlapping:
    def __init__(self, worker):
        self.inner = worker
        self.memory, self.load = worker.memory, worker.load
        self.start, self.close = worker.start, worker.close
        self.size_groups = worker.size_groups
        self.drawn = np.zeros(0, np.int32)
        self.events = []

    def capabilities(self):
        return replace(self.inner.capabilities(), overlaps=True)

    def step(self, plan):
        batch = replace(plan.batch, tokens=self.resolve(plan.batch.tokens))
        self.last = replace(plan, batch=batch, history=self.resolve(plan.history))
        return self.run(self.last, "begin")

    def run(self, plan, event):
        result = self.inner.step(plan)()
        self.drawn = result.tokens.clip(0)
        self.events.append(event)
        return lambda: self.events.append("collect") or result

    def resolve(self, tokens):
        tokens = tokens.copy()
        tokens[tokens < 0] = self.drawn[-1 - tokens[tokens < 0]]
        return tokens


class Redrawing(Overlapping):
    """Gets the logits by running the step again, and holds core to its side of the contract."""

    def step(self, plan):
        self.batch, self.replaced = plan.batch, []
        collect, replaced = super().step(plan), self.replaced

        def checked():
            assert not replaced
            return collect()

        return checked

    def redraw(self, plan):
        assert plan.batch is self.batch and np.array_equal(plan.rows, self.last.rows)
        assert len(plan.draws) == len(self.last.draws) and (plan.history >= 0).all()
        self.replaced.append(True)
        return self.run(replace(plan, batch=self.last.batch), "redraw")


def spelling_model(family, folder, **config):
    """A tiny model with a tokenizer of 61 tokens, which can spell words and arrays of numbers."""
    import tokenizers

    from core.testing.models import tiny_model

    tiny_model(family, folder, vocab_size=61, max_position_embeddings=640, **config)
    special = ["<pad>", "<s>", "</s>"]
    names = [*special, *string.digits, *string.ascii_lowercase, *"[],Ġ", *"ABCDEFGHIJKLMNOPQR"]
    ids = {name: token for token, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def on_torch(parts):
    from core.reference import TorchWorker

    return Overlapping(TorchWorker(replace(parts, rank=Drawing(**vars(parts.rank)))))


def install(monkeypatch, redraws=False):
    """For every LLM that is made on the CPU from now on."""
    kind = Redrawing if redraws else Overlapping
    monkeypatch.setattr("core_plugin_cpu.worker.CpuWorker", lambda p: kind(CpuWorker(p)))
