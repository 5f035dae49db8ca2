"""Runs the benchmarks, their PyTorch counterparts, the tests and the trainer, and writes one report.

This is `run.py` in the archive that `scripts/gpu-bundle` makes. Each job gets a share of the time that
is left. One that overruns is stopped, keeps what it had printed, and gets a second try at the end.
The report is rewritten after every job.
"""

import argparse
import ctypes.util
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
BENCHMARKS = {"step": 3, "norm": 3, "train": 5}
LAYERS = {
    "norm": ["layer-norm", "rms-norm", "layer-norm-f16", "rms-norm-f16"],
    "train": ["cross-entropy", "transformer-fused"],
}
PASSES = ["pass-encoder", "pass-causal", "pass-groupnorm", "pass-batchnorm", "pass-segmenter", "pass-flow"]
LEAST_SECONDS = 40


@dataclass
class Job:
    name: str
    share: int
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)


@dataclass
class Result:
    job: str
    status: str
    seconds: float
    figures: list[object]
    output: list[str]


def jobs(backends: list[str]) -> list[Job]:
    """The first backend and PyTorch come first and get the most time."""
    found = []
    for backend in backends:
        weight = 2 if backend == backends[0] else 1
        flags = ["--backend", backend, "--json"]
        for name, share in BENCHMARKS.items():
            if backend == backends[0]:
                found.append(Job(f"pytorch {name}", 2, [sys.executable, "pytorch.py", name]))
            found.append(Job(f"{backend} {name}", weight * share, [f"bin/{name}", *flags]))
        for name, cases in LAYERS.items():
            if backend == backends[0]:
                found.append(Job(f"pytorch {name} layers", 1, [sys.executable, "pytorch.py", name, *cases]))
            found.append(Job(f"{backend} {name} layers", weight, [f"bin/{name}", *flags, *cases]))
        if backend == backends[0]:
            cases = ["small", "large", "resnet50", "resnet50-channels-last"]
            turns = ["bin/step", "--pytorch", "--rounds", "5", *flags, *cases]
            found.append(Job(f"{backend} step in turns with pytorch", 4, turns, {"PYTHON": sys.executable}))
        compact = ["bin/step", *flags, "large-compact", "gpt2-compact"]
        found.append(Job(f"{backend} compact step", weight, compact))
        found.append(Job(f"{backend} passes", weight, ["bin/train", *flags, *PASSES]))
        found.append(Job(f"{backend} socket", weight, ["bin/train", *flags, "deep"]))
        env = {"BURN_AMP_TEST_BACKEND": backend, "BURN_AMP_EXAMPLES": str(HERE / "bin")}
        found.append(Job(f"{backend} classify", weight * 2, ["bin/classify", *flags]))
        autocast = ["bin/language", "--mode", "autocast", *flags]
        found.append(Job(f"{backend} language", weight, autocast))
        found.append(Job(f"{backend} parallel", weight, ["bin/parallel", *flags]))
        others = [] if backend == "wgpu" else ["--skip", "on_wgpu_"]
        found.append(Job(f"{backend} tests", weight * 6, ["bin/tests", *others], env))
    return found


def environment(scratch: Path) -> dict[str, str]:
    """Finds what both compilers need in a CUDA toolkit, or else in the archive and in PyTorch's wheels."""
    env = dict(os.environ)
    libraries = [env.get("LD_LIBRARY_PATH", ""), str(scratch), str(HERE / "lib")]
    if not ctypes.util.find_library("vulkan"):
        libraries.append(str(HERE / "lib/vulkan"))

    toolkit = Path(env.get("CUDA_PATH", "/usr/local/cuda"))
    wheels = Path(sysconfig.get_path("purelib")) / "nvidia"
    compilers = [*toolkit.glob("lib64/libnvrtc.so*"), *wheels.glob("*/lib/libnvrtc.so*")]
    if compilers:
        # The program looks for it under a few fixed names, and this one fits every version.
        (scratch / "libnvrtc.so").symlink_to(compilers[0])
        libraries.append(str(compilers[0].parent))
    libraries += map(str, wheels.glob("nccl/lib"))
    if not all((toolkit / part).exists() for part in ["include/cuda_fp16.h", "nvvm/libdevice"]):
        # CubeCL takes one folder of headers, and the wheels have a part each.
        (scratch / "include").mkdir()
        (scratch / "nvvm").symlink_to(HERE / "nvvm")
        triton = wheels.parent / "triton/backends/nvidia/include"
        folders = [toolkit / "include", *wheels.glob("*/include"), triton]
        for header in (header for folder in folders for header in folder.glob("*")):
            if not (link := scratch / "include" / header.name).exists():
                link.symlink_to(header)
        env["CUDA_PATH"] = str(scratch)
    env["LD_LIBRARY_PATH"] = ":".join(filter(None, libraries))
    return env


def run(job: Job, env: dict[str, str], seconds: float) -> Result:
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                job.command, cwd=HERE, env=env | job.env, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            return Result(job.name, "failed to start", 0, [], [str(error)])
        try:
            code = process.wait(seconds)
            status = f"failed with {code}" if code else "ok"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        lines = log.read().splitlines()

    result = Result(job.name, status, round(time.monotonic() - started, 1), [], [])
    for line in lines:
        try:
            result.figures.append(dict(json.loads(line)))
        except (ValueError, TypeError):
            result.output.append(line)
    result.output = result.output[-500:]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=["cuda", "wgpu"], default=["cuda", "wgpu"])
    parser.add_argument("--seconds", type=float, default=530, help="the limit for the whole run")
    parser.add_argument("--only", default="", help="run the jobs whose names contain this")
    parser.add_argument("--report", type=Path, default=Path("report.json"))
    args = parser.parse_args()

    deadline = time.monotonic() + args.seconds
    waiting = [job for job in jobs(args.backends) if args.only in job.name]
    if not waiting:
        parser.error(f"no job's name contains {args.only!r}")
    commit = (HERE / "commit").read_text().strip()
    results: list[Result] = []
    with tempfile.TemporaryDirectory() as scratch:
        env = environment(Path(scratch))
        while waiting and (left := deadline - time.monotonic()) > 1:
            share = waiting[0].share / sum(job.share for job in waiting)
            job = waiting.pop(0)
            result = run(job, env, min(left, max(share * left, LEAST_SECONDS)))
            # Compiled kernels and autotune's choices are cached, so a second try gets further.
            if result.status == "out of time" and all(it.job != job.name for it in results):
                waiting.append(job)
            print(f"{result.job}: {result.status} after {result.seconds} s", flush=True)
            results.append(result)
            report = {
                "commit": commit,
                "features": (HERE / "features").read_text().strip(),
                "results": [asdict(result) for result in results],
                "not_run": [job.name for job in waiting],
            }
            args.report.write_text(json.dumps(report, indent=1) + "\n")
    print(f"wrote {args.report}")
    latest = {result.job: result.status for result in results}
    sys.exit(bool(waiting) or any(status != "ok" for status in latest.values()))


if __name__ == "__main__":
    main()
