"""Settings that JAX reads from the environment as it is imported. This module imports no JAX."""

import os
from importlib.util import find_spec
from pathlib import Path


def cuda12_compiler() -> str | None:
    """The folder of pip's CUDA 12 compiler, if that is the one to use.

    JAX looks in `nvidia.cu13` first. PyPI's torch installs that without a compiler, and JAX then
    takes whichever is on the PATH, or none. CUDA 13's refuses Pascal and Volta cards.
    """
    if "CUDA_ROOT" in os.environ or find_spec("jax_cuda13_plugin") or not find_spec("nvidia"):
        return None
    found = find_spec("nvidia.cuda_nvcc")
    folders = list(found.submodule_search_locations or ()) if found else []
    return next((folder for folder in folders if Path(folder, "bin", "ptxas").exists()), None)


def configure_command_line() -> None:
    """Keep compiled programs between runs, and find the compiler. The user's settings win."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    if os.access(home if Path(home).exists() else Path(home).parent, os.W_OK):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(home, "jaxseg")))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if compiler := cuda12_compiler():
        os.environ["CUDA_ROOT"] = compiler
