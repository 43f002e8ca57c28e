import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxseg
from jaxseg.sharding.transfer import place


@pytest.mark.parametrize(
    ("size", "height", "width"), [((10, 10), 2, 2), ((11, 7), 3, 2), ((5, 9), 4, 1)]
)
def test_borders_are_where_the_shards_start(size, height, width):
    mesh = jaxseg.make_mesh(height=height, width=width)
    ax = jaxseg.plot.mask(np.ones(size), mesh=mesh, ax=Figure().subplots())
    drawn = {label.get_text(): (label.xy[1] + 0.5, label.xy[0] + 0.5) for label in ax.texts}
    held = {}
    for shard in place(np.ones((1, *size, 1)), mesh).addressable_shards:
        if np.any(shard.data):
            corner = tuple(part.start or 0 for part in shard.index[1:3])
            held[f"shard {jax.devices().index(shard.device)}"] = corner
    assert drawn == held


@pytest.mark.parametrize("foreground", [True, 1, 255])
def test_only_the_foreground_is_tinted(foreground):
    image, labels = np.full((8, 8, 3), 99, np.uint8), np.tri(8, dtype=type(foreground)) * foreground
    shown = jaxseg.plot.mask(image, labels, ax=Figure().subplots()).images[0].get_array()
    assert ((shown != image).any(-1) == (labels > 0)).all()


def test_a_volume_is_refused():
    with pytest.raises(jaxseg.JaxsegError, match="one picture or slice"):
        jaxseg.plot.mask(np.ones((4, 5, 6)), np.ones((4, 5, 6)))


def test_memory_is_drawn_in_gib():
    ax = jaxseg.plot.memory({"one": 2**31, 4: 2**29}, ax=Figure().subplots())
    assert [bar.get_width() for bar in ax.patches] == [2, 0.5]
    assert [label.get_text() for label in ax.texts] == ["2.00 GiB", "512.0 MiB"]
