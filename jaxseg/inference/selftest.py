"""A quick proof that sharding gives one device's answer on the devices at hand."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxseg.models.unet import UNet
from jaxseg.sharding import transfer
from jaxseg.sharding.gpus import compiler_options
from jaxseg.sharding.mesh import describe, mesh_for

LIMIT = 1e-4

# Odd sizes, and smooth activations, whose gradients do not jump when a rounding differs.
_CASES: list[tuple[tuple[int, ...], dict[str, Any]]] = [
    ((1, 135, 101, 3), {"norm": "batch", "up": "linear"}),
    ((1, 27, 21, 19, 3), {"norm": "instance", "up": "transposed"}),
]


def self_test(devices: Sequence[jax.Device]) -> list[tuple[str, float]]:
    """The error of two small U-Nets' outputs and gradients, as a share of the largest value."""
    found = []
    for shape, options in _CASES:
        dims = len(shape) - 2
        model = UNet(
            3, 2, dims, widths=(4, 8), activation="silu", down="conv", rngs=nnx.Rngs(0), **options
        )
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        mesh = mesh_for(devices, shape)
        pairs = zip(_run(model, x, mesh), _run(model, x, mesh_for(devices[:1], shape)), strict=True)
        for part, (actual, expected) in zip(("forward", "gradient"), pairs, strict=True):
            error = float(np.abs(actual - expected).max() / np.abs(expected).max())
            found.append((f"{dims}-D {part} on {describe(mesh.shape)}", error))
    return found


def _run(model: UNet, x: np.ndarray, mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    structure, *state = nnx.split(model, nnx.Param, ...)

    def loss(params: Any, rest: Any, placed: jax.Array) -> tuple[jax.Array, jax.Array]:
        y = nnx.merge(structure, params, rest, copy=True)(transfer.trim(placed, x.shape))
        return jnp.sin(y).mean(), transfer.pad(y)

    options = compiler_options(mesh.devices.flat[0])
    with jax.set_mesh(mesh):
        step = jax.jit(jax.grad(loss, has_aux=True), compiler_options=options)
        gradients, y = step(*transfer.everywhere(state, mesh), transfer.place(x, mesh))
    flat = [transfer.fetch(gradient).ravel() for gradient in jax.tree.leaves(gradients)]
    return transfer.fetch(y, (*x.shape[:-1], model.classes)), np.concatenate(flat)
