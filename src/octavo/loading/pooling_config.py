"""Whether a model generates or pools, and how. Its flags beat its files, which beat its architecture."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from octavo.backends.base import Activation
from octavo.checkpoint.gguf.model import GgufModel
from octavo.checkpoint.locate import Metadata
from octavo.checkpoint.sentence_transformers import MODULES_FILE, Module, SentenceFiles, read_sentence_files
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import SettingError, StartupError
from octavo.core.pooling import OutputActivation, PoolingInfo, PoolingTask, PoolingType, TemplateOptions
from octavo.core.pooling_params import PoolerConfig
from octavo.models.encoders.base import EncoderConfig, EncoderFamily
from octavo.models.family import Family
from octavo.models.registry import all_encoders, all_families, find_family, load_plugins, plainly_named
from octavo.models.settings import Settings

Head = Literal["none", "modules", "classifier", "token_classifier", "tokens"]
"""`modules` are sentence-transformers', and `tokens` are a language model's logits for a few."""

_GENERATOR = re.compile(r"ForCausalLM$|LMHeadModel$|ForConditionalGeneration$")
_POOLER = re.compile(r"(?:Text)?(Model|For(?:MaskedLM|PreTraining|SequenceClassification|TokenClassification))$")
_POOLING_MODES: dict[str, PoolingType] = {"cls": "CLS", "lasttoken": "LAST", "mean": "MEAN"}
_GGUF_POOLING_TYPES: dict[int, PoolingType] = {1: "MEAN", 2: "CLS", 3: "LAST"}
_OLD_POOLING_MODES = {"cls_token": "cls", "mean_tokens": "mean"}
_DENSE_ACTIVATIONS = {"Identity": None, "Tanh": Activation("tanh"), "ReLU": Activation("relu")}
_DENSE_ACTIVATIONS |= {"GELU": Activation("gelu"), "SiLU": Activation("silu")}
_SCORE_ACTIVATIONS: dict[str, OutputActivation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Softmax": "softmax"}
_PROBLEM_TYPES: dict[str, OutputActivation] = {
    "regression": "identity",
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
}

_BATCHING_OPTIONS = ("padding", "padding_side", "pad_to_multiple_of", "truncation", "max_length", "return_tensors")
"""Those of sentence-transformers' `processing_kwargs` that change no token of a text that fits."""


class DenseModule(NamedTuple):
    folder: str
    outputs: int
    inputs: int
    bias: bool
    activation: Activation | None


class NormModule(NamedTuple):
    folder: str
    size: int


class ScoredTokens(NamedTuple):
    """Each is a spelling in the vocabulary, or an id."""

    tokens: Sequence[str | int]
    against: str | int | None


@dataclass(frozen=True)
class PoolingSetup:
    info: PoolingInfo
    head: Head
    modules: tuple[DenseModule | NormModule, ...] = ()
    scored_tokens: ScoredTokens | None = None
    trained_length: int | None = None
    """The context unless --max-model-len asks for more, which the network may allow."""


def is_pooling(args: EngineArgs, settings: Settings, metadata: Metadata) -> bool:
    """Refuses flags that the model cannot honour."""
    family, suffix = find_backbone(settings)
    can_generate = not suffix and not isinstance(family, EncoderFamily)
    if args.runner == "generate" and (args.convert not in ("auto", "none") or not can_generate):
        reason = f"--convert {args.convert} makes it pool" if can_generate else "the model only pools"
        raise SettingError(f"--runner generate cannot be honoured, as {reason}; remove the flag.")
    has_pooler = (metadata / MODULES_FILE).is_file() if isinstance(metadata, Path) else _gguf_pooling(metadata) > 0
    is_asked = args.runner == "pooling" or args.convert in ("embed", "classify")
    pools = args.runner != "generate" and (is_asked or has_pooler or not can_generate)
    if args.pooler_config and not pools:
        raise SettingError("--pooler-config is for a model that pools; add --runner pooling, or remove it.")
    return pools


def find_backbone(settings: Settings) -> tuple[Family[Any], str]:
    """The family, and the end of the architecture's name if that is not a generator's, such as ForMaskedLM."""
    if (named := plainly_named(settings)) and not settings.has("use_bidirectional_attention"):
        return named, ""
    from octavo.models.encoders import embedding_gemma

    encoders = all_encoders()
    name = next(iter(settings.items("architectures", str)), "")
    model_type = settings.text("model_type", "")
    pooler = None if _GENERATOR.search(name) else _POOLER.search(name)
    stem = name[: pooler.start()] if pooler else ""
    for family in encoders:
        if family.model_type == model_type and (not name or any(f.architecture == f"{stem}Model" for f in encoders)):
            return family, pooler[1] if pooler else "Model"
        if pooler and not model_type and family.architecture == f"{stem}Model":
            return family, pooler[1]
    generators = {_GENERATOR.sub("", one.architecture): one.architecture for one in (*all_families(), *load_plugins())}
    suffix = ""
    if pooler and stem in generators:
        settings, suffix = settings.replaced(architectures=[generators[stem]]), pooler[1]
    family = find_family(settings)
    if family.model_type == embedding_gemma.FAMILY.model_type and settings.flag("use_bidirectional_attention"):
        return embedding_gemma.FAMILY, suffix or "Model"
    return family, suffix


def is_encoder(family: Family[Any]) -> bool:
    from octavo.models.encoders import embedding_gemma

    return isinstance(family, EncoderFamily) or family is embedding_gemma.FAMILY


def read_pooling(args: EngineArgs, settings: Settings, metadata: Metadata, config: Any) -> PoolingSetup:
    """`config` is the family's."""
    files = read_sentence_files(metadata) if isinstance(metadata, Path) else None
    family, suffix = find_backbone(settings)
    info = PoolingInfo(
        tasks=("embed", "token_embed"),
        pooling_type="CLS" if is_encoder(family) else "LAST",
        width=config.hidden_size,
        activation="normalise",
        has_token_types=isinstance(config, EncoderConfig) and config.num_token_types > 1,
        is_encoder=is_encoder(family),
    )
    if not isinstance(metadata, Path) and (number := _gguf_pooling(metadata)) > 0:
        if number not in _GGUF_POOLING_TYPES:
            raise _unsupported(f"GGUF's pooling type {number}")
        info = replace(info, pooling_type=_GGUF_POOLING_TYPES[number])
    kinds = [module.kind for module in files.modules] if files else []
    if files and "Pooling" in kinds and not (args.convert == "classify" and "Classification" in suffix):
        setup = _of_modules(info, files, settings)
        if args.convert == "embed" and setup.info.labels:
            setup = PoolingSetup(replace(info, pooling_type=setup.info.pooling_type), "none")
        if args.convert == "classify" and not setup.info.labels:
            raise SettingError("--convert classify needs a classifier's head, and this model is an embedder.")
    elif args.convert == "embed":
        setup = PoolingSetup(info, "none")
    elif files and kinds not in ([], ["LogitScore"]):
        raise _unsupported(f"the modules {', '.join(kinds)} with no Pooling")
    elif kinds or settings.has("classifier_from_token") or (args.convert == "classify" and not suffix):
        setup = _of_tokens(info, files, settings)
    elif "Classification" in suffix:
        setup = _of_classifier(info, files, settings, config, per_token=suffix == "ForTokenClassification")
    elif args.convert == "classify":
        raise SettingError("--convert classify needs a classifier's head, and this model has none.")
    else:
        setup = PoolingSetup(info, "none")
    if files:
        setup = _with_text_settings(setup, files)
    return replace(setup, info=_with_pooler_config(_with_matryoshka(setup.info, files, settings), args))


def refuse_both_ways(settings: Settings) -> None:
    """For a causal family. Some embedders are language models that were tuned without their mask."""
    if settings.values.get("use_bidirectional_attention") is True or not settings.flag("is_causal", True):
        raise _unsupported("bidirectional attention in this family (is_causal, use_bidirectional_attention)")


def _of_modules(info: PoolingInfo, files: SentenceFiles, settings: Settings) -> PoolingSetup:
    pooling, *rest = (module for module in files.modules if module.kind != "Dropout")
    normalises = bool(rest) and rest[-1].kind == "Normalize"
    layers = rest[:-1] if normalises else rest
    if pooling.kind != "Pooling" or any(module.kind not in ("Dense", "LayerNorm") for module in layers):
        raise _unsupported(f"the modules {', '.join(module.kind for module in files.modules)}")
    modules: list[DenseModule | NormModule] = []
    width = info.width
    for module in layers:
        if module.kind == "LayerNorm":
            modules.append(NormModule(module.folder, width))
        else:
            modules.append(dense := _read_dense(module, width))
            width = dense.outputs
    options = _section(pooling)
    info = replace(
        info,
        pooling_type=_read_pooling_mode(pooling),
        width=width,
        use_activation=normalises,
        pools_prompt=options.flag("include_prompt", True),
    )
    if files.model.get("model_type") == "CrossEncoder":
        labels = tuple(f"LABEL_{index}" for index in range(width))
        info = replace(_as_classifier(info, ("classify",), labels, files, settings), use_activation=True)
    return PoolingSetup(info, "modules" if modules else "none", tuple(modules))


def _read_pooling_mode(module: Module) -> PoolingType:
    if not module.config:
        raise StartupError(f"The model lacks {module.folder}/config.json, which says how it pools; download it again.")
    old = [key.removeprefix("pooling_mode_") for key, on in module.config.items() if on and "pooling_mode_" in key]
    modes = _section(module).items("pooling_mode", str) or [_OLD_POOLING_MODES.get(key, key) for key in old] or ["mean"]
    if len(modes) > 1 or modes[0] not in _POOLING_MODES:
        raise _unsupported(f"the pooling mode {' + '.join(modes)}")
    return _POOLING_MODES[modes[0]]


def _read_dense(module: Module, inputs: int) -> DenseModule:
    options = _section(module)
    options.require(in_features=inputs, module_input_name="sentence_embedding")
    options.refuse("use_residual")
    name = options.text("activation_function", "torch.Tanh")
    if not name.startswith("torch.") or (kind := name.rpartition(".")[2]) not in _DENSE_ACTIVATIONS:
        raise _unsupported(f"the activation {name} of {module.folder}")
    outputs = options.size("out_features")
    return DenseModule(module.folder, outputs, inputs, options.flag("bias", True), _DENSE_ACTIVATIONS[kind])


def _of_classifier(
    info: PoolingInfo, files: SentenceFiles | None, settings: Settings, config: Any, *, per_token: bool
) -> PoolingSetup:
    names = {str(key): str(name) for key, name in settings.section("id2label").values.items()}
    count = settings.size("num_labels", len(names) or 2)
    labels = tuple(names.get(str(index), f"LABEL_{index}") for index in range(count))
    tasks: tuple[PoolingTask, ...] = ("token_classify",)
    if not per_token:  # A causal model's head suits any prefix, as a reward model's does. An encoder's suits one row.
        tasks = ("classify",) if info.is_encoder else ("classify", "token_classify")
    if isinstance(config, EncoderConfig):
        info = replace(info, pooling_type=config.classifier_pooling)
    info = _as_classifier(info, tasks, labels, files, settings)
    return PoolingSetup(info, "token_classifier" if per_token else "classifier")


def _of_tokens(info: PoolingInfo, files: SentenceFiles | None, settings: Settings) -> PoolingSetup:
    """With nothing else to go by, a language model is asked for yes or no, as sentence-transformers does."""
    if info.is_encoder:
        raise SettingError("Only a causal language model can classify by its next token.")
    scored = ScoredTokens(["yes"], "no")
    if tokens := settings.items("classifier_from_token", str):
        files = None  # These are vLLM's settings, and bring its activation.
        method = settings.text("method", "from_2_way_softmax" if settings.flag("is_original_qwen3_reranker") else "")
        if method == "no_post_processing":
            scored = ScoredTokens(tokens, None)
        elif method == "from_2_way_softmax" and len(tokens) == 2:
            scored = ScoredTokens(tokens[1:], tokens[0])
        else:
            raise settings.invalid("method", "no_post_processing, or from_2_way_softmax for two tokens")
    elif files and files.modules:
        options = _section(files.modules[0])
        against = options.size("false_token_id", minimum=0) if options.has("false_token_id") else None
        scored = ScoredTokens([options.size("true_token_id", minimum=0)], against)
    labels = tuple(token if isinstance(token, str) else "LABEL_0" for token in scored.tokens)
    info = replace(_as_classifier(info, ("classify",), labels, files, settings), scores_tokens=True)
    return PoolingSetup(info, "tokens", scored_tokens=scored)


def _as_classifier(
    info: PoolingInfo,
    tasks: tuple[PoolingTask, ...],
    labels: tuple[str, ...],
    files: SentenceFiles | None,
    settings: Settings,
) -> PoolingInfo:
    named = (
        Settings(files.model if files else {}).text("activation_fn", "")
        or settings.section("sentence_transformers").text("activation_fn", "")
        or settings.text("sbert_ce_default_activation_function", "")
    )
    activation: OutputActivation = "sigmoid" if len(labels) == 1 else "softmax"
    if problem_type := settings.text("problem_type", ""):
        if problem_type not in _PROBLEM_TYPES:
            raise settings.invalid("problem_type", " or ".join(_PROBLEM_TYPES))
        # A softmax over one label is always 1.
        activation = activation if _PROBLEM_TYPES[problem_type] == "softmax" else _PROBLEM_TYPES[problem_type]
    elif named:
        if not named.startswith("torch.") or (kind := named.rpartition(".")[2]) not in _SCORE_ACTIVATIONS:
            raise _unsupported(f"the activation {named}")
        activation = _SCORE_ACTIVATIONS[kind]
    return replace(info, tasks=tasks, width=len(labels), labels=labels, activation=activation)


def _with_text_settings(setup: PoolingSetup, files: SentenceFiles) -> PoolingSetup:
    network = Settings(files.network, "sentence_bert_config.json's ")
    model = Settings(files.model, "config_sentence_transformers.json's ")
    network.refuse("query_expansion")
    listed = model.section("prompts")
    prompts = {name: listed.text(name, "") for name in listed.values}
    if (default := model.text("default_prompt_name", "")) and default not in prompts:
        raise model.invalid("default_prompt_name", "the name of one of its prompts")
    processing = network.section("processing_kwargs")
    tokenising = Settings({**processing.section("common").values, **processing.section("text").values})
    if unknown := tokenising.without(*_BATCHING_OPTIONS, "logits_to_keep").values:
        raise _unsupported(f"{min(unknown)} in processing_kwargs")
    length = tokenising.size("max_length", 0, minimum=0) or network.size("max_seq_length", 0, minimum=0)
    if not length and type(stated := files.tokenizer.get("model_max_length")) is int:
        length = max(stated, 0)
    info = replace(
        setup.info,
        prompts=prompts,
        default_prompt_name=default or None,
        lower_case=network.flag("do_lower_case"),
        template_options=_read_template_options(network),
    )
    return replace(setup, info=info, trained_length=length or None)


def _read_template_options(network: Settings) -> TemplateOptions | None:
    """sentence-transformers lists the modality `message` for a new model whose tokenizer has a chat template."""
    if not (modalities := network.section("modality_config")).has("message"):
        return None
    options = network.section("processing_kwargs").section("chat_template")
    options.refuse("continue_final_message", "chat_template")
    return TemplateOptions(
        "openai" if modalities.section("message").text("format", "flat") == "structured" else "string",
        options.flag("add_generation_prompt"),
        options.without(
            *_BATCHING_OPTIONS, "add_generation_prompt", "continue_final_message", "chat_template", "restore_suffix"
        ).values,
    )


def _with_matryoshka(info: PoolingInfo, files: SentenceFiles | None, settings: Settings) -> PoolingInfo:
    lengths = tuple(settings.items("matryoshka_dimensions", int))
    saved = Settings(files.model if files else {}, "config_sentence_transformers.json's ")
    default = min(saved.size("truncate_dim"), info.width) if saved.has("truncate_dim") else None
    if info.labels or not (settings.flag("is_matryoshka") or lengths or default):
        return info
    if lengths and default and default not in lengths:
        lengths += (default,)
    return replace(info, matryoshka_dimensions=lengths, dimensions=default)


def _with_pooler_config(info: PoolingInfo, args: EngineArgs) -> PoolingInfo:
    config = PoolerConfig.read(args.pooler_config)
    task = config.task
    if config.pooling_type == "ALL":
        task = task or ("token_classify" if info.labels else "token_embed")
    elif config.pooling_type:
        info = replace(info, pooling_type=config.pooling_type)
    if task is not None:
        if task not in info.tasks:
            raise SettingError(f"--pooler-config asks for {task}, but this model does only {' and '.join(info.tasks)}.")
        info = replace(info, tasks=(task, *(other for other in info.tasks if other != task)))
    if config.dimensions is not None and (fault := info.refuse_dimensions(config.dimensions)):
        raise SettingError(f"In --pooler-config, {fault}")
    use_activation = info.use_activation if config.use_activation is None else config.use_activation
    return replace(info, use_activation=use_activation, dimensions=config.dimensions or info.dimensions)


def _gguf_pooling(model: GgufModel) -> int:
    return model.get(f"{model.architecture}.pooling_type", int, 0)


def _section(module: Module) -> Settings:
    return Settings(module.config, f"{module.folder}/")


def _unsupported(what: str) -> StartupError:
    return StartupError(f"Octavo does not support {what}, which this model's files ask for; use another model.")
