"""lm-eval scores a shrunk Llama 3 on the stand-in as its own `hf` backend does on the host."""

import json

import pytest

from core.testing import tiny_model
from tests.server.test_lm_eval import COMMANDS, TASKS, rows
from tests.support import SMOLLM, run_python

pytestmark = [pytest.mark.slow, pytest.mark.simulated]


def test_lm_eval_in_the_default_mode_with_a_seed(gaudi, tmp_path):
    from transformers import AutoTokenizer

    model, tokenizer = tmp_path / "model", AutoTokenizer.from_pretrained(SMOLLM)
    sizes = {"vocab_size": len(tokenizer), "num_attention_heads": 4, "num_key_value_heads": 1}
    tiny_model("llama", model, rope_theta=5e5, max_position_embeddings=8192, **sizes)
    tokenizer.save_pretrained(model)
    backends = {"vllm": "seed=1234,max_model_len=256,max_num_seqs=8,max_num_batched_tokens=128"}
    backends["hf"] = "max_length=256"
    common = ["--include_path", ".", "--tasks", "tiny_mc,tiny_gen", "--log_samples", "--limit", "4"]
    commands = [
        [
            *("--model", name, "--model_args", f"pretrained={model},dtype=float32,{own}", *common),
            *("--batch_size", "4", "--device", "cpu", "--output_path", str(tmp_path / name)),
        ]
        for name, own in backends.items()
    ]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "CORE_DEVICE": "hpu"}
    env = gaudi | offline | {"HF_DATASETS_CACHE": str(tmp_path / "datasets")}
    done = run_python("-c", COMMANDS, input=json.dumps(commands), cwd=TASKS, env=env, timeout=1800)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "after warm-up" not in done.stderr

    def answers(name, task):
        samples = rows(next((tmp_path / name).rglob(f"samples_tiny_{task}_*.jsonl")))
        return [response[0] for row in samples for response in row["resps"]]

    found, expected = ([float(total) for total, _ in answers(name, "mc")] for name in backends)
    assert len(found) >= 8 and found == pytest.approx(expected, abs=1e-3)
    assert answers("vllm", "gen") == answers("hf", "gen")
