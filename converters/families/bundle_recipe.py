"""A MONAI bundle's transforms and inferer as a recipe. What has no counterpart is refused."""

import inspect
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from jaxseg.converters.families.bundle_config import Component, Config, Expression, plain
from jaxseg.converters.families.bundle_transforms import (
    BORDERS,
    STEPS,
    Unsupported,
    choose,
    each,
    only,
    sizes,
)
from jaxseg.errors import JaxsegError, notice
from jaxseg.recipe import Recipe, Resize, Respace, Step, Window

# Arguments about bookkeeping, devices and speed, which do not change the mask.
_IDLE = re.compile(
    r"keys|allow_missing_keys|(orig_)?meta_key\w*|(sw_)?device|track_meta|data_type|wrap_sequence"
    r"|to_tensor|(start|end)_coord_key|sw_batch_size|progress|cache_roi_weight_map|cpu_thresh"
    r"|buffer_\w+|image_only|overwriting|simple_keys|prune_meta_\w+|expanduser|strict_check"
)
# Arguments that may hold a value for each key.
_PER_KEY = (
    *("mode", "padding_mode", "align_corners", "anti_aliasing", "dtype", "nearest_interp"),
    *("sigmoid", "softmax", "argmax", "to_onehot", "threshold", "orig_keys"),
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
)
_FLOATS = re.compile(r"\$?((torch|np|numpy)\.)?(float(32|64)?|double)")
_READERS = ("itk", "nibabel", "nrrd", "pydicom", "pil", "numpy")


def recipe(config: Config) -> Recipe:
    before = config.first("dataset::transform", "preprocessing", "pre_transforms")
    after = config.first("evaluator::postprocessing", "postprocessing", "post_transforms")
    if before is None:
        raise JaxsegError(f"{config.path} has no `preprocessing`, so the model's input is unknown.")
    reader = _Reader(before)
    image, prediction = _key(before, "image"), _key(after, "pred")
    for transform in _flatten(before):
        reader.before(transform, image)
    for transform in _flatten(after):
        reader.after(transform, prediction)
    evaluator = config.first("evaluator::_target_")
    if isinstance(evaluator, str) and evaluator.rpartition(".")[2] != "SupervisedEvaluator":
        notice(f"Assuming that the bundle's {evaluator!r} only runs its inferer and transforms.")
    inferer = plain(config.first("evaluator::inferer", "inferer"))
    if inferer is not None:
        defaults = {"spatial_dim": 0} if inferer.name == "SliceInferer" else {}
        _call(inferer, defaults | inferer.arguments, reader.inferers().get(inferer.name))
    return reader.finish()


def _flatten(transform: Any) -> Iterator[Component]:
    if isinstance(transform, Expression):
        raise transform.refusal()
    if isinstance(transform, list):
        for item in transform:
            yield from _flatten(item)
    elif isinstance(transform, Component) and transform.name == "Compose":
        if transform.arguments.get("lazy") or transform.arguments.get("overrides"):
            raise _refusal(transform, "lazy resampling")
        yield from _flatten(transform.arguments.get("transforms"))
    elif isinstance(transform, Component):
        yield transform
    elif transform is not None:
        raise TypeError(f"{transform!r} is not a transform")


def _key(transforms: Any, usual: str) -> str:
    """The entry of the data to follow: the usual one, or else the first that is transformed."""
    named = (each(plain(one.arguments.get("keys"))) or () for one in _flatten(transforms))
    keys = [key for some in named for key in some]
    return usual if usual in keys or not keys else keys[0]


def _refusal(component: Component, detail: str = "") -> JaxsegError:
    return JaxsegError(
        f"jaxseg cannot reproduce the bundle's {component.target!r}"
        + (f" with {detail}" if detail else "")
        + '. If you can do without it, or will do it yourself, add "_disabled_": true to it.'
    )


def _base(transform: Component) -> str:
    """The name without the ending that marks a transform on dictionaries."""
    return (
        re.sub(r"(d|D|Dict)$", "", transform.name)
        if "keys" in transform.arguments
        else transform.name
    )


def _for_key(transform: Component, key: str) -> dict[str, Any] | None:
    """The arguments that apply to one entry of the data. None if it is left alone."""
    arguments = dict(transform.arguments)
    keys = each(plain(arguments.get("keys", key)))
    # What jaxseg does not know may write to any key, whichever it reads.
    is_foreign = "." in transform.name or re.match("(Copy|Concat)Items", transform.name)
    if key not in keys and not is_foreign:
        return None
    for name in _PER_KEY:
        if isinstance(arguments.get(name), list):
            arguments[name] = arguments[name][keys.index(key) if len(arguments[name]) > 1 else 0]
    return arguments


def _call(component: Component, arguments: dict[str, Any], function: Callable | None) -> Any:
    if function is None:
        raise _refusal(component)
    given = {name: value for name, value in arguments.items() if not _IDLE.fullmatch(name)}
    dtype = given.pop("dtype", None)
    dtype = dtype.text if isinstance(dtype, Expression) else dtype
    if dtype is not None and not _FLOATS.fullmatch(dtype):
        raise _refusal(component, f"dtype={dtype!r}")
    known = inspect.signature(function).parameters
    for name in set(given) - set(known):
        if given.pop(name) not in (None, False):
            raise _refusal(component, f"the argument {name!r}")
    try:
        return function(**plain(given))
    except Unsupported as error:
        raise _refusal(component, str(error)) from None


@dataclass
class _Reader:
    """Follows the data through the transforms, and notes what happens to it."""

    preprocessing: Any
    steps: list[Step] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=lambda: {"picture_axes": "xy"})
    loaded: set[str] = field(default_factory=set)
    activation: str | None = None
    is_decided: bool = False

    def before(self, transform: Component, key: str) -> None:
        arguments, name = _for_key(transform, key), _base(transform)
        keys = set(each(plain(transform.arguments.get("keys"))) or ())
        self.loaded |= keys if name == "LoadImage" else set()
        if arguments is None:
            if not (keys & self.loaded or transform.arguments.get("allow_missing_keys")):
                raise _refusal(transform, f"keys {sorted(keys)}, which nothing loads")
            return
        if name == "CropForeground" and (source := arguments.pop("source_key", key)) != key:
            raise _refusal(transform, f"source_key={source!r}")
        functions: dict[str, Any] = {
            **STEPS,
            **{unchanging: lambda: [] for unchanging in (*_NO_CHANGE, "AddChannel")},
            "EnsureChannelFirst": _channels_first,
            "AsChannelFirst": _channels_first,
            "LoadImage": self._load,
        }
        self.steps += _call(transform, arguments, functions.get(name))

    def _load(
        self, reader: Any = None, reverse_indexing: Any = None, ensure_channel_first: bool = False
    ) -> list[Step]:
        if isinstance(reader, Component):
            only(reader=(set(reader.arguments) - {"reverse_indexing"}, set()))
            reader, reverse_indexing = reader.name, reader.arguments.get("reverse_indexing")
        kind = reader and reader.rpartition(".")[2].lower().removesuffix("reader")
        choose("reader", kind, dict.fromkeys((None, *_READERS)))
        if reverse_indexing and kind != "pil":
            raise Unsupported("reverse_indexing")
        if reverse_indexing is False and kind != "itk":
            self.fields["picture_axes"] = "yx"
        return []

    def after(self, transform: Component, key: str) -> None:
        arguments, name = _for_key(transform, key), _base(transform)
        # jaxseg writes the mask itself, in whatever type holds its labels.
        if arguments is None or name in ("SaveImage", "SqueezeDim"):
            return
        if name in _NO_CHANGE and self.is_decided:
            return
        if name == "Invert" and arguments.pop("transform", None) != self.preprocessing:
            raise _refusal(transform, "another transform than the pre-processing")
        functions: dict[str, Any] = {
            **dict.fromkeys(_NO_CHANGE, lambda: None),
            "Activations": self._activate,
            "AsDiscrete": self._decide,
            "Invert": self._invert,
        }
        _call(transform, arguments, functions.get(name))

    def _activate(self, sigmoid: bool = False, softmax: bool = False) -> None:
        if (sigmoid or softmax) and (self.activation or self.is_decided):
            raise Unsupported("an activation after another, or after AsDiscrete")
        self.activation = "sigmoid" if sigmoid else "softmax" if softmax else self.activation

    def _decide(self, argmax: bool = False, to_onehot: Any = None, threshold: Any = None) -> None:
        if to_onehot:
            notice("The bundle makes its output one-hot. jaxseg writes the same classes as labels.")
        if not argmax and threshold is None:
            return
        if self.is_decided or (argmax and threshold is not None):
            raise Unsupported("two decisions")
        self.is_decided = True
        if argmax:
            if self.activation == "sigmoid" and self._mixes("probabilities"):
                raise Unsupported("argmax of interpolated sigmoids")
            return
        if self.activation == "softmax":
            raise Unsupported("a threshold on a softmax")
        if self.activation is None and 0 < threshold < 1:
            self.fields["activated"] = True  # The threshold is on the output as it is.
        elif self.activation is None:
            threshold = 1 / (1 + math.exp(-threshold))
        self.fields |= {"decision": "multilabel", "threshold": threshold}

    def _invert(self, nearest_interp: bool = True, orig_keys: Any = None) -> None:
        restore = "labels" if self.is_decided else "probabilities" if self.activation else "logits"
        self.fields["restore"] = restore
        if nearest_interp:
            self.steps = [
                replace(step, back="nearest") if isinstance(step, Resize | Respace) else step
                for step in self.steps
            ]
        if self._mixes("labels"):
            raise Unsupported("nearest_interp=false after AsDiscrete, which averages labels")

    def _mixes(self, what: str) -> bool:
        """Whether this is what is brought back, and by interpolation."""
        filters = [step.back for step in self.steps if isinstance(step, Resize | Respace)]
        return self.fields.get("restore") == what and any("nearest" not in f for f in filters)

    def inferers(self) -> dict[str, Callable]:
        windows = ("SlidingWindowInferer", "SlidingWindowInfererAdapt", "SliceInferer")
        known: dict[str, Callable] = dict.fromkeys(windows, self._windows)
        return known | {"SimpleInferer": lambda: None}

    def _windows(
        self,
        roi_size: Any,
        overlap: Any = 0.25,
        mode: str = "constant",
        sigma_scale: Any = 0.125,
        padding_mode: str = "constant",
        cval: float = 0.0,
        spatial_dim: Any = None,
    ) -> None:
        blend = choose("mode", mode, {"constant": "constant", "gaussian": "gaussian"})
        border = choose("padding_mode", padding_mode, BORDERS)
        self.fields["slice_axis"] = spatial_dim
        self.fields["window"] = Window(
            sizes(roi_size), each(overlap), "stride", blend, each(sigma_scale), border, cval
        )

    def finish(self) -> Recipe:
        if "restore" not in self.fields:
            self.fields["restore"] = "labels"
            if any(isinstance(step, Resize | Respace) for step in self.steps):
                notice("The bundle does not invert its transforms. Masks will be brought back.")
        if not self.is_decided:
            notice("The bundle stops short of a mask. Assuming the likeliest class, or above 0.5.")
            if self.activation == "sigmoid":
                self.fields["decision"] = "multilabel"
        if self.fields.get("slice_axis") is not None:
            self.steps = [_on_all_three_axes(step) for step in self.steps]
        return Recipe(tuple(self.steps), **self.fields)


def _on_all_three_axes(step: Step) -> Step:
    """For a 2-D model a recipe's short list means the axes of a slice, but MONAI's means all."""
    if isinstance(step, Resize) and step.longest:
        raise _refusal(Component("Resized", {}), "size_mode='longest' before a SliceInferer")
    lists = {name: getattr(step, name, None) for name in ("spacing", "size", "margin", "multiple")}
    return replace(step, **{name: (*v, v[-1], v[-1])[:3] for name, v in lists.items() if v})


def _channels_first(channel_dim: Any = None) -> list[Step]:
    choose("channel_dim", channel_dim, dict.fromkeys((None, "no_channel", -1, 0)))
    return []
