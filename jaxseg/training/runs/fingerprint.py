"""What tells one call of `fit` from another, beyond its plain settings.

`fit` is given objects: a model that it changes in place, functions, and loaders that may be random.
A checkpoint holds digests of them, and a later call resumes it only if they match. Where that
cannot be told, the call may train on, with a notice, but never just takes the run's result.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jaxseg._utils.digests import array_digest, digest
from jaxseg._utils.formatting import format_shape
from jaxseg.engine.problem import Array, Tensors
from jaxseg.engine.trace_digests import trace_digests, versions
from jaxseg.errors import JaxsegError, notice
from jaxseg.training.batch import Batch
from jaxseg.training.data.loader import BatchSource
from jaxseg.training.runs.checkpoint import AGAIN, Progress, another_run
from jaxseg.training.state import Gradients
from jaxseg.training.step import StepOptions
from jaxseg.training.trainer import Trainer

_SAMPLED_BATCHES = 32
# A loader that shuffles is read this far for the examples that a run began with.
_SEARCHED_BATCHES = 128
_SEARCHED_PASSES = 12
_NETWORK = "what the network computes"
_LOSS = "the loss"
_OPTIMISER = "the optimiser or its rate"

# A run's folder and first weights, and others that it has left in a model of this process. After
# an interruption, those may be newer than any checkpoint.
_left_in_models: set[tuple[Path, str, str]] = set()


@dataclass
class Digests:
    """What a checkpoint holds of its call.

    Attributes:
        weights: The first weights, and then those of each checkpoint.
        start: All the first tensors, with running statistics.
        sizes: For each source of batches, how many it has, if it is a loader that says.
        examples: For each source of batches, the examples in each of its first batches.
        length: The `steps` and `epochs` that were asked for.
        shapes: Those of the batch for which the code was traced.
        code: The traces of the network, the loss and the optimiser, made under `versions`.
    """

    weights: list[str]
    start: str
    sizes: list[int | None]
    examples: list[list[list[str]]]
    length: list[int | None]
    shapes: Any = None
    code: dict[str, str] = field(default_factory=dict)
    versions: str = ""


class Fingerprint:
    """The digests of one call. `sources` are those to train on, and then any to validate on."""

    def __init__(
        self,
        trainer: Trainer,
        sources: Sequence[BatchSource],
        length: Sequence[int | None],
        folder: Path,
    ) -> None:
        self._trainer = trainer
        self._sources = sources
        self._folder = folder
        tensors = trainer.network.read()
        self._digests = Digests(
            weights=[self._weights(tensors)],
            start=digest({name: array_digest(array) for name, array in tensors.items()}),
            sizes=[None if _is_list(source) else source.length() for source in sources],
            examples=[[] for _ in sources],
            length=list(length),
        )
        self._doubts: list[str] = []

    def note_batch(self, source: BatchSource, index: int, batch: Batch) -> None:
        """A source has given this batch, at `index` in a pass."""
        sample = self._digests.examples[self._sources.index(source)]
        if index == len(sample) < _SAMPLED_BATCHES:
            sample.append(_examples(batch))
        if self._digests.shapes is None:
            part = self._trainer.part_specs(batch)
            self._digests.shapes = jax.tree.map(
                lambda a: f"{a.dtype.name} {format_shape(a.shape)}", (part.inputs, *part.targets)
            )

    def note_weights(self, tensors: Tensors) -> None:
        """The model is given these, so it may come back with them to resume."""
        _left_in_models.add(
            (self._folder.resolve(), self._digests.weights[0], self._weights(tensors))
        )

    def for_checkpoint(self, tensors: Tensors) -> dict[str, Any]:
        """The digests as JSON, for a checkpoint of these tensors."""
        digests = self._digests
        digests.weights.append(self._weights(tensors))
        if not digests.versions:
            self._trace()
        return asdict(digests)

    def resume(self, progress: Progress, tensors: Tensors, first_loss: Callable[[], float]) -> None:
        """Refuse another call's checkpoint, which has this progress and these tensors.

        `first_loss` takes this call's first step. It is used only if the checkpoint has no digests.
        """
        if progress.fingerprint is None:
            self._compare_first_step(progress, tensors, first_loss)
        else:
            self._compare(Digests(**progress.fingerprint))
        for doubt in self._doubts:
            notice(f"The run goes on, although {doubt}.")

    def check_result(self) -> None:
        """No step was left to take. Refuse the run's result if it may be another call's."""
        if self._doubts:
            raise JaxsegError(
                f"{self._folder} holds a finished run that may be another, since "
                f"{self._doubts[0]}. If it is this one, open it with jaxseg.load, or ask for more "
                f"steps. If not: {AGAIN}"
            )

    def _compare_first_step(
        self, progress: Progress, tensors: Tensors, first_loss: Callable[[], float]
    ) -> None:
        weights = self._digests.weights
        weights += map(self._weights, filter(None, [tensors, progress.best]))
        notice(f"An earlier jaxseg began {self._folder}, so its optimiser cannot be compared.")
        if weights[0] in weights[1:]:
            return
        if math.isclose(first_loss(), progress.losses[0], rel_tol=1e-3):
            return
        if all(map(_is_list, self._sources)):
            raise another_run(self._folder, ["its first weights, loss or precision"])
        self._doubts.append("its first step had another loss than this call's would")

    def _compare(self, before: Digests) -> None:
        (present,) = self._digests.weights
        was_left = (self._folder.resolve(), before.weights[0], present) in _left_in_models
        if not (was_left or present in before.weights[1:] or self._digests.start == before.start):
            raise another_run(self._folder, ["the weights that it began from"])
        pairs = zip(self._digests.sizes, before.sizes, strict=True)
        if any(None not in pair and pair[0] != pair[1] for pair in pairs):
            raise another_run(self._folder, ["the batches"])
        self._digests = replace(before, length=self._digests.length)
        self._trace()
        if changed := self._changed_code(before) or self._changed_data(before):
            raise another_run(self._folder, changed)

    def _weights(self, tensors: Mapping[str, Array]) -> str:
        """Running statistics are left out, since any call in train mode moves them."""
        network = self._trainer.network
        names = [*network.parameters, *network.random_keys]
        return digest({name: array_digest(np.asarray(tensors[name])) for name in names})

    def _changed_code(self, before: Digests) -> list[str]:
        now = self._digests
        changed = [name for name, trace in before.code.items() if now.code.get(name) != trace]
        if not before.code:
            self._doubts.append("its code could not be traced for comparison")
        if changed and before.versions != now.versions:
            self._doubts.append("other versions of jaxseg, JAX, Flax or Optax traced its code")
            return []
        if _OPTIMISER in changed and before.length != now.length and self._has_schedule():
            self._doubts.append("its optimiser's schedule has changed with its length")
            changed.remove(_OPTIMISER)
        # The loss is traced on the network's outputs, so it changes with them.
        return [name for name in changed if name != _LOSS or _NETWORK not in changed]

    def _changed_data(self, before: Digests) -> list[str]:
        for source, sample in zip(self._sources, before.examples, strict=True):
            verdict = _has_sample(source, sample)
            if verdict is None:
                self._doubts.append("its first batches did not come again, and may be random")
            elif not verdict:
                return ["the batches"]
        return []

    def _has_schedule(self) -> bool:
        def is_schedule(state: Any) -> bool:
            injected = getattr(state, "hyperparams_states", None)
            return isinstance(state, optax.ScaleByScheduleState) or bool(injected)

        states = self._trainer.layout.shapes.optimizer
        return any(map(is_schedule, jax.tree.leaves(states, is_leaf=is_schedule)))

    def _trace(self) -> None:
        """In float32, since the precision may change within a run."""
        trainer = self._trainer
        digests = self._digests
        functions = replace(trainer.functions, options=StepOptions(loss=trainer.options.loss))
        blanks = Batch(*_blanks(digests.shapes))

        def forward(tensors: Tensors, part: Batch) -> Any:
            outputs, written = functions.forward(part.inputs, tensors, train=True)
            return (outputs, written), functions.criterion(outputs, part, blanks.lacks_channels())

        def update(tensors: Tensors, gradients: Tensors, loss: jax.Array) -> Any:
            # An optimiser may keep its rate in its state, so that is made in the trace too.
            state = functions.first_state(tensors)
            groups = range(len(trainer.groups))
            step = Gradients(loss, gradients, buffers={})
            state, result = functions.update(
                state, step, groups, blanks.image.shape, lambda _: loss
            )
            return [(state, result.failed, result.loss)]

        tensors = trainer.layout.shapes.model
        loss = jax.ShapeDtypeStruct((), np.float32)
        trained = {name: tensors[name] for group in trainer.groups for name in group.names}
        try:
            traces = trace_digests(forward, tensors, blanks.with_channels().specs())
            traces += trace_digests(update, tensors, trained, loss)
            digests.code = dict(zip((_NETWORK, _LOSS, _OPTIMISER), traces, strict=True))
        except Exception:
            # A user's code may need the mesh, or refuse the shapes of another call's batch.
            digests.code = {}
        digests.versions = versions()


def _is_list(source: BatchSource) -> bool:
    """A run's settings already hold a digest of each batch that it used from a list."""
    return isinstance(source.batches, list | tuple)


def _blanks(shapes: Any) -> Any:
    """A batch of the shapes that `note_batch` wrote down. JSON has made its tuples into lists."""
    if isinstance(shapes, dict):
        return {key: _blanks(value) for key, value in shapes.items()}
    if not isinstance(shapes, str):
        return tuple(map(_blanks, shapes))
    dtype, shape = shapes.split()
    return np.broadcast_to(np.zeros((), dtype), list(map(int, shape.split("x"))))


def _examples(batch: Batch) -> list[str]:
    """A digest of each example, so that a loader may shuffle them into other batches."""
    rows = zip(*jax.tree.leaves(batch), strict=True)
    return [digest(list(map(array_digest, arrays))) for arrays in rows]


def _has_sample(source: BatchSource, sample: list[list[str]]) -> bool | None:
    """Whether a source still gives the batches of a sample. None if it is too random to tell."""
    if list(map(_examples, source.peek(len(sample)))) == sample:
        return True
    if source.is_iterator:
        return None
    # A loader may drop other examples in each pass, so several passes are pooled.
    passes: list[set[str]] = []
    for _ in range(_SEARCHED_PASSES):
        batches = list(map(_examples, itertools.islice(source.one_pass(), _SEARCHED_BATCHES)))
        passes.append(_flat(batches))
        if _flat(sample) <= set().union(*passes) and len(sample[0]) in map(len, batches):
            return True
        is_partial = len(batches) == _SEARCHED_BATCHES
        if len(passes) > 1 and (is_partial or passes[-1].isdisjoint(passes[0])):
            break
    return False if all(examples == passes[0] for examples in passes) else None


def _flat(batches: list[list[str]]) -> set[str]:
    return {example for batch in batches for example in batch}
