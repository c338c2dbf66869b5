"""The contract of `ops.routing`: from a router's logits to the routes that `mix_experts` takes."""

from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from octavo.backends.base import Array, Vector

Scoring: TypeAlias = Literal["softmax", "sigmoid", "sqrtsoftplus"]

MAX_EXPERTS = 16384
NORMALISING_EPS = 1e-20


@dataclass(frozen=True)
class RoutingRule:
    """How a token picks its experts and weighs them.

    `scoring` turns the logits into scores. An expert's merit is its score plus any bias, with NaN counting as -inf. The
    `top_k` of greatest merit are chosen, best first and the lowest id among equals. Their weights are their scores,
    divided by (their sum + NORMALISING_EPS) if `normalise` is set, and then multiplied by `scaling`.
    """

    top_k: int
    scoring: Scoring = "softmax"
    normalise: bool = True
    scaling: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    """Experts fall into equal runs, and only those of the best `top_groups` runs can be chosen.

    A run's merit is the sum of its two greatest, so it needs two experts. The runs kept must hold `top_k` between them.
    """


class RoutingOps(Protocol):
    def route(
        self, logits: Array, rule: RoutingRule, bias: Vector | None = None, expert_ids: Array | None = None
    ) -> Array:
        """[rows, experts] to [rows, 2 * top_k]: the ids, which are valid whatever the logits, and then the weights.

        Given valid [rows, top_k] `expert_ids`, it chooses nothing and only weighs those.
        """

    def gate(self, x: Array, logit: Array, residual: Array | None = None) -> Array:
        """x * sigmoid(logit) + residual, for a [rows, 1] logit."""
