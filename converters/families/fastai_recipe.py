"""What a fastai `Learner` does around its model in `learn.predict`, as a recipe."""

import math
from dataclasses import replace
from typing import Any

from jaxseg.converters.families.picture_steps import PictureSteps, resize_filter
from jaxseg.converters.loading.source import Source
from jaxseg.recipe import Centre, Normalize, Recipe, Rescale, Resize, Step, UnitRange
from jaxseg.recipe.steps import Border, Filter

_BORDERS: dict[str, Border] = {"zeros": "constant", "border": "edge", "reflection": "reflect"}
# The keys are Pillow's numbers for its filters.
_FILTERS: dict[int, Filter] = {0: "pillow-nearest", 2: "pillow-bilinear", 3: "pillow-bicubic"}
# These act on Pillow's pictures only, and let a batch of tensors pass.
_ON_PILLOW_IMAGES = ("Resize", "RatioResize", "RandomResizedCrop", "CropPad", "RandomCrop")
_ON_MASKS_OR_TYPES = ("ToTensor", "AddMaskCodes")


def recipe_of(learner: Any, source: Source) -> Recipe:
    """Follow the transforms of the learner's validation loader, in the order that they run.

    One that no step can follow is an *omission*, which stops the conversion unless it is allowed.
    """
    loader = learner.dls.valid
    _check_loading(loader, source)
    builder = PictureSteps(source)
    is_tensor = False
    for transform in (*loader.after_item.fs, *loader.before_batch.fs, *loader.after_batch.fs):
        name = _fastai_name(transform)
        is_tensor |= name == "ToTensor"
        steps: list[Step] | None
        if name in _ON_PILLOW_IMAGES:
            steps = [] if is_tensor else _on_pillow_image(transform, name, source)
        else:
            steps = _on_tensor(transform, name, builder.size)
        title = f"fastai's {name}" if name else f"The learner's own {_transform_title(transform)}"
        if steps is None:
            source.omissions.add(f"{title}, as it is set up here." if name else f"{title}.")
        else:
            builder.add(title, *steps)
    recipe = builder.recipe()
    if _fastai_name(learner.loss_func) == "BCEWithLogitsLossFlat":
        # With this loss, each channel gets a sigmoid and a threshold of its own.
        return replace(recipe, decision="multilabel", threshold=learner.loss_func.thresh)
    return recipe


def _fastai_name(value: Any) -> str | None:
    """The name of an object's class, if it is fastai's. Anyone else's may do anything."""
    kind = type(value)
    return kind.__name__ if kind.__module__.startswith("fastai.") else None


def _transform_title(transform: Any) -> str:
    """What messages call a transform. One that was made from a function has the function's name."""
    name = type(transform).__name__
    return str(transform.name) if name == "Transform" else name


def _check_loading(loader: Any, source: Source) -> None:
    """Note any transform that runs as a picture is loaded, which a recipe cannot follow.

    Those before the picture is opened only find its file, and do not matter.
    """
    # `tls` has a list of transforms for the input, and then one for each target.
    inputs = getattr(loader.dataset, "tls", None)
    if inputs is None:
        source.omissions.add("How the learner's own dataset reads and prepares a picture.")
        return
    titles = [_transform_title(transform) for transform in inputs[0].tfms.fs]
    first = titles.index("PILBase.create") + 1 if "PILBase.create" in titles else 0
    for title in titles[first:]:
        source.omissions.add(f"The learner's own {title}, with which it loads a picture.")


def _on_pillow_image(transform: Any, name: str, source: Source) -> list[Step]:
    """The steps for one of the transforms in `_ON_PILLOW_IMAGES`, as it acts in validation."""

    def resize(**target: Any) -> Resize:
        number = int(transform.resamples[0])
        title = f"fastai's {name} with Pillow's filter {number}"
        return Resize(filter=resize_filter(source, _FILTERS.get(number), title), **target)

    if name == "RatioResize":
        return [resize(longest=transform.max_sz, round_down=True)]
    width, height = transform.size
    size = (height, width)
    border = _BORDERS[getattr(transform, "pad_mode", "zeros")]
    if name in ("CropPad", "RandomCrop"):
        return [Centre(size, border=border)]
    if name == "RandomResizedCrop":
        # In validation it resizes with a margin, rounded up to a multiple of 8, and crops that.
        extra = 8 * math.ceil(max(size) * transform.val_xtra / 8)
        return [resize(size=(height + extra, width + extra)), Centre(size)]
    if transform.method == "squish":
        return [resize(size=size)]
    # The image is padded or cropped to the target's aspect ratio first.
    fit: Any = "around" if transform.method == "pad" else "inside"
    return [Centre(size, fit=fit, border=border), resize(size=size)]


def _on_tensor(transform: Any, name: str | None, size: tuple[int, ...] | None) -> list[Step] | None:
    """The steps for a picture that has reached `size`. None if the transform has no counterpart."""
    from fastai.vision.augment import AffineCoordTfm

    if name == "IntToFloatTensor":
        return [UnitRange() if transform.div == 255 else Rescale(0, transform.div or 1)]
    if name == "Normalize":
        statistics = (transform.mean, transform.std)
        if any(max(tensor.shape[-2:]) > 1 for tensor in statistics):
            return None
        return [Normalize(*(tensor.flatten().tolist() for tensor in statistics))]
    # A `split_idx` of 0 marks a transform for training only. The next two kinds set theirs at each
    # call, so it does not tell when they act.
    if isinstance(transform, AffineCoordTfm):
        return _affine(transform, size) if name else None
    if name == "RandomResizedCropGPU":
        return _crop_and_resize(transform, size)
    is_for_training = transform.split_idx == 0
    return [] if is_for_training or name in _ON_MASKS_OR_TYPES else None


def _affine(transform: Any, size: tuple[int, ...] | None) -> list[Step] | None:
    """The steps for a flip, a rotation, a zoom or a warp, which in validation only resamples."""
    # With no size to reach, it changes only a picture that is over twice as tall as it is wide:
    # fastai's `_grid_sample` takes that for one to be shrunk, and smooths it if it is bilinear.
    if transform.size is None and size is not None and size[0] <= 2 * size[1]:
        return []
    is_aligned = bool(transform.align_corners)
    if transform.mode != "bilinear" or (transform.pad_mode == "zeros" and not is_aligned):
        return None if transform.size else []
    # `cp_size` is the size as it was given. In a `Resize`, 0 keeps an axis as it is.
    target = transform.cp_size or (0, 0)
    return [Resize(size=target, filter="fastai-bilinear", align_corners=is_aligned)]


def _crop_and_resize(transform: Any, size: tuple[int, ...] | None) -> list[Step] | None:
    """The steps for `RandomResizedCropGPU`.

    In validation, it crops only a picture whose aspect ratio is outside its range.
    """
    if transform.mode != "bilinear" or transform.valid_scale != 1:
        return None
    resize = Resize(size=tuple(transform.size), filter="fastai-bilinear", align_corners=True)
    narrowest, widest = transform.ratio
    if narrowest == widest == 1:
        square = (1, 1)
        return [Centre(square, fit="inside"), resize]
    return [resize] if size and narrowest <= size[1] / size[0] <= widest else None
