"""Finds what CUDA and Vulkan need on a machine that was set up only for PyTorch."""

import ctypes.util
import os
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Containers have NVIDIA's description of its Vulkan driver here, where the loader does not look.
NVIDIA = Path("/usr/local/nvidia")


def environment(scratch: Path) -> dict[str, str]:
    """The variables for every job. It fills `scratch` with links."""
    env = dict(os.environ) | {"BURN_AMP_EXAMPLES": str(HERE / "bin")}
    libraries = [str(scratch), env.get("LD_LIBRARY_PATH", ""), str(HERE / "lib")]
    libraries += map(str, [*cuda(scratch, env), *vulkan(env)])
    return env | {"LD_LIBRARY_PATH": ":".join(filter(None, libraries))}


def cuda(scratch: Path, env: dict[str, str]) -> list[Path]:
    """Takes each part from a toolkit, the archive or PyTorch's wheels. Returns folders of libraries."""
    toolkit = Path(env.get("CUDA_PATH", "/usr/local/cuda"))
    wheels = Path(sysconfig.get_path("purelib")) / "nvidia"
    libraries = list(wheels.glob("nccl/lib"))
    if compilers := [*toolkit.glob("lib64/libnvrtc.so*"), *wheels.glob("*/lib/libnvrtc.so*")]:
        # The program looks for it under a few fixed names, and this one fits every version.
        (scratch / "libnvrtc.so").symlink_to(compilers[0])
        libraries.append(compilers[0].parent)
    if not all((toolkit / part).exists() for part in ["include/cuda_fp16.h", "nvvm/libdevice"]):
        # CubeCL takes one folder of headers, and the wheels have a part each.
        (scratch / "include").mkdir()
        (scratch / "nvvm").symlink_to(HERE / "nvvm")
        folders = [
            toolkit / "include",
            *wheels.glob("*/include"),
            wheels.parent / "triton/backends/nvidia/include",
        ]
        for header in (header for folder in folders for header in folder.glob("*")):
            if not (link := scratch / "include" / header.name).exists():
                link.symlink_to(header)
        env["CUDA_PATH"] = str(scratch)
    return libraries


def vulkan(env: dict[str, str]) -> list[Path]:
    """Names NVIDIA's driver. Returns the archive's folders for the libraries that the machine lacks."""
    drivers = {
        "VK_DRIVER_FILES": NVIDIA / "share/vulkan/icd.d/nvidia_icd.json",
        "__EGL_VENDOR_LIBRARY_FILENAMES": NVIDIA / "share/glvnd/egl_vendor.d/10_nvidia.json",
    }
    for name, path in drivers.items():
        if path.exists() and "VK_ICD_FILENAMES" not in env:
            env.setdefault(name, str(path))
    return [HERE / "lib" / name for name in ["vulkan", "EGL"] if not ctypes.util.find_library(name)]
