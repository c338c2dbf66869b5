"""A step's plan and its result: the plain data that passes between the scheduler and a runner.

A plan is complete in itself, unless it is made while the last one runs: then it may refer to that one. Its lists of
tokens and blocks are appended to or replaced, and never edited, so a runner may keep what it has learnt from one for as
long as the same object comes back. Within a layer, all of a step's cache writes land before any read, so one chunk may
read blocks that another chunk of the same step fills. That does not hold for the slots of recurrent states.
"""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from octavo.core.adapter import Adapter
from octavo.core.pictures import PIECE_FLOPS, Tile
from octavo.core.pooling import Pooled, PoolingOrder


@dataclass(frozen=True)
class SamplingRule:
    """How one sequence picks its tokens, with every default resolved and every id checked."""

    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    """0 keeps all."""
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    """In [0, 2**64)."""
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence["array[int]"] = ()
    """The last token of each is banned whenever the output ends with the others."""
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    """Every id that ends the sequence, EOS included. They are masked until `min_tokens` is reached."""
    num_logprobs: int | None = None
    """How many of the likeliest tokens to report beside each sampled one; None reports nothing."""
    num_prompt_logprobs: int | None = None

    @property
    def is_plain(self) -> bool:
        """Whether, past `min_tokens`, a draw needs no list of tokens and gives no report."""
        return not (self.logit_bias or self.bad_words) and self.allowed_token_ids is None and self.num_logprobs is None


@dataclass(slots=True)
class DraftOrder:
    """Asks the runner's drafter to guess what follows the tokens that a chunk yields."""

    count: int
    """The most guesses, at least 1. The block tables reach that far beyond the chunk's last row."""
    chances: Sequence[float]
    """For each grade of the drafter's confidence, how often such a guess is right."""
    min_chance: float
    """Guess on only while all the guesses so far are at least this likely to be right."""
    num_fed: int = 0
    """A draft model has already been fed this many of the chunk's rows, while it made the last guesses."""


class StateRoute(NamedTuple):
    """The slots that a chunk's recurrent states come from and go to.

    Rows after the last save become pending rows of its slot. With no save at all, they follow the source's.
    """

    source: int | None
    """None at position 0."""
    num_pending: int
    """The source's state lacks the last so many tokens before the chunk, which are its first pending rows."""
    saves: tuple[tuple[int, int], ...]
    """Rising positions within `start + 1` to `end`, each with the slot that gets the state of the tokens before it."""


class PlacedTile(NamedTuple):
    """A `TileSpan` with the name of the tower's output in place of the pixels."""

    key: bytes
    start: int
    rows: int
    columns: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def rope_shift(self) -> int:
        """Under M-RoPE, a tile takes up only as many positions as its longer side has tokens."""
        return max(self.rows, self.columns) - self.rows * self.columns


class ChunkPictures(NamedTuple):
    rope_shift: int
    """The sum of those of the tiles that end before the chunk."""
    tiles: Sequence[PlacedTile]
    """Those with a token in the chunk. The tower has read them in this step or an earlier one."""


class TowerRun(NamedTuple):
    key: bytes
    tile: Tile | None
    """Only in its first run."""
    until: float
    """Go on until at least this share of the work is done. At 1, the output is kept under the key."""


@dataclass(slots=True)
class TowerOrder:
    """What the vision tower does ahead of a step's chunks, in the order of these fields."""

    clears: bool = False
    dropped: list[bytes] = field(default_factory=list)
    runs: list[TowerRun] = field(default_factory=list)
    piece_flops: float = PIECE_FLOPS
    """The most arithmetic between two pauses, for the tiles that begin here."""


@dataclass(slots=True)
class Chunk:
    """Positions `start` to `end - 1` of one sequence, to be computed in this step."""

    token_ids: Sequence[int]
    """The whole sequence, prompt and output. It may be the scheduler's own list: read it, never change it."""
    num_prompt_tokens: int
    start: int
    end: int
    block_tables: Sequence[Sequence[int]]
    """Per cache group, the block of each run of positions. Entries that have left a window must not be read."""
    rule: SamplingRule
    samples: bool
    """Whether to draw the token at position `end` from the last row."""
    scored: range = range(0)
    """Prompt positions whose logprobs are wanted, within `start + 1` to `end`. Row p - 1 scores position p."""
    mask: bytes | None = None
    """The tokens that may be drawn: bit `i % 8` of byte `i // 8` stands for token i. None allows all."""
    adapter: Adapter | None = None
    """A plan has at most --max-loras different ones."""
    drafts: Sequence[int] = ()
    """Guesses at the tokens from `end` on, for a chunk that samples. Each is a further row, and is drawn from too."""
    draft_masks: Sequence[bytes | None] = ()
    """The `mask` for the token after each draft. Without a grammar there are none."""
    draft_order: DraftOrder | None = None
    awaited: int | None = None
    """If `token_ids` may still lack the token at `end - 1`: the place in the last plan that draws it."""
    last_tokens: Sequence[int] = ()
    """Those just before `end`, if they are known but `token_ids` may still lack them."""
    state_route: StateRoute | None = None
    """Only for a model with recurrent states."""
    pooling: PoolingOrder | None = None
    """Only for a pooling model, whose chunks never sample."""
    pictures: ChunkPictures | None = None

    @property
    def num_rows(self) -> int:
        return self.end - self.start + len(self.drafts)


@dataclass(slots=True)
class StepPlan:
    """Its places are those of the sequences that it repeats, and then those of its chunks."""

    chunks: list[Chunk]
    repeated: list[int] = field(default_factory=list)
    """Places in the last plan, whose sequences each take the token that they draw there, and draw the next.

    Most of a large step is such rows, which cost next to nothing as they need no `Chunk`. All else is as it was in that
    plan. They have a plain rule, and no mask, draft, recurrent state or picture.
    """
    grown: list[int] = field(default_factory=list)
    """The indices in `repeated` of those whose block tables may have grown."""
    late_masks: Sequence[int] = ()
    """The indices of the chunks whose masks follow from awaited tokens. `Executor.supply_masks` brings them."""
    tower: TowerOrder | None = None
    """A plan may have this and no chunks."""


@dataclass(slots=True)
class TokenLogprobs:
    """One position: its own token, and the likeliest tokens in falling order, ties by id."""

    token_id: int
    logprob: float
    rank: int
    """1 + the number of likelier tokens."""
    top_token_ids: list[int]
    top_logprobs: list[float]


@dataclass(slots=True)
class Guess:
    """Tokens that may come next, each with a grade for how sure its source is of it."""

    token_ids: list[int]
    grades: list[int]


@dataclass(slots=True)
class ChunkResult:
    token_id: int | None = None
    """None if the chunk does not sample, or if its logits hold NaN."""
    logprobs: TokenLogprobs | None = None
    prompt_logprobs: Sequence[TokenLogprobs] = ()
    """One for each position in the chunk's `scored`."""
    followers: Sequence["ChunkResult"] = ()
    """The token after each accepted draft. A draft is accepted if it, and each before it, equals the token drawn."""
    guess: Guess | None = None
    """The answer to the chunk's `draft_order`."""
    pooled: Pooled | None = None
    """The answer to the chunk's `pooling`."""


def drawn_result(token_id: int) -> ChunkResult:
    """A back end draws -1 from logits that hold NaN."""
    return ChunkResult(None if token_id < 0 else token_id)


def as_result(entry: ChunkResult | int) -> ChunkResult:
    return drawn_result(entry) if isinstance(entry, int) else entry


@dataclass(slots=True)
class StepResult:
    entries: Sequence[ChunkResult | int]
    """For each place in the plan. A token, or -1 for none, may stand for a result that has nothing else."""

    @property
    def chunks(self) -> list[ChunkResult]:
        """The entries as results, which they remain."""
        self.entries = chunks = list(map(as_result, self.entries))
        return chunks
