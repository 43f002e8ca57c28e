"""Running tasks. While the devices work on one image, the next is read and the last is written.

Small images are read several at a time, so that they can share a program and take a device each.
"""

import itertools
import math
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import jax
import numpy as np

from jaxseg._utils.atomic import DiskFullError, all_or_none, locked
from jaxseg._utils.digests import digest, tree_digest
from jaxseg._utils.formatting import printable
from jaxseg._utils.lazy_array import Lazy, Pixels, subsampled
from jaxseg.errors import JaxsegError, working
from jaxseg.inference import nodata, records, streaming
from jaxseg.inference.prepare import Intake, prepare
from jaxseg.inference.result import Result, decision_for, infer
from jaxseg.inference.resume import PartialOutput
from jaxseg.inference.runner import NetworkRunner
from jaxseg.inference.sliding_window import Progress
from jaxseg.inference.tasks import Task
from jaxseg.io import Image, formats, write_image
from jaxseg.io.overlay import overlay
from jaxseg.recipe import postprocess
from jaxseg.recipe.canvas import Canvas
from jaxseg.sharding.multihost import from_each_process, hosts_differ

_FAILURES = (JaxsegError, OSError, MemoryError)
_THUMBNAIL_PIXELS = 2**24
_SMALL_PIXELS = 2**21
_SHOWN = 5
_READ_AHEAD_IMAGES = 32
_READ_AHEAD_VALUES = 2**25

# An image, its canvas unless it is to be streamed, and its job if that is needed. Or else what went
# wrong in reading it.
Read = Future[tuple[Image, Canvas | None, records.Job]]
Decide = Callable[[], np.ndarray]


@dataclass(frozen=True)
class Outcome:
    """How a task ended. Its outputs are those that were written: none if it was done before."""

    task: Task
    error: str | None = None


@dataclass(frozen=True)
class FolderRun:
    """With several processes, each makes the same calls, and only the first writes."""

    runner: NetworkRunner
    intake: Intake
    overwrite: bool = False
    progress: Progress | None = None

    def run(self, tasks: Sequence[Task]) -> Generator[Outcome]:
        """Give an outcome for each task. One that fails does not stop the rest."""
        # The lock is on the first output and not on the folder, which runs on other images may
        # share. A run on the same images has the same first output.
        first = next(iter(tasks[0].outputs.values()))
        with nullcontext() if jax.process_index() else locked(first):
            yield from self._run(self._remaining(tasks))

    def _run(self, tasks: Sequence[Task]) -> Iterator[Outcome]:
        yield from (Outcome(task) for task in tasks if not task.outputs)
        tasks = [task for task in tasks if task.outputs]
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            unread = iter(tasks)
            writing = None
            reading = reader.submit(self._read_several, unread)
            while group := reading.result():
                reading = reader.submit(self._read_several, unread)
                calls = self._calls_for(group)
                while group:
                    task, read = group.pop(0)
                    write = self._compute(task, read, calls.pop(read, None))
                    if writing:
                        yield writing.result()
                    writing = writer.submit(_attempt, task, write)
            if writing:
                yield writing.result()

    def _remaining(self, tasks: Sequence[Task]) -> list[Task]:
        """The tasks without their finished outputs. The first process looks, and tells the rest."""
        needed = np.ones(sum(len(task.outputs) for task in tasks), bool)
        stale: list[str] = []
        if jax.process_index() == 0 and not self.overwrite:
            paths = [path for task in tasks for path in task.outputs.values()]
            needed = np.array([not os.path.lexists(path) for path in paths])
            with working("Checking the outputs that exist"):
                stale = [problem for task in tasks for problem in self._stale(task)]
        if from_each_process(len(stale))[0]:
            more = f"...and {len(stale) - _SHOWN} more.\n" if len(stale) > _SHOWN else ""
            raise JaxsegError(
                "".join(f"{problem}.\n" for problem in stale[:_SHOWN])
                + f"{more}Outputs exist that this job did not write, so nothing was done. Redo all "
                "with --overwrite, remove those to redo only them, or choose another folder."
            )
        is_needed = iter(from_each_process(needed)[0])
        return [
            replace(task, outputs={k: path for k, path in task.outputs.items() if next(is_needed)})
            for task in tasks
        ]

    def _stale(self, task: Task) -> list[str]:
        """A sentence on each output that exists, and is not what this job would write."""
        existing = {kind: path for kind, path in task.outputs.items() if os.path.lexists(path)}
        try:
            job = self._job(task) if existing else {}
        except (JaxsegError, OSError) as error:
            return [f"{task.case.title} cannot be compared: {error}".rstrip(".")]
        reasons = {path: records.why_stale(path, kind, job) for kind, path in existing.items()}
        return [f"{printable(path)} {reason}" for path, reason in reasons.items() if reason]

    def _job(self, task: Task) -> records.Job:
        """The digests of all that decides a task's outputs."""
        is_shared = task.case.inner or task.case.series
        digest_of = self._shared_digest if is_shared else tree_digest
        return self._run_digests | records.input_digests(task.case, digest_of)

    @cached_property
    def _shared_digest(self) -> Callable[[Path], str]:
        """A file that holds many images is read through once. A later change makes all stale."""
        return cache(tree_digest)

    @cached_property
    def _run_digests(self) -> records.Job:
        return records.run_digests(self.runner, self.intake)

    def _read_several(self, unread: Iterator[Task]) -> list[tuple[Task, Read]]:
        """The next task and, while they are small, some more."""
        group = []
        room = _READ_AHEAD_VALUES
        for task in itertools.islice(unread, _READ_AHEAD_IMAGES):
            read: Read = Future()
            group.append((task, read))
            try:
                read.set_result(self._read(task))
            except Exception as error:
                read.set_exception(error)
            canvas = self._small_canvas(read)
            if canvas is None or (room := room - math.prod(canvas.pixels.shape)) <= 0:
                break
        return group

    def _small_canvas(self, read: Read) -> Canvas | None:
        """The image's canvas, if it can be run together with others.

        Several hosts might not read the same images ahead, so they take one at a time.
        """
        canvas = None if read.exception() or jax.process_count() > 1 else read.result()[1]
        if canvas is None or math.prod(canvas.shape) > _SMALL_PIXELS:
            return None
        recipe = self.intake.recipe
        return None if recipe.window or recipe.flips or canvas.slice_axis is not None else canvas

    def _calls_for(self, group: Sequence[tuple[Task, Read]]) -> dict[Read, Decide]:
        """What runs the network on each of the small images, if there are several."""
        by_rule: dict[postprocess.Rule | None, dict[Read, np.ndarray]] = {}
        for task, read in group:
            if canvas := self._small_canvas(read):
                rule = decision_for(self.intake.recipe, canvas, task.needs_logits)
                by_rule.setdefault(rule, {})[read] = np.asarray(canvas.pixels, np.float32)[None]
        calls: dict[Read, Decide] = {}
        for rule, batches in by_rule.items():
            if len(batches) > 1:
                later = self.runner.decide_later(list(batches.values()), rule)
                calls |= zip(batches, later, strict=True)
        return calls

    def _read(self, task: Task) -> tuple[Image, Canvas | None, records.Job]:
        image = task.case.open(self.intake.wanted)
        self._check_pictures(task, image)
        is_streamed = streaming.suits(self.intake, image, task.outputs)
        # The digest is taken before the pixels are read, so a change meanwhile makes it stale.
        needs_job = task.in_folder or is_streamed or jax.process_count() > 1
        job = self._job(task) if needs_job else {}
        return image, None if is_streamed else prepare(self.intake, image), job

    def _check_pictures(self, task: Task, image: Image) -> None:
        """Refuse a PNG that could not hold its output, before the work rather than after."""
        from jaxseg.io.filetypes import picture

        recipe = self.intake.recipe
        count = self.runner.model.classes
        masks = count if recipe.decision == "multilabel" else 1
        mask = postprocess.label_values(recipe, np.zeros((1, masks), postprocess.class_type(count)))
        if recipe.decision == "none":
            mask = np.zeros((1, count), np.uint8 if image.dtype == bool else image.dtype.name)
        for kind, path in task.outputs.items():
            if kind != "overlay" and formats.format_of(path) == "picture":
                pixel = mask if kind == "mask" else np.zeros((1, count), np.float32)
                picture.check((*image.shape, pixel.shape[-1]), pixel.dtype)

    def _compute(self, task: Task, read: Read, decide: Decide | None) -> Callable[[], None]:
        """Run the network, and give the host's work that is left, which raises if this failed."""
        try:
            readable = from_each_process(np.array(read.exception() is None)).all()
            image, canvas, job = read.result()
            if not readable:
                raise JaxsegError(f"Another process could not read {image.name}.")
            if hosts_differ(int(digest(job)[:7], 16)):
                raise JaxsegError(
                    f"The hosts differ in {image.name}, the model or the flags. Give all of them "
                    "the same."
                )
            if canvas is None:
                result = streaming.stream(self.runner, self.intake, image, task, job, self.progress)
            else:
                recipe = self.intake.recipe
                keep = task.needs_logits
                result = infer(self.runner, recipe, canvas, keep, self.progress, decide)
            return partial(self._finish, task, job, image, result)
        except _FAILURES as error:
            failed: Future[None] = Future()
            failed.set_exception(error)
            return failed.result

    def _finish(self, task: Task, job: records.Job, image: Image, result: Result) -> None:
        """Write the outputs. What was streamed to disk is kept until that has worked."""
        is_written = False
        try:
            if jax.process_index() == 0:
                self._write(task, job, image, result)
            is_written = True
        finally:
            if isinstance(result.output, PartialOutput):
                result.output.close(keep=not is_written)

    def _write(self, task: Task, job: records.Job, image: Image, result: Result) -> None:
        with all_or_none() as pending:
            outputs = task.outputs.items()
            files = {kind: self._write_one(task, kind, image, result) for kind in task.outputs}
            for kind, path in outputs if task.in_folder else ():
                digests = {file.name: tree_digest(pending.where(file)) for file in files[kind]}
                records.Record(kind, job, digests).write(path)

    def _write_one(self, task: Task, kind: str, image: Image, result: Result) -> list[Path]:
        path = task.outputs[kind]
        if kind == "overlay":
            picture = _overlay(image, nodata.mark_nodata(image, result.classes, 0))
            plain = Image(image.name, picture, picture.dtype, "YXC")
            return write_image(path, picture, plain, overwrite=self.overwrite)
        pixels, value = _output(kind, image, result)
        is_image = kind == "mask" and result.recipe.decision == "none"
        default = kind if formats.format_of(path) == "hdf5" else ""
        return write_image(
            path,
            pixels,
            image.enlarged(pixels.shape[:-1]),
            overwrite=self.overwrite,
            nodata=value,
            scaling=_scaling(image, result, pixels.shape[-1]) if is_image else (),
            dataset=task.datasets.get(kind) or default,
        )


def _scaling(image: Image, result: Result, channels: int) -> tuple[tuple[float, float], ...]:
    """An output that is in its input's stored values has their scale and offset."""
    if not image.scaling or result.units is None:
        return ()
    last = len(image.scaling) - 1  # A grey band may have been repeated.
    return tuple(image.scaling[min(band, last)] for band in result.units.bands(channels))


def _output(kind: str, image: Image, result: Result) -> tuple[Pixels, float | None]:
    """An output, and the value that it has where the image holds no data."""
    if kind == "mask":
        return nodata.mark_nodata_in_mask(image, result.mask(), result.recipe)
    if kind == "probabilities" and image.has_nodata:
        return nodata.mark_nodata(image, result.probabilities(), np.nan), np.nan
    return getattr(result, kind)(), None


def _overlay(image: Image, classes: Pixels) -> np.ndarray:
    """An image that was streamed is thinned out to a size that a viewer can open."""
    if isinstance(classes, np.ndarray):
        return overlay(image.read(), classes)
    stride = math.ceil((math.prod(image.shape) / _THUMBNAIL_PIXELS) ** (1 / len(image.shape)))
    return overlay(
        subsampled(Lazy.of(image.shape, image.read), stride), subsampled(classes, stride)
    )


def _attempt(task: Task, work: Callable[[], None]) -> Outcome:
    try:
        work()
    except DiskFullError:  # Every other task would fail too.
        raise
    except MemoryError:
        return Outcome(task, "The host ran out of memory. A tiled TIFF, Zarr or HDF5 would stream.")
    except _FAILURES as error:
        return Outcome(task, "\n".join(map(printable, str(error).split("\n"))))
    return Outcome(task)
