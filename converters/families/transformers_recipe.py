"""A Hugging Face image processor, and a config's class names, as a recipe."""

from dataclasses import replace
from typing import Any

from jaxseg.converters.source import Options
from jaxseg.errors import JaxsegError, notice
from jaxseg.recipe import Channels, Normalize, Pad, Recipe, Rescale, Resize, Step

# By Pillow's number for each.
_FILTERS = {0: "nearest-exact", 2: "{library}-bilinear", 3: "{library}-bicubic"}


def recipe_of(processor: Any, config: Any, options: Options) -> Recipe:
    """`processor` is None for a folder that has none."""
    names = tuple(str(config.id2label[number]) for number in sorted(config.id2label))
    recipe = Recipe(names=names if len(names) > 1 else ("background", *names))
    if processor is not None:
        return replace(recipe, steps=_steps(processor, options))
    if not options.recipe_fields & {"mean", "std", "input_range"}:
        notice(
            "The folder has no preprocessor_config.json, so pictures are only scaled to 0..1. Save "
            "the image processor there too, or pass --mean and --std."
        )
    return recipe


def _steps(processor: Any, options: Options) -> tuple[Step, ...]:
    def does(what: str) -> bool:
        return bool(getattr(processor, f"do_{what}", False))

    steps: list[Step] = []
    if does("flip_channel_order"):
        steps.append(Channels((2, 1, 0)))
    if does("resize"):
        is_replaced = options.recipe_fields & {"scale", "resize"}
        resize = Resize(filter=_filter(processor, options), at_once=True)
        steps.append(resize if is_replaced else _sized(resize, processor))
    if does("center_crop") and not (does("resize") and processor.size == processor.crop_size):
        notice("The processor's centre crop is not applied, so that the mask covers the image.")
    if does("rescale"):
        steps.append(Rescale(0, 1 / processor.rescale_factor))
    if does("normalize"):
        steps.append(Normalize(_numbers(processor.image_mean), _numbers(processor.image_std)))
    if does("pad") and getattr(processor, "size_divisor", None):
        steps.append(Pad(multiple=(processor.size_divisor,)))
    return tuple(steps)


def _numbers(value: Any) -> tuple[float, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _filter(processor: Any, options: Options) -> Any:
    number = 2 if processor.resample is None else int(processor.resample)
    if found := options.overrides.resize_filter or _FILTERS.get(number):
        is_torchvision = getattr(processor, "backend", None) == "torchvision"
        return found.format(library="torchvision" if is_torchvision else "pillow")
    raise JaxsegError(
        f"The processor resizes with Pillow's filter {number}, which jaxseg lacks. Choose another, "
        "as in --resize-filter pillow-bicubic."
    )


def _sized(resize: Resize, processor: Any) -> Resize:
    size = {key: value for key, value in dict(processor.size).items() if value}
    is_cropped = getattr(processor, "do_center_crop", False)
    is_boxed = getattr(processor, "do_pad", False) and not hasattr(processor, "size_divisor")
    if size.keys() == {"shortest_edge"}:
        resize = replace(resize, shortest=size["shortest_edge"])
    elif size.keys() == {"height", "width"} and not is_boxed:
        size = dict(processor.crop_size) if is_cropped else size  # What the network is given.
        resize = replace(
            resize,
            size=(size["height"], size["width"]),
            keep_aspect=bool(getattr(processor, "keep_aspect_ratio", False)),
            multiple=getattr(processor, "ensure_multiple_of", None) or 1,
        )
    else:
        raise JaxsegError(
            f"The processor fits images within {size}, which a recipe cannot. Give a size with "
            "--resize, or run at full resolution with --scale 1."
        )
    notice(f"As its processor does, the model will {resize.describe()}. --scale 1 turns that off.")
    return resize
