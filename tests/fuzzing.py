"""Seeded damage to JSON data and to bytes."""

import copy
import random

_ODD_VALUES = [
    *(None, True, False, 0, 1, 2, -1, 3, 0.5, -2.5, 1e-300, 1e300, 2**31 - 1, 10**30),
    *(float("nan"), float("inf"), "", "x", "@x", "$x", "%x", "\x00", [], [0], [-1, 1], [[1]], {}),
    *({"x": 1}, [1, 2, 3, 4, 5], [None], ["a"]),
]


def _places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from _places(value[key])


def mutations(data, count, seed=0):
    """Copies of `data`, each with one entry removed, replaced, or swapped for another."""
    rng = random.Random(seed)
    for _ in range(count):
        result = copy.deepcopy(data)
        places = list(_places(result))
        (parent, key), (other, other_key), dice = *rng.sample(places, 2), rng.random()
        if dice < 0.2:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(other[other_key] if dice < 0.4 else rng.choice(_ODD_VALUES))
        yield result


def corruptions(data, count, seed=0):
    """Copies of the bytes `data`, each cut short, or with a few bytes changed or put in."""
    rng = random.Random(seed)
    for _ in range(count):
        at, dice = rng.randrange(len(data)), rng.random()
        noise = rng.choice([rng.randbytes(2), bytes(rng.choices(b'{}[]:,"&*!-\n 0\\<', k=2))])
        yield data[:at] if dice < 0.2 else data[:at] + noise + data[at + (2 if dice < 0.7 else 0) :]
