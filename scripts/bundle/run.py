"""Runs the tests, the benchmarks and their PyTorch counterparts, and writes a report and its tables.

This is `run.py` in the archive that `scripts/gpu-bundle` makes. Each stage gets a share of the time
that is left. A job that overruns is stopped, keeps what it had printed, and is tried again after the
other stages. Its kernels are cached by then, so it gets further. The report is rewritten after every job.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from plan import Job, Planner, Stage
from system import HERE, environment
from tables import Report

# After this many, a job that runs out of time no longer holds up the next phase.
TRIES = 3
# The part of the whole time that one try may take.
LONGEST_TRY = 0.3


@dataclass
class Result:
    status: str = "not run"
    seconds: float = 0
    figures: list[object] = field(default_factory=list)
    output: list[str] = field(default_factory=list)


def execute(job: Job, env: dict[str, str], deadline: float, stop: threading.Event) -> Result:
    started, result = time.monotonic(), Result("out of time")
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = subprocess.Popen(
            job.command, cwd=HERE, env=env | job.env, stdout=log, stderr=log, start_new_session=True
        )
        while process.poll() is None and time.monotonic() < deadline and not stop.wait(0.02):
            pass
        if process.returncode is not None:
            result.status = "failed" if process.returncode else "ok"
        # The job's own children go with it.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        code = process.wait()
        log.seek(0)
        lines = log.read().splitlines()

    for line in lines:
        try:
            result.figures.append(dict(json.loads(line)))
        except (ValueError, TypeError):
            result.output.append(line)
    result.output = [*result.output[-200:], f"exit code {code}"] if code else result.output[-5:]
    result.seconds = round(time.monotonic() - started, 1)
    return result


class Run:
    def __init__(self, args: argparse.Namespace, env: dict[str, str], report: dict[str, Any]) -> None:
        self.args, self.env, self.report = args, env, report
        self.deadline = time.monotonic() + args.seconds
        self.lock, self.stop = threading.Lock(), threading.Event()

    def is_due(self, job: Job) -> bool:
        return self.report["results"][job.name]["status"] in ["not run", "out of time"]

    def save(self) -> None:
        scratch = self.args.report.with_suffix(".new")
        scratch.write_text(json.dumps(self.report, indent=1) + "\n", "utf-8")
        scratch.replace(self.args.report)
        self.args.report.with_suffix(".md").write_text(Report(self.report).markdown(), "utf-8")

    def attempt(self, job: Job, stage: Stage, deadline: float) -> None:
        if deadline - time.monotonic() < 1 or self.stop.is_set():
            return
        deadline = min(deadline, time.monotonic() + LONGEST_TRY * self.args.seconds)
        result = execute(job, self.env, deadline, self.stop)
        if stage.optional and result.status == "failed":
            result.status = "given up"
        with self.lock:
            if result.status != "ok" or " test " not in job.name:
                print(f"{job.name}: {result.status} after {result.seconds} s", flush=True)
            result.figures[:0] = self.report["results"][job.name]["figures"]
            self.report["results"][job.name] = asdict(result)
            self.save()

    def stage(self, stage: Stage, deadline: float) -> None:
        with ThreadPoolExecutor(self.args.workers if stage.side_by_side else 1) as pool:
            try:
                list(pool.map(lambda job: self.attempt(job, stage, deadline), stage.jobs))
            except BaseException:
                self.stop.set()
                raise

    def phase(self, stages: list[Stage]) -> None:
        for _ in range(TRIES):
            due = [replace(stage, jobs=list(filter(self.is_due, stage.jobs))) for stage in stages]
            due = [stage for stage in due if stage.jobs]
            for at, stage in enumerate(due):
                share = stage.share / sum(it.share for it in due[at:])
                self.stage(stage, time.monotonic() + share * (self.deadline - time.monotonic()))


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--backends", nargs="+", choices=["cuda", "wgpu"], default=["cuda", "wgpu"])
    add("--seconds", type=float, default=530, help="the limit for the whole run")
    add("--only", default="", help="run the jobs whose names match this regular expression")
    add("--report", type=Path, default=Path("report.json"), help="the tables go beside it, as .md")
    add("--resume", action="store_true", help="go on with the jobs that the report has not finished")
    add("--small", action="store_true", help="tiny sizes, to try the bundle without a GPU")
    # CubeCL keeps two threads busy in each.
    add("--workers", type=int, default=len(os.sched_getaffinity(0)) // 2, help="processes side by side")
    args = parser.parse_args()
    args.workers = max(args.workers, 1)
    if args.report.exists() != args.resume:
        problem = "does not exist" if args.resume else "exists. Pass --resume, or name another --report"
        parser.error(f"{args.report} {problem}")
    return args


def main() -> None:
    args = arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    about = {name: (HERE / name).read_text().strip() for name in ["commit", "features"]} | {
        "small": args.small
    }
    report: dict[str, Any] = about | {"backends": [], "results": {}}
    if args.resume:
        report = json.loads(args.report.read_text("utf-8"))
        if any(report.get(name) != value for name, value in about.items()):
            sys.exit(f"error: {args.report} is from another bundle, or has other sizes")
    report["backends"] = list(dict.fromkeys(report["backends"] + args.backends))

    with tempfile.TemporaryDirectory() as scratch:
        run = Run(args, environment(Path(scratch)), report)
        listed = subprocess.check_output([HERE / "bin/tests", "--list"], env=run.env, text=True)
        phases = Planner(re.findall(r"^(\S+): test$", listed, re.MULTILINE), args.small).phases(args.backends)
        needed: list[str] = []
        for stage in (stage for phase in phases for stage in phase):
            # Compiling ahead saves time only side by side.
            jobs = [] if stage.optional and args.workers == 1 else stage.jobs
            stage.jobs = [job for job in jobs if re.search(args.only, job.name)]
            for job in stage.jobs:
                report["results"].setdefault(job.name, asdict(Result()))
                needed += [] if stage.optional else [job.name]
        if not needed:
            sys.exit(f"error: no job's name matches {args.only!r}")
        run.save()
        for phase in phases:
            run.phase(phase)

    print(Report(report).markdown())
    statuses = Counter(report["results"][name]["status"] for name in set(needed))
    print(f"wrote {args.report} and {args.report.with_suffix('.md')}: {dict(statuses)}")
    sys.exit(set(statuses) != {"ok"})


if __name__ == "__main__":
    main()
