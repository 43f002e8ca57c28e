"""nnU-Net's `postprocessing.pkl`, read without running anything that it names."""

import pickle
from pathlib import Path
from typing import Any

from jaxseg.errors import JaxsegError, notice
from jaxseg.recipe.components import Largest

_NAME = "postprocessing.pkl"
_FUNCTION = "remove_all_but_largest_component_from_segmentation"


def mention(folder: Path) -> None:
    """Tell the user of a results folder's post-processing. `nnUNetv2_predict` skips it too."""
    for path in [*folder.glob(_NAME), *sorted(folder.glob(f"*/{_NAME}"))]:
        notice(
            f"{_NAME} is not applied by default. To apply it, convert with --postprocessing {path}"
        )


def read(path: Path, labels: tuple[Any, ...]) -> tuple[Largest, ...]:
    """The file's steps, for a model whose classes have these label values."""
    try:
        with path.open("rb") as file:
            functions, settings = _Unpickler(file).load()
        steps = [_step(labels, *pair) for pair in zip(functions, settings, strict=True)]
    except JaxsegError:
        raise
    except Exception as error:  # A cut-off pickle fails in whatever way the next byte leads to.
        raise JaxsegError(
            f"Cannot read {path} as nnU-Net's {_NAME}: {error}. Give the file that "
            "nnUNetv2_find_best_configuration wrote."
        ) from error
    if not steps:
        notice(f"{path} is empty: nnU-Net found that no post-processing helps.")
    return tuple(steps)


def _step(labels: tuple[Any, ...], function: Any, settings: dict[str, Any]) -> Largest:
    """The recipe's step for one function of the file, with its settings."""
    if function != _FUNCTION or settings.get("background_label", 0) != labels[0]:
        raise ValueError("it does more than keep the largest components")
    chosen = settings["labels_or_regions"]
    regions = chosen if isinstance(chosen, list | tuple) else [chosen]
    values = {
        v for region in regions for v in (region if isinstance(region, list | tuple) else [region])
    }
    classes = tuple(number for number, label in enumerate(labels) if label in values)
    if not classes:
        raise ValueError(f"the model has none of its labels {sorted(values)}")
    return Largest(classes, together=True, ties=True)


class _Unpickler(pickle.Unpickler):
    """Gives the one known function as its name, and NumPy's integers as Python's."""

    def find_class(self, module: str, name: str) -> Any:
        known = {
            ("nnunetv2", _FUNCTION): _FUNCTION,
            ("numpy", "dtype"): _IntegerType,
            ("numpy", "scalar"): lambda kind, data: int.from_bytes(data, "little", signed=True),
            ("_codecs", "encode"): lambda text, encoding: text.encode("latin-1"),
        }
        if (key := (module.partition(".")[0], name)) not in known:
            raise JaxsegError(
                f"The post-processing asks for {module}.{name}, which jaxseg cannot reproduce, so "
                "nothing was run. Convert without it, and use nnUNetv2_apply_postprocessing."
            )
        return known[key]


class _IntegerType:
    """Stands for a NumPy dtype in the pickle, and accepts only integer types."""

    def __init__(self, code: str, *flags: Any) -> None:
        if code[0] not in "iu":
            raise ValueError("its labels are not whole numbers")

    def __setstate__(self, state: Any) -> None:
        pass
