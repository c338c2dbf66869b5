"""How often guesses of each grade turn out right."""

from collections.abc import Sequence

_PRIOR_WEIGHT = 6
"""The outcomes that a starting value counts as."""
_SEQUENCE_MEMORY = 24
_SHARED_MEMORY = 400


class Odds:
    """Running means that forget. A sequence starts from what all have seen, and soon goes by its own outcomes."""

    __slots__ = ("_shared", "_weights", "chances", "overall")

    def __init__(self, chances: Sequence[float], shared: "Odds | None" = None) -> None:
        self.chances = list(chances)
        self.overall: float = sum(chances) / len(chances) if shared is None else shared.overall
        """Of a guess whose grade is not known yet. It never reaches 0."""
        self._weights = [_PRIOR_WEIGHT] * len(chances)
        self._shared = shared

    def branch(self) -> "Odds":
        return Odds(self.chances, self)

    def observe(self, grade: int, was_right: bool) -> None:
        memory = _SHARED_MEMORY if self._shared is None else _SEQUENCE_MEMORY
        weight = self._weights[grade] = min(self._weights[grade] + 1, memory)
        self.chances[grade] += (was_right - self.chances[grade]) / weight
        self.overall = max(self.overall + (was_right - self.overall) / memory, 0.01)
        if self._shared is not None:
            self._shared.observe(grade, was_right)
