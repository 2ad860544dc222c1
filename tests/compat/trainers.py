"""Runs TRL and lm-eval on a tiny model, and saves what test_trainers.py checks.

It needs a process of its own, since TRL sets the variables and the state of a distributed job.
"""

import gc
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from datasets import Dataset
from lm_eval.api.instance import Instance
from lm_eval.models.vllm_causallms import VLLM
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

from core.testing import tiny_model
from vllm import SamplingParams

TOKENS = [5, 9, 77, 42, 300, 31, 8, 50]  # No word begins with the text of a special token.


def text(tokens):
    return " ".join(f"w{token}" for token in tokens)


def save_model(folder):
    tiny_model("llama", folder, eos_token_id=2, tie_word_embeddings=True)
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(333)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "w2", "pad_token": "w1", "model_max_length": 64}
    PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)


@torch.no_grad()
def logprobs(model):
    logits = model.eval()(torch.tensor([TOKENS])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]].tolist()


def reward(completion_ids, **_):
    return [sum(tokens) / 1000 for tokens in completion_ids]


@mock.patch.dict(os.environ)  # Or the next trainer would read the ranks that this one sets.
def train(folder, sleep=False, peft_config=None):
    config = GRPOConfig(
        output_dir=str(folder / "run"),
        use_vllm=True,
        vllm_mode="colocate",
        vllm_enable_sleep_mode=sleep,
        max_steps=2,
        learning_rate=1e-2,
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=6,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    model = AutoModelForCausalLM.from_pretrained(folder)
    before = logprobs(model)
    prompts = Dataset.from_dict({"prompt": [text(TOKENS[:n]) for n in range(2, 6)]})
    trainer = GRPOTrainer(model, reward, config, train_dataset=prompts, peft_config=peft_config)
    trainer.train()

    generation = trainer.vllm_generation
    generation.sync_weights()  # As a third step would begin.
    generation.llm.wake_up()
    (result,) = generation.llm.generate(TOKENS, SamplingParams(prompt_logprobs=0, max_tokens=1))
    scored = zip(result.prompt_logprobs[1:], TOKENS[1:], strict=True)
    key = "sampling/sampling_logp_difference/max"
    return trainer.model, {
        "before": before,
        "trained": logprobs(trainer.model),
        "core": [entries[token].logprob for entries, token in scored],
        "gaps": [line[key] for line in trainer.state.log_history if key in line],
    }


def main(folder):
    gc.freeze()  # Or every full collection walks all of these libraries.
    save_model(folder)
    found = {"plain": train(folder)[1], "asleep": train(folder, sleep=True)[1]}
    lora = LoraConfig(r=4, target_modules="all-linear")
    adapted, found["peft"] = train(folder, peft_config=lora)
    adapted.save_pretrained(folder / "adapter")
    evaluator = VLLM(str(folder), lora_local_path=str(folder / "adapter"))
    request = Instance("loglikelihood", {}, (text(TOKENS[:1]), " " + text(TOKENS[1:])), 0)
    ((found["lm-eval"], _),) = evaluator.loglikelihood([request])
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
