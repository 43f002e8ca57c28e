"""What jaxseg asks of a model, with the answers for a module that says nothing of itself."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxseg._utils.formatting import as_html, as_text, format_shape
from jaxseg.aten.io_structure import assemble_outputs
from jaxseg.errors import JaxsegError
from jaxseg.ops.pointwise import cast
from jaxseg.ops.row_tables import pad
from jaxseg.recipe import Recipe


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Outputs:
    """All that a model gives.

    Attributes:
        heads: The map that makes the mask, and then those of deep supervision.
        named: Each output. A lone one's name is empty.
        structure: How they are nested, as JSON.
    """

    heads: list[Any]
    named: dict[str, Any]
    structure: str = field(default='""', metadata={"static": True})

    @staticmethod
    def of(y: Any) -> "Outputs":
        return Outputs([y], {"": y})

    @staticmethod
    def of_call(result: Any, model: nnx.Module, rank: int) -> "Outputs":
        """What a Flax model returned. The first array with `rank` axes makes the mask."""
        named: dict[str, Any] = {}

        def structure(node: Any, path: tuple[str, ...]) -> Any:
            if names := _field_names(node):
                items = [[name, structure(getattr(node, name), (*path, name))] for name in names]
                return {"fields": items}
            if isinstance(node, tuple | list):
                items = [structure(item, (*path, str(i))) for i, item in enumerate(node)]
                return {"tuple" if isinstance(node, tuple) else "list": items}
            if isinstance(node, Mapping):
                return {"dict": [[key, structure(node[key], (*path, str(key)))] for key in node]}
            if isinstance(node, int | float | str | None):
                return {"value": node}
            named[".".join(path)] = node
            return ".".join(path)

        nesting = json.dumps(structure(result, ()))
        maps = [y for y in named.values() if getattr(y, "ndim", None) == rank]
        if not maps or not all(hasattr(y, "ndim") for y in named.values()):
            raise JaxsegError(
                f"{type(model).__name__} must return an array of (batch, *spatial, classes), alone "
                "or with others in tuples, lists, dicts and dataclasses."
            )
        return Outputs(maps[:1], named, nesting)

    def nested(self) -> Any:
        """The outputs in the tuples and dicts that the model returns."""
        return assemble_outputs(json.loads(self.structure), self.named)

    def each(self, function: Callable[[Any], Any]) -> "Outputs":
        """With `function` applied once to each distinct array."""
        done = {id(y): y for y in jax.tree.leaves(self)}
        done = {key: function(y) for key, y in done.items()}
        return jax.tree.map(lambda y: done[id(y)], self)


def _field_names(node: object) -> Sequence[str]:
    """Those of a dataclass or a named tuple."""
    return (
        [each.name for each in fields(node)] if is_dataclass(node) else getattr(node, "_fields", ())
    )


# So that a program on disk keeps the names and the nesting of its outputs.
jax.export.register_pytree_node_serialization(
    Outputs,
    serialized_name="jaxseg.Outputs",
    serialize_auxdata=lambda static: static[0].encode(),
    deserialize_auxdata=lambda data: (data.decode(),),
)


class Model(nnx.Module):
    """A network that says what it takes and gives, and has a recipe."""

    def __init__(self, in_channels: int, classes: int, spatial_dims: int) -> None:
        self.in_channels = in_channels
        self.classes = classes
        self.spatial_dims = spatial_dims
        self.recipe = Recipe()
        self._source = "{}"  # As text, because jit hashes a module's static attributes.

    @property
    def source(self) -> dict[str, Any]:
        """Where the model came from. Assign a new dict to change it."""
        return dict(json.loads(self._source))

    @source.setter
    def source(self, value: dict[str, Any]) -> None:
        self._source = json.dumps(value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "recipe" and not isinstance(value, Recipe):
            raise JaxsegError(
                f"A model's recipe is a jaxseg.recipe.Recipe, not {type(value).__name__}. Change "
                "parts of it with dataclasses.replace(model.recipe, ...)."
            )
        if name == "source":  # NNX would take the dict for a submodule.
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def __call__(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError

    def in_precision(self, x: jax.Array, dtype: Any) -> jax.Array:
        """The output, with the activations in `dtype`."""
        return self(cast(x, dtype))

    def outputs(self, inputs: Sequence[jax.Array], dtype: Any) -> Outputs:
        """Every output, from every input."""
        if len(inputs) > 1:
            raise JaxsegError(f"This model takes one input, not {len(inputs)}.")
        return Outputs.of_call(self.in_precision(inputs[0], dtype), self, inputs[0].ndim)

    def architecture(self) -> str:
        """The network in a line."""
        return type(self).__name__

    def digest(self) -> str:
        """What tells this network from another with the same weights, as its folder stores it."""
        return type(self).__name__

    @property
    def input_count(self) -> int:
        return 1

    def other_inputs(self, size: Sequence[int]) -> list[jax.ShapeDtypeStruct]:
        """The shapes and types of its further inputs, beside an image of `(batch, *spatial)`."""
        return []

    @property
    def has_several(self) -> bool:
        """Whether it takes more than one input, or gives more than one output."""
        return False

    def fit_size(self, spatial: Sequence[int]) -> tuple[int, ...]:
        """The smallest size, no smaller than `spatial`, that the network takes."""
        return tuple(spatial)

    def why_padded(self, spatial: Sequence[int]) -> str:
        """A sentence on a size that `fit_size` changes."""
        return f"This model does not take {format_shape(spatial)}."

    def fit_batch(self, batch: int, spatial: Sequence[int]) -> int:
        """`batch` if the network takes that many examples at once, or else a number it takes."""
        return batch

    def check_input(self, shape: Sequence[int], dtype: Any = jnp.float32) -> None:
        """Refuse an input that is not `(batch, *spatial, in_channels)` floats."""
        axes = "height, width" if self.spatial_dims == 2 else "depth, height, width"
        if len(shape) != self.spatial_dims + 2 or shape[-1] != self.in_channels:
            swapped = len(shape) == self.spatial_dims + 2 and shape[1] == self.in_channels
            raise JaxsegError(
                f"This model takes (batch, {axes}, {self.in_channels} channels), but the input is "
                f"{tuple(shape)}." + (" Move the channels to the last axis." if swapped else "")
            )
        if not jnp.issubdtype(dtype, jnp.floating):
            raise JaxsegError(f"The network takes floats, not {dtype}. Scale and convert them.")


class Constant(nnx.Variable):
    """A tensor that the source computed with, but did not keep among its weights."""


_VARIABLES = {"parameter": nnx.Param, "buffer": nnx.BatchStat, "constant": Constant}


def blank_tensors(held: Mapping[str, tuple[str, Sequence[int], Any]]) -> nnx.Dict:
    """Variables of these kinds, shapes and types, whose zeros take no memory."""
    return nnx.Dict(
        {
            name: _VARIABLES[kind](np.broadcast_to(np.zeros((), dtype), shape))
            for name, (kind, shape, dtype) in held.items()
        }
    )


def facts_of(model: Model) -> list[tuple[str, str]]:
    """What `jaxseg info` shows."""
    count = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))
    source = model.source
    origin = [str(source[key]) for key in ("file", "family", "class") if key in source]
    return [
        ("Network", model.architecture()),
        ("Input", f"{model.spatial_dims}-D, {model.in_channels} channel(s)"),
        ("Output", f"{model.classes} channel(s)"),
        ("Parameters", f"{count:,}"),
        *([("Source", ", ".join(origin))] if origin else []),
        ("Recipe", model.recipe.describe()),
    ]


class GraphModel(Model):
    """A model that is a graph and a table of tensors. It has no layers, so it prints a summary."""

    def __repr__(self) -> str:
        return as_text(facts_of(self))

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return as_html(facts_of(self))

    def set_view(self, use_running_average: bool | None = None, **others: Any) -> dict[str, Any]:
        """Follow `nnx.view`."""
        if use_running_average is not None:
            self.use_running_average = use_running_average
        return others


class _AnyModule(Model):
    """A view of any other module. It takes any input, unless it has these attributes itself.

    `in_channels` and `classes` are 0, for unknown.
    """

    def __init__(self, module: Any) -> None:
        super().__init__(0, 0, getattr(module, "spatial_dims", 2))
        if isinstance(recipe := getattr(module, "recipe", None), Recipe):
            self.recipe = recipe
        self.module = module

    def outputs(self, inputs: Sequence[jax.Array], dtype: Any) -> Outputs:
        x, *others = inputs
        return Outputs.of_call(self.module(cast(x, dtype), *others), self.module, x.ndim)

    def digest(self) -> str:
        return type(self.module).__name__

    @property
    def has_several(self) -> bool:
        return True

    def check_input(self, shape: Sequence[int], dtype: Any = jnp.float32) -> None:
        """The module's own code will refuse what it cannot take."""


def as_model(module: nnx.Module) -> Model:
    """Any NNX module, as something that answers a `Model`'s questions."""
    return module if isinstance(module, Model) else _AnyModule(module)


def outputs_at_any_size(model: Model, inputs: Sequence[jax.Array], dtype: Any = None) -> Outputs:
    """The outputs, with zeros added at the end of the images and cropped again if a size needs it.

    `dtype` is the type of the activations. Default: that of the first input.
    """
    x = inputs[0]
    dtype = x.dtype if dtype is None else dtype
    given = x.shape[1:-1]
    fitted = model.fit_size(given)
    added = [(0, want - have) for want, have in zip(fitted, given, strict=True)]

    def cropped(y: jax.Array) -> jax.Array:
        if y.ndim != x.ndim:
            return y
        sizes = zip(y.shape[1:-1], given, fitted, strict=True)
        return pad(y, [(0, -(out * (want - have) // want)) for out, have, want in sizes])

    padded = [pad(each, added) if each.shape[1:-1] == given else each for each in inputs]
    return model.outputs(padded, dtype).each(cropped)


def named_weights(model: nnx.Module) -> dict[str, nnx.Variable]:
    """Every parameter and buffer by its dotted name, which for a converted graph is PyTorch's."""
    return {
        weight_name(path): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
    }


def weight_name(path: tuple[object, ...]) -> str:
    """The dotted name of a path in a model's state. An imported model's table adds no level."""
    return ".".join(str(part) for part in path if part != "tensors_by_name")
