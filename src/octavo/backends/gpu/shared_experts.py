"""`mix_shared_experts` with no count on the host, so that a graph can hold it.

Every replica pads its rows to the same number, and is sent all the rows of the others. The answers come back in one
all-to-all, and are added in the replicas' order.
"""

from collections.abc import Callable

import torch
from torch.nn.functional import pad

from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.gpu.runtime.graphs import padded_rows
from octavo.backends.shared_experts import MIXED_ROWS, ExpertExchange, SharedExperts

_NO_EXPERT = -1.0


def mix_across_replicas(
    gpu: Gpu,
    x: torch.Tensor,
    routes: torch.Tensor,
    experts: SharedExperts,
    exchange: ExpertExchange,
    mix: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """`mix` takes rows and their routes through this replica's experts."""
    gpu.enter()
    with experts.round_if_alone(exchange, len(x)):
        # A graph is replayed only in rounds whose rows are padded to its own.
        rows = gpu.captured_rows if exchange.most_rows is None else padded_rows(exchange.most_rows)
        padding = (0, 0, 0, rows - len(x))
        all_x = gpu.empty(exchange.size * rows, x.shape[1])
        all_routes = gpu.empty(exchange.size * rows, routes.shape[1], dtype=torch.float32)
        exchange.gather(pad(x.to(gpu.dtype), padding).contiguous(), all_x)
        exchange.gather(pad(routes, padding, value=_NO_EXPERT).contiguous(), all_routes)
        step = max(rows, MIXED_ROWS)
        parts = list(map(mix, torch.split(all_x, step), torch.split(all_routes, step)))
        counts = [rows] * exchange.size
        exchange.all_to_all(torch.cat(parts) if len(parts) > 1 else parts[0], all_x, counts, counts)
    answers = all_x.view(exchange.size, rows, -1)[:, : len(x)]
    if not gpu.batch_invariant:
        return answers.sum(0)
    return sum(answers[1:], answers[0].float()).to(gpu.dtype)
