"""A function of maps within a budget: whole if it can be, and otherwise in tiles."""

from functools import partial

from jaxseg._utils.formatting import format_shape
from jaxseg.engine.choose import cheapest
from jaxseg.engine.memory import as_flag, format_bytes
from jaxseg.engine.runtime import Runtime
from jaxseg.engine.tiled.program import TiledFunction, fit_function
from jaxseg.engine.whole import Problem, WholeFunction
from jaxseg.errors import JaxsegError


def within_budget(problem: Problem, runtime: Runtime) -> WholeFunction | TiledFunction:
    """Raises JaxsegError, with a budget that works, if nothing fits."""
    found = cheapest(
        runtime,
        whole=partial(WholeFunction, problem, runtime),
        tiles=partial(fit_function, problem, runtime),
        # Between two programs, "none" would keep much that XLA spares within one, such as each
        # step of a norm and a copy of each block with its halo.
        levels=("layers", "blocks") if problem.has_backward else ("none",),
    )
    if isinstance(found, TiledFunction) or found.fits(runtime.budget):
        return found
    batch, *spatial, _ = problem.maps[0].shape
    needed = found.executable.bytes_per_device
    raise JaxsegError(
        f"A batch of {batch} at {format_shape(spatial)} needs "
        f"{format_bytes(needed, round_up=True)} on each of {len(runtime.devices)} device(s), and "
        f"no tiles fit in {format_bytes(runtime.budget)}. Give "
        f'memory="{as_flag(needed)}" if they have that much, or use more devices or 16 bits.'
    )
