"""Input sizes to try conditions on. A size is a row `(batch, *spatial)`.

Capture never solves guards. It evaluates them on many thousands of trial sizes, to learn where they
hold and to pick the next size to capture or to check at.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

# Every extent up to this one is tried along each axis. Beyond it, a sample is.
COMMON = 4200
# Capture needs address space for its input, though it never touches it.
MOST_TO_CAPTURE = 2**28
# The module itself is run, for a comparison, at no more than this many positions.
MOST_TO_RUN = 2**21
_BATCHES = (2, 1, 3, 4, 8)
# These are small, yet have more than one position at the deepest level of a usual network.
_COMFORTABLE = {2: (64, 96), 3: (32, 48, 64)}
_RANDOM_TRIALS = 3000


def trials(known: Sequence[int], guards: Sequence[str]) -> np.ndarray:
    """The sizes to try, the most ordinary first.

    They are squares, sweeps along each axis, random sizes, and some of those at other batches.

    Args:
        known: A size at which the model works.
        guards: Conditions. Sizes around each number that they mention are added.
    """
    batch, *spatial = known
    mentioned = {int(n) for guard in guards for n in re.findall(r"(?<![\d.])\d{1,9}\b", guard)}
    # A guard on a deeper level names a size that is a power of two smaller than the input's.
    near_mentioned = {
        (n << level) + step for n in mentioned for level in range(6) for step in (-1, 0, 1)
    }
    large = {
        (n << power) + step for n in (5, 6, 7, 8) for power in range(10, 15) for step in (0, 1)
    }
    extents = np.array(
        sorted(n for n in {*range(1, COMMON), *near_mentioned, *large} if 0 < n <= 2**18)
    )

    rows = [np.repeat(extents[:, None], len(spatial), axis=1)]
    for base in (spatial, _COMFORTABLE[len(spatial)]):
        for axis in range(len(spatial)):
            sweep = np.tile(base, (len(extents), 1))
            sweep[:, axis] = extents
            rows.append(sweep)
    generator = np.random.default_rng(0)
    anywhere = np.exp2(generator.uniform(2, 13, (_RANDOM_TRIALS, len(spatial)))).astype(int)
    strides = 2 ** generator.integers(0, 8, (_RANDOM_TRIALS, 1))
    rows.append(anywhere + -anywhere % strides)
    spatials = np.concatenate(rows)

    sizes = [np.insert(spatials, 0, batch, axis=1)]
    sampled = np.array([spatial, *spatials[::7]])
    batches = {*_BATCHES, *(n + step for n in mentioned for step in (0, 1) if 0 < n < 64)}
    has_batch_guard = any("batch" in guard for guard in guards)
    for other in batches if has_batch_guard else _BATCHES[:2]:
        sizes.append(np.insert(sampled, 0, other, axis=1))
    return ordered(np.concatenate(sizes), known)


def ordered(rows: np.ndarray, known: Sequence[int]) -> np.ndarray:
    """Sort sizes so that the "ordinary" come first: small, not tiny, divisible and not square."""
    batch = rows[:, 0]
    spatial = rows[:, 1:]
    # A model that was given a smaller size may be slow at a larger one, as global attention is.
    octaves = np.log2(spatial / np.minimum(_COMFORTABLE[spatial.shape[1]], known[1:]))
    distance = np.where(octaves < 0, -2 * octaves, octaves).sum(axis=1)
    # `n & -n` is the largest power of two that divides n.
    oddness = (5 - np.log2(np.minimum(spatial & -spatial, 32))).sum(axis=1)
    repeats = (np.diff(np.sort(spatial), axis=1) == 0).sum(axis=1)
    cost = distance + 0.7 * oddness + repeats + np.where(batch == 2, 0, 8 + batch)
    return rows[np.argsort(cost, kind="stable")]


def spread_out(rows: np.ndarray) -> list[tuple[int, ...]]:
    """A few of these ordered sizes: the most ordinary, and others that are far from them."""
    roomy = rows[(rows[:, 1:] >= 32).all(axis=1)]
    rows = roomy if len(roomy) else rows
    picks = rows[np.linspace(0, len(rows) - 1, 5).astype(int)]
    return list(dict.fromkeys(tuple(row) for row in picks.tolist()))


def positions(size: Sequence[int]) -> int:
    """The number of pixels or voxels in a whole batch of this size."""
    return math.prod(map(int, size))
