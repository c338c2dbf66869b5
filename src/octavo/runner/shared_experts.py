"""A runner's part when its replica shares the experts: its passes go in rounds, and it answers in those of others."""

from collections.abc import Collection
from dataclasses import replace
from typing import cast

import numpy as np

from octavo.backends.accelerator import Graphs
from octavo.backends.base import Array, Backend, Batch
from octavo.backends.shared_experts import MODEL_PASS, ExpertExchange, SharedExperts
from octavo.runner.speculation import Forward


def in_rounds(
    forward: Forward, backend: Backend, layers: Collection[SharedExperts], exchange: ExpertExchange
) -> Forward:
    """`layers` are in the order in which the passes use them."""
    graphs = forward if isinstance(forward, Graphs) else None

    def answer(number: int) -> None:
        if exchange.replays:
            cast(Graphs, graphs).replay_padding(exchange.most_rows or 0)
            return
        for layer in layers:
            if layer.pass_number == number:
                widths = layer.hidden_size, 2 * layer.top_k
                x, routes = (backend.from_host(np.empty((0, width), np.float32)) for width in widths)
                backend.mix_shared_experts(x, routes, layer, exchange)

    def forward_in_round(batch: Batch) -> Array:
        can_replay = graphs is not None and graphs.can_replay(batch)
        with exchange.round(MODEL_PASS, len(batch.token_ids), can_replay=can_replay):
            if not exchange.replays:
                return forward(replace(batch, op_by_op=True))
            # A drafter or a late mask may need these rows after the replica has stood in.
            return backend.copy(forward(replace(batch, least_rows=exchange.most_rows or 0)))

    exchange.stand_in_with(answer)
    return forward_in_round
