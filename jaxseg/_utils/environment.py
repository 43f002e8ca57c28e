"""Settings that JAX reads from the environment as it is imported. This module imports no JAX."""

import gc
import os
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

CUDA_EXTENSION = "jax_cuda12_plugin"
# How much of a GPU the command line lets JAX take. JAX's own default leaves a quarter unused.
GPU_SHARE = 0.9

_is_command_line = False


def is_command_line() -> bool:
    """Whether this process is the `jaxseg` command, which caches its programs by default."""
    return _is_command_line


def has_nvidia_gpu() -> bool:
    """Whether an NVIDIA driver is loaded, on Linux or under WSL."""
    return any(Path(path).exists() for path in ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"))


def cuda12_compiler() -> str | None:
    """The folder of pip's CUDA 12 compiler, if that is the one to use.

    JAX looks in `nvidia.cu13` first. PyPI's torch installs that without a compiler, and JAX then
    takes whichever is on the PATH, or none. CUDA 13's refuses Pascal and Volta cards.
    """
    if "CUDA_ROOT" in os.environ or find_spec("jax_cuda13_plugin") or not find_spec("nvidia"):
        return None
    spec = find_spec("nvidia.cuda_nvcc")
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return next((folder for folder in folders if Path(folder, "bin", "ptxas").exists()), None)


def clashing_cuda_packages() -> list[str]:
    """NVIDIA's packages that are installed for both CUDA 12 and 13, whose files have one path."""
    from importlib import metadata

    names = ("nvidia-cudnn", "nvidia-nccl", "nvidia-nvshmem")
    return [
        name
        for name in names
        if all(any(metadata.distributions(name=f"{name}-cu{major}")) for major in (12, 13))
    ]


def default_cache() -> Path:
    """Where the command line and `SpatialParallel` keep compiled programs."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home, "jaxseg")


def configure_command_line() -> None:
    """Cache compiled programs, find the compiler and use the whole card. Users' settings win."""
    global _is_command_line
    _is_command_line = True
    if compiler := cuda12_compiler():
        os.environ["CUDA_ROOT"] = compiler
    if not any(name.endswith("CLIENT_MEM_FRACTION") for name in os.environ):
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(GPU_SHARE)
    if not has_nvidia_gpu():
        # With no driver, importing it only prints warnings. `plan --gpu` brings it back.
        sys.modules.setdefault(CUDA_EXTENSION, None)  # type: ignore[arg-type]


def skip_check_of_idle_cuda() -> None:
    """With no driver, JAX's CUDA plugin can only compile, and its check prints a traceback."""
    if not has_nvidia_gpu():
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


def share_process_with_pytorch() -> None:
    """Let JAX take a GPU's memory only as it needs it, and let loaders fork their workers."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if hasattr(os, "register_at_fork"):
        # A worker never calls JAX, unless it frees an array of its parent's, which could then wait
        # for a thread that it lacks.
        os.register_at_fork(after_in_child=gc.freeze)
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called")
