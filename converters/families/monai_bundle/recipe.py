"""A MONAI bundle's transforms and inferer as a recipe.

MONAI's transforms work on a dict, and name the entries that they change in `keys`. This file
follows the image's entry through the pre-processing, and the prediction's through the
post-processing. Whatever has no counterpart in a recipe is reported as an omission.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from jaxseg.converters.families.monai_bundle.config import Component, Config, Expression, plain
from jaxseg.converters.families.monai_bundle.expressions import NotData, lambda_body
from jaxseg.converters.families.monai_bundle.postprocessing import AFTER, Postprocessing
from jaxseg.converters.families.monai_bundle.preprocessing import (
    BORDERS,
    STEPS,
    Unsupported,
    as_tuple,
    choose,
    require_values,
    sizes,
)
from jaxseg.converters.loading.source import Omissions
from jaxseg.errors import JaxsegError, notice
from jaxseg.recipe import Recipe, Resize, Step, Window

# These arguments are about bookkeeping, devices and speed, and do not change the mask.
_IGNORED_ARGUMENTS = re.compile(
    r"keys|allow_missing_keys|(orig_)?meta_key\w*|(sw_)?device|track_meta|data_type|wrap_sequence"
    r"|to_tensor|(start|end)_coord_key|sw_batch_size|progress|cache_roi_weight_map|cpu_thresh"
    r"|buffer_\w+|image_only|overwriting|simple_keys|prune_meta_\w+|expanduser|strict_check"
)
# These arguments may hold a value for every key.
_PER_KEY = (
    *("mode", "padding_mode", "align_corners", "anti_aliasing", "dtype", "nearest_interp"),
    *("sigmoid", "softmax", "argmax", "to_onehot", "threshold", "orig_keys", "func"),
)
_NO_CHANGE = (
    "EnsureType",
    "ToTensor",
    "ToNumpy",
    "ToDevice",
    "CastToType",
    "Identity",
    "SelectItems",
    "DeleteItems",
    "FromMetaTensor",
    "ToMetaTensor",
)
_LOADING = ("LoadImage", "EnsureChannelFirst", "AsChannelFirst", "AddChannel")
_WINDOWS = ("SlidingWindowInferer", "SlidingWindowInfererAdapt", "SliceInferer")
_FLOATS = re.compile(r"\$?((torch|np|numpy)\.)?(float(32|64)?|double)")
_READERS = ("itk", "nibabel", "nrrd", "pydicom", "pil", "numpy")


def read_procedure(config: Config, omissions: Omissions) -> "Procedure":
    """Read what a bundle does around its network. Raises if something cannot be followed."""
    before = config.first("dataset::transform", "preprocessing", "pre_transforms")
    after = config.first("evaluator::postprocessing", "postprocessing", "post_transforms")
    if before is None:
        raise JaxsegError(f"{config.path} has no `preprocessing`, so the model's input is unknown.")
    transforms_before = list(_flatten(before, omissions))
    transforms_after = list(_flatten(after, omissions))
    image = _key_to_follow(transforms_before, "image")
    prediction = _key_to_follow(transforms_after, "pred")
    inferer = _inferer(config, omissions)
    # What has no counterpart at all is the real obstacle, so it is named before any argument.
    transforms_before = _known(transforms_before, image, (*STEPS, *_LOADING), omissions)
    transforms_after = _known(transforms_after, prediction, (*AFTER, "SqueezeDim"), omissions)
    omissions.check()

    procedure = Procedure(before, omissions)
    for transform in transforms_before:
        with _omitting(transform, omissions):
            procedure.before(transform, image)
    for transform in transforms_after:
        with _omitting(transform, omissions):
            procedure.after(transform, prediction)
    if inferer is not None:
        defaults = {"spatial_dim": 0} if inferer.name == "SliceInferer" else {}
        with _omitting(inferer, omissions):
            _call(inferer, defaults | inferer.arguments, procedure.windows)
    omissions.check()
    return procedure


def _inferer(config: Config, omissions: Omissions) -> Component | None:
    """The inferer, if it slides windows."""
    evaluator = config.first("evaluator::_target_")
    if isinstance(evaluator, str) and evaluator.rpartition(".")[2] != "SupervisedEvaluator":
        omissions.add(f"What the bundle's {evaluator!r} does beyond its inferer and transforms.")
    if config.first("evaluator::prepare_batch") is not None:
        omissions.add("The bundle's evaluator::prepare_batch.")
    inferer = config.first("evaluator::inferer", "inferer")
    if not isinstance(inferer, Component | None):
        omissions.add(_not_written_out(inferer))
    elif inferer is not None and inferer.name in _WINDOWS:
        return inferer
    elif inferer is not None and inferer.name != "SimpleInferer":
        omissions.add(f"{_title(inferer)}.")
    return None


def _flatten(transform: Any, omissions: Omissions) -> Iterator[Component]:
    """The transforms inside any lists and `Compose`s, in order."""
    if isinstance(transform, list):
        for item in transform:
            yield from _flatten(item, omissions)
    elif isinstance(transform, Component) and transform.name == "Compose":
        if plain(transform.arguments.get("lazy") or transform.arguments.get("overrides")):
            omissions.add(
                f"The bundle's lazy resampling at {transform.where}. Without it, each "
                "transform resamples in turn."
            )
        yield from _flatten(transform.arguments.get("transforms"), omissions)
    elif isinstance(transform, Component):
        yield transform
    elif transform is not None:
        omissions.add(_not_written_out(transform))


def _not_written_out(value: Any) -> str:
    """The omission for a transform or an inferer that Python code builds."""
    if not isinstance(value, Expression):
        raise TypeError(f"{value!r} is not a transform or an inferer")
    return (
        f"The bundle's {value.where}, which is built by the Python expression {value.text[:80]!r}. "
        "Write out each transform or inferer there, with a `_target_`, to have it followed."
    )


def _known(
    transforms: list[Component], key: str, names: tuple[str, ...], omissions: Omissions
) -> list[Component]:
    """The transforms that have a counterpart, or that leave this entry of the data alone."""
    known = []
    for transform in transforms:
        if (
            _base_name(transform) in (*names, *_NO_CHANGE)
            or _arguments_for_key(transform, key) is None
        ):
            known.append(transform)
        else:
            omissions.add(f"{_title(transform)}.")
    return known


def _key_to_follow(transforms: list[Component], usual: str) -> str:
    """The entry of the data to follow: the usual one, or else the first that is transformed."""
    keys = [
        key
        for transform in transforms
        for key in as_tuple(plain(transform.arguments.get("keys"))) or ()
    ]
    return usual if usual in keys or not keys else keys[0]


def _title(component: Component) -> str:
    return f"The bundle's {component.target!r} at {component.where}"


@contextmanager
def _omitting(component: Component, omissions: Omissions) -> Iterator[None]:
    """Leave out a transform or an inferer whose arguments have no counterpart."""
    try:
        yield
    except Unsupported as error:
        omissions.add(f"{_title(component)}, with {error}.")


def _base_name(transform: Component) -> str:
    """The name without the ending that marks a transform on dictionaries."""
    if "keys" not in transform.arguments:
        return transform.name
    return re.sub(r"(d|D|Dict)$", "", transform.name)


def _arguments_for_key(transform: Component, key: str) -> dict[str, Any] | None:
    """The arguments that apply to one entry of the data. None if it is left alone."""
    arguments = dict(transform.arguments)
    keys = as_tuple(plain(arguments.get("keys", key)))
    # What jaxseg does not know may write to any key, whichever it reads.
    is_foreign = "." in transform.name or re.match("(Copy|Concat)Items", transform.name)
    if key not in keys and not is_foreign:
        return None
    for name in _PER_KEY:
        if isinstance(arguments.get(name), list):
            arguments[name] = arguments[name][keys.index(key) if len(arguments[name]) > 1 else 0]
    return arguments


def _call(component: Component, arguments: dict[str, Any], function: Callable) -> Any:
    """Call the function that follows a component, with the arguments that matter.

    Raises `Unsupported` for an argument that is set and that the function does not take.
    """
    relevant = {
        name: value for name, value in arguments.items() if not _IGNORED_ARGUMENTS.fullmatch(name)
    }
    dtype = relevant.pop("dtype", None)
    dtype = dtype.text if isinstance(dtype, Expression) else dtype
    if dtype is not None and not _FLOATS.fullmatch(dtype):
        raise Unsupported(f"dtype={dtype!r}")
    known = inspect.signature(function).parameters
    for name, value in list(relevant.items()):
        if name not in known:
            if relevant.pop(name) not in (None, False):
                raise Unsupported(f"the argument {name!r}")
        elif name in ("func", "converter", "reader") and isinstance(value, Expression):
            relevant[name] = _as_text(value)
        elif isinstance(value, str) and value.lower() in ("true", "false"):
            relevant[name] = True
            if value.lower() == "false":
                notice(
                    f"{component.where}::{name} is the text {value!r}. MONAI takes any text as "
                    "true, and so does jaxseg. Write false without quotes to turn it off."
                )
    return function(**plain(relevant))


def _as_text(code: Expression) -> str:
    """An expression's text, by which a function or a class is recognised. It is never run."""
    try:
        return lambda_body(code.text)
    except NotData:
        return code.text[1:].strip().removesuffix("()")


@dataclass
class Procedure:
    """Follows the data through the transforms, and builds the recipe.

    Attributes:
        preprocessing: The config's pre-processing, which an `Invert` must refer to.
        omissions: Collects what cannot be followed.
        steps: The recipe's steps so far.
        fields: Its other fields so far.
        loaded: The keys that `LoadImage` has read.
    """

    preprocessing: Any
    omissions: Omissions
    steps: list[Step] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=lambda: {"picture_axes": "xy"})
    loaded: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._postprocessing = Postprocessing(self.steps, self.fields)

    def before(self, transform: Component, key: str) -> None:
        """Follow one pre-processing transform, for the image under `key`."""
        arguments = _arguments_for_key(transform, key)
        name = _base_name(transform)
        keys = set(as_tuple(plain(transform.arguments.get("keys"))) or ())
        self.loaded |= keys if name == "LoadImage" else set()
        if arguments is None:
            if not (keys & self.loaded or transform.arguments.get("allow_missing_keys")):
                raise Unsupported(f"keys {sorted(keys)}, which nothing loads")
            return
        if name == "CropForeground" and (source := arguments.pop("source_key", key)) != key:
            raise Unsupported(f"source_key={source!r}")
        functions: dict[str, Any] = {
            **STEPS,
            **{unchanging: lambda: [] for unchanging in (*_NO_CHANGE, "AddChannel")},
            "EnsureChannelFirst": _channels_first,
            "AsChannelFirst": _channels_first,
            "LoadImage": self._load,
        }
        self.steps += _call(transform, arguments, functions[name])

    def _load(
        self,
        reader: Any = None,
        reverse_indexing: Any = None,
        ensure_channel_first: bool = False,
        converter: str | None = None,
    ) -> list[Step]:
        """Follow `LoadImage`, whose reader decides the order of the axes and the units."""
        # A model of three channels is given RGB in any case.
        choose("converter", converter, dict.fromkeys((None, "x.convert('RGB')")))
        if isinstance(reader, Component):
            require_values(reader=(set(reader.arguments) - {"reverse_indexing"}, set()))
            reverse_indexing = reader.arguments.get("reverse_indexing")
            reader = reader.name
        kind = reader and reader.rpartition(".")[2].lower().removesuffix("reader")
        choose("reader", kind, dict.fromkeys((None, *_READERS)))
        if reverse_indexing and kind != "pil":
            raise Unsupported("reverse_indexing")
        if reverse_indexing is False and kind != "itk":
            self.fields["picture_axes"] = "yx"
        if kind == "itk":
            self.fields["millimetres"] = True
        return []

    def after(self, transform: Component, key: str) -> None:
        """Follow one post-processing transform, for the prediction under `key`."""
        arguments = _arguments_for_key(transform, key)
        name = _base_name(transform)
        if arguments is None or name == "SqueezeDim":
            return
        # jaxseg writes the mask itself, in whatever type holds its labels.
        if self._postprocessing.is_decided:
            arguments.pop("dtype", None)
        if name == "SaveImage":
            is_png = arguments.get("output_ext") == ".png"
            arguments = {"scale": arguments.get("scale") if is_png else None}
        if name == "Invert" and arguments.pop("transform", None) != self.preprocessing:
            raise Unsupported("another transform than the pre-processing")
        function = getattr(self._postprocessing, AFTER[name]) if name in AFTER else lambda: None
        _call(transform, arguments, function)

    def windows(
        self,
        roi_size: Any,
        overlap: Any = 0.25,
        mode: str = "constant",
        sigma_scale: Any = 0.125,
        padding_mode: str = "constant",
        cval: float = 0.0,
        spatial_dim: Any = None,
    ) -> None:
        """Follow a sliding-window inferer, given its arguments."""
        blend = choose("mode", mode, {"constant": "constant", "gaussian": "gaussian"})
        border = choose("padding_mode", padding_mode, BORDERS)
        self.fields["slice_axis"] = spatial_dim
        self.fields["window"] = Window(
            sizes(roi_size), as_tuple(overlap), "stride", blend, as_tuple(sigma_scale), border, cval
        )

    def recipe(self, outputs: int) -> Recipe:
        """The recipe for a network with so many outputs."""
        self._postprocessing.finish()
        steps = self.steps
        if self.fields.get("slice_axis") is not None:
            if longest := [step for step in steps if isinstance(step, Resize) and step.longest]:
                self.omissions.add(
                    "The bundle's Resize by its longest side, before a SliceInferer."
                )
            steps = [_on_all_three_axes(step) for step in steps if step not in longest]
        recipe = Recipe(tuple(steps), **self.fields)
        return replace(recipe, labels=self._postprocessing.labels(recipe.label_count(outputs)))


def _on_all_three_axes(step: Step) -> Step:
    """Extend a step's lists to three axes, by repeating their last entry.

    For a 2-D model, a recipe's short list means the axes of a slice, but MONAI's means all axes.
    """
    lists = {name: getattr(step, name, None) for name in ("spacing", "size", "margin", "multiple")}
    return replace(step, **{name: (*v, v[-1], v[-1])[:3] for name, v in lists.items() if v})


def _channels_first(channel_dim: Any = None) -> list[Step]:
    choose("channel_dim", channel_dim, dict.fromkeys((None, "no_channel", -1, 0)))
    return []
