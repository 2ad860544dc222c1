"""N-gram speculative decoding against plain decoding, where it helps and where it cannot.

The targets are 2x the speed when editing code and 0.97x when writing stories, with identical
output. Exits 1 if one is missed.
"""

from __future__ import annotations

import argparse
import functools
import sys

from benchmarks.paired import seconds, speed_ratio
from benchmarks.peers import MODEL
from core import LLM, SamplingParams

CODE = '''\
def summarise(orders):
    """Return the number of orders, their total and the largest one."""
    count = 0
    total = 0.0
    largest = None
    for order in orders:
        if order.cancelled:
            continue
        count += 1
        total += order.price * order.quantity
        if largest is None or order.price > largest.price:
            largest = order
    if count == 0:
        raise ValueError("There are no orders to summarise")
    return {"count": count, "total": total, "mean": total / count, "largest": largest}
'''
EDIT = f"Rename the function to describe, and give the whole code again.\n\n```python\n{CODE}```"
STORY = "Write a story about a lighthouse keeper."
CASES = {  # The prompt, the temperature, the number of samples, and the target speed-up.
    "edit": (EDIT, 0.0, 1, 2.0),
    "story": (STORY, 0.0, 1, 0.97),
    "story, sampled": (STORY, 1.0, 1, 0.97),
    "32 stories, sampled": (STORY, 1.0, 32, 0.97),
}


def generate(llm: LLM, prompt: str, temperature: float, count: int) -> list[list[int]]:
    llm.reset_prefix_cache()
    params = SamplingParams(n=count, temperature=temperature, seed=1, max_tokens=160)
    (result,) = llm.chat([{"role": "user", "content": prompt}], params, use_tqdm=False)
    return [list(output.token_ids) for output in result.outputs]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    llms = LLM(arguments.model, speculative_config={"method": "ngram"}), LLM(arguments.model)
    met = True
    for name, (prompt, temperature, count, target) in CASES.items():
        speculative, plain = (
            functools.partial(generate, llm, prompt, temperature, count) for llm in llms
        )
        same = speculative() == plain()
        timed = functools.partial(seconds, speculative), functools.partial(seconds, plain)
        ratio = speed_ratio(*timed, arguments.rounds)
        print(f"{name:20} {ratio}, target {target}; {'identical' if same else 'DIFFERENT'} tokens")
        met &= same and ratio.median >= target
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
