"""Between an image's own values and the network's, for a network that gives an image."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxseg.errors import notice


@dataclass(frozen=True)
class Units:
    """The network's channel `c` is `gain[c] * image[..., order[c]] + offset[c]`.

    Clipping is left out, since it cannot be undone. `dtype` is the image's.
    """

    dtype: np.dtype
    order: np.ndarray
    gain: np.ndarray
    offset: np.ndarray

    @staticmethod
    def own(dtype: np.dtype, channels: int) -> "Units":
        return Units(dtype, np.arange(channels), np.ones(channels), np.zeros(channels))

    def picked(self, channels: list[int]) -> "Units":
        return Units(self.dtype, self.order[channels], self.gain[channels], self.offset[channels])

    def scaled(self, gain: Any, offset: Any) -> "Units":
        return replace(self, gain=self.gain * gain, offset=self.offset * gain + offset)

    def to_network(self, values: np.ndarray) -> np.ndarray:
        """Values that are in the image's units, such as a training target's."""
        order, gain, offset = self._for(values.shape[-1])
        return (values[..., order] * gain + offset).astype(np.float32)

    def to_image(self, output: np.ndarray) -> np.ndarray:
        """As floats, with the channels in the image's order."""
        order, gain, offset = self._for(output.shape[-1])
        values = (output - offset) / np.where(gain == 0, 1, gain)
        return values[..., np.argsort(order)].astype(np.float32)

    def bands(self, channels: int) -> list[int]:
        """The image's channel in whose units `to_image` gives each of so many."""
        order = self.order.tolist()
        return sorted(order) if channels == len(order) else order[:1] * channels

    def typed(self, values: np.ndarray) -> np.ndarray:
        """In the image's type: rounded, and held within its range."""
        if self.dtype.kind == "f":
            return values.astype(self.dtype)
        limits = np.iinfo(self.dtype)
        return values.astype(np.float64).round().clip(limits.min, limits.max).astype(self.dtype)

    def _for(self, channels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if channels == len(self.order):
            return np.argsort(np.argsort(self.order, stable=True)), self.gain, self.offset
        if np.ptp(self.gain) or np.ptp(self.offset):
            notice(
                f"The network takes {len(self.order)} channels and gives {channels}, so its "
                "values are taken to be in the units of its first input channel."
            )
        return np.arange(channels), self.gain[:1], self.offset[:1]
