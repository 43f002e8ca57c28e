"""Pretrained ResNet encoders: telling which one it is from its weights, and what it expects."""

from dataclasses import dataclass
from itertools import count

from jaxseg.converters.loading.source import Source
from jaxseg.converters.loading.state_dicts import TorchWeights
from jaxseg.errors import notice
from jaxseg.recipe import Normalize, Recipe, UnitRange

IMAGENET = Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass(frozen=True)
class ResNet:
    """The arguments of torchvision's `ResNet`."""

    bottleneck: bool
    layers: tuple[int, ...]
    groups: int = 1
    width_per_group: int = 64


def identify(weights: TorchWeights, stages: list[str]) -> ResNet | None:
    """The ResNet whose four stages have these names, or None if they are something else."""
    layers = tuple(
        next(i for i in count() if f"{stage}.{i}.conv2.weight" not in weights) for stage in stages
    )
    if not all(layers):
        return None
    if f"{stages[0]}.0.conv3.weight" not in weights:
        return ResNet(False, layers)
    width, per_group = weights[f"{stages[0]}.0.conv2.weight"].shape[:2]
    return ResNet(True, layers, width // per_group, per_group)


def assumed_recipe(source: Source, normalize: Normalize | None = IMAGENET) -> Recipe:
    """What a pretrained encoder expects, for a source that does not store its normalisation."""
    if normalize is None:
        source.assume_unit_range()
        return Recipe()
    owner = "ImageNet's" if normalize == IMAGENET else "the encoder's own"
    if not source.options.recipe_fields & {"mean", "std"}:
        notice(
            f"The weights do not store their normalisation. Assuming RGB in 0..1, then {owner} "
            "mean and std. Set others with --mean and --std; for none, pass --mean 0 --std 1."
        )
    return Recipe(steps=(UnitRange(), normalize))
