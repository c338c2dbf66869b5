"""The `Builder`: of all that a model declares, it works out what one rank holds, and lists that in an `Inventory`.

A model is built once with no weights, to list them. Once the list is loaded it is built again, and gets their handles.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from octavo.backends.base import SILU, Activation, Backend, Floats, Ints, Matrix, Rope, Stack, Vector
from octavo.backends.cache_formats import UNROTATED, Coding
from octavo.backends.shared_experts import MODEL_PASS, SharedExperts
from octavo.checkpoint.formats import FLOAT32, IDS, Format, Shape, Weight
from octavo.checkpoint.slices import FormatOf, Slice, narrowed
from octavo.core.cache_layout import LayerState, RecurrentState
from octavo.core.errors import StartupError
from octavo.core.parallelism import SOLE_RANK, Rank
from octavo.loading.inventory import Inventory, Part, Product
from octavo.loading.weight_map import WeightMap
from octavo.models.base import Experts, FusedExperts, Role
from octavo.models.ops import ExpertsShard, InputsShard, OutputsShard
from octavo.models.splits import BY_TOKENS, WHOLE, ByInputs, ByOutputs, End, Split, Units, User

_NO_STATE = sys.maxsize
"""The index of a state that is only listed, or that another stage keeps. No layout has it, so using it is an error."""


class OnDevice(NamedTuple):
    """What a model's handles come from."""

    backend: Backend
    weights: WeightMap
    state_places: Mapping[str, int]
    """Each state's index in `CacheLayout.places`, or a recurrent one's in `SlotLayout.offsets`."""


@dataclass(frozen=True)
class RankBuilder:
    inventory: Inventory
    rank: Rank = SOLE_RANK
    layers: range = range(0)
    """Those of the rank's stage, if there are several stages."""
    stored_format: FormatOf = lambda name: FLOAT32
    """How the checkpoint stores each whole weight, which decides whether a cut between its inputs stays packed."""
    on_device: OnDevice | None = None
    """Without it, every handle is None."""
    users: tuple[User, ...] = ()
    is_for_tower: bool = False
    is_in_bulk: bool = False

    def used_by(self, *users: User) -> "RankBuilder":
        return replace(self, users=users)

    def for_tower(self) -> "RankBuilder":
        return replace(self, users=(End.BEGIN,), is_for_tower=True, is_in_bulk=True)

    def in_bulk(self) -> "RankBuilder":
        return replace(self, is_in_bulk=True)

    def count(self, units: Units) -> int:
        return len(self._share(units)) // units.size

    def matrix(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        split: Split | None = None,
        bias: bool = False,
        plain: bool = False,
        role: Role | None = None,
        activation: Activation | None = None,
    ) -> Matrix:
        if activation and isinstance(split, ByInputs):
            raise ValueError(f"{next(iter(outputs))!r} has an activation, so it cannot be split ByInputs.")
        if not self._declare(next(iter(outputs)), split):
            return None

        def load(outputs: Mapping[str, int], inputs: int, bias: bool) -> Matrix:
            roles = dict.fromkeys(outputs, role)
            return self._handle(
                replace(self._linear(outputs, inputs, roles, bias=bias, plain=plain), activation=activation)
            )

        if split is not BY_TOKENS and not isinstance(split, ByInputs):
            return load(self._cut_modules(outputs, split), inputs, bias)
        [(module, size)] = outputs.items()
        if isinstance(split, ByInputs):
            _check_total(module, [split.units], inputs)
            if not self._divides([split.units]):
                return load(outputs, inputs, bias)
            columns = self._share(split.units)
            if self._stays_packed(module, len(columns)) or split.units.count < self._num_ranks:
                if len(columns) < inputs:
                    self.inventory.slices[f"{module}.weight"] = Slice(columns=columns)
                return InputsShard(load(outputs, len(columns), bias and self.rank.tensor == 0))
        else:
            self.inventory.vocabularies.add(size)
            if self._num_ranks == 1:
                return load(outputs, inputs, bias)
        # A weight that cannot be cut between its inputs is cut as a head is, which costs two gathers for one sum.
        length = -(-size // self._num_ranks)
        rows = range(size)[self.rank.tensor * length :][:length]
        self._slice_module(module, [rows])
        gathered_inputs = None if split is BY_TOKENS else inputs
        return OutputsShard(load({module: len(rows)}, inputs, bias), rows[0], size, gathered_inputs)

    def projections(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        split: Split | None = None,
        bias: bool = False,
        roles: Mapping[str, Role] | None = None,
    ) -> Sequence[Matrix]:
        if not self._declare(next(iter(outputs)), split):
            return ()
        product = self._linear(self._cut_modules(outputs, split), inputs, roles or {}, bias=bias)
        return self._handles(replace(product, separable=True))

    def gated_matrix(
        self,
        gate: str,
        up: str,
        outputs: int,
        inputs: int,
        *,
        split: Split | None = None,
        bias: bool = False,
        activation: Activation = SILU,
    ) -> Matrix:
        if not self._declare(gate, split):
            return None
        if gate == up:
            both = ByOutputs(*split.sections * 2) if isinstance(split, ByOutputs) else split
            fused = self._linear(self._cut_modules({gate: 2 * outputs}, both), inputs, {}, bias=bias)
            [whole], half = fused.parts, fused.outputs // 2
            parts = tuple(whole._replace(num_rows=half, first_row=first) for first in (0, half))
            return self._handle(replace(fused, members=(parts,), gated=True, activation=activation))
        halves = self._cut_modules({gate: outputs}, split) | self._cut_modules({up: outputs}, split)
        return self._handle(replace(self._linear(halves, inputs, {}, bias=bias), gated=True, activation=activation))

    def experts(self, experts: Experts, *, split: Split | None = None) -> tuple[Stack, Stack]:
        name = experts.modules(0).down
        if not self._declare(name, split):
            return None, None
        self.inventory.expert_counts.add(experts.count)
        runs = self._runs(name, experts.width, split)
        if self.rank.parallel.replicas > 1:
            return self._shared_experts(name, experts)
        if self._num_ranks == 1 or split is WHOLE:
            return self._expert_stacks(experts)
        layout = experts.layout
        down = layout.down if isinstance(layout, FusedExperts) else name
        if experts.bias and experts.count < self._num_ranks:
            raise StartupError(f"The model's {experts.count} experts need a --tensor-parallel-size of at most that.")
        if (
            self.rank.parallel.experts
            or experts.bias
            or (experts.count >= self._num_ranks and not self._stays_packed(down, experts.width // self._num_ranks))
        ):
            mine = self._whole_experts(experts)
        else:
            assert runs is not None, "check_layout refuses a width that does not divide"
            [run] = runs
            mine = self._narrowed_experts(experts, run)
        gate_up, down_stack = self._expert_stacks(mine)
        return gate_up, ExpertsShard(down_stack, mine.first, experts.count)

    def grouped(self, module: str, groups: int, outputs: int, inputs: int, *, split: Split | None = None) -> Stack:
        if not self._declare(module, split):
            return None
        if runs := self._runs(module, groups * outputs, split):
            [rows] = runs
            sharers = max(self._num_ranks // groups, 1)
            groups = len(rows) // outputs
            inputs //= sharers
            first = self.rank.tensor % sharers * inputs
            columns = range(first, first + inputs) if sharers > 1 else None
            self.inventory.slices[f"{module}.weight"] = Slice((rows,), columns)
        tensor = self._weight(module, (groups * outputs, inputs))
        self._note_row(groups * (inputs + outputs))
        members = tuple((Part(tensor, outputs, module, first_row=group * outputs),) for group in range(groups))
        return self._handle(Product(members, outputs, inputs, is_stack=True))

    def absorbed(
        self, module: str, heads: int, key_dim: int, value_dim: int, latent: int, *, split: Split | None = None
    ) -> tuple[Stack, Stack]:
        if not self._declare(module, split):
            return None, None
        head_rows = key_dim + value_dim
        num_rows = self._cut_modules({module: heads * head_rows}, split)[module]
        tensor = self._weight(module, (num_rows, latent))
        starts = range(0, num_rows, head_rows)
        self._note_row(len(starts) * (latent + max(key_dim, value_dim)))
        keys = tuple((Part(tensor, key_dim, module, first_row=start),) for start in starts)
        values = tuple((Part(tensor, value_dim, module, first_row=start + key_dim),) for start in starts)
        return (
            self._handle(Product(keys, latent, key_dim, is_stack=True, dequantised=True, transposed=True)),
            self._handle(Product(values, value_dim, latent, is_stack=True, dequantised=True)),
        )

    def vector(self, module: str, size: int, *, split: Split | None = None, offset: float = 0) -> Vector:
        if offset:
            self.inventory.vector_offsets[f"{module}.weight"] = offset
        return self._vector(f"{module}.weight", (size,), split, float32=False)

    def named_vector(self, name: str, shape: Shape, *, split: Split | None = None) -> Vector:
        return self._vector(name, shape, split, float32=True)

    def named_matrix(self, name: str, outputs: int, inputs: int, *, split: Split | None = None) -> Matrix:
        if not self._declare(name, split):
            return None
        outputs = self._cut_tensor(name, outputs, split)
        self.inventory.weights[name] = Weight((outputs, inputs), FLOAT32)
        return self._handle(Product(((Part(name, outputs),),), outputs, inputs, float32=True))

    def id_table(self, name: str, rows: int, columns: int, bound: int, *, split: Split | None = None) -> Matrix:
        if split not in (None, WHOLE):
            raise ValueError(f"{name!r} is a table of ids, which can only be WHOLE.")
        if not self._declare(name, split):
            return None
        self.inventory.weights[name] = Weight((rows, columns), IDS)
        return self._handle(Product(((Part(name, rows),),), rows, columns, float32=True, id_bound=bound))

    def unread(self, module: str, outputs: int, inputs: int) -> None:
        self.inventory.unread_modules[module] = outputs, inputs

    def constant(self, values: Floats) -> Vector:
        self.inventory.vector_sizes.append(values.size)
        return self.on_device.backend.load_vector(values) if self.on_device else None

    def rope(self, inverse_frequencies: Floats, magnitude: float, axes: Ints | None = None) -> Rope:
        return self.on_device.backend.load_rope(inverse_frequencies, magnitude, axes) if self.on_device else None

    def state(
        self,
        name: str,
        values_per_entry: int,
        window: int | None,
        *,
        split: Split | None = None,
        coding: Coding = UNROTATED,
        tokens_per_entry: int = 1,
        float32: bool = False,
    ) -> int:
        inventory = self.inventory
        if not self._declare(name, split):
            return _NO_STATE
        self._check_new_state(name)
        if runs := self._runs(name, values_per_entry, split):
            values_per_entry = sum(map(len, runs))
        inventory.cache_dtype = coding.stored_dtype(inventory.asked_cache_dtype)
        entry_bytes = coding.entry_bytes(FLOAT32 if float32 else inventory.cache_dtype, values_per_entry)
        inventory.states[name] = LayerState(entry_bytes, tokens_per_entry, window)
        return self.on_device.state_places[name] if self.on_device else _NO_STATE

    def recurrent_state(self, name: str, size: RecurrentState) -> int:
        if not self._declare(name, WHOLE):
            return _NO_STATE
        self._check_new_state(name)
        self.inventory.recurrent_states[name] = size
        return self.on_device.state_places[name] if self.on_device else _NO_STATE

    def _check_new_state(self, name: str) -> None:
        if name in self.inventory.states or name in self.inventory.recurrent_states:
            raise ValueError(f"The model declares two cache states named {name!r}.")

    # The rank's share

    @property
    def _num_ranks(self) -> int:
        return self.rank.parallel.tensor

    def _declare(self, name: str, split: Split | None) -> bool:
        """Note what the declaration asks of a layout. Returns whether this rank's stage holds the thing."""
        inventory = self.inventory
        if split is None:
            inventory.without_split.append(name)
        elif isinstance(split, ByOutputs | ByInputs) and not self.is_for_tower:
            inventory.units.update(split.sections if isinstance(split, ByOutputs) else [split.units])
        if not self.users:
            inventory.without_user.append(name)
        return self.rank.parallel.pipeline == 1 or any(map(self._runs_here, self.users))

    def _runs_here(self, user: User) -> bool:
        if isinstance(user, End):
            return self.rank.stage == 0 if user is End.BEGIN else self.rank.in_last_stage
        return user in self.layers

    def _divides(self, sections: Sequence[Units]) -> bool:
        return self._num_ranks > 1 and all(units.divides_among(self._num_ranks) for units in sections)

    def _share(self, units: Units) -> range:
        """This rank's values. With fewer units than ranks, neighbours have the same."""
        parts = min(self._num_ranks, units.count) if self._divides([units]) else 1
        length = units.total // parts
        index = self.rank.tensor * parts // self._num_ranks
        return range(index * length, (index + 1) * length)

    def _runs(self, name: str, size: int, split: Split | None) -> list[range] | None:
        """This rank's runs of `size` outputs, one for each section, or None if they are not cut."""
        if split is None or split is WHOLE:
            return None
        if not isinstance(split, ByOutputs):
            raise ValueError(f"{name!r} can only be WHOLE or split ByOutputs.")
        _check_total(name, split.sections, size)
        if not self._divides(split.sections):
            return None
        runs = []
        start = 0
        for units in split.sections:
            share = self._share(units)
            runs.append(range(start + share.start, start + share.stop))
            start += units.total
        return runs

    def _cut_modules(self, outputs: Mapping[str, int], split: Split | None) -> dict[str, int]:
        """The outputs that the rank holds of each of these modules, which lie end to end."""
        if not (runs := self._runs(next(iter(outputs)), sum(outputs.values()), split)):
            return dict(outputs)
        held = {}
        start = 0
        for module, size in outputs.items():
            within = [range(max(run.start - start, 0), min(run.stop - start, size)) for run in runs]
            if not any(within):
                raise ValueError(f"{module!r} needs a section of its own in its split.")
            self._slice_module(module, [run for run in within if run])
            held[module] = sum(map(len, within))
            start += size
        return held

    def _cut_tensor(self, name: str, num_rows: int, split: Split | None) -> int:
        if not (runs := self._runs(name, num_rows, split)):
            return num_rows
        self.inventory.slices[name] = Slice(tuple(runs))
        return sum(map(len, runs))

    def _slice_module(self, module: str, rows: Sequence[range]) -> None:
        self.inventory.slices[f"{module}.weight"] = self.inventory.slices[f"{module}.bias"] = Slice(tuple(rows))

    def _stays_packed(self, module: str, num_columns: int) -> bool:
        return narrowed(self.stored_format(f"{module}.weight"), num_columns) is not None

    def _whole_experts(self, experts: Experts) -> Experts:
        first, end = _deal(experts.count, self._num_ranks)[self.rank.tensor :][:2]
        return replace(experts, first=first, count=end - first)

    def _shared_experts(self, name: str, experts: Experts) -> tuple[Stack, SharedExperts]:
        bounds = _deal(experts.count, self.rank.parallel.replicas)
        first, end = bounds[self.rank.replica :][:2]
        gate_up, down = self._expert_stacks(replace(experts, first=first, count=end - first))
        layers = self.on_device.weights.shared_experts if self.on_device else {}
        number = len(layers) + 1 if End.FINISH in self.users else MODEL_PASS
        layers[name] = SharedExperts(gate_up, down, bounds, first, experts.hidden, experts.per_token, number)
        return gate_up, layers[name]

    def _narrowed_experts(self, experts: Experts, run: range) -> Experts:
        slices = self.inventory.slices
        rows, columns = Slice((run,)), Slice(columns=run)
        for gate, up, down in map(experts.modules, experts.ids):
            slices |= {f"{gate}.weight": rows, f"{up}.weight": rows, f"{down}.weight": columns}
        if isinstance(layout := experts.layout, FusedExperts):
            halves = Slice((run, range(experts.width + run.start, experts.width + run.stop))) if experts.gated else rows
            slices |= {f"{layout.gate_up}.weight": halves, f"{layout.down}.weight": columns}
        return replace(experts, width=len(run))

    # The list. Sizes are the rank's from here on.

    def _linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        roles: Mapping[str, Role | None],
        *,
        bias: bool,
        plain: bool = False,
    ) -> Product:
        parts = []
        in_bulk = self.is_in_bulk and not plain
        plain = plain or self.is_for_tower
        for module, size in outputs.items():
            tensor = self._weight(module, (size, inputs), plain=plain)
            parts.append(Part(tensor, size, None if self.is_for_tower else module, roles.get(module)))
            if bias:
                self._note_values(f"{module}.bias", (size,), self.inventory.storage.dtype)
        if not plain:  # The head is plain, and meets only a few of a step's rows at a time.
            self._note_row(inputs + sum(outputs.values()))
        return Product((tuple(parts),), sum(outputs.values()), inputs, bias=bias, plain=plain, in_bulk=in_bulk)

    def _expert_stacks(self, experts: Experts) -> tuple[Stack, Stack]:
        hidden = experts.hidden
        width = experts.width

        halves = 1 + experts.gated

        def weight(module: str, *shape: int) -> str:
            if experts.bias:
                self._note_values(f"{module}.bias", shape[:-1], self.inventory.storage.dtype)
            return self._weight(module, shape, is_expert=True)

        modules = {expert: experts.modules(expert) for expert in experts.ids}
        firsts = {expert: (m.gate, m.up)[-halves:] for expert, m in modules.items()}
        if isinstance(layout := experts.layout, FusedExperts):
            both = weight(layout.gate_up, experts.count, halves * width, hidden)
            down = weight(layout.down, experts.count, hidden, width)
            gate_ups = tuple(
                tuple(Part(both, width, name, first_row=half * width, member=e) for half, name in enumerate(names))
                for e, names in firsts.items()
            )
            downs = tuple((Part(down, hidden, m.down, Role.MLP_OUTPUT, member=e),) for e, m in modules.items())
        else:
            gate_ups = tuple(
                tuple(Part(weight(name, width, hidden), width, name) for name in names) for names in firsts.values()
            )
            downs = tuple(
                (Part(weight(m.down, hidden, width), hidden, m.down, Role.MLP_OUTPUT),) for m in modules.values()
            )
        self._note_row(experts.per_token * (hidden + width))
        self.inventory.num_idle_parameters += (experts.count - experts.per_token) * (halves + 1) * hidden * width
        first = Product(gate_ups, halves * width, hidden, is_stack=True, bias=experts.bias)
        return (
            self._handle(replace(first, gated=experts.gated, activation=experts.activation)),
            self._handle(Product(downs, hidden, width, is_stack=True, bias=experts.bias)),
        )

    def _vector(self, name: str, shape: Shape, split: Split | None, *, float32: bool) -> Vector:
        if not self._declare(name, split):
            return None
        shape = self._cut_tensor(name, shape[0], split), *shape[1:]
        self._note_values(name, shape, FLOAT32 if float32 else self.inventory.storage.norm_dtype)
        self.inventory.vectors[name] = float32
        return self.on_device.weights.vectors[name] if self.on_device else None

    def _weight(self, module: str, shape: Shape, *, plain: bool = False, is_expert: bool = False) -> str:
        """Lists the module's weight, in the format that the config implies, and returns the tensor's name."""
        storage = self.inventory.storage
        name = f"{module}.weight"
        if (kind := storage.stated_format(name)) is None:
            kind = storage.dtype if plain else storage.format(module, is_expert=is_expert)
        self.inventory.weights[name] = Weight(shape, kind)
        return name

    def _note_values(self, name: str, shape: Shape, kind: Format) -> None:
        self.inventory.weights[name] = Weight(shape, kind)
        self.inventory.vector_sizes.append(math.prod(shape))

    def _note_row(self, values: int) -> None:
        self.inventory.widest_row = max(self.inventory.widest_row, values)

    def _handles(self, product: Product) -> Sequence[Matrix | Stack]:
        self.inventory.products.append(product)
        return self.on_device.weights.handles[product] if self.on_device else [None]

    def _handle(self, product: Product) -> Matrix | Stack:
        [handle] = self._handles(product)
        return handle


def _deal(count: int, num_holders: int) -> tuple[int, ...]:
    """Where each holder's run begins, and then the end. The first ones take those left over."""
    share, left_over = divmod(count, num_holders)
    return tuple(index * share + min(index, left_over) for index in range(num_holders + 1))


def _check_total(name: str, sections: Sequence[Units], size: int) -> None:
    if (total := sum(units.total for units in sections)) != size:
        raise ValueError(f"The split of {name!r} covers {total} values, but it has {size}.")
