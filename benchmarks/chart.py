"""Draws how close to the machine's limits core runs, from the output of `core bench --json`.

Needs matplotlib. The targets, which this does not enforce, are 90 percent of memory bandwidth for
decode and, on the 1B shape, 75 percent of the peak matmul rate for prefill.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import pyplot, ticker

PANELS = {
    "decode": ("read", "Decode, one request: share of memory bandwidth"),
    "prefill": ("multiply", "Prefill: share of the peak matmul rate"),
}


def read(path: str) -> dict[str, Any]:
    return {each["workload"]: each for each in map(json.loads, Path(path).read_text().splitlines())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("runs", nargs="+", metavar="LABEL=FILE")
    arguments = parser.parse_args()
    runs = {label: read(path) for label, path in (run.split("=", 1) for run in arguments.runs)}
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(1, 2, figsize=(10, 2.8), sharey=True, layout="constrained")
    for axis, (workload, (kind, title)) in zip(axes, PANELS.items(), strict=True):
        results = [run[workload] for run in runs.values()]
        shares = [each[f"{kind}_rate"] / each[f"{kind}_limit"] for each in results]
        tokens = "output_tokens" if workload == "decode" else "prompt_tokens"
        speeds = [each[tokens] / each["seconds"] for each in results]
        labels = [f"{n:,.0f} tokens/s, {x:.0%}" for n, x in zip(speeds, shares, strict=True)]
        bars = axis.barh(list(runs), shares, color="#2b6cb0")
        axis.bar_label(bars, labels, label_type="center", color="white")
        axis.set(title=title, xlim=(0, max(1, *shares)))
        axis.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes[0].invert_yaxis()
    figure.savefig(arguments.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
