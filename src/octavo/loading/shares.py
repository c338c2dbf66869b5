"""Every rank's share of a model, and the layouts that its declarations allow. A sole rank's share is the whole."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from octavo.backends.base import Backend, HostMatrix, HostTensor, PackedTensor
from octavo.checkpoint.formats import Format, PackedFormat
from octavo.checkpoint.slices import ALL, FormatOf, Slice, sliced_formats
from octavo.checkpoint.tensors import Source
from octavo.core.cache_layout import CacheLayout, LayerState, RecurrentState
from octavo.core.errors import SettingError
from octavo.core.parallelism import Parallelism, Rank
from octavo.loading.builder import OnDevice, RankBuilder
from octavo.loading.inventory import Inventory
from octavo.loading.weight_map import WeightMap
from octavo.models.base import Builder, Model
from octavo.models.splits import Width

_State = TypeVar("_State", LayerState, RecurrentState)


@dataclass(frozen=True)
class Share:
    """What one rank holds, in the shapes and formats that it has there."""

    rank: Rank
    inventory: Inventory
    format_of: FormatOf
    whole: Inventory


class Shares:
    def __init__(
        self, build: Callable[[Builder], Model], parallel: Parallelism, whole: Inventory, format_of: FormatOf
    ) -> None:
        """Refuses a layout that the model does not allow. `format_of` tells how each whole weight is stored."""
        check_layout(parallel, whole)
        self._build = build
        self._parallel = parallel
        self._whole = whole
        self._format_of = format_of

    def of(self, rank: Rank) -> Share:
        if rank.parallel.num_devices == rank.parallel.replicas == 1:
            return Share(rank, self._whole, self._format_of, self._whole)
        self._build(builder := self._builder(rank))
        return Share(rank, builder.inventory, sliced_formats(self._format_of, builder.inventory.slices), self._whole)

    @cached_property
    def fullest(self) -> list[Share]:
        """One for each stage. Whatever does not divide goes to its first ranks."""
        return [self.of(rank) for rank in self._parallel.ranks() if rank.tensor == 0]

    @property
    def states(self) -> tuple[LayerState, ...]:
        """Those that every rank lays its cache out for."""
        return self._overlay[0]

    @property
    def recurrent_states(self) -> tuple[RecurrentState, ...]:
        return self._recurrent_overlay[0]

    def build(self, rank: Rank, backend: Backend, weights: WeightMap, last_in: CacheLayout | None = None) -> Model:
        """The rank's model over its loaded share. Its states are the cache's first, or the last in the given layout."""
        inventory = self.fullest[rank.stage].inventory
        first = len(last_in.places) - len(self.states) if last_in else 0
        first_recurrent = len(last_in.slots.offsets) - len(self.recurrent_states) if last_in else 0
        indices = [first + index for index in self._overlay[1][rank.stage]]
        indices += [first_recurrent + index for index in self._recurrent_overlay[1][rank.stage]]
        places = dict(zip([*inventory.states, *inventory.recurrent_states], indices, strict=True))
        return self._build(self._builder(rank, OnDevice(backend, weights, places)))

    @cached_property
    def _overlay(self) -> tuple[tuple[LayerState, ...], list[list[int]]]:
        return overlay_states([list(share.inventory.states.values()) for share in self.fullest])

    @cached_property
    def _recurrent_overlay(self) -> tuple[tuple[RecurrentState, ...], list[list[int]]]:
        return overlay_states([list(share.inventory.recurrent_states.values()) for share in self.fullest])

    def _builder(self, rank: Rank, on_device: OnDevice | None = None) -> RankBuilder:
        layers = rank.layers(self._whole.num_layers or 0)
        return RankBuilder(self._whole.emptied(), rank, layers, self._format_of, on_device)


def overlay_states(stages: Sequence[Sequence[_State]]) -> tuple[tuple[_State, ...], list[list[int]]]:
    """The fewest states that include each stage's, and the index among them of each state of each stage.

    All stages then have one layout, so one block table serves them all, and no page has room for another's layers.
    """
    states: list[_State] = []
    places: list[list[int]] = []
    for stage in stages:
        free = dict(enumerate(states))
        places.append([])
        for state in stage:
            index = next((index for index, other in free.items() if other == state), len(states))
            if free.pop(index, None) is None:
                states.append(state)
            places[-1].append(index)
    return tuple(states), places


def check_layout(parallel: Parallelism, whole: Inventory) -> None:
    """Refuse a layout that the model does not allow, naming the sizes that it does."""
    if parallel.pipeline > 1 and (refusal := _refusal_of_stages(whole, parallel.pipeline)):
        raise SettingError(refusal)
    if parallel.experts and not whole.expert_counts:
        raise SettingError("--enable-expert-parallel needs a model with routed experts; remove it.")
    if too_few := [count for count in whole.expert_counts if count < parallel.replicas]:
        raise SettingError(
            f"--data-parallel-size {parallel.replicas} exceeds the model's {min(too_few)} experts: lower it, or remove "
            "--enable-expert-parallel."
        )
    size = parallel.tensor
    if not (obstacle := _obstacle(whole, size, parallel.experts)):
        return
    most = max([size, *(units.count for units in whole.units if not isinstance(units, Width))])
    *others, largest = (n for n in range(1, most + 1) if not _obstacle(whole, n, parallel.experts))
    remedy = f"use {', '.join(map(str, others))} or {largest}" if others else "use 1"
    if whole.expert_counts and not _obstacle(whole, size, not parallel.experts):
        remedy += f", or {'remove' if parallel.experts else 'add'} --enable-expert-parallel"
    elif parallel.pipeline == 1 and not _refusal_of_stages(whole, size):
        remedy += f", or split by layer with --pipeline-parallel-size {size}"
    raise SettingError(f"--tensor-parallel-size {size} does not divide {obstacle}: {remedy}.")


def _refusal_of_stages(whole: Inventory, size: int) -> str | None:
    flag = f"--pipeline-parallel-size {size}"
    if whole.num_layers is None:
        return f"{flag} needs a model that is built as a run of layers; use --data-parallel-size instead."
    if whole.without_user:
        return (
            f"{flag} cannot place {whole.without_user[0]!r}, as its family does not declare which layer uses it; "
            "use --data-parallel-size instead."
        )
    if size > whole.num_layers:
        return f"{flag} exceeds the model's {whole.num_layers} layers: use at most {whole.num_layers}."
    return None


def _obstacle(whole: Inventory, num_ranks: int, whole_experts: bool) -> str | None:
    """What cannot be divided among this many tensor ranks."""
    if num_ranks == 1:
        return None
    if whole.without_split:
        return f"{whole.without_split[0]!r}, for which its family declares no split"
    undivided = [units for units in whole.units if not units.divides_among(num_ranks)]
    undivided.sort(key=lambda units: (isinstance(units, Width), units.may_repeat, units.count, str(units)))
    if undivided and not (whole_experts and isinstance(undivided[0], Width)):
        return str(undivided[0])
    for size in whole.vocabularies:
        if (num_ranks - 1) * -(-size // num_ranks) >= size:
            return f"a vocabulary of only {size} tokens"
    too_few = [count for count in whole.expert_counts if whole_experts and count < num_ranks]
    return f"the model's {min(too_few)} experts" if too_few else None


class SlicedTensors:
    """`Tensors` that gives the named slice of each weight, or else all of it."""

    def __init__(self, source: Source, slices: Mapping[str, Slice]) -> None:
        self._source = source
        self._slices = slices
        self._format_of = sliced_formats(source.format, slices)

    def format(self, name: str) -> Format:
        return self._format_of(name)

    def read(self, name: str, member: int | None = None) -> HostMatrix:
        part = self._slices.get(name, ALL)
        if part.columns is None or isinstance(self.format(name), PackedFormat) or self._is_plain(name):
            return self._source.read(name, member, part)
        rows = self._source.read(name, member, replace(part, columns=None))
        assert isinstance(rows, PackedTensor)
        return Slice(columns=part.columns).of(rows.dequantise())

    def read_ids(self, name: str, bound: int) -> HostTensor:
        return self._source.read_ids(name, bound)

    def _is_plain(self, name: str) -> bool:
        return not isinstance(self._source.format(name), PackedFormat)
