"""Running jobs. While the devices work on one image, the next is read and the last is written."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxseg.display import printable
from jaxseg.errors import JaxsegError
from jaxseg.inference import streaming
from jaxseg.inference.jobs import Job
from jaxseg.inference.pipeline import Intake, Result, infer, prepare
from jaxseg.inference.windows import Progress
from jaxseg.io import Image, formats, write_image
from jaxseg.io.overlay import overlay
from jaxseg.recipe import after
from jaxseg.recipe.canvas import Canvas
from jaxseg.sharding.hosts import everyones

if TYPE_CHECKING:
    from jaxseg.inference.predictor import Predictor

_FAILURES = (JaxsegError, OSError, MemoryError)


@dataclass(frozen=True)
class Outcome:
    """How a job ended. Its outputs are those that were written: none if it was done before."""

    job: Job
    error: str | None = None


@dataclass(frozen=True)
class Runner:
    """With several processes, each makes the same calls, and only the first writes."""

    predictor: "Predictor"
    intake: Intake
    overwrite: bool = False
    progress: Progress | None = None

    def run(self, jobs: Sequence[Job]) -> Iterator[Outcome]:
        """Give an outcome for each job. One that fails does not stop the rest."""
        jobs = self._remaining(jobs)
        yield from (Outcome(job) for job in jobs if not job.outputs)
        jobs = [job for job in jobs if job.outputs]
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            reads = (reader.submit(self._read, job) for job in jobs)
            ahead, behind = next(reads, None), None
            for job in jobs:
                current, ahead = ahead, next(reads, None)
                write = self._compute(job, current)
                if behind:
                    yield behind.result()
                behind = writer.submit(_attempt, job, write)
            if behind:
                yield behind.result()

    def _remaining(self, jobs: Sequence[Job]) -> list[Job]:
        paths = [path for job in jobs for path in job.outputs.values()]
        wanted = np.array([self.overwrite or not os.path.lexists(path) for path in paths])
        needed = iter(everyones(wanted)[0])
        return [
            replace(job, outputs={kind: path for kind, path in job.outputs.items() if next(needed)})
            for job in jobs
        ]

    def _read(self, job: Job) -> tuple[Image, Canvas | None]:
        image = job.case.open(self.intake.wanted)
        self._check_pictures(job, image)
        if streaming.suits(self.intake, image, job.outputs):
            return image, None
        return image, prepare(self.intake, image)

    def _check_pictures(self, job: Job, image: Image) -> None:
        """Refuse a PNG that could not hold its output, before the work rather than after."""
        from jaxseg.io import picture

        recipe, count = self.intake.recipe, self.predictor.model.classes
        masks = count if recipe.decision == "multilabel" else 1
        mask = after.label_values(recipe, np.zeros((1, masks), after.class_type(count)))
        for kind, path in job.outputs.items():
            if kind != "overlay" and formats.format_of(path) == "picture":
                pixel = mask if kind == "mask" else np.zeros((1, count), np.float32)
                picture.check((*image.shape, pixel.shape[-1]), pixel.dtype)

    def _compute(self, job: Job, read: Any) -> Callable[[], None]:
        """Run the network, and give the host's work that is left, which raises if this failed."""
        try:
            readable = everyones(np.array(read.exception() is None)).all()
            image, canvas = read.result()
            if not readable:
                raise JaxsegError(f"Another process could not read {image.name}.")
            if canvas is None:
                streamed = streaming.stream(self.predictor, self.intake, image, job, self.progress)
                return partial(self._write_streamed, job.outputs, image, streamed)
            keep = bool({"logits", "probabilities"} & set(job.outputs))
            result = infer(self.predictor, self.intake.recipe, canvas, keep, self.progress)
            return partial(self._write, job.outputs, image, result)
        except _FAILURES as error:
            failed: Future[None] = Future()
            failed.set_exception(error)
            return failed.result

    def _write_streamed(
        self, outputs: Mapping[str, Path], image: Image, result: streaming.Streamed
    ) -> None:
        self._write(outputs, image, result)
        result.discard()

    def _write(
        self, outputs: Mapping[str, Path], image: Image, result: Result | streaming.Streamed
    ) -> None:
        """Write all of an image's outputs, or none."""
        if jax.process_index():
            return
        written: list[Path] = []
        try:
            for kind, path in outputs.items():
                if kind == "overlay":
                    picture = _overlay(image, result)
                    plain = Image(image.name, picture, picture.dtype, "YXC")
                    write_image(path, picture, plain, overwrite=self.overwrite)
                else:
                    write_image(path, getattr(result, kind)(), image, overwrite=self.overwrite)
                written.append(path)
        except BaseException:
            for path in written:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            raise


def _overlay(image: Image, result: Result | streaming.Streamed) -> np.ndarray:
    if isinstance(result, Result):
        return overlay(image.read(), result.classes)
    return overlay(*result.thumbnails(image))


def _attempt(job: Job, work: Callable[[], None]) -> Outcome:
    try:
        work()
    except MemoryError:
        return Outcome(job, "The host ran out of memory. A tiled TIFF or Zarr would be streamed.")
    except _FAILURES as error:
        return Outcome(job, printable(error))
    return Outcome(job)
