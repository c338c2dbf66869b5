"""What is guessed when no flag says: the checkpoint's MTP layer, or else n-grams, or else nothing.

A default changes no bit, takes no context and no seat, and refuses no start. Where it yields, it gives the reason.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import DeviceInfo, ModelInfo
from octavo.core.errors import SettingError
from octavo.core.memory import MemorySizes, size_memory

MAX_PROMPT_SHARE = 0.03
"""An MTP layer reads every prompt, where it gains nothing. By default it may add this much to the model's work."""
NO_MTP_ON_A_GPU = "a GPU's free memory is known only once the weights are on it; --spec-method mtp uses it"
_HYBRID_LENGTHS = (8, 2)
"""Each token of a draft needs room in every slot of recurrent state. The longest draft that fits is taken."""


@dataclass(frozen=True)
class Choice:
    args: EngineArgs
    """With the choice written out, as if it had been asked for."""
    model: ModelInfo
    note: str | None = None
    """Why the default is not the best method, or is none."""

    def describe(self) -> str:
        config = self.args.drafting
        return "; ".join(filter(None, [config.describe(self.model.drafter) if config else None, self.note]))


def choose_speculation(args: EngineArgs, model: ModelInfo, device: DeviceInfo, environ: Mapping[str, str]) -> Choice:
    """`model` may have an MTP layer on offer. It refuses only what would be refused without speculation."""
    if args.drafting:
        return Choice(args, model)
    plain = model.without_drafter or model
    off = replace(args, speculation=False)
    if obstacle := find_obstacle(args, device.backend) or ("the model generates no tokens" if model.pooling else None):
        return Choice(off, plain, f"none, as {obstacle}")
    sizes = size_memory(off, plain, device, environ)
    note = model.why_no_mtp and f"not from the MTP layer, as {model.why_no_mtp}"
    if model.without_drafter and device.is_gpu:  # A plan for a card that is not at hand.
        note = f"not from the MTP layer, as {NO_MTP_ON_A_GPU}"
    elif model.without_drafter:
        if _costs_nothing(wanted := Choice(replace(args, spec_method="mtp"), model), sizes, device, environ):
            return wanted
        note = "not from the MTP layer, as its memory would cost context or sequences"
    for length in _HYBRID_LENGTHS if plain.recurrent_states else (None,):
        wanted = Choice(replace(args, spec_method="ngram", spec_tokens=length), plain, note)
        if _costs_nothing(wanted, sizes, device, environ):
            return wanted
    return Choice(off, plain, "none, as their room in the recurrent states would cost context or sequences")


def find_obstacle(args: EngineArgs, backend: str) -> str | None:
    """Why there is no default speculation with these settings, whatever the model."""
    on_gpu = backend == "gpu"
    if not args.speculation:
        return "--no-speculation is set"
    if on_gpu and not args.batch_invariant:
        return "they could change a GPU's bits without --batch-invariant"
    if args.overlaps(on_gpu=on_gpu) and (on_gpu or args.is_distributed):
        return "they would hold up async scheduling"
    if backend == "portable":
        return "the portable back end pays for every row in full"
    return None


def _costs_nothing(choice: Choice, plain: MemorySizes, device: DeviceInfo, environ: Mapping[str, str]) -> bool:
    try:
        sizes = size_memory(choice.args, choice.model, device, environ)
    except SettingError:
        return False
    return sizes.max_model_len >= plain.max_model_len and sizes.max_num_seqs >= plain.max_num_seqs
