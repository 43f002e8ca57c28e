"""Starting JAX and finding its devices, or making several CPU devices to stand in for GPUs.

This is also where JAX's CUDA plugin is kept from loading on a machine with no GPU, until
`load_cuda_compiler` needs it to compile for one.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import jax

from jaxseg._utils import private_jax
from jaxseg._utils.environment import CUDA_EXTENSION, clashing_cuda_packages, has_nvidia_gpu
from jaxseg._utils.private_jax import CUDA_PLUGINS
from jaxseg.errors import JaxsegError, notice

# A CPU collective aborts the process when a device is about a minute late, which is normal when
# several devices share a few cores on a large image.
_COLLECTIVE_TIMEOUT_FLAGS = (
    "--xla_cpu_collective_call_terminate_timeout_seconds",
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds",
)
_ONE_DAY = 24 * 60 * 60
_postponed_plugins: list[str] = []


def prepare(cpu_devices: int | None = None) -> None:
    """Set what XLA reads as it starts. Raises RuntimeError if the CPU count comes too late."""
    flags = os.environ.get("XLA_FLAGS", "")
    missing = [f"{flag}={_ONE_DAY}" for flag in _COLLECTIVE_TIMEOUT_FLAGS if flag not in flags]
    os.environ["XLA_FLAGS"] = " ".join([flags, *missing]).strip()
    if cpu_devices is not None:
        jax.config.update("jax_num_cpu_devices", cpu_devices)


def use_cpu_devices(count: int) -> None:
    """Run on `count` CPU devices, to try sharding without GPUs. Call it before JAX starts."""
    if count < 1:
        raise JaxsegError(f"Cannot make {count} CPU devices. Ask for at least 1.")
    try:
        prepare(count)
    except RuntimeError:
        if jax.default_backend() != "cpu" or jax.local_device_count() != count:
            raise JaxsegError(
                f"JAX has already started, with {jax.device_count()} {jax.default_backend()} "
                f"device(s). Call jaxseg.use_cpu_devices({count}) before any other use of JAX; "
                "in a notebook, restart the kernel first."
            ) from None
    jax.config.update("jax_platforms", "cpu")
    # JAX loads a CUDA plugin even so, and logs a traceback if that finds no CUDA runtime.
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


def start(count: int | None = None) -> list[jax.Device]:
    """Start JAX and give `count` devices (default: all). With no accelerator, make CPU devices."""
    try:
        prepare(count)
    except RuntimeError:
        prepare()  # JAX has already started, so the number of devices cannot change.
    if has_nvidia_gpu() and (clashing := clashing_cuda_packages()):
        notice(
            f"The CUDA 12 and 13 builds of {', '.join(clashing)} are both installed, and overwrite "
            "each other's files. PyPI's torch brings CUDA 13: make a new environment that has "
            "jaxseg's `cuda` or `pascal` extra without torch, or with torch's CPU build."
        )
    devices = available_devices()
    kind = devices[0].platform.upper()
    if count is not None and count > len(devices):
        raise JaxsegError(
            f"Asked for {count} devices, but there are only {len(devices)} {kind} device(s). "
            f"Use at most {len(devices)}."
        )
    if kind == "CPU" and has_nvidia_gpu() and jax.config.values["jax_platforms"] != "cpu":
        notice(
            "An NVIDIA GPU is present, but JAX fell back to the CPU. Install jaxseg's `cuda` "
            "extra, or `pascal` for a P40, P100, V100 or GTX 10 series card."
        )
    elif kind == "CPU" and count is not None and count > 1:
        notice(f"No accelerator in use: running on {count} CPU devices.")
    return devices[:count]


def available_devices() -> list[jax.Device]:
    """Start JAX and give its devices, with no notice: for work that needs no accelerator."""
    with _without_idle_plugins():
        return jax.devices()


@contextmanager
def _without_idle_plugins() -> Iterator[None]:
    """Postpone loading the CUDA plugin if there is no driver: it takes seconds and logs a
    traceback.
    """
    hidden = [] if has_nvidia_gpu() else [n for n in CUDA_PLUGINS if n not in sys.modules]
    _postponed_plugins.extend(name for name in hidden if name not in _postponed_plugins)
    with private_jax.hiding_plugins(hidden):
        yield


@contextmanager
def _native_stderr_muted() -> Iterator[None]:
    """Silence the plugin, which warns of the missing driver before its log level can be set."""
    original = os.dup(2)
    muted = os.open(os.devnull, os.O_WRONLY)
    os.dup2(muted, 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
        os.close(muted)


def load_cuda_compiler() -> None:
    """Register XLA's CUDA plugin as a compiler, whether or not there is a GPU."""
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    available_devices()
    if sys.modules.get(CUDA_EXTENSION, True) is None:
        del sys.modules[CUDA_EXTENSION]
    while _postponed_plugins and not any(name in sys.modules for name in CUDA_PLUGINS):
        with suppress(ModuleNotFoundError), _native_stderr_muted():
            private_jax.load_plugin(_postponed_plugins.pop(0))
    if not any(name in sys.modules for name in CUDA_PLUGINS):
        raise JaxsegError(
            "Compiling for a GPU takes XLA's CUDA plugin, which runs on Linux. Install jaxseg's "
            "`plan` extra: it needs no GPU."
        )


def platform() -> str:
    """What the code being traced is for: "cpu", "gpu" or "tpu"."""
    return private_jax.traced_platform() or jax.default_backend()
