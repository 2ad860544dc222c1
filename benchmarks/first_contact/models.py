"""Real layers with random weights against transformers, and their kernels' times."""

from __future__ import annotations

import itertools
import random
import shutil
from collections.abc import Sequence

import numpy as np

from benchmarks.first_contact import checkpoints
from benchmarks.first_contact.cases import CASES, Case
from benchmarks.first_contact.oracle import WHOLE, Expected, Request, expected
from benchmarks.first_contact.session import Session
from benchmarks.first_contact.steps import SPARE_TOKENS, Steps
from benchmarks.floors import BYTES_PER_VALUE, graph_of
from benchmarks.lora import random_adapters
from core import LLM, SamplingParams
from core.plugin import Graph
from core.testing.verify.tolerance import SHORTEST_RUN, Tolerance, is_routed

LENGTHS = 150, 5, 37, 64, 1, 129, 17
"""Of the prompts, beside the case's longest."""
TOP, PROFILED_DECODES = 20, 16
Answer = list[dict[int, float]]
"""For each row, some of its columns and their values."""


def check(session: Session, name: str) -> None:
    case, rng = CASES[name], random.Random(0)
    longest = session.size(case.longest, 36 if case.longest > WHOLE else 20)
    with session.result("transformers") as result:
        path = checkpoints.write(session, case)
        graph = graph_of(path)
        count = 2 * case.options.get("enable_lora", 0)
        adapters = [*random_adapters(graph, count, 16, session.folder), None]
        ids = range(3, checkpoints.sizes_of(case, session.setup.tiny)["vocab_size"])
        forced = 0 if graph.is_encoder else session.size(16, SHORTEST_RUN // 2)
        lengths = *session.size(LENGTHS, (5,)), longest
        requests = [
            Request(rng.choices(ids, k=length), [rng.choice(ids)] * forced, adapter)
            for length, adapter in zip(lengths, itertools.cycle(adapters))
        ]
        wanted = expected(session, checkpoints.load(session, case, path), requests)
    if result.outcome == "fail":
        return
    with session.result("load") as result:
        context = longest if graph.is_encoder else max(longest + forced, session.size(WHOLE, 32))
        llm = session.llm(
            path,
            max_model_len=context,
            max_num_seqs=session.size(256, 2),
            max_num_batched_tokens=session.size(WHOLE, 20 if graph.is_encoder else 16),
            kv_cache_memory_bytes=session.size(512 << 20, 1 << 17),
            **case.options,
        )
        shutil.rmtree(session.folder / checkpoints.FOLDER)  # Before the disk has to take it all.
    if result.outcome == "fail":
        return

    with session.result("values") as result:
        # The longest prompt comes last, so that its chunks run beside the others' decodes.
        last = len(requests) - 1
        sizes = session.size((1, 32, 256), (1, 2) if case.options.get("batch_invariant") else (2,))
        batches = [[*(i % last for i in range(n - 1)), last] for n in sizes]
        answers = [_answers(llm, [requests[i] for i in batch]) for batch in batches]
        for batch, own in zip(batches, answers, strict=True):
            figures = _judge(case, graph, own, [wanted[i] for i in batch])
            result.figures[f"{len(batch)} at once"] = figures
        ratio = max(each["error"] / each["rounding"] for each in result.figures.values())
        result.brief = f"{ratio:.1f}x"
        wrong = {name: each for name, each in result.figures.items() if each["wrong_rows"]}
        assert not wrong, f"It differs from transformers: {wrong}"
        if case.options.get("batch_invariant"):
            assert all(own[-1] == answers[0][-1] for own in answers), "The batch changed some bits"

    itemsize = 1 if case.options.get("kv_cache_dtype") == "fp8" else BYTES_PER_VALUE
    steps = Steps(session, llm, graph, session.size(PROFILED_DECODES, 1), adapters, itemsize)
    decodes = () if graph.is_encoder else session.size((1, 32), (1,))
    scenarios = {  # Greedy requests would soon all repeat one token, and so choose few experts.
        f"decode {n}": steps.decode([session.size(512, 3)] * n, temperature=1) for n in decodes
    }
    scenarios["prompt"] = steps.prompt(session.size(min(context, WHOLE - SPARE_TOKENS), 3))
    with session.result("first"):  # Kernels may have to be compiled, and the profiler started.
        for scenario in scenarios.values():
            steps.profile(scenario)
    session.wait_for_turn()
    for label, scenario in scenarios.items():
        with session.result(label) as result:
            result.figures = steps.profile(scenario)
            result.brief = f"{result.figures['floor'] / result.figures['seconds']:.0%}"


def _answers(llm: LLM, requests: Sequence[Request]) -> list[Answer]:
    prompts = [request.prompt for request in requests]
    if not requests[0].forced:
        outputs = llm.embed(prompts, use_tqdm=False)
        return [[dict(enumerate(each.outputs.embedding))] for each in outputs]
    params = [
        SamplingParams(
            temperature=0, max_tokens=len(forced), allowed_token_ids=forced[:1], logprobs=TOP
        )
        for _, forced, _ in requests
    ]
    adapters = [request.adapter for request in requests]
    return [
        [{i: each.logprob for i, each in row.items()} for row in output.outputs[0].logprobs or ()]
        for output in llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
    ]


def _judge(
    case: Case, graph: Graph, answers: Sequence[Answer], wanted: Sequence[Expected]
) -> dict[str, float]:
    """Each row's error is compared with what rounding to 16 bits does to transformers."""
    errors, noise = [], []
    for answer, own in zip(answers, wanted, strict=True):
        for row, exact, rounded in zip(answer, *own, strict=True):
            columns = list(row)
            errors.append(np.array(list(row.values())) - exact[columns])
            noise.append(rounded[columns] - exact[columns])
    found, usual = (np.array([np.sqrt(np.mean(x**2)) for x in each]) for each in (errors, noise))
    if not np.isfinite(usual).all():
        raise ValueError("Transformers' own values are not finite")
    tolerance = Tolerance.around(usual, case.margin, routed=is_routed(graph.nodes))
    return {
        "error": float(np.median(found)),
        "rounding": float(np.median(usual)),
        "worst_error": float(found.max()),
        "worst_rounding": float(usual.max()),
        "wrong_rows": int(tolerance.exceeded(found, np.ones(len(found), bool)).sum()),
    }
