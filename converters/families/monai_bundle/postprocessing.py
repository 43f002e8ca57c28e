"""MONAI's post-processing transforms, as the fields of a recipe.

Each method takes the arguments of the transform that it is listed under, with MONAI's defaults.
"""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from jaxseg.converters.families.monai_bundle.preprocessing import Unsupported, as_tuple
from jaxseg.errors import notice
from jaxseg.recipe import Resize, Respace, Step
from jaxseg.recipe.components import Largest

# This has the method of `Postprocessing` that follows each transform.
AFTER = {
    "Activations": "activate",
    "AsDiscrete": "decide",
    "Invert": "invert",
    "KeepLargestConnectedComponent": "keep_largest",
    "MapLabelValue": "map_labels",
    "Lambda": "apply",
    "SaveImage": "save",
}
# This is one level of `torch.where(x[[2]] > 0, 4, torch.where(...))`. Its groups are the output,
# its label, and the rest.
_PAINT = re.compile(r"(?:torch|np|numpy)\.where\(x\[\[?(\d+)\]?\](?: > 0| == 1), (\d+), (.+)\)")


@dataclass
class Postprocessing:
    """Follows the prediction through the transforms, and sets the recipe to do the same.

    Attributes:
        steps: The recipe's steps, which this changes in place.
        fields: The recipe's other fields, likewise.
        activation: "sigmoid" or "softmax", once one has been applied.
        is_decided: Whether the scores have become classes.
        is_one_hot: Whether those classes have been made one-hot.
        mappings: The changes of label values so far, in order.
        scale: What `SaveImage` multiplies a PNG by.
    """

    steps: list[Step]
    fields: dict[str, Any]
    activation: str | None = None
    is_decided: bool = False
    is_one_hot: bool = False
    mappings: list[dict[int, int]] = field(default_factory=list)
    scale: int | None = None

    def activate(self, sigmoid: bool = False, softmax: bool = False) -> None:
        """Follow `Activations`."""
        if (sigmoid or softmax) and (self.activation or self.is_decided):
            raise Unsupported("an activation after another, or after AsDiscrete")
        if sigmoid or softmax:
            self.activation = "sigmoid" if sigmoid else "softmax"

    def decide(
        self,
        argmax: bool = False,
        to_onehot: Any = None,
        threshold: Any = None,
        # These four are from before MONAI 1.0.
        threshold_values: bool = False,
        logit_thresh: float = 0.5,
        n_classes: Any = None,
        num_classes: Any = None,
    ) -> None:
        """Follow `AsDiscrete`, which turns scores into classes by an argmax or a threshold."""
        if threshold_values or isinstance(threshold, bool):
            threshold = logit_thresh if threshold_values or threshold else None
        if to_onehot:
            self.is_one_hot = True
            notice("The bundle makes its output one-hot. jaxseg writes the same classes as labels.")
        if not argmax and threshold is None:
            return
        if self.is_decided or (argmax and threshold is not None):
            raise Unsupported("two decisions")
        if argmax and self.activation == "sigmoid" and self._mixes("probabilities"):
            raise Unsupported("argmax of interpolated sigmoids")
        if not argmax and self.activation == "softmax":
            raise Unsupported("a threshold on a softmax")
        self.is_decided = True
        if argmax:
            return
        if self.activation is None and 0 < threshold < 1:
            self.fields["activated"] = True  # The threshold is on the output as it is.
        elif self.activation is None:
            # The threshold is on logits, and a recipe's is on probabilities.
            threshold = 1 / (1 + math.exp(-threshold))
        self.fields |= {"decision": "multilabel", "threshold": threshold}

    def invert(self, nearest_interp: bool = True, orig_keys: Any = None) -> None:
        """Follow `Invert`, which brings the prediction so far back to the image's grid."""
        if self.is_decided:
            self.fields["restore"] = "labels"
        else:
            self.fields["restore"] = "probabilities" if self.activation else "logits"
        if self._mixes("labels") and not nearest_interp:
            notice(
                "The bundle averages labels as it brings them back, so MONAI writes fractions at "
                "their borders. jaxseg takes the nearest label there."
            )
        if nearest_interp or self.is_decided:
            self.steps[:] = [
                replace(step, back="nearest") if isinstance(step, Resize | Respace) else step
                for step in self.steps
            ]

    def keep_largest(
        self,
        applied_labels: Any = None,
        is_onehot: Any = None,
        independent: bool = True,
        connectivity: Any = None,
        num_components: int = 1,
    ) -> None:
        """Follow `KeepLargestConnectedComponent`."""
        if not self.is_decided or self.mappings:
            raise Unsupported("no AsDiscrete before it, or labels that are already mapped")
        classes = as_tuple(applied_labels)
        if is_onehot and classes is None and "threshold" in self.fields:
            raise Unsupported("is_onehot and no applied_labels")
        if self.is_one_hot and classes:  # Its background channel is no part of a mask of labels.
            classes = tuple(number for number in classes if number)
        grid: Any = "image" if "restore" in self.fields else "network"
        step = Largest(classes, not independent, connectivity, num_components, grid=grid)
        self.fields["largest"] = (*self.fields.get("largest", ()), step)

    def map_labels(self, orig_labels: Any, target_labels: Any) -> None:
        """Follow `MapLabelValue`."""
        if not self.is_decided or self.is_one_hot:
            raise Unsupported("anything but labels before it")
        if any(isinstance(value, str) or value != int(value) for value in target_labels):
            raise Unsupported("target_labels that are not whole numbers")
        self.mappings.append(dict(zip(orig_labels, map(int, target_labels), strict=True)))

    def apply(self, func: Any, overwrite: bool = True) -> None:
        """Follow a lambda that drops a one-hot background, or paints outputs as labels."""
        if not overwrite or (func == "x[1:]" and self.is_one_hot):
            return
        outputs: list[int] = []
        values: list[int] = []
        rest = str(func)
        while match := _PAINT.fullmatch(rest):
            outputs.insert(0, int(match[1]))  # The outermost is painted last.
            values.insert(0, int(match[2]))
            rest = match[3]
        is_plain = self.fields.get("decision") == "multilabel" and "largest" not in self.fields
        if not (outputs and rest.isdecimal() and is_plain and not self.mappings):
            raise Unsupported(f"the function {str(func)[:80]!r}")
        self.fields |= {"decision": "regions", "regions": tuple(outputs)}
        self.mappings.append(dict(enumerate([int(rest), *values])))

    def save(self, scale: int | None = None) -> None:
        """Follow `SaveImage`."""
        self.scale = scale

    def finish(self) -> None:
        """Fill in what the bundle's transforms have left undecided."""
        if "restore" not in self.fields:
            self.fields["restore"] = "labels"
            if any(isinstance(step, Resize | Respace) for step in self.steps):
                notice("The bundle does not invert its transforms. Masks will be brought back.")
        if not self.is_decided:
            notice(
                "The bundle stops short of a mask. Assuming the likeliest class, or above 0.5. "
                "--decision and --threshold change that."
            )
            if self.activation == "sigmoid":
                self.fields["decision"] = "multilabel"

    def labels(self, count: int) -> tuple[int, ...] | None:
        """The saved mask's value for each of `count` classes. None means their own numbers."""
        regions = self.fields.get("regions", ())
        values = list(range(len(regions) + 1 if regions else count))
        for mapping in self.mappings:
            values = [mapping.get(value, value) for value in values]
        if self.scale and values == [0, 1]:
            values = [0, self.scale]
        return None if values == list(range(len(values))) else tuple(values)

    def _mixes(self, what: str) -> bool:
        """Whether `what` is brought back to the image's grid, and by interpolation."""
        filters = [step.back for step in self.steps if isinstance(step, Resize | Respace)]
        return self.fields.get("restore") == what and any("nearest" not in f for f in filters)
