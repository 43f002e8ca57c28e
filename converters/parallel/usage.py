"""Remembering which of the activations that outlive a call have lately been used.

A model may keep an activation, say as `self.features`, which the training loop reads after the
call. Computing that late takes a second run. So the next call that records the same steps computes
it from the start. A wrong guess costs only time.
"""

from collections import OrderedDict

# A value is expected until this many calls in a row have left it unused.
_PATIENCE = 4
_MOST_STRUCTURES = 256


class Usage:
    """The lately used steps of each tape. A tape's `structure` is a hash of its ops."""

    def __init__(self) -> None:
        # For each structure, this says how many calls ago each of its steps was last used.
        self._ages: OrderedDict[int, dict[int, int]] = OrderedDict()

    def expected(self, structure: int) -> list[int]:
        """The steps that a new call should compute. This counts as one more call."""
        ages = self._ages.pop(structure, {})
        ages = {number: age + 1 for number, age in ages.items() if age < _PATIENCE}
        self._ages[structure] = ages
        if len(self._ages) > _MOST_STRUCTURES:
            self._ages.popitem(last=False)
        return list(ages)

    def note(self, structure: int, number: int) -> None:
        """Note that a step's value was used after its call."""
        self._ages.get(structure, {})[number] = 0
