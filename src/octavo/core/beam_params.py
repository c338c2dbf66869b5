"""The parameters of a beam search: vLLM's, and the form in which a request carries them."""

from dataclasses import dataclass

from octavo.core.checks import check_integer, check_number
from octavo.core.errors import ValidationError
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.core.structured_outputs import StructuredOutputsParams

MAX_BEAM_WIDTH = 1024
MAX_LENGTH_PENALTY = 10

NEUTRAL_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0}
_UNSUPPORTED = (
    "stop",
    "min_tokens",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "structured_outputs",
)


@dataclass
class BeamSampling(SamplingParams):
    """`n` is the width. Nothing is drawn, so the temperature and the filters have no effect, as in transformers."""

    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("n", self.n, 1, MAX_BEAM_WIDTH)
        self.length_penalty = check_number(
            "length_penalty", self.length_penalty, -MAX_LENGTH_PENALTY, MAX_LENGTH_PENALTY
        )
        if self.max_tokens is not None:
            check_integer("max_tokens", self.max_tokens, 1)
        given = [name for name in _UNSUPPORTED if getattr(self, name)]
        given += [name for name in ("prompt_logprobs", "thinking_token_budget") if getattr(self, name) is not None]
        given += [name for name, neutral in NEUTRAL_PENALTIES.items() if getattr(self, name) != neutral]
        if given:
            message = f"A beam search goes by the model's own logprobs alone, so it cannot have {given[0]}."
            raise ValidationError(message, given[0])


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    """It has no effect."""
    length_penalty: float = 1.0
    """Beams rank by their logprob over their length to this power."""
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = True
    allowed_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        self.as_sampling()

    def as_sampling(self) -> BeamSampling:
        shared = {name: value for name, value in vars(self).items() if name != "beam_width"}
        width = check_integer("beam_width", self.beam_width, 1, MAX_BEAM_WIDTH)
        return BeamSampling(n=width, logprobs=0, output_kind=RequestOutputKind.FINAL_ONLY, **shared)
