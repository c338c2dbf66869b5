"""Who loads, who waits and who is unloaded. It reads no clock and does no work: `decide` says what is to be done.

- The models that are loading, loaded or unloading never exceed the budget or the count.
- A model is unloaded only when it has no open request.
- Models get room in the order of their oldest waiting requests. A later one goes first only if it delays none of them.
- A model that has to make room keeps admitting requests for one turn, which is several times the cost of the swap. It
  is then closed, and goes when its open requests end. If it falls idle sooner, it lingers for about the time that it
  takes to load, since a client's next request usually follows its last at once.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal

State = Literal["unloaded", "loading", "loaded", "unloading"]

SWAPS_PER_TURN = 4
TURN_SECONDS = (2.0, 60.0)
LINGER_SECONDS = (0.25, 2.0)
"""Each is the least and the most."""


@dataclass(eq=False)
class Occupant:
    """What the policy knows of a model."""

    num_bytes: int = 0
    """It may change only while the model is unloaded."""
    is_pinned: bool = False
    state: State = "unloaded"
    since: float = 0.0
    """When it began to load, or was loaded."""
    load_seconds: float = 0.0
    last_used: float = 0.0
    waiting: dict[Hashable, float] = field(default_factory=dict)
    """Requests and their times of arrival, oldest first."""
    num_open: int = 0
    is_closed: bool = False

    @property
    def wanted_since(self) -> float:
        return next(iter(self.waiting.values()))

    def finish_load(self, now: float) -> None:
        self.state, self.load_seconds, self.since, self.last_used = "loaded", now - self.since, now, now

    def finish_request(self, now: float) -> None:
        self.num_open -= 1
        self.last_used = now

    def take_waiting(self) -> list[Hashable]:
        waiting, self.waiting = self.waiting, {}
        return list(waiting)


@dataclass
class Decision:
    """The occupants' states and counts show it already."""

    admit: list[Hashable] = field(default_factory=list)
    refuse: list[Hashable] = field(default_factory=list)
    """Requests for a model that pinned ones leave no room for."""
    load: list[Occupant] = field(default_factory=list)
    unload: list[Occupant] = field(default_factory=list)
    again_at: float = math.inf
    """When to decide again, if nothing happens sooner."""


@dataclass(frozen=True)
class Policy:
    budget_bytes: int
    max_loaded: int
    idle_seconds: float = math.inf

    def fits(self, models: Sequence[Occupant]) -> bool:
        return len(models) <= self.max_loaded and sum(model.num_bytes for model in models) <= self.budget_bytes

    def decide(self, models: Sequence[Occupant], now: float) -> Decision:
        decision = Decision()
        leaving = self._make_room(models, now, decision)
        for model in models:
            turn_end = leaving.get(model, math.inf)
            model.is_closed = now >= turn_end
            if model.state != "loaded":
                continue
            if not model.is_closed:
                model.num_open += len(model.waiting)
                decision.admit += model.take_waiting()
                decision.again_at = min(decision.again_at, turn_end)
            if model.num_open or model.is_pinned:
                continue
            linger = _clamp(model.load_seconds, LINGER_SECONDS) if model in leaving else math.inf
            due = min(turn_end, model.last_used + min(linger, self.idle_seconds))
            if now >= due:
                model.state = "unloading"
                decision.unload.append(model)
            else:
                decision.again_at = min(decision.again_at, due)
        return decision

    def _make_room(self, models: Sequence[Occupant], now: float, decision: Decision) -> dict[Occupant, float]:
        """Start the loads that have room. Returns the models that must go for the others, and when their turns end."""
        leaving: dict[Occupant, float] = {}
        staying = [model for model in models if model.state in ("loading", "loaded")]
        pinned = [model for model in staying if model.is_pinned]
        wanted = [model for model in models if model.waiting and model.state in ("unloaded", "unloading")]
        is_blocked = False
        for model in sorted(wanted, key=lambda one: one.wanted_since):
            if not self.fits([*pinned, model]):
                decision.refuse += model.take_waiting()
                continue
            victims = None if is_blocked else self._choose_victims(staying, model)
            if victims is None:  # Its room is promised to earlier ones, and no later one may take what is left.
                is_blocked = True
                continue
            for victim in victims:
                turn = _clamp(SWAPS_PER_TURN * (victim.load_seconds + model.load_seconds), TURN_SECONDS)
                leaving[victim] = max(model.wanted_since, victim.since) + turn
            staying = [*(one for one in staying if one not in victims), model]
            resident = [one for one in models if one.state != "unloaded"]
            if model.state == "unloaded" and not victims and self.fits([*resident, model]):
                model.state, model.since = "loading", now
                decision.load.append(model)
        return leaving

    def _choose_victims(self, staying: Sequence[Occupant], newcomer: Occupant) -> list[Occupant] | None:
        """Idle models go before busy ones, and of each the one used longest ago. None goes that could stay."""
        kept = [newcomer, *(model for model in staying if model.state != "loaded" or model.is_pinned)]
        if not self.fits(kept):
            return None
        victims: list[Occupant] = []
        others = [model for model in staying if model not in kept]
        # A closed model stays the first choice among busy ones, or none of them would ever drain.
        for model in sorted(others, key=lambda one: (not one.num_open, one.is_closed, -one.last_used)):
            (kept if self.fits([*kept, model]) else victims).append(model)
        return victims


def _clamp(seconds: float, bounds: tuple[float, float]) -> float:
    return min(max(seconds, bounds[0]), bounds[1])
