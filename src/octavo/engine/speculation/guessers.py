"""What the speculator keeps for each sequence: its latest guess, and how such guesses have fared."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from octavo.core.plan import Chunk, ChunkResult, Guess
from octavo.engine.speculation.lookup import Lookup

_NOTHING = Guess([], [])
_PRIOR_WEIGHT = 6
"""The outcomes that a starting value counts as."""
_SEQUENCE_MEMORY = 24
_SHARED_MEMORY = 400


class Odds:
    """How often guesses of each grade are right, as moving averages.

    A sequence starts from the averages of all sequences, and soon goes by its own outcomes.
    """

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


class Guesser:
    """Its guesses come from the runner's drafter, with each result, or else from a lookup."""

    __slots__ = ("_guess", "_lookup", "_position", "_tables", "is_in_use", "is_promising", "odds", "streak")

    def __init__(self, odds: Odds, lookup: Lookup | None) -> None:
        self.odds = odds
        self.is_in_use = False
        """Whether its last step checked a draft."""
        self.is_promising = False
        """Under overlap: whether a draft is expected to pay, once the token in flight is known."""
        self.streak = 0
        """How many of its latest guesses began right."""
        self._lookup = lookup
        self._guess = _NOTHING
        self._position = 0
        """Of the guess's first token."""
        self._tables: object = None
        """The block tables that the drafter wrote through."""

    def offer(self, chunk: Chunk, count: int) -> tuple[list[int], list[float]]:
        """Up to `count` tokens to follow the chunk, and for each the chance that all up to it are right."""
        if self._lookup is not None:
            self._guess, self._position = self._lookup.guess(count), chunk.end
        if self._position != chunk.end:
            return [], []
        chances = map(self.odds.chances.__getitem__, self._guess.grades[:count])
        return self._guess.token_ids[:count], list(accumulate(chances, mul))

    def count_fed(self, chunk: Chunk) -> int:
        """The rows of the chunk that the drafter has in the cache: it was fed a token for each that it guessed."""
        is_intact = self._tables is chunk.block_tables and self._position == chunk.end == chunk.start + 1
        return len(self._guess.token_ids) if is_intact else 0

    def learn(self, token_ids: Sequence[int], chunk: Chunk, result: ChunkResult) -> None:
        """Compare the guess with the sequence, checked or not: so the odds recover even while nothing is drafted."""
        if self._position == chunk.end < len(token_ids):
            for guessed, grade, actual in zip(
                self._guess.token_ids, self._guess.grades, token_ids[chunk.end :], strict=False
            ):
                self.odds.observe(grade, guessed == actual)
                if guessed != actual:
                    break
            if self._guess.token_ids:
                self.streak = self.streak + 1 if self._guess.token_ids[0] == token_ids[chunk.end] else 0
        self.is_in_use = bool(chunk.drafts)
        self._guess, self._position, self._tables = result.guess or _NOTHING, len(token_ids), chunk.block_tables
