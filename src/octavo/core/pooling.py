"""What a pooling model is, and how a plan asks for its vectors. A pooling model turns a text into numbers, not tokens.

embed            one vector a text            classify         one row of label scores a text
token_embed      one vector a token           token_classify   one row a token
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

PoolingTask: TypeAlias = Literal["embed", "classify", "token_embed", "token_classify"]
PoolingType: TypeAlias = Literal["CLS", "LAST", "MEAN", "ALL"]
OutputActivation: TypeAlias = Literal["identity", "normalise", "softmax", "sigmoid"]

_ACTIVATION_NAMES = {"identity": "raw", "normalise": "normalised"}

Pooled: TypeAlias = Any
"""A float32 array on the host, which the engine only passes on."""


@dataclass(frozen=True)
class TemplateOptions:
    """How texts are put into a chat template."""

    content_format: Literal["string", "openai"] = "string"
    add_generation_prompt: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PoolingInfo:
    """What a model's files and the settings say about its outputs."""

    tasks: tuple[PoolingTask, ...]
    """The first is for a request that names none."""
    pooling_type: PoolingType
    """Of the task that gives one row a text."""
    width: int
    """The values in a row of output."""
    activation: OutputActivation
    use_activation: bool = True
    """For a request that does not say."""
    labels: tuple[str, ...] = ()
    """A classifier's, one for each value."""
    dimensions: int | None = None
    """For a request that does not say."""
    matryoshka_dimensions: tuple[int, ...] | None = None
    """The lengths to which a vector may be cut: any, if this is empty, and none if it is None."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """By name, the texts that the model was trained to have before a query, a document and so on."""
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    template_options: TemplateOptions | None = None
    """Only for a model that was trained on texts inside its chat template."""
    lower_case: bool = False
    has_token_types: bool = False
    is_encoder: bool = False
    """An encoder attends both ways. So it takes a sequence in one step, and keeps no cache."""
    scores_tokens: bool = False
    """Whether the labels are tokens that a language model would write next, as in Qwen3-Reranker."""

    @property
    def is_cross_encoder(self) -> bool:
        """Whether it scores a query and a document by reading both at once."""
        return "classify" in self.tasks and self.width == 1

    @property
    def can_score(self) -> bool:
        """An embedder scores a pair by the cosine of its vectors."""
        return self.is_cross_encoder or "embed" in self.tasks

    def describe(self) -> str:
        """For people."""
        tasks = ", ".join((*self.tasks, *["score"] * self.can_score))
        pooling = "" if self.tasks == ("token_classify",) else f"{self.pooling_type} pooling, "
        length = self.dimensions or self.width
        size = f"{self.width} label{'s' * (self.width > 1)}" if self.labels else f"{length} dimensions"
        activation = self.activation if self.use_activation else "identity"
        return f"{tasks} ({pooling}{size}, {_ACTIVATION_NAMES.get(activation, activation)})"

    def refuse_dimensions(self, dimensions: int) -> str | None:
        """Why a vector may not be cut to this length."""
        lengths = self.matryoshka_dimensions
        if self.labels:
            return "dimensions is only for embeddings."
        if dimensions > self.width:
            return f"dimensions must be at most {self.width}, got {dimensions}."
        if dimensions < self.width and lengths is None:
            return (
                f"dimensions must be {self.width}, as the model's config does not say that its vectors may be cut; "
                """if they may, load it with --hf-overrides '{"is_matryoshka": true}'."""
            )
        if dimensions < self.width and lengths and dimensions not in lengths:
            return f"dimensions must be one of {', '.join(map(str, lengths))}, got {dimensions}."
        return None


@dataclass(frozen=True, slots=True)
class PoolingRule:
    """How one sequence's hidden rows become its output: pooled, through the head, cut, and then activated."""

    pooling_type: PoolingType
    activation: OutputActivation = "identity"
    dimensions: int | None = None
    first_position: int = 0
    """CLS and MEAN leave out the positions before it."""
    second_text: int | None = None
    """The position from which tokens have type 1."""

    def positions(self, num_tokens: int) -> range:
        """Those whose hidden rows make the output."""
        if self.pooling_type == "LAST":
            return range(num_tokens - 1, num_tokens)
        first = 0 if self.pooling_type == "ALL" else min(self.first_position, num_tokens - 1)
        return range(first, first + 1 if self.pooling_type == "CLS" else num_tokens)


@dataclass(slots=True)
class PoolingOrder:
    """A chunk's part in its sequence's output.

    The result has the output's rows for `positions`. Of a mean that later chunks go on with, it has the sum so far.
    """

    rule: PoolingRule
    positions: range
    """Within the chunk's own. There may be none."""
    sum_so_far: Pooled | None = None
