"""One rank's part of a model's pass. A model that is not split is a single stage."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from octavo.backends.base import Array, Batch, Cache, DeviceBatch
from octavo.core.parallelism import SOLE_RANK, Rank
from octavo.models.base import LayeredModel, Model
from octavo.models.ops import Ops, Rows


class Stage:
    def __init__(self, model: Model, ops: Ops, rank: Rank = SOLE_RANK, feature_layers: Sequence[int] = ()) -> None:
        """With `feature_layers`, the pass also keeps the residual as it enters each of them, for an EAGLE-3 draft."""
        self._feature_layers = feature_layers
        self._model = model
        self._ops = ops
        self._rank = rank

    def forward(self, cache: Cache, batch: DeviceBatch) -> Array:
        """The final hidden rows of the batch's outputs or, before the last stage, the rows that were sent on.

        Features travel beside the residual, and come after the final rows. Every row must then be an output.
        """
        ops = self._ops
        rank = self._rank
        if rank.parallel.pipeline == 1 and not self._feature_layers:
            return ops.values(self._model.forward(ops, cache, batch))
        model = cast(LayeredModel, self._model)  # Loading refuses stages to any other.
        layers = rank.layers(len(model.layers))
        x, features = self._receive(model, layers.start, batch) if rank.stage else (model.begin(ops, batch), [])
        for index in layers:
            features += [x] * self._feature_layers.count(index)
            x = model.layers[index](ops, x, cache, batch, is_last=index == len(model.layers) - 1)
        if rank.in_last_stage:
            features += [x] * self._feature_layers.count(layers.stop)
            x = model.finish(ops, x)
        if features:
            x = ops.join_columns([x, *features])
        if not rank.in_last_stage:
            ops.send(x)
        return ops.values(x)

    def keep_pace(self) -> None:
        """For a step with no tokens: it ends on the last stage only after it has on the first."""
        ops, rank = self._ops, self._rank
        if rank.parallel.pipeline == 1:
            return
        one = np.zeros(1, np.int32)
        batch = ops.upload(Batch(one, one, np.arange(2, dtype=np.int32), one.reshape(1, 1, 1), one))
        x = ops.receive(1, batch) if rank.stage else ops.from_host(np.zeros((1, 1), np.float32))
        if not rank.in_last_stage:
            ops.send(x)

    def _receive(self, model: LayeredModel, first_layer: int, batch: DeviceBatch) -> tuple[Rows, list[Rows]]:
        ops, width = self._ops, model.residual_width
        total = width * (1 + sum(layer < first_layer for layer in self._feature_layers))
        both = ops.receive(total, batch)
        if total == width:
            return both, []
        return ops.slice_columns(both, 0, width), [ops.slice_columns(both, width, total)]

    def logits(self, hidden: Array, slots: Array | None = None) -> Array:
        """[rows, hidden] to [rows, vocabulary]. `slots` is [rows, 1], or None for the base model."""
        return self._ops.values(self._model.logits(self._ops, Rows(hidden, slots)))
