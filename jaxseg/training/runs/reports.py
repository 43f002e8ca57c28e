"""What a run tells its user: the classes' shares, a line for each validation, and TensorBoard."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxseg._utils.formatting import printable
from jaxseg.errors import JaxsegError, notice
from jaxseg.training.data.mask_pairs import MaskPairs
from jaxseg.training.data.pairing import Pair

Row = dict[str, Any]
# Is given each step's row. It returns True to stop the run.
Callback = Callable[[Row], Any]


def tell_shares(folders: MaskPairs, pairs: Sequence[Pair]) -> None:
    """Dice leaves out class 0, so it flatters a model whose object is class 0."""
    counts = folders.pixel_counts(pairs)
    names = folders.class_names()
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    is_multilabel = folders.intake.recipe.decision == "multilabel"
    each = (
        zip(names[1:], shares[:, 1], strict=True)
        if is_multilabel
        else zip(names, shares[0], strict=True)
    )
    listed = ", ".join(f"{printable(name)}: {100 * share:.3g}%" for name, share in each)
    notice(f"Each class's share of the training masks: {listed}.")
    commonest = int(shares[0].argmax())
    if commonest and not is_multilabel and folders.has_background:
        values = folders.labels.names()
        values.insert(0, values.pop(commonest))
        notice(
            f"Class 0 ({printable(names[0])}) is a minority, yet it is taken for the background: "
            "the Dice loss and the overall scores leave it out. If it is what you want to find, "
            f"put the real background first, with --label-values '{','.join(values)}'."
        )


def line(loss: float, row: Row, names: Sequence[str], is_best: bool) -> str:
    """A validation's row, or an empty one, in words. Classes without `names` go by number."""
    figures = [f"loss {loss:.4f}"]
    classes = []
    for key, value in row.items():
        if value is None or key in ("step", "only_class"):
            continue
        if key == "data_range":
            figures[-1] += f" over a range of {value:g}"
        elif key.startswith("dice_"):
            classes.append(f"{class_name(int(key[5:]), names)}: {value:.4f}")
        else:
            figures.append(f"{key.replace('_', ' ')} {value:.4f}")
    text = ", ".join(figures) + (f"; dice by class {', '.join(classes)}" if classes else "")
    return f"{text} (best)" if is_best and "only_class" not in row else text


def class_name(number: int, names: Sequence[str]) -> str:
    return printable(names[number]) if number < len(names) else str(number)


@contextmanager
def tensorboard(folder: Path) -> Iterator[Callback]:
    """A callback that writes each row as events. Nothing is written before the first."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise JaxsegError(
            "--tensorboard needs tensorboardX: pip install 'jaxseg[tensorboard]'"
        ) from None
    writer = None

    def write(row: Row) -> None:
        nonlocal writer
        if jax.process_index():
            return
        # TensorBoard then hides what an earlier run wrote from this step on.
        writer = writer or SummaryWriter(str(folder), purge_step=row["step"], flush_secs=10)
        for name, value in row.items():
            if name != "step" and value is not None:
                writer.add_scalar(name, value, row["step"])

    try:
        yield write
    finally:
        if writer:
            writer.close()


@contextmanager
def progress_bar(total: int | None, done: int) -> Iterator[Callable[[float], None]]:
    """On a terminal, show a bar. It gives the function to call with each step's loss."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    with progress.Progress(
        *progress.Progress.get_default_columns(),
        progress.MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal or jax.process_index() > 0,
    ) as bar:
        task = bar.add_task("Compiling", total=total, completed=done)
        yield lambda loss: bar.update(task, advance=1, description=f"Loss {loss:.4f}")
