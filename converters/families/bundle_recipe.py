"""A MONAI bundle's transforms and inferer as a recipe. What has no counterpart is refused."""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from jaxseg.converters.families.bundle_after import AFTER, Afterwards
from jaxseg.converters.families.bundle_config import Component, Config, Expression, plain
from jaxseg.converters.families.bundle_expressions import NotData, lambda_body
from jaxseg.converters.families.bundle_transforms import (
    BORDERS,
    STEPS,
    Unsupported,
    choose,
    each,
    only,
    sizes,
)
from jaxseg.display import few
from jaxseg.errors import JaxsegError, notice
from jaxseg.recipe import Recipe, Resize, Step, Window

# Arguments about bookkeeping, devices and speed, which do not change the mask.
_IDLE = re.compile(
    r"keys|allow_missing_keys|(orig_)?meta_key\w*|(sw_)?device|track_meta|data_type|wrap_sequence"
    r"|to_tensor|(start|end)_coord_key|sw_batch_size|progress|cache_roi_weight_map|cpu_thresh"
    r"|buffer_\w+|image_only|overwriting|simple_keys|prune_meta_\w+|expanduser|strict_check"
)
# Arguments that may hold a value for each key.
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


def read(config: Config) -> "Procedure":
    before = config.first("dataset::transform", "preprocessing", "pre_transforms")
    after = config.first("evaluator::postprocessing", "postprocessing", "post_transforms")
    if before is None:
        raise JaxsegError(f"{config.path} has no `preprocessing`, so the model's input is unknown.")
    image, prediction = _key(before, "image"), _key(after, "pred")
    inferer = config.first("evaluator::inferer", "inferer")
    if not isinstance(inferer, Component | None):
        raise _not_written_out(inferer)
    # What has no counterpart at all is the real obstacle, so it is named before any argument.
    unknown = _unknown(before, image, (*STEPS, *_LOADING))
    if inferer is not None and inferer.name not in (*_WINDOWS, "SimpleInferer"):
        unknown.append(inferer)
    unknown += _unknown(after, prediction, (*AFTER, "SqueezeDim"))
    if unknown:
        names = few((f"{one.target!r} at {one.where}" for one in unknown), 8)
        raise JaxsegError(
            f"jaxseg cannot reproduce the bundle's {names}. If you can do without that, or will do "
            'it yourself, add "_disabled_": true to each. Otherwise run the bundle with MONAI.'
        )
    procedure = Procedure(before)
    for transform in _flatten(before):
        procedure.before(transform, image)
    for transform in _flatten(after):
        procedure.after(transform, prediction)
    evaluator = config.first("evaluator::_target_")
    if isinstance(evaluator, str) and evaluator.rpartition(".")[2] != "SupervisedEvaluator":
        notice(f"Assuming that the bundle's {evaluator!r} only runs its inferer and transforms.")
    if inferer is not None and inferer.name in _WINDOWS:
        defaults = {"spatial_dim": 0} if inferer.name == "SliceInferer" else {}
        _call(inferer, defaults | inferer.arguments, procedure.windows)
    return procedure


def _flatten(transform: Any) -> Iterator[Component]:
    if isinstance(transform, list):
        for item in transform:
            yield from _flatten(item)
    elif isinstance(transform, Component) and transform.name == "Compose":
        if plain(transform.arguments.get("lazy") or transform.arguments.get("overrides")):
            raise JaxsegError(
                f"jaxseg cannot reproduce lazy resampling. Remove `lazy` and `overrides` from "
                f"{transform.where} in the bundle's config, which changes the mask a little."
            )
        yield from _flatten(transform.arguments.get("transforms"))
    elif isinstance(transform, Component):
        yield transform
    elif transform is not None:
        raise _not_written_out(transform)


def _not_written_out(value: Any) -> Exception:
    if not isinstance(value, Expression):
        return TypeError(f"{value!r} is not a transform or an inferer")
    return JaxsegError(
        f"In the bundle's config, {value.where} is built by the Python expression "
        f"{value.text[:80]!r}. Write out each transform or inferer there, with a `_target_`."
    )


def _unknown(transforms: Any, key: str, known: tuple[str, ...]) -> list[Component]:
    return [
        one
        for one in _flatten(transforms)
        if _base(one) not in (*known, *_NO_CHANGE) and _for_key(one, key) is not None
    ]


def _key(transforms: Any, usual: str) -> str:
    """The entry of the data to follow: the usual one, or else the first that is transformed."""
    named = (each(plain(one.arguments.get("keys"))) or () for one in _flatten(transforms))
    keys = [key for some in named for key in some]
    return usual if usual in keys or not keys else keys[0]


def _refusal(component: Component, detail: str) -> JaxsegError:
    return JaxsegError(
        f"jaxseg cannot reproduce the bundle's {component.target!r} with {detail}. Change that at "
        f'{component.where} in its config, or do without the step by adding "_disabled_": true.'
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


def _call(component: Component, arguments: dict[str, Any], function: Callable) -> Any:
    given = {name: value for name, value in arguments.items() if not _IDLE.fullmatch(name)}
    dtype = given.pop("dtype", None)
    dtype = dtype.text if isinstance(dtype, Expression) else dtype
    if dtype is not None and not _FLOATS.fullmatch(dtype):
        raise _refusal(component, f"dtype={dtype!r}")
    known = inspect.signature(function).parameters
    for name, value in list(given.items()):
        if name not in known:
            if given.pop(name) not in (None, False):
                raise _refusal(component, f"the argument {name!r}")
        elif name in ("func", "converter", "reader") and isinstance(value, Expression):
            given[name] = _as_text(value)
        elif isinstance(value, str) and value.lower() in ("true", "false"):
            given[name] = True
            if value.lower() == "false":
                notice(
                    f"{component.where}::{name} is the text {value!r}. MONAI takes any text as "
                    "true, and so does jaxseg. Write false without quotes to turn it off."
                )
    try:
        return function(**plain(given))
    except Unsupported as error:
        raise _refusal(component, str(error)) from None


def _as_text(code: Expression) -> str:
    """A function or a class is recognised by how it is written. It is never run."""
    try:
        return lambda_body(code.text)
    except NotData:
        return code.text[1:].strip().removesuffix("()")


@dataclass
class Procedure:
    """Follows the data through the transforms, and notes what happens to it."""

    preprocessing: Any
    steps: list[Step] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=lambda: {"picture_axes": "xy"})
    loaded: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._afterwards = Afterwards(self.steps, self.fields)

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
        self.steps += _call(transform, arguments, functions[name])

    def _load(
        self,
        reader: Any = None,
        reverse_indexing: Any = None,
        ensure_channel_first: bool = False,
        converter: str | None = None,
    ) -> list[Step]:
        # A model of three channels is given RGB in any case.
        choose("converter", converter, dict.fromkeys((None, "x.convert('RGB')")))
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
        if arguments is None or name == "SqueezeDim":
            return
        # jaxseg writes the mask itself, in whatever type holds its labels.
        if self._afterwards.is_decided:
            arguments.pop("dtype", None)
        if name == "SaveImage":
            is_png = arguments.get("output_ext") == ".png"
            arguments = {"scale": arguments.get("scale") if is_png else None}
        if name == "Invert" and arguments.pop("transform", None) != self.preprocessing:
            raise _refusal(transform, "another transform than the pre-processing")
        function = getattr(self._afterwards, AFTER[name]) if name in AFTER else lambda: None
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
        blend = choose("mode", mode, {"constant": "constant", "gaussian": "gaussian"})
        border = choose("padding_mode", padding_mode, BORDERS)
        self.fields["slice_axis"] = spatial_dim
        self.fields["window"] = Window(
            sizes(roi_size), each(overlap), "stride", blend, each(sigma_scale), border, cval
        )

    def recipe(self, outputs: int) -> Recipe:
        """The recipe for a network with so many outputs."""
        self._afterwards.finish()
        steps = self.steps
        if self.fields.get("slice_axis") is not None:
            steps = [_on_all_three_axes(step) for step in steps]
        recipe = Recipe(tuple(steps), **self.fields)
        return replace(recipe, labels=self._afterwards.labels(recipe.label_count(outputs)))


def _on_all_three_axes(step: Step) -> Step:
    """For a 2-D model a recipe's short list means the axes of a slice, but MONAI's means all."""
    if isinstance(step, Resize) and step.longest:
        resize = Component("Resized", {}, "preprocessing")
        raise _refusal(resize, "size_mode='longest' before a SliceInferer")
    lists = {name: getattr(step, name, None) for name in ("spacing", "size", "margin", "multiple")}
    return replace(step, **{name: (*v, v[-1], v[-1])[:3] for name, v in lists.items() if v})


def _channels_first(channel_dim: Any = None) -> list[Step]:
    choose("channel_dim", channel_dim, dict.fromkeys((None, "no_channel", -1, 0)))
    return []
