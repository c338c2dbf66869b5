"""A pooling request's way through the server: checked whole, admitted at its cost, and run as one job."""

import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from octavo.api.offload import offload
from octavo.api.pooling_intake import CheckedBatch
from octavo.api.pooling_outputs import PoolingRequestOutput
from octavo.core.errors import PoolingError, ValidationError
from octavo.core.sequence import FinishReason
from octavo.server.admission import PROMPT_TOKEN_COST, SAMPLE_COST, Cost
from octavo.server.errors import ApiError, unavailable
from octavo.server.service import Placement, Service

logger = logging.getLogger(__name__)

Outputs: TypeAlias = Sequence[PoolingRequestOutput[Any]]

_INPUT_SIZE = 32
"""The size, for `offload`, of counting one input in the metrics."""
_VALUES_PER_KEPT = 3
"""A value is 4 bytes to hold, and the unit of what a job keeps is 12."""


@dataclass(frozen=True)
class PoolingJob:
    id: str
    batch: CheckedBatch
    cost: Cost
    placement: Placement


async def admit(
    service: Service,
    job_id: str,
    num_inputs: int,
    check: Callable[[], Coroutine[Any, Any, CheckedBatch]],
    placement: Placement,
) -> PoolingJob:
    service.lifecycle.check_admitting()
    service.llm.check_replica(placement.replica)
    service.queue.check_capacity(num_inputs)
    batch = await (service.unless_abandoned(check, placement) if num_inputs > 1 else check())
    cost = _cost(service, batch)
    service.queue.check_capacity(cost.num_sequences, cost)
    if service.args.enable_log_requests:
        await offload(cost.prompt_tokens, _log_inputs, service, job_id, batch)
    return PoolingJob(job_id, batch, cost, placement)


async def run(service: Service, job: PoolingJob) -> Outputs:
    """Cancelling aborts the job."""
    start, routes = time.time(), [0]
    outputs: Outputs = ()
    reason: FinishReason = "abort"
    try:
        with service.running() as request_id:
            lora, replica = job.placement.lora, job.placement.replica
            outputs = await service.llm.pool(
                job.batch, request_id, lora_request=lora, data_parallel_rank=replica, on_routed=routes.append
            )
        reason = "stop"
    except PoolingError as error:
        service.lifecycle.check_running()
        reason = error.finish_reason
        if reason == "abort":
            raise unavailable("The request was aborted by a pause; try again later.") from None
        logger.error("Request %r failed. %s", job.id, error)
        raise ApiError(500, "InternalServerError", str(error)) from None
    finally:
        reason = "error" if service.llm.errored else reason
        if service.metrics:
            service.metrics.replicas[routes[-1]].ended[reason].inc(len(outputs) or job.cost.num_sequences)
        if service.traces:
            service.traces.record_pooling(job.id, start, job.cost.prompt_tokens, reason)
    if service.metrics:
        await offload(_INPUT_SIZE * len(outputs), service.metrics.replicas[routes[-1]].observe_pooled, outputs)
    if service.args.enable_log_outputs:
        logger.info("Answered request %r: %d outputs, the first %r", job.id, len(outputs), outputs[0].outputs)
    return outputs


def _cost(service: Service, batch: CheckedBatch) -> Cost:
    """Raises `ValidationError` if it is over the limit."""
    assert service.pooling is not None
    count, num_tokens, rule = len(batch.inputs), batch.num_tokens, batch.inputs[0].rule
    num_values = (num_tokens if rule.pooling_type == "ALL" else count) * (rule.dimensions or service.pooling.width)
    total = SAMPLE_COST * count + PROMPT_TOKEN_COST * num_tokens + num_values
    if total > (limit := service.args.max_request_cost):
        raise ValidationError(
            f"The request costs {total} and may cost {limit} (--max-request-cost): each of its {count} inputs costs "
            f"{SAMPLE_COST}, {PROMPT_TOKEN_COST} for each token and 1 for each value of its output. Send fewer.",
            "input",
        )
    longest = max(len(one.token_ids) for one in batch.inputs)
    return Cost(total, count, num_tokens, longest, num_values // _VALUES_PER_KEPT)


def _log_inputs(service: Service, job_id: str, batch: CheckedBatch) -> None:
    """The texts are decoded, so they show what truncation and the model's prompt made of them."""
    for one in batch.inputs:
        shown = one.token_ids if service.tokenizer is None else service.tokenizer.decode(one.token_ids)
        logger.info("Received request %r: prompt %r, %s", job_id, shown[: service.args.max_log_len], one.rule)
