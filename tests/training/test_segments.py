"""3D Slicer's segmentations as masks."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxseg.errors import JaxsegError
from jaxseg.inference.prepare import Intake
from jaxseg.recipe import Recipe
from jaxseg.training.data.mask_pairs import MaskPairs
from jaxseg.training.data.pairing import find_pairs

nrrd = pytest.importorskip("nrrd")

ROWS = np.indices((8, 6, 5))[0]
VOXELS = {"liver": ROWS < 5, "spleen": ROWS == 7, "tumour": ROWS < 3, "core": ROWS < 1}
# The layer of each segment, and its value there.
LAYERS = {"liver": (0, 1), "spleen": (0, 2), "tumour": (1, 1), "core": (2, 1)}
PAINTED = np.array([4, 3, 3, 1, 1, 0, 0, 2])[ROWS]


def write(folder, names=tuple(VOXELS), case="a", is_old=False):
    for name in ("images", "masks"):
        (folder / name).mkdir(exist_ok=True)
    place = {"space": "left-posterior-superior", "space directions": np.eye(3)}
    nrrd.write(str(folder / f"images/{case}.nrrd"), ROWS.T.astype(np.float32), dict(place))
    header = place | {"kinds": ["list", *["domain"] * 3]}
    header["space directions"] = np.vstack([[np.nan] * 3, np.eye(3)])
    layers = np.zeros((*ROWS.shape, len(names) if is_old else 3), np.uint8)
    for number, name in enumerate(names):
        layer, value = (number, 1) if is_old else LAYERS[name]
        layers[VOXELS[name], layer] = value
        header[f"Segment{number}_Name"] = name
        if not is_old:
            header |= {f"Segment{number}_Layer": layer, f"Segment{number}_LabelValue": value}
    nrrd.write(str(folder / f"masks/{case}.seg.nrrd"), layers.T, header)


def truth(folder, outputs=None, **recipe):
    pairs = find_pairs(folder / "images", folder / "masks")
    folders = MaskPairs(pairs, Intake(Recipe(**recipe), 3, 1), outputs, None)
    return folders.truth(pairs[-1], folders.open(pairs[-1])[0])


@pytest.mark.parametrize("is_old", [False, True])
def test_layers_are_segments_and_not_colours(tmp_path, caplog, is_old):
    write(tmp_path, is_old=is_old)
    assert_array_equal(truth(tmp_path)[..., 0], PAINTED)
    assert "overlap" in caplog.text
    each = np.stack(list(VOXELS.values()), -1)
    assert_array_equal(truth(tmp_path, 4, decision="multilabel"), each)


def test_a_segment_is_never_lost_under_later_ones(tmp_path):
    write(tmp_path, ("tumour", "liver"))
    with pytest.raises(JaxsegError, match=r"wholly cover tumour.*multilabel"):
        truth(tmp_path)


def test_files_that_number_their_segments_differently_need_a_models_names(tmp_path):
    write(tmp_path)
    write(tmp_path, ("spleen", "liver", "tumour", "core"), "b")
    with pytest.raises(JaxsegError, match=r"'spleen' is 2 in .* but 1 in"):
        truth(tmp_path)
    assert_array_equal(truth(tmp_path, 5, names=("background", *VOXELS))[..., 0], PAINTED)
