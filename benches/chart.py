"""Draws the lines of a benchmark's `--json` output, read from standard input. Needs matplotlib.

cargo bench --bench step -- --backend wgpu --json | python benches/chart.py docs/step.svg
"""

import json
import sys

import matplotlib
from matplotlib.figure import Figure

SIDES = {
    "baseline_ms": ("Burn's AdamW, unscaled and checked per tensor", "#8c959f"),
    "bare_adamw_ms": ("Burn's AdamW alone", "#d0d7de"),
    "ours_ms": ("burn-amp", "#d1491f"),
}


def main() -> None:
    cases = [json.loads(line) for line in sys.stdin if line.startswith("{")]
    if len(sys.argv) != 2 or not cases:
        sys.exit(__doc__)

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure(figsize=(7, 1.2 + 0.75 * len(cases)), layout="constrained")
    rows = figure.subplots(len(cases), squeeze=False)[:, 0]
    labels, colours = zip(*SIDES.values(), strict=True)
    for case, axes in zip(cases, rows, strict=True):
        times = [case[key] for key in SIDES]
        bars = axes.barh(labels, times, height=0.9, color=colours)
        axes.bar_label(bars, fmt="{:,.1f} ms", padding=3)
        axes.set_ylabel(case["case"], rotation=0, ha="right", va="center")
        axes.set(xticks=[], yticks=[], xlim=(0, 1.18 * max(times)), ylim=(2.5, -0.5), frame_on=False)
    figure.legend(bars, labels, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"One optimizer step on {cases[0]['adapter']}. Each case has its own scale.", size=10)
    figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()
