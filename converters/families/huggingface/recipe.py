"""A Hugging Face image processor as recipe steps, which are checked against the processor."""

import copy
import inspect
from dataclasses import replace
from typing import Any

import numpy as np

from jaxseg._utils.formatting import summarise_error
from jaxseg.converters.families.picture_steps import resize_filter
from jaxseg.converters.loading.source import Source
from jaxseg.errors import notice
from jaxseg.recipe import Channels, Normalize, Pad, Recipe, Rescale, Resize, Step
from jaxseg.recipe.canvas import Canvas
from jaxseg.recipe.preprocess import apply_steps

# For each backend, the keys are Pillow's numbers for the filters.
_FILTERS: dict[str, dict[int, Any]] = {
    "pillow": {0: "pillow-nearest", 2: "pillow-bilinear", 3: "pillow-bicubic"},
    "torchvision": {0: "nearest-exact", 2: "torchvision-bilinear", 3: "torchvision-bicubic"},
}
_TRIAL_SIZES = ((67, 101), (83, 59))
# This is the mean error allowed, as a fraction of the range. Rounding bytes in another way stays
# below it.
_TOLERANCE = 2e-3


def steps_of(processor: Any, channels: int, source: Source) -> tuple[Step, ...]:
    """The recipe steps that do what the processor does to a picture of so many channels."""
    processor = copy.copy(processor)  # Whatever is left out is also turned off in this copy.
    resize = _resize(processor, source) if _does(processor, "resize") else None
    if _does(processor, "center_crop"):
        _leave_out_crop(processor, resize, source)
        resize = _to_crop_size(processor, resize)
    steps: list[Step] = []
    if _does(processor, "flip_channel_order"):
        steps.append(Channels((2, 1, 0)))
    if resize is not None:
        steps.append(resize)
    if _does(processor, "rescale"):
        steps.append(Rescale(0, 1 / processor.rescale_factor))
    if _does(processor, "normalize"):
        steps.append(Normalize(_numbers(processor.image_mean), _numbers(processor.image_std)))
    if _does(processor, "pad"):
        steps += _pad(processor)
    _check(processor, steps, channels, source)
    if resize is not None and not source.options.gives_size:
        notice(
            f"As its processor does, the model will {resize.describe()}. --scale 1 turns that off."
        )
    return tuple(steps)


def _does(processor: Any, what: str) -> bool:
    """Whether the processor does a step. A file may hold a setting that its processor ignores."""
    method = getattr(processor, "_preprocess", processor.preprocess)
    is_used = f"do_{what}" in inspect.signature(method).parameters
    return is_used and bool(getattr(processor, f"do_{what}", False))


def _numbers(value: Any) -> tuple[float, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _sides(size: Any) -> dict[str, int]:
    """The entries of a processor's size that are set, such as `{"height": 512, "width": 512}`."""
    return {key: value for key, value in dict(size or {}).items() if value}


def _resize(processor: Any, source: Source) -> Resize | None:
    """The processor's resize. Where the recipe will differ, it is turned off in the processor."""
    number = 2 if processor.resample is None else int(processor.resample)
    library = "torchvision" if getattr(processor, "backend", None) == "torchvision" else "pillow"
    known = _FILTERS[library].get(number)
    title = f"The processor's resample={number}"
    resize = Resize(filter=resize_filter(source, known, title), at_once=True)
    if source.options.gives_size or resize.filter != known:
        processor.do_resize = False
    if source.options.gives_size:
        return resize
    size = _sides(processor.size)
    if size.keys() == {"shortest_edge"}:
        return replace(resize, shortest=size["shortest_edge"])
    if size.keys() == {"max_height", "max_width"}:
        limits = (size["max_height"], size["max_width"])
        return replace(resize, size=limits, fit="inside", round_down=True)
    if size.keys() == {"height", "width"}:
        return replace(
            resize,
            size=(size["height"], size["width"]),
            keep_aspect=bool(getattr(processor, "keep_aspect_ratio", False)),
            multiple=getattr(processor, "ensure_multiple_of", None) or 1,
        )
    source.omissions.add(f"The processor's do_resize, to {size}. --resize or --scale gives a size.")
    processor.do_resize = False
    return None


def _leave_out_crop(processor: Any, resize: Resize | None, source: Source) -> None:
    """Turn the centre crop off, and note that as an omission if it would have cropped anything.

    The processor's own mask is the crop's, stretched over the picture, which no recipe can match.
    """
    processor.do_center_crop = False
    crop = _sides(processor.crop_size)
    crops_nothing = _is_fixed(resize) and _sides(processor.size) == crop
    if not (crops_nothing or source.options.gives_size):
        source.omissions.add(
            f"The processor's do_center_crop, to {crop['height']}x{crop['width']}, which gives no "
            "mask for the edges of a picture. Without it, the whole picture is segmented."
        )


def _is_fixed(resize: Resize | None) -> bool:
    """Whether every picture comes out at the size that is named."""
    if resize is None or resize.size is None or resize.keep_aspect or resize.fit:
        return False
    return all(side % resize.multiple == 0 for side in resize.size)


def _to_crop_size(processor: Any, resize: Resize | None) -> Resize | None:
    """Resize straight to the crop's size. A network that always gets that may take no other."""
    if resize is None or not _is_fixed(resize):
        return resize
    processor.size = processor.crop_size
    crop = _sides(processor.crop_size)
    return replace(resize, size=(crop["height"], crop["width"]))


def _pad(processor: Any) -> list[Step]:
    if divisor := getattr(processor, "size_divisor", None):
        return [Pad(multiple=(divisor,))]
    if size := _sides(getattr(processor, "pad_size", None)):
        return [Pad((size["height"], size["width"]), centred=False)]
    return []


def _check(processor: Any, steps: list[Step], channels: int, source: Source) -> None:
    """Compare the steps with the processor on random pictures, and note any difference.

    Processors give the same settings other meanings, and have settings of their own.
    """
    if not processor.do_resize:
        steps = [step for step in steps if not isinstance(step, Resize)]
    name = type(processor).__name__
    generator = np.random.default_rng(0)
    for size in _TRIAL_SIZES:
        picture = generator.integers(256, size=(*size, channels), dtype=np.uint8)
        try:
            batch = processor(picture, return_tensors="pt", input_data_format="channels_last")
            expected = batch["pixel_values"][0].movedim(0, -1).numpy()
        except Exception as error:  # It raises many kinds.
            source.omissions.add(
                f"Whatever {name} does: it fails on a picture ({summarise_error(error)})."
            )
            return
        canvas = Canvas(picture)
        apply_steps(Recipe(tuple(steps)), canvas)
        if not _agree(np.asarray(canvas.pixels), expected):
            actions = [key.removeprefix("do_") for key in dir(processor) if key.startswith("do_")]
            settings = [f"do_{action}" for action in actions if _does(processor, action)]
            source.omissions.add(
                f"Part of what {name} does with {', '.join(settings) or 'its settings'}. The "
                "usual meaning of those gives other pixels."
            )
            return


def _agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape:
        return False
    return np.abs(actual - expected).mean() <= _TOLERANCE * np.ptp(expected.astype(np.float32))
