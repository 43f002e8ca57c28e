"""The device mesh: building one, checking one, and choosing the split whose halos cost least.

Every mesh has the four axes in `AXES`, and an axis of size 1 splits nothing. A "layout" is what a
user may give in its place: a mesh, or just the devices.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jaxseg.errors import JaxsegError

AXES = ("batch", "depth", "height", "width")

# How many times slower than its own memory a card reaches a neighbour: 5 by NVLink, 100 by PCIe.
_SLOWER_LINK = 50

# A mesh, or the devices to choose one over once the input's shape is known.
Layout = Mesh | Sequence[jax.Device]


def spatial_axes(spatial_dims: int) -> tuple[str, ...]:
    """The mesh axes that split an image (2) or a volume (3)."""
    return AXES[len(AXES) - spatial_dims :]


def count_devices(sizes: Mapping[str, int], expected: int | None = None) -> int:
    """How many devices a mesh of these sizes takes."""
    for name, size in sizes.items():
        if name not in AXES:
            raise JaxsegError(f"A mesh has no axis {name!r}. Use {', '.join(AXES)}.")
        if size < 1:
            raise JaxsegError(
                f"The mesh axis {name}={size} has no devices. Use a size of 1 or more."
            )
    count = math.prod(sizes.values())
    if expected not in (None, count):
        raise JaxsegError(
            f"The mesh {format_mesh(sizes)} takes {count} devices, not {expected}. "
            "Leave out --devices, or make the sizes multiply to it."
        )
    return count


def make_mesh(*, devices: Sequence[jax.Device] | None = None, **sizes: int) -> Mesh:
    """Arrange devices along the axes `batch`, `depth`, `height` and `width`.

    With no sizes, all devices split `height`.

    >>> import jaxseg  # With no GPUs, call jaxseg.use_cpu_devices(4) first.
    >>> dict(jaxseg.make_mesh(height=2, width=2).shape)
    {'batch': 1, 'depth': 1, 'height': 2, 'width': 2}
    """
    devices = jax.devices() if devices is None else devices
    sizes = sizes or {"height": len(devices)}
    count = count_devices(sizes)
    if count > len(devices):
        raise JaxsegError(
            f"The mesh {format_mesh(sizes)} takes {count} devices, but there are {len(devices)}. "
            f"Use a smaller mesh or, without GPUs, call jaxseg.use_cpu_devices({count}) first."
        )
    grid = np.array(devices[:count]).reshape([sizes.get(name, 1) for name in AXES])
    # Explicit axes, JAX's default, reject sizes that do not divide the mesh.
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def format_mesh(sizes: Mapping[str, int]) -> str:
    """Mesh sizes as `--mesh` takes them."""
    return ",".join(f"{name}={size}" for name, size in sizes.items() if size != 1) or "height=1"


def devices_of(layout: Layout | None) -> list[jax.Device]:
    """The devices in a layout. With none, those of the mesh that is set, or else all."""
    layout = default_layout() if layout is None else layout
    if isinstance(layout, Mesh):
        return list(layout.devices.flat)
    devices = list(layout) if isinstance(layout, Iterable) else []
    if not devices or not all(hasattr(device, "platform") for device in devices):
        raise JaxsegError(
            f"{layout!r} is not a mesh or a list of devices. Give one such as "
            "jaxseg.make_mesh(height=2), or jax.devices()[:2]."
        )
    return devices


def default_layout() -> Layout:
    """The mesh set by `jax.set_mesh`, or else all devices."""
    mesh = jax.sharding.get_mesh()
    return jax.devices() if mesh.empty else mesh


def mesh_for(layout: Layout | None, shape: Sequence[int]) -> Mesh:
    """The mesh for inputs of shape `(batch, *spatial, channels)`.

    A given mesh is checked. Otherwise the devices split the batch as far as it divides, and then
    space, where halos cost least. CPUs get the shortest cuts. On accelerators XLA copies a shard
    once for each split axis, to join its halos, so a large input is split along one.
    """
    layout = default_layout() if layout is None else layout
    batch, *spatial, _ = shape
    names = spatial_axes(len(spatial))
    if isinstance(layout, Mesh):
        for name, size in layout.shape.items():
            if size > 1 and name not in ("batch", *names):
                raise JaxsegError(
                    f"A {len(spatial)}-D model cannot be split along {name!r}. "
                    f"Use the mesh axes batch, {', '.join(names)}."
                )
        sizes = {name: layout.shape.get(name, 1) for name in AXES}
        # A user's mesh may lack axes or have them in another order. Each device keeps its place.
        order = sorted(range(len(layout.axis_names)), key=lambda i: _rank(layout.axis_names[i]))
        return make_mesh(**sizes, devices=list(layout.devices.transpose(order).flat))

    over_batch = math.gcd(batch, len(layout))
    spatial_devices = len(layout) // over_batch
    factors = [n for n in range(spatial_devices, 0, -1) if spatial_devices % n == 0]
    splits = (
        s
        for s in itertools.product(factors, repeat=len(spatial))
        if math.prod(s) == spatial_devices
    )
    copy_cost = 0 if layout[0].platform == "cpu" else 1 / _SLOWER_LINK

    def cost(split: Sequence[int]) -> float:
        """Add up the halos, as a fraction of a feature map, and a copy for each split axis."""
        axes = zip(split, spatial, strict=True)
        return sum((n - 1) / size + copy_cost for n, size in axes if n > 1)

    cheapest = min(splits, key=cost)
    return make_mesh(batch=over_batch, **dict(zip(names, cheapest, strict=True)), devices=layout)


def _rank(name: str) -> int:
    return AXES.index(name) if name in AXES else len(AXES)
