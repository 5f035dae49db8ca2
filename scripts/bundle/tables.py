"""Turns a report into the tables of docs/benchmarks.md.

python3 tables.py REPORT
"""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from plan import MODELS, PRECISIONS

Figures = dict[str, Any]
Row = list[str]


def number(value: float | None, unit: float = 1, suffix: str = "") -> str:
    """A cell stays empty where nothing was measured."""
    if value is None:
        return ""
    scaled = value / unit
    return f"{scaled:,.{0 if scaled >= 100 else 1 if scaled >= 10 else 2 if scaled >= 1 else 3}f}{suffix}"


def ratio(above: float | None, below: float | None, suffix: str = "") -> str:
    return f"{above / below:.2f}{suffix}" if above and below else ""


def rival(own: Figures, other: Figures) -> Figures:
    """Each side takes the large sizes only if it has found a GPU, and unlike sizes do not compare."""
    return other if not own or own["large"] == other.get("large") else {}


def table(head: Row, labels: int, rows: list[Row]) -> str:
    """The first `labels` columns are text."""
    rule = "|" + "---|" * labels + "--:|" * (len(head) - labels)
    lines = ["| " + " | ".join(row) + " |" for row in [head, *rows]]
    return "\n".join([lines[0], rule, *lines[1:]]) if rows else "Not measured."


class Report:
    def __init__(self, report: dict[str, Any]) -> None:
        self.report = report
        self.results: dict[str, Figures] = report["results"]

    def cases(self, prefix: str) -> dict[str, Figures]:
        """The figures of the jobs whose names start with `prefix`, by case."""
        chosen = (result for name, result in self.results.items() if name.startswith(prefix))
        return {it["case"]: it for result in chosen for it in result["figures"] if "case" in it}

    def whole_steps(self, backend: str) -> list[str]:
        ours, theirs = self.cases(f"{backend} steps"), self.cases("pytorch steps")
        times, peaks = [], []
        for model, precision in ((model, precision) for model in MODELS for precision in PRECISIONS):
            own, other = (side.get(f"{model}-{precision}", {}) for side in [ours, theirs])
            other = rival(own, other)
            full, label = ours.get(f"{model}-f32", {}), [f"`{model}`", precision]
            ms, peak = own.get("ours_ms"), own.get("peak_bytes")
            speedups = [ratio(other.get("ms"), ms, "×"), ratio(full.get("ours_ms"), ms, "×")]
            times.append(
                [*label, number(ms), number(other.get("ms")), *speedups, str(own.get("launches", ""))]
            )
            mib = [
                number(side.get(key), 1 << 20)
                for key in ["peak_bytes", "reserved_bytes"]
                for side in [own, other]
            ]
            shares = [ratio(peak, other.get("peak_bytes")), ratio(peak, full.get("peak_bytes"))]
            peaks.append([*label, *mib[:2], *shares, *mib[2:]])
        time_head = ["Burn, ms", "PyTorch, ms", "Speedup over PyTorch", "Over Burn in f32", "Launches"]
        peak_head = [
            "Burn's peak, MiB",
            "PyTorch's",
            "Over PyTorch's",
            "Over Burn's in f32",
            "Burn's pool",
            "PyTorch's",
        ]
        return [
            table(["Model", "Type", *head], 2, rows)
            for head, rows in [(time_head, times), (peak_head, peaks)]
        ]

    def llamas(self, backend: str) -> str:
        rows, theirs = [], self.cases("pytorch llamas")
        for case, own in self.cases(f"{backend} llamas").items():
            other = rival(own, theirs.get(case, {}))
            peaks, ms = [own["peak_bytes"], other.get("peak_bytes")], [own["ours_ms"], other.get("ms")]
            sizes = [number(it, 1 << 20) for it in peaks]
            rows.append(
                [f"`{case}`", *sizes, ratio(peaks[0], peaks[1]), *map(number, ms), ratio(ms[1], ms[0], "×")]
            )
        head = ["Our peak, MiB", "PyTorch's", "Over PyTorch's", "Ours, ms", "PyTorch", "Speedup over PyTorch"]
        return table(["Llama in f16", *head], 1, rows)

    def captured_steps(self, backend: str) -> str:
        times: dict[str, list[float | None]] = {}
        for case, own in self.cases(f"{backend} host").items():
            keys = ["eager_clock_ms", "captured_ms", "pytorch_ms", "pytorch_graph_ms"]
            times[case] = [own[key] for key in keys]
        for model in MODELS:
            kinds = [("steps", f"{model}-f16"), ("captured", f"{model}-captured")]
            ours = [self.cases(f"{backend} {job}").get(case, {}) for job, case in kinds]
            theirs = [self.cases(f"pytorch {job}").get(case, {}) for job, case in kinds]
            times[model] = [it.get("ours_ms") for it in ours]
            times[model] += [rival(own, other).get("ms") for own, other in zip(ours, theirs, strict=True)]
        rows = [
            [f"`{case}`", *map(number, ms), ratio(ms[2], ms[1], "×"), ratio(ms[3], ms[1], "×")]
            for case, ms in times.items()
            if ms[1] is not None
        ]
        head = ["Ordinary, ms", "Captured", "PyTorch", "Its graph", "Speedup over PyTorch", "Over its graph"]
        return table(["Step in f16", *head], 1, rows)

    def parts(self, backend: str) -> str:
        rows = []
        for part in ["update", "norms", "loss"]:
            theirs = self.cases(f"pytorch {part}")
            for case, own in self.cases(f"{backend} {part}").items():
                other = own.get("pytorch_ms") or rival(own, theirs.get(case, {})).get("ms")
                times = [number(it) for it in [own["ours_ms"], other, own["baseline_ms"]]]
                speedup = ratio(other, own["ours_ms"], "×")
                rows.append([part, f"`{case}`", *times, speedup, number(own.get("bandwidth_fraction"))])
        head = ["Part", "Case", "Ours, ms", "PyTorch", "Burn's own", "Speedup over PyTorch", "Bandwidth"]
        return table(head, 2, rows)

    def tests(self, backend: str) -> str:
        own = {name: it["status"] for name, it in self.results.items() if name.startswith(f"{backend} test ")}
        counts = ", ".join(f"{count} {status}" for status, count in sorted(Counter(own.values()).items()))
        return f"Tests: {counts or 'none'}."

    def adapters(self, side: str) -> str:
        found = self.cases(f"{side} ").values()
        names = {it["adapter"] + (f", version {it['pytorch']}" if side == "pytorch" else "") for it in found}
        return ", ".join(f"`{name}`" for name in sorted(names)) or "nothing that was timed"

    def markdown(self) -> str:
        report = self.report
        sizes = " **These are the small sizes of a trial.**" if report["small"] else ""
        about = f"Commit {report['commit']}, with the features {report['features']}."
        blocks = [f"{about} PyTorch ran on {self.adapters('pytorch')}.{sizes}"]
        for backend in report["backends"]:
            blocks += [f"### {backend}, on {self.adapters(backend)}", self.tests(backend)]
            blocks += [*self.whole_steps(backend), self.llamas(backend), self.captured_steps(backend)]
            blocks.append(self.parts(backend))
        if failed := [name for name, it in self.results.items() if it["status"] == "failed"]:
            blocks += ["### Failed", "\n".join(f"- `{name}`" for name in failed)]
        return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    print(Report(json.loads(Path(sys.argv[1]).read_text("utf-8"))).markdown(), end="")
