"""Compiles a folder of CUDA C++ files to machine code for the A100 and the H100."""

import ctypes
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

from cuda.bindings import nvrtc

ARCHITECTURES = ["sm_80", "sm_90"]
WHEELS = Path(sysconfig.get_path("purelib")) / "nvidia"


def failure(source: Path, architecture: str) -> str | None:
    """The compiler's log, if the file does not compile."""
    ctypes.CDLL(str(WHEELS / "cuda_nvrtc/lib/libnvrtc.so.12"))
    options = [f"--gpu-architecture={architecture}".encode()]
    options += [f"--include-path={folder}".encode() for folder in WHEELS.glob("*/include")]

    _, program = nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    _, code_size = nvrtc.nvrtcGetCUBINSize(program)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    if status == nvrtc.nvrtcResult.NVRTC_SUCCESS and code_size > 0:
        return None
    return f"{source.name} for {architecture}: {status!r}\n{log.decode()}"


def main() -> None:
    sources = sorted(Path(sys.argv[1]).glob("*.cu"))
    if not sources:
        sys.exit(f"error: {sys.argv[1]} has no .cu files")
    with ProcessPoolExecutor() as pool:
        jobs = [pool.submit(failure, *job) for job in product(sources, ARCHITECTURES)]
    if failures := [log for job in jobs if (log := job.result())]:
        sys.exit("\n".join(failures))
    print(f"NVRTC compiled {len(sources)} kernels for {' and '.join(ARCHITECTURES)}")


if __name__ == "__main__":
    main()
