"""`core bench MODEL`: wall time of `LLM.generate`, greedy, on fresh random tokens, warm.

If the worker has a `profile`, each result is compared with the hardware limits that it measures
after each round. The work and the limits are both medians over those rounds.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

from core.cli import flags
from core.cli.workloads import WORKLOADS, Workload
from core.config import NO_SPECULATION
from core.entrypoints.llm import LLM
from core.plugin import Profile, Usage
from core.sampling_params import SamplingParams


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, help="by default, all that fit the context"
    )
    parser.add_argument(
        "--rounds", type=int, default=3, metavar="N", help="report the median of N (default: 3)"
    )
    parser.add_argument("--ops", action="store_true", help="print the time of each op too")
    parser.add_argument("--json", action="store_true", help="print one JSON object per line")


def run(arguments: argparse.Namespace) -> None:
    if arguments.rounds < 1:
        raise ValueError("--rounds must be at least 1")
    # Greedy text after random tokens repeats itself, which prompt look-up would turn into speed.
    arguments.speculative_config = arguments.speculative_config or NO_SPECULATION
    llm, rng = flags.open_llm(arguments), random.Random(0)
    context = llm.llm_engine.model_config.max_model_len
    profile = getattr(llm._engine.runner.worker, "profile", None)
    if arguments.ops and not profile:
        raise ValueError(
            f"--ops needs one rank, no draft model, and a plugin that can profile, such as cpu; "
            f"leave it out on {llm.device}"
        )
    for name in _fitting(arguments.workloads, context):
        workload = WORKLOADS[name]
        _time(llm, workload, rng)
        if profile:
            profile()
        times, profiles = [], []
        for _ in range(arguments.rounds):  # The limits drift too, so each round measures them.
            times.append(_time(llm, workload, rng))
            profiles += [profile()] if profile else []
        result = {"workload": name, "device": llm.device, **workload._asdict()}
        result["seconds"] = statistics.median(times)
        if profiles:
            result |= _utilisation(profiles, times, arguments.ops)
        print(json.dumps(result) if arguments.json else _text(result), flush=True)


def _fitting(requested: list[str] | None, context: int) -> list[str]:
    names = []
    for name in requested or WORKLOADS:
        _, prompt, output = WORKLOADS[name]
        problem = f"{name} needs {prompt + output} tokens, but --max-model-len is {context}"
        if prompt + output <= context + (output == 1):
            names.append(name)
        elif requested:
            raise ValueError(problem)
        else:
            print(f"Leaving out a workload: {problem}", file=sys.stderr)
    if not names:
        raise ValueError("No workload fits the context; raise --max-model-len")
    return names


def _time(llm: LLM, workload: Workload, rng: random.Random) -> float:
    prompts = workload.prompts(llm._model.vocab_size, rng)
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=workload.output_tokens)
    began = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - began


def _utilisation(profiles: list[Profile], times: list[float], by_op: bool) -> dict[str, Any]:
    """Every time, rate and limit is the median of the rounds' own."""
    rounds = list(zip(profiles, times, strict=True))
    result: dict[str, Any] = _medians(
        [_rates(profile.ops, seconds, profile.bandwidth) for profile, seconds in rounds]
    )
    if by_op:
        tables = [_by_op(profile, seconds) for profile, seconds in rounds]
        idle = {"seconds": 0.0, **_rates((), 0, result["read_limit"])}
        names = dict.fromkeys(name for table in tables for name in table)
        ops: list[dict[str, Any]] = [
            {"name": name, **_medians([table.get(name, idle) for table in tables])}
            for name in names
        ]
        result["ops"] = sorted(ops, key=lambda op: -op["seconds"])
    return result


def _by_op(profile: Profile, seconds: float) -> dict[str, dict[str, float]]:
    groups: dict[str, list[Usage]] = {}
    for op in profile.ops:
        groups.setdefault(op.name, []).append(op)
    spent = {name: sum(op.seconds for op in ops) for name, ops in groups.items()}
    spent["outside the worker"] = seconds - sum(spent.values())
    return {
        name: {"seconds": own, **_rates(groups.get(name, ()), own, profile.bandwidth)}
        for name, own in spent.items()
    }


def _rates(ops: Sequence[Usage], seconds: float, bandwidth: float) -> dict[str, float]:
    """Achieved rates and their limits. Peak multiply rates differ by op, so are weighted."""
    operations, seconds = sum(op.operations for op in ops), max(seconds, 1e-9)
    least = sum(op.operations / op.multiply_rate for op in ops if op.operations)
    return {
        "read_rate": sum(op.bytes for op in ops) / seconds,
        "read_limit": bandwidth,
        "multiply_rate": operations / seconds,
        "multiply_limit": operations / least if least else 0,
    }


def _medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}


def _text(result: dict[str, Any]) -> str:
    requests, prompt, output = (result[field] for field in Workload._fields)
    tokens, kind = (prompt, "prompt") if output == 1 else (output, "output")
    lines = [
        f"{result['workload']:8} {requests:2} x ({prompt:4} in, {output:3} out) on "
        f"{result['device']} {result['seconds']:8.3f} s "
        f"{requests * tokens / result['seconds']:8.1f} {kind} tokens/s"
    ]
    if "read_rate" in result:
        lines.append(f"  {'all':29} {result['seconds'] * 1e3:9.1f} ms{_rates_text(result)}")
    for op in result.get("ops", ()):
        lines.append(f"  {op['name']:29} {op['seconds'] * 1e3:9.1f} ms{_rates_text(op)}")
    return "\n".join(lines)


def _rates_text(rates: dict[str, Any]) -> str:
    return "".join(
        f"  {rate / 1e9:6.1f} {unit}, {rate / limit:4.0%} of {limit / 1e9:.0f}"
        for kind, unit in (("read", "GB/s"), ("multiply", "GOP/s"))
        if (rate := rates[f"{kind}_rate"]) and (limit := rates[f"{kind}_limit"])
    )
