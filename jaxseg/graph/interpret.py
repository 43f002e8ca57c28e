"""Running a stored graph at one shape, by lowering each PyTorch op to `ops`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxseg.errors import JaxsegError
from jaxseg.graph.context import Context, current
from jaxseg.graph.image import in_order
from jaxseg.graph.lowerings import find
from jaxseg.graph.lowerings.products import forced
from jaxseg.graph.program import Mode, Ref
from jaxseg.graph.tensor import Map, plain


def interpret(
    mode: Mode, x: Any, tensors: Mapping[str, Any], key: Callable[[], jax.Array]
) -> tuple[Any, dict[str, Any]]:
    """The output for a channels-last input, and the new value of each buffer that was written."""
    values: dict[Any, Any] = {**tensors, None: Map.of(x)}
    written = {}
    context = Context(x.dtype, key)

    def resolve(argument: Any, lazy: bool) -> Any:
        if isinstance(argument, list):
            return [resolve(item, lazy) for item in argument]
        if isinstance(argument, Ref):
            return values[argument.to] if lazy else forced(values[argument.to])
        return argument

    token = current.set(context)
    try:
        for number, node in enumerate(mode.nodes):
            context.where = f"{node.op.partition('.')[0]} at {node.at or 'an unknown line'}"
            lowering = find(node.op)
            args = [resolve(argument, lowering.is_lazy) for argument in node.args]
            kwargs = {name: resolve(value, False) for name, value in node.kwargs.items()}
            values[number] = lowering.function(*args, **kwargs)
            if node.writes:
                values[node.writes] = written[node.writes] = plain(forced(values[number]))
        return in_order(resolve(mode.output, False), x.ndim - 2).data, written
    except JaxsegError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise JaxsegError(
            f"The model cannot run on an input of shape {x.shape}: {context.where} fails "
            f"({str(error).splitlines()[0][:200] if str(error) else type(error).__name__}). "
            "Check that PyTorch takes this size, and convert the model again at it."
        ) from error
    finally:
        current.reset(token)
