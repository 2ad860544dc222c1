"""The results in one screen."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmarks.first_contact.plan import STAGES
from benchmarks.first_contact.results import Result

LINES, FAILURE_LINES, WIDTH = 40, 14, 200


def summary(results: Sequence[Result], path: Path, seconds: float) -> list[str]:
    stages = [[each for each in results if each.stage == stage] for stage in STAGES]
    blocks = [_block(own) for own in stages if own]
    failures = _failures([each for each in results if each.outcome == "fail"])
    while sum(map(len, blocks)) + len(failures) >= LINES:
        longest = max(blocks, key=len)
        longest[-2:] = [f"{longest[-2][: WIDTH - 4]} ..."]
    verdict = "FAILED" if failures else "Passed"
    last = f"{verdict} in {seconds:.0f} s; see {path} and {path.with_suffix('.log').name}"
    return [*(line for block in blocks for line in block), *failures, last]


def _block(results: Sequence[Result]) -> list[str]:
    stage, count = results[0].stage, Counter(each.outcome for each in results)
    heading = f"{stage}: {count['pass']} passed, {count['fail']} failed, {count['skip']} skipped"
    briefs: dict[str, list[str]] = {}
    for each in results:
        if each.brief and each.outcome != "fail":
            briefs.setdefault(each.name.split("/")[1], []).append(each.brief)
    text = " | ".join(f"{job}: {', '.join(own)}" for job, own in sorted(briefs.items()))
    lines = textwrap.wrap(text, WIDTH, initial_indent="  ", subsequent_indent="  ")
    return [f"{heading}. {STAGES[stage]}" if text and STAGES[stage] else heading, *lines]


def _failures(failed: Sequence[Result]) -> list[str]:
    """One line for each message. Every stage gets a line before any gets its second."""
    alike: dict[tuple[str, str], list[Result]] = {}
    for each in failed:
        alike.setdefault((each.stage, each.message[:80]), []).append(each)
    ranks: Counter[str] = Counter()
    ranked = []
    for first, *rest in alike.values():
        ranks[first.stage] += 1
        others = f" and {len(rest)} more" if rest else ""
        line = " ".join(f"FAIL {first.name}{others}: {first.message}".split())
        ranked.append((ranks[first.stage], line[: 2 * WIDTH]))
    lines = [line for _, line in sorted(ranked, key=lambda pair: pair[0])]
    if len(lines) > FAILURE_LINES:
        lines[FAILURE_LINES - 1 :] = [f"and {len(lines) - FAILURE_LINES + 1} other failures"]
    return lines
