"""The ops that take a matrix. `Backend` documents them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from octavo.backends.base import HostMatrix, HostTensor, LowRank
from octavo.backends.gpu import weights
from octavo.backends.gpu.adapters import Adapters, Slotted
from octavo.backends.gpu.batch import GpuBatch
from octavo.backends.gpu.device import Gpu
from octavo.backends.gpu.multiply import multiply, rotate
from octavo.backends.gpu.pairs import by_expert, in_groups
from octavo.backends.gpu.routing import add_routes
from octavo.backends.gpu.weights import Weights
from octavo.backends.gpu.widening import take_rows


@dataclass
class GpuStack:
    weights: Weights
    num_parts: int
    adapters: Adapters | None = None
    """Made when they are first needed, which is in the profiling run at the latest for all that a graph holds."""


@dataclass
class GpuMatrix:
    """A matrix is a stack of one until `load_stack` moves it into a larger one. Then it only takes adapters."""

    stack: GpuStack
    member: int = 0

    @property
    def alone(self) -> GpuStack:
        assert self.stack.weights.members == 1
        return self.stack


class ProductOps:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.matrix_bytes = 0

    def load_matrix(self, parts: Sequence[HostMatrix], bias: HostTensor | None = None) -> GpuMatrix:
        return self._keep(weights.upload(self.gpu, parts, bias, is_gated=False, limit=None), len(parts))

    def load_gated_matrix(
        self, gate: HostMatrix, up: HostMatrix, bias: HostTensor | None = None, *, limit: float | None = None
    ) -> GpuMatrix:
        return self._keep(weights.upload(self.gpu, [gate, up], bias, is_gated=True, limit=limit), 2)

    def load_stack(self, matrices: Sequence[GpuMatrix]) -> GpuStack:
        members = [matrix.alone for matrix in matrices]
        assert all(member.adapters is None for member in members), "adapters come after stacking"
        stack = GpuStack(weights.stack([member.weights for member in members]), members[0].num_parts)
        self.matrix_bytes += stack.weights.num_bytes - sum(member.weights.num_bytes for member in members)
        for index, matrix in enumerate(matrices):
            matrix.stack, matrix.member = stack, index
        return stack

    def set_adapter(self, matrix: GpuMatrix, slot: int, parts: Sequence[LowRank]) -> None:
        self._adapters(matrix.stack).set(matrix.member, slot, parts)

    def embed(self, table: GpuMatrix, batch: GpuBatch, first_token: int = 0) -> torch.Tensor:
        """float32 if the table was kept so."""
        kept = table.alone.weights
        dtype = torch.float32 if kept.codes.dtype == torch.float32 else self.gpu.dtype
        rows = rotate(self.gpu, take_rows(self.gpu, kept, batch.token_ids, first_token, dtype), kept.form.rotation)
        return rows if kept.input_order is None else rows.index_select(1, kept.input_order[0].argsort())

    def linear(
        self,
        x: torch.Tensor,
        matrix: GpuMatrix,
        residual: torch.Tensor | None = None,
        *,
        slots: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """float32 if the matrix was kept so, or is narrow."""
        stack = matrix.alone
        return multiply(self.gpu, x, stack.weights, in_groups(len(x), 1), residual, self._slotted(stack, slots))

    def gated_linear(self, x: torch.Tensor, matrix: GpuMatrix, *, slots: torch.Tensor | None = None) -> torch.Tensor:
        return self.linear(x, matrix, slots=slots)

    def grouped_linear(self, x: torch.Tensor, stack: GpuStack, *, slots: torch.Tensor | None = None) -> torch.Tensor:
        groups, runs = stack.weights.members, x.reshape(-1, stack.weights.inputs)
        out = multiply(self.gpu, runs, stack.weights, in_groups(len(x), groups), None, self._slotted(stack, slots))
        return out.view(len(x), groups * out.shape[1])

    def mix_experts(
        self,
        x: torch.Tensor,
        routes: torch.Tensor,
        gate_up: GpuStack,
        down: GpuStack,
        residual: torch.Tensor | None = None,
        *,
        slots: torch.Tensor | None = None,
        first_expert: int = 0,
    ) -> torch.Tensor:
        gpu, routes, experts = self.gpu, routes.contiguous(), range(first_expert, first_expert + down.weights.members)
        pairs = by_expert(gpu, routes, first_expert, len(experts))
        hidden = multiply(gpu, x, gate_up.weights, pairs, None, self._slotted(gate_up, slots))
        outputs = multiply(gpu, hidden, down.weights, pairs, None, self._slotted(down, slots))
        return add_routes(gpu, outputs, routes, experts, residual)

    def _keep(self, uploaded: Weights, num_parts: int) -> GpuMatrix:
        self.matrix_bytes += uploaded.num_bytes
        return GpuMatrix(GpuStack(uploaded, num_parts))

    def _adapters(self, stack: GpuStack) -> Adapters:
        if stack.adapters is None:
            stack.adapters = Adapters(self.gpu, stack.weights, stack.num_parts)
        return stack.adapters

    def _slotted(self, stack: GpuStack, slots: torch.Tensor | None) -> Slotted | None:
        return None if slots is None else Slotted(self._adapters(stack), slots)
