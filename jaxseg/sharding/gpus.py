"""Described GPUs, which XLA compiles for on a machine that has none. Nothing can run on them."""

from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import topologies

from jaxseg.environment import cuda12_compiler
from jaxseg.errors import JaxsegError
from jaxseg.sharding.devices import load_cuda_compiler


@dataclass(frozen=True)
class Card:
    """What XLA's compiler and the planner need to know of a GPU."""

    capability: tuple[int, int]
    cores: int
    shared_kib: int
    memory_gib: int


CARDS = {
    "p40": Card((6, 1), 30, 48, 24),
    "t4": Card((7, 5), 40, 64, 15),
    "v100": Card((7, 0), 80, 96, 16),
    "a100": Card((8, 0), 108, 163, 40),
    "h100": Card((9, 0), 132, 227, 80),
}


def compiler_options(device: jax.Device) -> dict[str, Any]:
    """What to compile with. Autotuning runs kernels, so it is off for a described GPU."""
    options: dict[str, Any] = {}
    if device.client.runtime_type == "compile_only_runtime":
        options["xla_gpu_autotune_level"] = 0
    if device.platform == "gpu" and (compiler := cuda12_compiler()):
        options["xla_gpu_cuda_data_dir"] = compiler
    return options


def card(name: str) -> Card:
    """The card of this name."""
    if name.lower() not in CARDS:
        raise JaxsegError(f"No GPU called {name!r} is described. Use {', '.join(CARDS)}.")
    return CARDS[name.lower()]


def described_gpus(name: str, count: int) -> list[jax.Device]:
    """`count` devices to compile for, with `compiler_options`."""
    found = card(name)
    load_cuda_compiler()
    fields = {
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "threads_per_core_limit": 2048,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": found.shared_kib * 1024,
        "shared_memory_per_core": found.shared_kib * 1024,
        "core_count": found.cores,
        "fpus_per_core": 64,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "registers_per_core_limit": 65536,
        "registers_per_block_limit": 65536,
        # These three only steer XLA's cost model.
        "memory_bandwidth": 10**12,
        "l2_cache_size": 6 * 2**20,
        "clock_rate_ghz": 1.4,
        # Roomy, so that a program too large for the card still compiles and shows by how much.
        "device_memory_size": 2**40,
    }
    major, minor = found.capability
    config = (
        f"gpu_device_info {{ {' '.join(f'{key}: {value}' for key, value in fields.items())} "
        f"cuda_compute_capability {{ major: {major} minor: {minor} }} }} "
        f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} '
        f'device_description_str: "{name.lower()}"'
    )
    topology = f"1x1x{count}"
    return list(
        topologies.get_topology_desc(name, "cuda", target_config=config, topology=topology).devices
    )
