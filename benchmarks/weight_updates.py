"""Updating all of SmolLM2's weights, against loading them anew. Exits 1 on a missed target.

Both are timed up to the first token, in one process, and saving the folder is not counted. The
target is under a third of the time of a load. A folder that was just saved has no entry in the
cache of packed weights, so a second load of the same folder is shown apart.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.paired import Ratio, seconds
from core import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 1 / 3
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1, logprobs=5)


def measure(dtype: str, device: str, rounds: int, scratch: Path) -> dict[str, list[float]]:
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(getattr(torch, dtype))
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder := scratch / "saved")
    model.save_pretrained(scratch / "first")
    llm = LLM(scratch / "first", tokenizer=MODEL, dtype=dtype, device=device)
    loaded, answers = [], []

    def answer(engine: LLM) -> None:
        (result,) = engine.generate("The capital of France is", ONE_TOKEN, use_tqdm=False)
        answers.append(result.outputs[0].logprobs)

    def update() -> None:
        llm.update_weights(model.named_parameters())
        answer(llm)

    def load() -> None:
        loaded.append(LLM(folder, dtype=dtype, device=device))
        answer(loaded[-1])

    times: dict[str, list[float]] = {"update": [], "load": [], "second load": []}
    for number in range(rounds + 1):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter *= 1.01
        model.save_pretrained(folder)
        order = [("update", update), ("load", load), ("second load", load)]
        for name, work in order if number % 2 else order[1:] + order[:1]:
            times[name].append(seconds(work))
            while loaded:
                loaded.pop().close()
        assert answers[-1] == answers[-2] == answers[-3], "An update must give a load's bits"
    llm.close()
    return {name: each[1:] for name, each in times.items()}  # The first round warms up.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=4)
    options, missed = parser.parse_args(), False
    for dtype in options.dtypes:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["CORE_CACHE_DIR"] = str(Path(scratch, "cache"))
            times = measure(dtype, options.device, options.rounds, Path(scratch))
        updates = times.pop("update")
        print(f"{dtype}: an update takes {statistics.median(updates):.3f} s")
        for name, loads in times.items():
            ratio = Ratio.of([a / b for a, b in zip(updates, loads, strict=True)])
            print(f"  {ratio} of a {name}, which takes {statistics.median(loads):.3f} s")
            missed |= name == "load" and ratio.median >= TARGET
    return missed


if __name__ == "__main__":
    sys.exit(main())
