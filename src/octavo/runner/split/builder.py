"""The one description of a split: of all that a model asks for, what one rank holds.

Over an `Inventory` it sizes that share, and over a `Loader` it loads it.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from octavo.backends.base import Floats, Matrix, Rope, Vector
from octavo.checkpoint.slices import FormatOf, Slice, narrowed
from octavo.core.model_config import ModelConfig
from octavo.core.parallelism import Rank
from octavo.models.base import Builder, Experts, FusedExperts, Stacked
from octavo.runner.split.handles import ExpertsPart, InputsPart, OutputsPart
from octavo.runner.split.roles import Role, layer_of, role_of

_ABSENT = Stacked(None, ())


class RankBuilder:
    """A `Builder` that asks another for a rank's slices, by their own sizes. Other stages' weights are None."""

    def __init__(
        self, builder: Builder, config: ModelConfig, rank: Rank, format_of: FormatOf, places: Sequence[int] = ()
    ) -> None:
        """`places` has the index in the cache's layout of each state of this stage, unless they are just in order."""
        self.slices: dict[str, Slice] = {}
        """By tensor, for those that are not whole."""
        self._builder = builder
        self._config = config
        self._rank = rank
        self._ranks = rank.parallel.tensor
        self._layers = rank.layers(config.num_layers)
        self._format_of = format_of
        self._places = places
        self._is_in_stage = True
        """Of the weight asked for last. A state belongs to the same layer."""
        self._groups: int | None = None
        """How many groups of heads feed the next attention output, if they are grouped."""

    def packing(self, module: str) -> Hashable:
        return self._builder.packing(module)

    def matrix(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False, **options: Any) -> Matrix:
        module, size = next(iter(outputs.items()))
        if not self._holds(module):
            return None
        role = role_of(module) if self._ranks > 1 else None
        if role in (Role.QUERIES, Role.KEYS_OR_VALUES):
            outputs = {name: self._cut(name, self._heads(name, rows)) for name, rows in outputs.items()}
        elif role in (Role.EMBEDDING, Role.HEAD):
            return self._by_outputs(module, size, inputs, bias=bias, **options)
        elif role is Role.ATTENTION_OUTPUT or (role is Role.MLP_OUTPUT and inputs % self._ranks == 0):
            return self._by_inputs(module, size, inputs, bias=bias, **options)
        return self._builder.matrix(outputs, inputs, bias=bias, **options)

    def gated_matrix(self, gate: str, up: str, outputs: int, inputs: int, **options: Any) -> Matrix:
        if not self._holds(gate):
            return None
        if self._ranks > 1 and role_of(gate) is Role.MLP_INPUT and outputs % self._ranks == 0:
            rows = self._share(outputs)
            outputs = self._cut(gate, rows)
            self._cut(up, rows)
        return self._builder.gated_matrix(gate, up, outputs, inputs, **options)

    def experts(self, experts: Experts) -> tuple[Stacked, Stacked]:
        if not self._holds(experts.modules(0).down):
            return _ABSENT, _ABSENT
        if self._ranks == 1:
            return self._builder.experts(experts)
        mine = self._dealt(experts) if self._keeps_experts_whole(experts) else self._narrowed(experts)
        gate_up, down = self._builder.experts(mine)
        return gate_up, down._replace(stack=ExpertsPart(down.stack, mine.first))

    def grouped(self, module: str, groups: int, outputs: int, inputs: int) -> Stacked:
        """Ranks that share a group each take their own heads' columns. The sum after the next product mends that."""
        if not self._holds(module):
            return _ABSENT
        if self._ranks > 1 and role_of(module) is Role.HEAD_STACK:
            self._groups = groups
            rows, sharers = self._share(groups * outputs, groups), max(self._ranks // groups, 1)
            groups, inputs = len(rows) // outputs, inputs // sharers
            first = self._rank.tensor % sharers * inputs
            self.slices[f"{module}.weight"] = Slice((rows,), range(first, first + inputs) if sharers > 1 else None)
        return self._builder.grouped(module, groups, outputs, inputs)

    def absorbed(self, module: str, heads: int, key_dim: int, value_dim: int, latent: int) -> tuple[Stacked, Stacked]:
        if not self._holds(module):
            return _ABSENT, _ABSENT
        if self._ranks > 1:
            self._cut(module, self._share(heads * (key_dim + value_dim)))
        return self._builder.absorbed(module, heads // self._ranks, key_dim, value_dim, latent)

    def vector(self, module: str, size: int) -> Vector:
        return self._builder.vector(module, size) if self._holds(module) else None

    def named_vector(self, name: str, shape: tuple[int, ...]) -> Vector:
        if not self._holds(name):
            return None
        if self._ranks > 1 and role_of(name) is Role.QUERIES:
            self.slices[name], shape = Slice((self._share(*shape),)), (shape[0] // self._ranks,)
        return self._builder.named_vector(name, shape)

    def named_matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        return self._builder.named_matrix(name, outputs, inputs) if self._holds(name) else None

    def id_table(self, name: str, rows: int, columns: int, bound: int) -> Matrix:
        return self._builder.id_table(name, rows, columns, bound) if self._holds(name) else None

    def constant(self, values: Floats) -> Vector:
        return self._builder.constant(values)

    def rope(self, inverse_frequencies: Floats, magnitude: float) -> Rope:
        return self._builder.rope(inverse_frequencies, magnitude)

    def state(self, values_per_entry: int, window: int | None, **options: Any) -> int:
        """A latent counts as one KV head, so every rank keeps all of it."""
        if not self._is_in_stage:
            return 0
        state = self._builder.state(values_per_entry // min(self._ranks, self._config.num_kv_heads), window, **options)
        return self._places[state] if self._places else state

    def _holds(self, name: str) -> bool:
        """What follows the last layer is the last stage's."""
        rank, layer = self._rank, layer_of(name)
        if layer is not None and layer < self._config.num_layers:
            self._is_in_stage = layer in self._layers
        elif layer is None and role_of(name) is Role.EMBEDDING:
            is_read_last = self._config.tied_embeddings or self._config.embeds_at_end
            self._is_in_stage = rank.stage == 0 or (rank.in_last_stage and is_read_last)
        else:
            self._is_in_stage = rank.in_last_stage
        return self._is_in_stage

    def _share(self, size: int, units: int | None = None) -> range:
        """This rank's run of `size` values. If they make fewer `units` than there are ranks, neighbours share one."""
        parts = min(self._ranks, units or self._ranks)
        length, index = size // parts, self._rank.tensor * parts // self._ranks
        return range(index * length, (index + 1) * length)

    def _heads(self, module: str, size: int) -> range:
        return self._share(size, self._config.num_kv_heads if role_of(module) is Role.KEYS_OR_VALUES else None)

    def _cut(self, module: str, rows: range) -> int:
        self.slices[f"{module}.weight"] = self.slices[f"{module}.bias"] = Slice((rows,))
        return len(rows)

    def _by_outputs(self, module: str, outputs: int, inputs: int, **options: Any) -> OutputsPart:
        length = -(-outputs // self._ranks)
        rows = range(outputs)[self._rank.tensor * length :][:length]
        return OutputsPart(self._builder.matrix({module: self._cut(module, rows)}, inputs, **options), rows[0], outputs)

    def _by_inputs(self, module: str, outputs: int, inputs: int, *, bias: bool, **options: Any) -> Matrix:
        groups, self._groups = self._groups, None
        columns, name = self._share(inputs, groups), f"{module}.weight"
        if narrowed(self._format_of(name), len(columns)) is None and (groups or self._ranks) >= self._ranks:
            # Two exchanges in place of one, but the weight stays packed.
            return replace(self._by_outputs(module, outputs, inputs, bias=bias, **options), gathered_inputs=inputs)
        if len(columns) < inputs:
            self.slices[name] = Slice(columns=columns)
        bias = bias and self._rank.tensor == 0
        return InputsPart(self._builder.matrix({module: outputs}, len(columns), bias=bias, **options))

    def _keeps_experts_whole(self, experts: Experts) -> bool:
        """When asked to, and also where slices could not stay packed."""
        if self._rank.parallel.experts:
            return True
        down = experts.layout.down if isinstance(experts.layout, FusedExperts) else experts.modules(0).down
        narrow = narrowed(self._format_of(f"{down}.weight"), experts.width // self._ranks)
        return narrow is None and experts.count >= self._ranks

    def _dealt(self, experts: Experts) -> Experts:
        """The first ranks take those left over."""
        (count, left_over), index = divmod(experts.count, self._ranks), self._rank.tensor
        return replace(experts, first=index * count + min(index, left_over), count=count + (index < left_over))

    def _narrowed(self, experts: Experts) -> Experts:
        run = self._share(experts.width)
        rows, columns = Slice((run,)), Slice(columns=run)
        for gate, up, down in map(experts.modules, experts.ids):
            self.slices |= {f"{gate}.weight": rows, f"{up}.weight": rows, f"{down}.weight": columns}
        if isinstance(layout := experts.layout, FusedExperts):
            halves = Slice((run, range(experts.width + run.start, experts.width + run.stop)))
            self.slices |= {f"{layout.gate_up}.weight": halves, f"{layout.down}.weight": columns}
        return replace(experts, width=len(run))
