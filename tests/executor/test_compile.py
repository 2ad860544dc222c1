"""The torch worker's step is one graph, as the vendors' compilers need."""

import numpy as np
import pytest
import torch
from torch._dynamo.backends.registry import lookup_backend

from core import LLM, SamplingParams
from core.plugin import Buckets, Capabilities
from core.reference import TorchWorker
from core.testing import tiny_model
from tests.executor.parts import default_parts


@pytest.mark.parametrize(
    ("family", "backend"), [("llama", "aot_eager"), ("opt", "eager"), ("gpt2", "eager")]
)
def test_a_step_compiles_whole_and_once_a_shape(family, backend, tmp_path, monkeypatch):
    layers = {"n_layer" if family == "gpt2" else "num_hidden_layers": 1}
    model = tiny_model(family, tmp_path, **layers)
    torch._dynamo.reset()
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph)
        return lookup_backend(backend)(graph, inputs)

    def capture(forward, inputs):
        return torch.compile(forward, backend=compiler, fullgraph=True, dynamic=False)

    capabilities = Capabilities(buckets=Buckets(decode_sequences=(2,)), max_scored_rows=1)
    worker = TorchWorker(default_parts(), capabilities, capture=capture)
    monkeypatch.setattr("core.engine.launch.open_worker", lambda *_: ("compiled", worker))
    llm = LLM(tmp_path, skip_tokenizer_init=True, max_model_len=64, max_num_batched_tokens=16)
    assert len(graphs) == 2  # A chunk of 16 tokens, and a token for each of two sequences.

    prompts = [list(range(3, 30)), [9, 8, 7]]
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    for prompt, output in zip(prompts, llm.generate(prompts, params, use_tqdm=False), strict=True):
        tokens = output.outputs[0].token_ids
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        np.testing.assert_array_equal(tokens, logits.argmax(-1))
    assert len(graphs) == 2
