"""A whole Llama's steps beside their floors, with and without `batch_invariant`."""

from __future__ import annotations

import torch

from benchmarks.first_contact.results import Result
from benchmarks.first_contact.session import Session
from benchmarks.first_contact.steps import SPARE_TOKENS, Scenario, Steps
from benchmarks.floors import graph_of
from benchmarks.gpu import SHAPES, TARGETS, Llama

DECODES, CACHE_TOKENS = 64, 60 << 10
PROFILED = "decode 1", "decode 256", "prompt 8192", "31 and 32k"


def scenarios(session: Session, steps: Steps) -> dict[str, Scenario]:
    """Their names give the real sizes, even if they are shrunk."""

    def shrunk(tokens: int) -> int:
        return session.size(tokens, tokens.bit_length())

    def short(requests: int) -> list[int]:
        return [shrunk(128)] * session.size(requests, min(requests, 2))

    found = {f"decode {n}": steps.decode(short(n)) for n in (1, 32, 256)}
    found |= {f"top-p {n}": steps.decode(short(n), temperature=0.8, top_p=0.95) for n in (1, 256)}
    found |= {f"prompt {n}": steps.prompt(shrunk(n)) for n in (128, 1024, 8192)}
    found["16k beside 200"] = steps.prompt(shrunk(16384), beside=short(200))
    found["31 and 32k"] = steps.decode([*short(31), shrunk(32000)])
    return found


def measure(session: Session, shape: str, invariant: bool) -> None:
    llama = SHAPES[session.size(shape, "tiny")]
    with session.result("load") as result:
        folder = llama.write(session.folder)
        llm = session.llm(
            folder,
            load_format="dummy",
            batch_invariant=invariant,
            block_size=16,
            num_gpu_blocks_override=session.size(CACHE_TOKENS // 16, 12),
            max_model_len=session.size(32000 + DECODES + SPARE_TOKENS, 32),
            max_num_seqs=session.size(256, 3),
            max_num_batched_tokens=session.size(8192, 16),
        )
        steps = Steps(session, llm, graph_of(folder, dummy=True), session.size(DECODES, 1))
    if result.outcome == "fail":
        return
    every = scenarios(session, steps)
    for name, scenario in every.items():
        with session.result(f"{name}/first"):  # Kernels may have to be compiled.
            steps.time(scenario)

    session.wait_for_turn()
    for name, scenario in every.items():
        with session.result(name) as result:
            rounds = session.size(3 if name.startswith("prompt") else 1, 1)
            timed = (steps.time(scenario) for _ in range(rounds))
            result.figures = min(timed, key=lambda figures: figures["seconds"])
            _describe(result, name, TARGETS[shape] if name == "decode 1" else None)
    _report_the_cost(session, shape, list(every))
    if not invariant:
        with session.result("products") as result, session.scope():
            rows = session.size((1, 32, 256), (1,))
            seconds = {n: _products_alone(session, llama, n) for n in rows}
            result.figures = {f"decode {n}": each for n, each in seconds.items()}
            each = (f"{each * 1e3:.2f} for {n}" for n, each in seconds.items())
            result.brief = f"torch's products alone {' and '.join(each)}"
    for name in PROFILED[: session.size(len(PROFILED), 1)]:
        with session.result(f"{name}/kernels") as result:
            result.figures = steps.profile(every[name])


def _describe(result: Result, name: str, target: float | None) -> None:
    seconds, floor = result.figures["seconds"], result.figures["floor"]
    share = f"{floor / seconds:.0%}" + (f" of the bandwidth; target {target:.0%}" if target else "")
    result.brief = f"{name} {seconds * 1e3:.2f} ({share})"


def _report_the_cost(session: Session, shape: str, names: list[str]) -> None:
    """The two jobs take turns, so only the later one finds both times."""
    ratios = {}
    for name in names:
        usual, invariant = (
            session.results.figures(f"speed/{job}/{name}") for job in (shape, f"{shape}-invariant")
        )
        if usual and invariant:
            ratios[name] = invariant["seconds"] / usual["seconds"]
    if ratios:
        costs = ", ".join(f"{name} {ratio - 1:+.0%}" for name, ratio in ratios.items())
        name = f"speed/{shape}-invariant/cost"
        session.results.add(Result("speed", name, figures=ratios, brief=f"it costs: {costs}"))


def _products_alone(session: Session, llama: Llama, rows: int) -> float:
    """One layer's matrices stand for all, since they already outgrow any GPU's cache."""
    width, inner = llama.hidden_size, llama.intermediate_size
    qkv = width + 2 * width // llama.num_attention_heads * llama.num_key_value_heads

    def seconds(*shapes: tuple[int, int]) -> float:
        pairs = [(session.random(rows, shape[1]), session.random(*shape)) for shape in shapes]
        return session.replayed(lambda: [torch.nn.functional.linear(*pair) for pair in pairs])

    layer = seconds((qkv, width), (width, width), (2 * inner, width), (width, inner))
    return llama.num_hidden_layers * layer + seconds((llama.vocab_size, width))
