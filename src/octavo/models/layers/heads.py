"""What a pooling model applies to its pooled rows, and the model that ends in it."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from octavo.backends.base import Activation, Cache, DeviceBatch
from octavo.models.base import Builder, Model
from octavo.models.ops import Ops, Rows
from octavo.models.splits import WHOLE

HeadLayer: TypeAlias = Callable[[Ops, Rows], Rows]


class Dense:
    def __init__(
        self,
        build: Builder,
        module: str,
        outputs: int,
        inputs: int,
        *,
        bias: bool = True,
        activation: Activation | None = None,
    ) -> None:
        """It meets one row a text, so quantising it would cost accuracy and save nothing."""
        self.module = module
        self.activation = activation
        self.matrix = build.matrix({module: outputs}, inputs, split=WHOLE, bias=bias, plain=True, activation=activation)

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.linear(x, self.matrix)


class Norm:
    """A LayerNorm that stays in float32."""

    def __init__(self, build: Builder, module: str, size: int, eps: float, *, bias: bool = True) -> None:
        self.module = module
        self.weight = build.named_vector(f"{module}.weight", (size,), split=WHOLE)
        self.bias = build.named_vector(f"{module}.bias", (size,), split=WHOLE) if bias else None
        self.eps = eps

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


class TokenScores:
    """A language model's logits for some tokens, each less that of `against` if there is one."""

    def __init__(self, model: Model, token_ids: Sequence[int], against: int | None) -> None:
        self._model = model
        self._token_ids = token_ids
        self._against = against

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        logits = self._model.logits(ops, x)
        scores = [ops.slice_columns(logits, token_id, token_id + 1) for token_id in self._token_ids]
        if self._against is not None:
            base = ops.slice_columns(logits, self._against, self._against + 1)
            scores = [ops.scale(base, -1, residual=score) for score in scores]
        return scores[0] if len(scores) == 1 else ops.join_columns(scores)


class PoolingModel:
    """Any model with another head. Its `logits` take pooled rows, and give embeddings or the labels' logits."""

    def __init__(self, backbone: Model, head: Sequence[HeadLayer], unused: tuple[str, ...] = ()) -> None:
        """`unused` are the prefixes of the heads that a checkpoint may hold for other tasks."""
        self._backbone = backbone
        self.head = head
        self._unused = unused

    def forward(self, ops: Ops, cache: Cache, batch: DeviceBatch) -> Rows:
        return self._backbone.forward(ops, cache, batch)

    def logits(self, ops: Ops, hidden: Rows) -> Rows:
        for layer in self.head:
            hidden = layer(ops, hidden)
        return hidden

    def is_spare(self, tensor_name: str) -> bool:
        return tensor_name.startswith(self._unused) or self._backbone.is_spare(tensor_name)
