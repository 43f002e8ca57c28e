"""The model that runs a graph which was traced from a Flax model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg._utils.digests import digest
from jaxseg._utils.formatting import format_shape
from jaxseg.aten import guards
from jaxseg.errors import JaxsegError
from jaxseg.jaxpr.named_layers import is_naming
from jaxseg.jaxpr.spatial import call_split
from jaxseg.jaxpr.stored.replay import Replayer
from jaxseg.models.base import GraphModel, Outputs, blank_tensors


@dataclass(frozen=True)
class Extents:
    """The extents that one axis may have: `step * count + offset`, for any count from `least`.

    Attributes:
        step: 0 if `offset` is the only extent.
        is_required: Whether the model itself failed between these, so that padding changes no
            answer that it gave.
    """

    step: int
    offset: int
    least: int = 0
    is_required: bool = False

    def count(self, extent: int) -> int | None:
        """What the axis's name stands for in the graph's sizes. None if the graph does not hold."""
        if not self.step:
            return 0 if extent == self.offset else None
        count, rest = divmod(extent - self.offset, self.step)
        return None if rest or count < self.least else count

    def rounded_up(self, extent: int) -> int:
        return extent + (self.offset - extent) % self.step if self.step else extent

    def __str__(self) -> str:
        first = self.step * self.least + self.offset
        return (
            f"{first}, {first + self.step}, {first + 2 * self.step}, …" if self.step else str(first)
        )


class SavedProgram:
    """The contents of `graph.json`. Programs with the same text are equal."""

    version = 3

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.text = json.dumps(data, separators=(",", ":"))
        self.data = data
        self.extents = [Extents(**each) for each in data["extents"]]

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SavedProgram) and self.text == other.text


class Saved(GraphModel):
    """A Flax model without its code. Its tensors have the names and the layouts that they had.

    It starts with zeros for weights. `model.train()` and `model.eval()` choose between its graphs.
    """

    def __init__(self, program: SavedProgram) -> None:
        data = program.data
        super().__init__(data["channels"], data["classes"], len(program.extents) - 1)
        self.program = program
        self.use_running_average = True
        held = data["tensors"].items()
        self.tensors_by_name = blank_tensors(
            {name: (each["kind"], each["shape"], jnp.dtype(each["dtype"])) for name, each in held}
        )

    @property
    def has_several(self) -> bool:
        return self.program.data["eval"]["structure"] != ""

    @property
    def can_train(self) -> bool:
        return "refusal" not in self.program.data["train"]

    def __call__(self, x: jax.Array) -> Any:
        return self.outputs([x], x.dtype).nested()

    def in_precision(self, x: jax.Array, dtype: Any) -> jax.Array:
        return self.outputs([x], dtype).heads[0]

    def outputs(self, inputs: Sequence[jax.Array], dtype: Any) -> Outputs:
        if len(inputs) > 1:
            raise JaxsegError(f"This model takes one input, not {len(inputs)}.")
        (x,) = inputs
        self.check_input(x.shape, x.dtype)
        mode = self.program.data["eval" if self.use_running_average else "train"]
        if "refusal" in mode:
            raise JaxsegError(
                f"This model was saved without its train mode, since {mode['refusal']}. To predict "
                "with it, call model.eval()."
            )
        tensors = {name: variable.get_value() for name, variable in self.tensors_by_name.items()}
        replayer = Replayer(self._counts(x.shape[:-1]), tensors)

        def run(x: jax.Array) -> list[jax.Array]:
            weights = (tensors[name] for name in mode["reads"])
            return replayer.run(mode["graph"], x.astype(np.float32), *weights)

        results = run(x) if is_naming.value else call_split(run, [x], dtype)
        count = len(mode["outputs"])
        for name, value in zip(mode["writes"], results[count:], strict=True):
            self.tensors_by_name[name].set_value(value)
        named = dict(zip(mode["outputs"], results, strict=False))
        return Outputs([named[mode["head"]]], named, json.dumps(mode["structure"]))

    def takes(self, size: Sequence[int]) -> bool:
        """Whether its graphs hold for `(batch, *spatial)`."""
        try:
            self._counts(size)
        except JaxsegError:
            return False
        return True

    def _counts(self, size: Sequence[int]) -> list[int]:
        counts = list(map(Extents.count, self.program.extents, size))
        if counts[0] is None:
            raise JaxsegError(
                f"This model takes a batch of {self.program.extents[0]}, not {size[0]}."
            )
        if None in counts:
            raise JaxsegError(
                f"{self.why_padded(size[1:])} Pad the input to "
                f"{format_shape(self.fit_size(size[1:]))}, or use jaxseg.Predictor, which pads and "
                "crops."
            )
        known = [count or 0 for count in counts]
        if guards.evaluate(" or ".join(["0", *self.program.data["unless"]]), known)[0]:
            raise self._refusal(
                f"{format_shape(size[1:])} in a batch of {size[0]}, where its code goes another way"
            )
        return known

    def fit_size(self, spatial: Sequence[int]) -> tuple[int, ...]:
        axes = self.program.extents[1:]
        pairs = zip(axes, spatial, strict=True)
        fitted = tuple(axis.rounded_up(n) if axis.is_required else n for axis, n in pairs)
        if None in map(Extents.count, axes, fitted):
            raise self._refusal(format_shape(spatial))
        return fitted

    def _refusal(self, size: str) -> JaxsegError:
        window = format_shape(self.program.data["traced"])
        return JaxsegError(
            f"This model was saved for the sizes {self._sizes()}, and not for {size}. Save it "
            f"again with that input_shape, or run it in windows, with --window {window}."
        )

    def fit_batch(self, batch: int, spatial: Sequence[int]) -> int:
        axis = self.program.extents[0]
        return batch if axis.step else axis.offset

    def _sizes(self) -> str:
        return " × ".join(
            f"({axis})" if axis.step else str(axis) for axis in self.program.extents[1:]
        )

    def digest(self) -> str:
        return digest(self.program.text)

    def architecture(self) -> str:
        nodes = self.program.data["eval"]["graph"]["nodes"]
        return f"a graph of {len(nodes)} JAX ops, for the sizes {self._sizes()}"
