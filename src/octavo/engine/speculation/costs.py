"""What a pass through a model should take, from its size and the device's rates: the engine reads no clock.

Only ratios matter. A pass reads the weights once and computes with them for every row, so its first few rows come
almost free, and later ones at full price.
"""

from dataclasses import dataclass

from octavo.core.engine_info import DeviceInfo, DrafterInfo, ModelInfo
from octavo.core.memory import bytes_per_token
from octavo.core.parallelism import Parallelism

_CPU_FLOPS_PER_BYTE = 10
_GPU_FLOPS_PER_BYTE = 150
"""The arithmetic that a device does in the time that it reads a byte. With few rows, AMX does no more than this."""
_CORE_BYTES_PER_SECOND = 1e10
"""A core with slow arithmetic still reads this fast, so its rows come dearer."""
_BYTE_PRODUCTS_GAIN = 1.5
"""A CPU multiplies integer weights as bytes, which is at least this much faster."""
_OVERLAP = 1.4
"""Reading and computing overlap in part: their times add up as a norm of this order, between a sum and a maximum."""
_PASS_SECONDS = 5e-4
"""Planning, launching and sampling."""
_SAMPLE_SECONDS = 2e-5
"""The host's work for each further row that is drawn from."""
_LOOKUP_SECONDS = 2e-5
_SEARCH_SECONDS = 1e-9
"""For each token of the context."""
_ATTENTION_FLOPS_PER_BYTE = 4
"""For each row and byte of cache, with four query heads to a KV head."""


@dataclass(frozen=True)
class PassCost:
    read_seconds: float
    """For all the weights."""
    active_share: float
    """Of the weights, those that one row meets."""
    row_seconds: float

    @classmethod
    def of(cls, sizes: ModelInfo | DrafterInfo, weight_bytes: int, device: DeviceInfo, ranks: int = 1) -> "PassCost":
        """`weight_bytes` is what each of the `ranks` reads, as they share the arithmetic."""
        active, flops = sizes.num_active_parameters, ranks * device.flops * device.few_rows_share
        if not device.is_gpu and sizes.weight_dtype.startswith("int"):
            flops *= _BYTE_PRODUCTS_GAIN
        return cls(weight_bytes / _bandwidth(device), active / sizes.num_parameters, 2 * active / flops)

    def seconds(self, rows: float) -> float:
        share_read = 1 - (1 - self.active_share) ** rows  # More rows meet more experts.
        powers = (self.read_seconds * share_read) ** _OVERLAP + (self.row_seconds * rows) ** _OVERLAP
        return float(powers ** (1 / _OVERLAP))


class Costs:
    def __init__(self, model: ModelInfo, device: DeviceInfo, parallel: Parallelism) -> None:
        """`model` has one rank's bytes, and a pass takes the stages one after another."""
        drafter, cache_bytes = model.drafter, parallel.pipeline * bytes_per_token(model.states)
        others = sum(part.weight_bytes for part in (drafter, model.vision) if part)
        weight_bytes = parallel.pipeline * (model.weight_bytes - others)
        self._model = PassCost.of(model, weight_bytes, device, parallel.tensor)
        self._drafter = None if drafter is None else PassCost.of(drafter, drafter.weight_bytes, device)
        head_share = drafter.num_head_parameters / model.num_parameters if drafter else 0
        head_row_seconds = self._model.row_seconds * head_share / self._model.active_share
        self._head = PassCost(self._model.read_seconds * head_share, 1, head_row_seconds)
        self._cache_read_seconds = cache_bytes / _bandwidth(device)
        state_bytes = parallel.pipeline * sum(state.num_bytes(0) for state in model.recurrent_states)
        self._state_seconds = 2 * state_bytes / _bandwidth(device)  # Read and written once, however many the rows.
        self._attention_seconds = cache_bytes * _ATTENTION_FLOPS_PER_BYTE / (device.flops * device.few_rows_share)

    def step(self, rows: float, sequences: int, mean_context: float) -> float:
        attention = sequences * self._cache_read_seconds + rows * self._attention_seconds
        host = _PASS_SECONDS + rows * _SAMPLE_SECONDS
        return host + self._model.seconds(rows) + mean_context * attention + sequences * self._state_seconds

    def draft(self, sequences: int) -> float:
        """One pass of the drafter."""
        if self._drafter is None:
            return 0.0
        host = _PASS_SECONDS + sequences * _SAMPLE_SECONDS
        return host + self._drafter.seconds(sequences) + self._head.seconds(sequences)

    def first_guesses(self, sequences: int, mean_context: float) -> float:
        """What it takes to have a guess for each, whether or not it is then checked."""
        return (
            self.draft(sequences) if self._drafter else sequences * (_LOOKUP_SECONDS + mean_context * _SEARCH_SECONDS)
        )


def _bandwidth(device: DeviceInfo) -> float:
    if device.is_gpu:
        return device.flops / _GPU_FLOPS_PER_BYTE
    return device.flops / min(_CPU_FLOPS_PER_BYTE, (device.flops_per_core or device.flops) / _CORE_BYTES_PER_SECOND)
