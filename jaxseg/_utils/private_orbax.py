"""What jaxseg relies on of Orbax beyond its documented interface: its files, and its logging.

tests/test_private.py has a test for each, which fails when Orbax moves it.
"""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore

from jaxseg.errors import JaxsegError


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence Orbax's logging. A failed write is raised anyway, and would be logged for each array.

    Orbax's logger would also set up the root one, which would change the look of every later
    notice.
    """
    _ignore_late_writes()
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    were_disabled = [logger.disabled for logger in loggers]
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    for logger in loggers:
        logger.disabled = True
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)
        for logger, was_disabled in zip(loggers, were_disabled, strict=True):
            logger.disabled = was_disabled


@_quietly()
def write_arrays(path: Path, sets: dict[str, dict[str, np.ndarray]]) -> None:
    """Write sets of named arrays with Orbax, from this process alone."""
    import orbax.checkpoint as ocp

    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    options = alone if jax.process_count() > 1 else ocp.options.MultiprocessingOptions()
    # `read_arrays` opens this layout itself, so it must not follow Orbax's defaults.
    layout: dict[str, Any] = {"use_ocdbt": True, "use_zarr3": False}
    handler = ocp.PyTreeCheckpointHandler(**layout, multiprocessing_options=options)
    # Orbax refuses empty arrays, and there is nothing in them to keep.
    tree = {key: {k: v for k, v in arrays.items() if v.size} for key, arrays in sets.items()}
    with ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
        checkpointer.save(path, tree)
    # Orbax notes the absolute path here, which a folder that is shared should not carry.
    (path / "commit_success.txt").write_text("")


def read_arrays(
    path: Path, key: str, templates: Mapping[str, np.ndarray | jax.Array]
) -> dict[str, np.ndarray]:
    """Read one set of arrays with TensorStore, which imports a second faster than Orbax.

    Args:
        path: The folder that `write_arrays` wrote.
        key: The name of the set.
        templates: An array of the expected shape for each name. Empty ones were not stored, and are
            returned as they are.
    """
    base = {"driver": "file", "path": f"{path.resolve()}/"}
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()
    opening = {
        name: tensorstore.open({"driver": "zarr"}, kvstore=store / f"{key}.{name}/", read=True)
        for name, template in templates.items()
        if template.size
    }
    arrays = {name: future.result() for name, future in opening.items()}
    for name, array in arrays.items():
        if array.shape != templates[name].shape:
            raise JaxsegError(
                f"{name} is {array.shape}, where the network has {templates[name].shape}"
            )
    reading = {name: array.read() for name, array in arrays.items()}
    return {k: reading[k].result() if k in reading else np.array(v) for k, v in templates.items()}


@cache
def _ignore_late_writes() -> None:
    """Hide the errors of writes that end after one has failed, when their event loop has closed."""
    report = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = hook
    logging.getLogger("asyncio").addFilter(lambda log: "never retrieved" not in log.getMessage())
