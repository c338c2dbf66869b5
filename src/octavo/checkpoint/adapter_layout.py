"""Which of a model's modules each pair of an adapter's tensors changes. It needs only the names and shapes.

Routed experts come in three layouts. Each may have a pair of its own, as any module does. Or one pair holds all of a
layer's, with A's rows grouped by expert and B's columns strided; older PEFT wrote that pair for the transposed weight.
"""

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile

from octavo.backends.base import HostTensor
from octavo.checkpoint.adapter_config import AdapterConfig
from octavo.checkpoint.formats import Shape
from octavo.checkpoint.heads import EMBEDDINGS
from octavo.checkpoint.text_names import is_of_a_tower, text_name
from octavo.core.adapter import WeightUpdate
from octavo.core.errors import ValidationError

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
# PEFT nests its wrappers under `base_layer`. The other two are Granite's parameters before transformers 5.
_FUSED = re.compile(r"(.+)\.(?:experts(?:\.base_layer)?|input_linear|output_linear)")
_GATED_PARAMETERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_UNGATED_PARAMETERS = {"up_proj": ("up_proj",), "down_proj": ("down_proj",)}
_PACKED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
"""vLLM's names for the modules that it joins."""
_FROZEN_HEAD = "lm_head.base_layer.weight"
"""PEFT saves a copy of the base model's head beside an adapter of it."""
_FIRST_UNTRANSPOSED_PEFT = (0, 19, 1)
_POOLER = "pooler.dense"
_CLASSIFIERS = ("classifier", "score")
_NEW_BASE = "serve it on a copy of the base model that was saved as a classifier with the adapter's labels."
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Factors:
    """A pair of tensors, by their names."""

    a: str
    b: str
    scale: float
    modules: Sequence[Sequence[str]]
    """For each expert, or just once, the modules that share its outputs equally."""
    transposed: bool = False
    interleaved: bool = False
    """Whether those modules take the outputs in turn, or else in runs."""

    def updates(self, all_a: HostTensor, all_b: HostTensor) -> Iterator[tuple[str, WeightUpdate]]:
        """Views of the pair. A gate and its `up` get the same `a` object."""
        num_experts = len(self.modules)
        lora_rank = len(all_a) // num_experts
        for expert, modules in enumerate(self.modules):
            a, b = all_a[expert * lora_rank : (expert + 1) * lora_rank], all_b[:, expert::num_experts]
            if self.transposed:
                a, b = b.T, a.T
            outputs = len(b) // len(modules)
            for index, module in enumerate(modules):
                own = b[index :: len(modules)] if self.interleaved else b[index * outputs : (index + 1) * outputs]
                yield module, WeightUpdate(a, own, self.scale)


@dataclass(frozen=True)
class _Reading:
    """One thing that a pair's name may stand for."""

    modules: Sequence[Sequence[str]]
    shape: tuple[int, int]
    """The outputs of B and the inputs of A."""
    config_names: Sequence[str]
    transposed: bool = False


def match_modules(
    shapes: Mapping[str, Shape],
    config: AdapterConfig,
    targets: Mapping[str, tuple[int, int]],
    max_lora_rank: int,
    *,
    interleaved: bool = False,
) -> list[Factors]:
    """Account for every tensor, or raise `ValidationError`. `interleaved` is about gpt-oss's fused experts."""
    spellings = module_spellings(targets)
    pairs, unmatched = _pair_up(shapes, targets.get(spellings.get("lm_head", ""), ()))
    if _POOLER not in targets:  # PEFT adapts it with the other "dense" modules, but only a classifier reads it.
        pairs = {module: pair for module, pair in pairs.items() if not f".{module}".endswith(f".{_POOLER}")}
    readings = {module: _readings(module, spellings, targets) for module in pairs}
    unmatched += [name for module, pair in pairs.items() if not readings[module] for name in pair.values()]
    if unmatched:
        raise ValidationError(_explain_unmatched(unmatched))
    if not pairs:
        raise ValidationError("it holds no LoRA tensors, and so matches no module.")

    fitting = {module: _fitting(pairs[module], shapes, readings[module]) for module in pairs}
    # Shapes cannot tell the orientation of a square weight, but all the experts in one file have the same.
    evidence = [fits[0].transposed for module, fits in fitting.items() if len(fits) == 1 and _FUSED.fullmatch(module)]
    # Older PEFT took all experts to be stored [inputs, outputs], and was right about gpt-oss's.
    transposed = evidence[0] if evidence else config.peft_version < _FIRST_UNTRANSPOSED_PEFT and not interleaved

    matches = []
    changed = set[str]()
    for module, fits in fitting.items():
        reading, *others = [fit for fit in fits if fit.transposed == transposed] or fits
        a, b = pairs[module]["A"], pairs[module]["B"]
        if others:
            raise ValidationError(f"{a!r} fits both of its experts' square weights; merge the adapter instead.")
        _check_lora_rank(a, shapes[a][0] // len(reading.modules), config.lora_rank(reading.config_names), max_lora_rank)
        if not changed.isdisjoint(names := [name for modules in reading.modules for name in modules]):
            raise ValidationError(f"{a!r} changes a module that another of its tensors changes too.")
        changed.update(names)
        scale = config.scale(reading.config_names)
        matches.append(Factors(a, b, scale, reading.modules, reading.transposed, interleaved))
    return matches


def match_classifier(
    shapes: Mapping[str, Shape], config: AdapterConfig, classifier: Mapping[str, Shape]
) -> dict[str, str]:
    """Maps each tensor of a classifier's head that the adapter replaces to the adapter's name for it."""
    modules = {tensor: tensor.rpartition(".")[0] for tensor in classifier}
    spellings = module_spellings(modules.values())
    found: dict[str, str] = {}
    for name in sorted(shapes):
        module, _, kind = name.removeprefix(_PREFIX).rpartition(".")
        if (tensor := f"{spellings.get(module)}.{kind}") in classifier:
            found.setdefault(tensor, name)
        elif not classifier and module.partition(".")[0] in _CLASSIFIERS and kind == "weight" and ".lora_" not in name:
            raise ValidationError(f"{name[:200]!r} is a classifier's, and the model has no such head; {_NEW_BASE}")
    for tensor, name in found.items():
        if (shape := shapes[name]) != (wanted := classifier[tensor]):
            if modules[tensor] == [*modules.values()][-1] and len(shape) == len(wanted) and shape[1:] == wanted[1:]:
                raise ValidationError(f"its head has {shape[0]} labels, and the model's has {wanted[0]}; {_NEW_BASE}")
            raise ValidationError(
                f"{name!r} has the shape {reprlib.repr(list(shape))}, not {list(wanted)}; is it for another model?"
            )
    replaced = {modules[tensor] for tensor in found}
    for tensor, module in modules.items():
        is_listed = any(f".{saved}." in f".{module}." for saved in config.modules_to_save)
        if tensor not in found and (is_listed or module in replaced):
            raise ValidationError(f"it replaces the head's {module!r}, but lacks {tensor!r}.")
    if config.modules_to_save and not found:
        raise ValidationError(
            "its config sets modules_to_save, and Octavo replaces only a classifier's head; merge it instead."
        )
    return found


def frozen_heads(names: Iterable[str]) -> list[str]:
    """The copy of the base head that PEFT saves beside an adapter of the head."""
    return [name for name in names if text_name(name.removeprefix(_PREFIX)) == _FROZEN_HEAD]


def allowed_targets(targets: Mapping[str, tuple[int, int]], wanted: Sequence[str]) -> set[str]:
    """Those that --lora-target-modules names, or that lie within a module that it names."""
    parts = [f".{part}." for name in map(text_name, wanted) for part in (name, *_PACKED.get(name, ()))]
    spellings = module_spellings(targets).items()
    return {target for spelling, target in spellings if any(part in f".{spelling}." for part in parts)}


def changes_tower(names: Iterable[str]) -> bool:
    return any(is_of_a_tower(name.removeprefix(_PREFIX)) for name in names)


def _pair_up(shapes: Mapping[str, Shape], head_shape: Shape) -> tuple[dict[str, dict[str, str]], list[str]]:
    """The names of each module's A and B, and the names of the tensors that are neither. A tower's are left out."""
    pairs: dict[str, dict[str, str]] = {}
    others = []
    for name in sorted(shapes):
        short_name = name.removeprefix(_PREFIX)
        if is_of_a_tower(short_name):
            continue
        if (match := _FACTOR.fullmatch(short_name)) and match[2] not in pairs.get(match[1], ()):
            pairs.setdefault(match[1], {})[match[2]] = name
        elif (text_name(short_name), shapes[name]) != (_FROZEN_HEAD, head_shape):
            others.append(name)
    return pairs, others


def _readings(module: str, spellings: Mapping[str, str], targets: Mapping[str, tuple[int, int]]) -> list[_Reading]:
    as_parameter = f"{module}.weight"
    if target := spellings.get(text_name(module)):
        return [_Reading([[target]], targets[target], (module, as_parameter))]
    if not (fused := _FUSED.fullmatch(module)):
        return []
    experts = f"{fused[1]}.experts"
    readings = []
    is_gated = f"{text_name(experts)}.0.gate_proj" in spellings
    for parameter, projections in (_GATED_PARAMETERS if is_gated else _UNGATED_PARAMETERS).items():
        names = ([f"{text_name(experts)}.{expert}.{projection}" for projection in projections] for expert in count())
        if modules := [[spellings[n] for n in some] for some in takewhile(lambda some: some[0] in spellings, names)]:
            outputs, inputs = targets[modules[0][0]]
            shape = (outputs * len(projections), inputs)
            config_names = (f"{experts}.{parameter}", as_parameter)
            readings += [_Reading(modules, shape, config_names), _Reading(modules, shape[::-1], config_names, True)]
    return readings


def _fitting(pair: Mapping[str, str], shapes: Mapping[str, Shape], readings: Sequence[_Reading]) -> list[_Reading]:
    if len(pair) == 1:
        raise ValidationError(f"{next(iter(pair.values()))!r} lacks its lora_{'B' if 'A' in pair else 'A'}.")
    a, b = shapes[pair["A"]], shapes[pair["B"]]
    num_experts = len(readings[0].modules)
    are_factors = len(a) == len(b) == 2 and a[0] == b[1] and a[0] % num_experts == 0
    if fits := [reading for reading in readings if are_factors and reading.shape == (b[0], a[1])]:
        return fits
    weights = " or ".join(str(list(reading.shape)) for reading in readings if not reading.transposed)
    raise ValidationError(
        f"{pair['A']!r} and its lora_B have the shapes {reprlib.repr(list(a))} and {reprlib.repr(list(b))}, which do "
        f"not fit {f'{num_experts} weights' if num_experts > 1 else 'a weight'} of {weights}; is it for another model?"
    )


def _check_lora_rank(name: str, lora_rank: int, configured: int, max_lora_rank: int) -> None:
    if lora_rank > max_lora_rank:
        raise ValidationError(f"{name!r} has rank {lora_rank}, and --max-lora-rank is {max_lora_rank}; raise that.")
    if lora_rank != configured:
        raise ValidationError(
            f"{name!r} has rank {lora_rank}, but its config says {configured}, so its scale is unknown."
        )


def _explain_unmatched(names: Sequence[str]) -> str:
    if embedding := next((name for name in names if ".lora_embedding_" in name), None):
        return f"{embedding[:200]!r} adapts the input embedding, which Octavo does not do; merge the adapter instead."
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    shown = ", ".join(repr(name[:200]) for name in names[:_NAMES_SHOWN])
    return f"the model has no module that matches {shown}{more}; is it for another model?"


# PEFT names a module as transformers does in memory, which for some families is not as the checkpoint does.
_ENCODERS = ("bert", "roberta", "distilbert", "mpnet", "model")
_ENCODER_PARTS = ("encoder.", "transformer.layer.", "pooler.", "layers.")
_EXPERTS = ((r"\.w1$", ".gate_proj"), (r"\.w3$", ".up_proj"), (r"\.w2$", ".down_proj"))
_GRANITE_AND_MIXTRAL = (
    (r"\.router\.layer$", ".router"),
    (r"\.block_sparse_moe\.(?=gate$|experts\.\d+\.w\d$)", ".mlp."),
    *_EXPERTS,
)
_DEEPSEEK_V4 = (
    (r"^head$", "lm_head"),
    (r"^layers\.", "model.layers."),
    (r"\.attn\.", ".self_attn."),
    (r"\.ffn\.", ".mlp."),
    (r"(?<=\.self_attn\.)indexer\.compressor\.", "compressor.indexer."),
    (r"(?<=\.self_attn\.)indexer\.weights_proj$", "compressor.indexer.scorer.weights_proj"),
    (r"(?<=\.self_attn\.)indexer\.wq_b$", "compressor.indexer.q_b_proj"),
    (r"\.wq_([ab])$", r".q_\1_proj"),
    (r"\.wo_([ab])$", r".o_\1_proj"),
    (r"\.wkv$", ".kv_proj"),
    (r"\.wgate$", ".gate_proj"),
    *_EXPERTS,
)


def module_spellings(modules: Iterable[str]) -> dict[str, str]:
    """Maps each name that an adapter may use to the module's name in the checkpoint."""
    spellings = {}
    for module in modules:
        if module in EMBEDDINGS:  # A tied head: its adapter leaves the embedding alone.
            spellings["lm_head"] = module
            continue
        name = module
        # Of the checkpoints, only DeepSeek-V4's put nothing before their layers.
        for pattern, replacement in _DEEPSEEK_V4 if module.startswith(("layers.", "head")) else _GRANITE_AND_MIXTRAL:
            name = re.sub(pattern, replacement, name)
        spellings[module] = spellings[name] = module
        # An embedder is a model with no head around it, and an encoder's classifier has the encoder under its name.
        if module.startswith("model."):
            spellings[name.removeprefix("model.")] = module
        elif module.startswith(_ENCODER_PARTS):
            spellings |= {f"{encoder}.{module}": module for encoder in _ENCODERS}
    return spellings
