"""How a hybrid model's cache is divided between blocks and the slots of its recurrent states.

A running sequence has one slot, and the others hold snapshots. For any other model, every figure here is 0.
"""

from dataclasses import dataclass, replace

from octavo.core.cache_layout import SlotLayout, lay_out_slots
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import ModelInfo

USUAL_SEATS = 16
"""Unless --max-num-seqs says otherwise, slots for so many come before a longer context."""
_SLOTS_PER_CHAT = 4
"""Its own, and the snapshots at the ends of its prompt, of its output and of its last turn."""
_USUAL_BYTES = 2 << 30
_MIN_SPARE = 2
_SPARE_SHARE = 8
"""One slot in this many is never a seat, so that a full server still takes snapshots."""


@dataclass(frozen=True)
class SlotBudget:
    layout: SlotLayout
    """With the count that a cache of the default size has."""
    needed: int
    """For the seats that were asked for."""
    most: int

    @classmethod
    def of(cls, args: EngineArgs, model: ModelInfo, max_num_seqs: int) -> "SlotBudget":
        layout = slots_for(args, model)
        if not layout.slot_bytes:
            return cls(layout, 0, 0)
        needed = _slots_to_seat(args.max_num_seqs or USUAL_SEATS)
        most = _SLOTS_PER_CHAT * max(max_num_seqs, 4 * USUAL_SEATS)
        most = most if args.enable_prefix_caching else _slots_to_seat(max_num_seqs)
        usual = max(_USUAL_BYTES // layout.slot_bytes, _SLOTS_PER_CHAT * USUAL_SEATS, needed)
        return cls(replace(layout, count=min(usual, most)), needed, most)

    @property
    def usual_bytes(self) -> int:
        return self.layout.total_bytes

    @property
    def least_bytes(self) -> int:
        return _slots_to_seat(1) * self.layout.slot_bytes

    def within(self, cache_bytes: int, context_bytes: int, *, context_is_asked: bool) -> SlotLayout:
        """Up to half of the cache, or three quarters if the seats need it. A context that was asked for comes first."""
        if not (size := self.layout.slot_bytes):
            return self.layout
        beside_context = cache_bytes - context_bytes
        share = min(cache_bytes // 2, max(beside_context, self.usual_bytes))
        share = max(share, min(self.needed * size, max(cache_bytes * 3 // 4, beside_context)))
        if context_is_asked:
            share = min(share, beside_context)
        return replace(self.layout, count=min(max(share, self.least_bytes) // size, self.most))


def slots_for(args: EngineArgs, model: ModelInfo, count: int = 0) -> SlotLayout:
    """A draft model has pending rows for the drafts that were just accepted, and for its next guesses too."""
    speculation = args.drafting
    if speculation is None or not model.recurrent_states:
        return lay_out_slots(model.recurrent_states, 0, count)
    rounds = 2 if speculation.method == "draft_model" else 1
    return lay_out_slots(model.recurrent_states, rounds * speculation.num_speculative_tokens, count)


def count_seats(num_slots: int) -> int:
    return num_slots - max(num_slots // _SPARE_SHARE, _MIN_SPARE)


def _slots_to_seat(num_sequences: int) -> int:
    return num_sequences + max(num_sequences // (_SPARE_SHARE - 1), _MIN_SPARE)
