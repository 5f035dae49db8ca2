"""Assembles a folder of kernels for the A100 and the H100, checks the machine code, and prints a table.

A file is named KERNEL[-ACCESS-...].THREADS.cu for NVRTC, or the same with .ARCHITECTURE.ptx from LLVM.
CUDA_PATH is what scripts/cuda-toolkit prints.
"""

import ctypes
import os
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from cuda.bindings import nvrtc

ARCHITECTURES = ["sm_80", "sm_90a"]
TOOLKIT = Path(os.environ["CUDA_PATH"])

# A multiprocessor of either architecture.
REGISTERS = 65_536
MOST_THREADS = 2_048
# An H100 moves 3.35 TB/s with a latency of about 600 ns, through 132 multiprocessors.
BYTES_IN_FLIGHT = 15_200
# The 16-byte loads that a thread can have open in one round of its loop, at the least.
# An update has one more for each moment.
LOADS = {"scan": 1, "update": 2, "moments": 1, "normalize": 1, "sums": 2, "input_grad": 2}
LOADS |= {"normalize_rows": 1, "rows_grad": 2, "logits_grad": 1, "fill": 1}
# These also read a few bytes for each row, lookup, group or slice, or a seed.
WITH_SIDE_LOADS = {"dropout": 2, "column_sums": 2, "losses": 1, "chunk_sums": 1, "table_grad": 1}
WITH_SIDE_LOADS |= {"update_compact": 8, "weighted_sum": 1}
LOADS |= WITH_SIDE_LOADS
# ptxas spills a few words of these by choice, to stay at 32, 48 or 128 registers. No other may spill at all.
KNOWN_SPILLS = {
    ("decide", "NVRTC", "sm_80"),
    ("scan-gathered-f32-Sum", "LLVM", "sm_80"),
    ("update-gathered-bf16-sgd-moments1", "NVRTC", "sm_80"),
    ("update-gathered-f16-sgd-moments1", "NVRTC", "sm_80"),
    ("update-gathered-f32-adam-moments3", "LLVM", "sm_80"),
    ("update-gathered-f32-averaged-moments3", "LLVM", "sm_90a"),
    ("update-scalar-bf16-adam-moments2", "NVRTC", "sm_80"),
    ("update-scalar-bf16-sgd-moments1", "NVRTC", "sm_80"),
    ("update-scalar-f16-adam-moments2", "NVRTC", "sm_80"),
    ("update-scalar-f16-sgd-moments1", "NVRTC", "sm_80"),
    ("update-vector-rows-f32-adam-moments3", "LLVM", "sm_80"),
    ("update-vector-rows-f32-averaged-moments3", "LLVM", "sm_80"),
}
KNOWN_SPILL_BYTES = 16
# CUDA's cosine keeps an array for angles far larger than those that a normal distribution gives it.
COSINE_BYTES = 32


@dataclass
class Built:
    name: str
    compiler: str
    architecture: str
    registers: int
    resident: int
    problems: list[str]


def through_nvrtc(source: Path, architecture: str) -> bytes:
    ctypes.CDLL(str(TOOLKIT / "lib64/libnvrtc.so.12"))
    options = [f"--gpu-architecture={architecture.replace('sm', 'compute')}", f"-I{TOOLKIT}/include"]
    _, program = nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [it.encode() for it in options])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"{source.name} for {architecture}: {status!r}\n{log.decode()}")
    ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return bytes(ptx).rstrip(b"\0")


def tool(name: str, *arguments: str | Path) -> str:
    done = subprocess.run([TOOLKIT / "bin" / name, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{name} {arguments}: {done.stderr}")
    return done.stdout + done.stderr


def accesses_in_loops(cubin: Path, has_loops: bool) -> list[str]:
    """The global loads and stores between any label and a jump back to it, or else all of them."""
    lines = tool("nvdisasm", "--print-code", cubin).splitlines()
    labels: dict[str, int] = {}
    looped = set() if has_loops else set(range(len(lines)))
    for at, line in enumerate(lines):
        if line.startswith(".L_"):
            labels[line.rstrip(":")] = at
        elif (jump := re.search(r"BRA.*\((\.L_\w+)\)", line)) and jump[1] in labels:
            looped.update(range(labels[jump[1]], at))
    return [found for at in looped for found in re.findall(r"\b(?:LDG|STG|LD|ST)\.E\S*", lines[at])]


def build(source: Path, architecture: str) -> Built:
    name, threads = source.name.split(".")[:2]
    compiler, ptx = "LLVM", source
    if source.suffix == ".cu":
        compiler, ptx = "NVRTC", source.with_suffix(f".{architecture}.nvrtc")
        ptx.write_bytes(through_nvrtc(source, architecture))
    cubin = ptx.with_name(f"{ptx.name}.cubin")
    report = tool("ptxas", "--verbose", f"--gpu-name={architecture}", "--output-file", cubin, ptx)

    registers = int(re.findall(r"Used (\d+) registers", report)[0])
    # A warp's registers come in units of 256, from one of four banks.
    warps = REGISTERS // 4 // (-(-registers // 8) * 256) * 4
    resident = min(warps * 32, MOST_THREADS) // int(threads) * int(threads)
    problems = []
    local = max(map(int, re.findall(r"(\d+) bytes stack frame", report)))
    allowed = KNOWN_SPILL_BYTES if (name, compiler, architecture) in KNOWN_SPILLS else 0
    if local > (COSINE_BYTES if name.startswith("draw-") and name.endswith("-Normal") else allowed):
        problems.append(f"it spills registers, or keeps an array in local memory: {local} bytes")
    if "-vector" in name:
        kernel = name.split("-")[0]
        accesses = accesses_in_loops(cubin, kernel != "dropout")
        wide = sum(".128" in it for it in accesses)
        if wide < WITH_SIDE_LOADS.get(kernel, max(len(accesses), 1)):
            problems.append(f"its loops should move 16 bytes at a time: {sorted(set(accesses))}")
        moments = sum(map(int, re.findall(r"-moments(\d)", name)))
        if resident * 16 * (LOADS[kernel] + moments) < BYTES_IN_FLIGHT:
            problems.append(f"with {registers} registers, {resident} threads cannot fill the memory bus")
    return Built(name, compiler, architecture, registers, resident, problems)


def table(built: list[Built]) -> str:
    """Registers per thread over each kernel's variants, and the fewest resident threads."""
    columns = sorted({(it.compiler, it.architecture) for it in built})
    rows: dict[str, list[Built]] = defaultdict(list)
    for it in built:
        rows[", ".join(it.name.split("-")[:2])].append(it)
    heads = ["Kernel", *(", ".join(column) for column in columns), "Threads"]
    lines = [heads, ["---", *["--:"] * (len(heads) - 1)]]
    for name, variants in sorted(rows.items()):
        cells = [name]
        for column in columns:
            counts = [it.registers for it in variants if (it.compiler, it.architecture) == column]
            cells.append("–".join(map(str, sorted({min(counts), max(counts)}))))
        lines.append([*cells, f"{min(it.resident for it in variants):,}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    folder = Path(sys.argv[1])
    jobs = [
        (source, architecture)
        for architecture in ARCHITECTURES
        for source in [*folder.glob("*.cu"), *folder.glob(f"*.{architecture.rstrip('a')}.ptx")]
    ]
    if not jobs:
        sys.exit(f"error: {folder} has no kernels")
    with ProcessPoolExecutor() as pool:
        built = list(pool.map(build, *zip(*jobs, strict=True)))
    print(table(built))
    if problems := [f"{it.name}, {it.compiler}, {it.architecture}: {p}" for it in built for p in it.problems]:
        sys.exit("\n".join(sorted(problems)))
    print(f"ptxas assembled {len(built)} programs")


if __name__ == "__main__":
    main()
