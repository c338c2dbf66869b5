"""The engine's settings: the keywords of `LLM`, and, with dashes, the flags of `octavo serve`."""

from dataclasses import dataclass, field
from typing import Any, Literal, cast

from octavo.core.environment import is_on
from octavo.core.parallelism import Parallelism
from octavo.core.speculation import SpeculativeConfig, merge_shorthands

LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]


def option(default: Any, description: str, *, size: bool = False, json: bool = False, adds: bool = False) -> Any:
    """A field with the text that `--help` shows. The rest is about the command line.

    `size` admits suffixes such as 32k and 4G, `json` has a list written as JSON, and `adds` lets a list's flag repeat.
    """
    metadata = {"help": description, "size": size, "json": json, "adds": adds}
    if isinstance(default, dict | list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class EngineArgs:
    """What the user asked for. None leaves the choice to the engine, and `EngineInfo` reports what it chose."""

    model: str = field(metadata={"help": "A name on the Hugging Face hub, a folder, a GGUF file or repo:quant."})
    served_model_name: str | list[str] | None = option(None, "Names that the API accepts; replies carry the first.")
    revision: str | None = option(None, "The model's branch, tag or commit on the hub.")
    download_dir: str | None = option(None, "Where downloads go, in place of the Hugging Face cache.")
    hf_token: str | bool | None = option(None, "The hub token, in place of HF_TOKEN; alone, the one saved by a login.")
    ignore_patterns: str | list[str] | None = option(None, "Globs of weight files that are neither fetched nor read.")
    use_tqdm_on_load: bool = option(True, "On a terminal, show a progress bar while the weights load.")
    trust_remote_code: bool = option(False, "Accepted for vLLM's sake: no code from a repository ever runs.")
    load_format: Literal["auto", "safetensors", "gguf", "dummy"] = option(
        "auto", "Which of a repository's files to read; dummy fills the weights at random."
    )
    config_format: Literal["auto", "hf"] = option("auto", "The config is config.json, or a GGUF file's header.")
    hf_config_path: str | None = option(None, "A hub name or folder for the config, in place of the model's.")
    hf_overrides: dict[str, Any] = option({}, "Keys to replace in config.json.")
    dtype: Literal["auto", "half", "float16", "bfloat16", "float", "float32"] = option(
        "auto", "The weights' type; auto keeps the checkpoint's. float32 also makes the cache and all products float32."
    )
    quantization: str | None = option(
        None, "int8, int4 or fp8 quantises at load. awq, gptq, compressed-tensors and the like check the checkpoint."
    )
    max_model_len: int | None = option(
        None, "The most tokens of prompt and output together; unset, auto or -1 take the most that fits.", size=True
    )

    runner: Literal["auto", "generate", "pooling"] = option(
        "auto", "Whether the model generates text, or pools it into vectors or labels; auto goes by its files."
    )
    convert: Literal["auto", "none", "embed", "classify"] = option(
        "auto", "Use any model as an embedder, or a language model as a reranker that answers yes or no."
    )
    pooler_config: dict[str, Any] = option(
        {}, "Overrides how a model pools: task, pooling_type (CLS, LAST, MEAN or ALL), use_activation, dimensions."
    )

    language_model_only: bool = option(False, "Load no vision tower, and refuse pictures.")

    tokenizer: str | None = option(None, "A hub name or folder for the tokenizer, in place of the model's.")
    tokenizer_revision: str | None = option(None, "The tokenizer's branch, tag or commit on the hub.")
    tokenizer_mode: Literal["auto", "hf", "deepseek_v32", "deepseek_v4"] = option(
        "auto", "The chat format: hf is the model's template, and auto goes by the architecture."
    )
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: prompts and outputs are token ids.")

    limit_mm_per_prompt: dict[str, Any] = option({}, 'The most pictures in a prompt, as in {"image": 4}.')
    mm_processor_kwargs: dict[str, Any] = option({}, "Overrides how pictures are resized: max_pixels, size and others.")
    media_io_kwargs: dict[str, Any] = option({}, "Its image.rgba_background_color shows through transparent pictures.")
    mm_processor_cache_gb: float = option(0.5, "The GiB of resized pictures to keep for later requests.")
    allowed_local_media_path: str | None = option(None, "The folder under which file: URLs may name pictures.")
    allowed_media_domains: list[str] | None = option(
        None, "The only hosts to fetch pictures from, public or not; unset, any public one."
    )

    generation_config: str = option(
        "auto", "Where sampling defaults come from: auto (the model), vllm (nowhere) or a folder."
    )
    override_generation_config: dict[str, Any] = option({}, "Sampling defaults that beat generation_config.json.")
    seed: int = option(0, "Seeds the requests that bring no seed of their own.")
    max_logprobs: int = option(20, "The most logprobs a request may ask for at a position; -1 lifts the limit.")
    logprobs_mode: LogprobsMode = option("raw_logprobs", "Report values before (raw) or after penalties and filters.")
    structured_outputs_config: dict[str, Any] = option(
        {}, "Defaults for constrained output: disable_any_whitespace, disable_additional_properties, and others."
    )

    backend: Literal["auto", "cpu", "gpu", "portable"] = option(
        "auto",
        "cpu runs C kernels, gpu Triton kernels and portable plain array code; auto takes a GPU if there is one.",
    )
    device: Literal["auto", "cpu", "cuda", "rocm"] = option("auto", "vLLM's way to choose between the CPU and a GPU.")
    batch_invariant: bool | None = option(
        None, "On a GPU, give the same bits under any load, at some cost in speed; VLLM_BATCH_INVARIANT=1 does too."
    )
    async_scheduling: bool | None = option(None, "Plan each step while the last one runs; on a GPU it is the default.")
    enforce_eager: bool = option(False, "Run each op as it is called, without capturing the step.")

    tensor_parallel_size: int = option(1, "The ranks that share each layer.")
    pipeline_parallel_size: int = option(1, "The stages that the layers are dealt to.")
    enable_expert_parallel: bool = option(False, "Deal whole experts to the tensor ranks, or else to the replicas.")
    data_parallel_size: int = option(1, "Copies of the model, each with its own ranks, that share the requests.")
    distributed_executor_backend: Literal["uni", "mp", "ray", "external_launcher"] | None = option(
        None, "Where ranks run: in this process (uni, external_launcher), in others on this machine (mp), or on Ray."
    )
    distributed_timeout_seconds: int = option(120, "How long ranks may take to find each other at start-up.")

    gpu_memory_utilization: float | None = option(None, "The share of the device's memory for weights and cache.")
    kv_cache_memory_bytes: int | None = option(None, "The size of the KV cache.", size=True)
    num_gpu_blocks_override: int | None = option(None, "The size of the KV cache in blocks.")
    kv_cache_dtype: Literal[
        "auto", "float16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla", "int8", "int8_per_token_head"
    ] = option("auto", "The cache's type; auto has 16 bits, or 32 under --dtype float32.")
    block_size: int = option(32, "Tokens in a block of the KV cache.")
    enable_prefix_caching: bool = option(True, "Reuse the cache of prompts that begin alike.")
    prefix_cache_dir: str | None = option(None, "A folder that keeps cached prefixes across restarts.")
    prefix_cache_dir_size: int = option(32 << 30, "The most bytes that all servers keep in that folder.", size=True)
    kv_offloading_size: float | None = option(
        None, "The GiB of host memory in which a replica's ranks keep prefixes that a GPU's cache would drop."
    )

    enable_chunked_prefill: bool = option(True, "Spread long prompts over several steps.")
    max_num_seqs: int | None = option(None, "The most sequences in a step: 128 on a CPU, and 256 on a GPU.")
    max_num_batched_tokens: int | None = option(None, "The most tokens in a step.", size=True)
    scheduling_policy: Literal["fcfs", "priority"] = option("fcfs", "Under priority, lower values go first.")
    stream_interval: int = option(1, "Tokens between a stream's outputs; the first and the last go at once.")

    enable_lora: bool = option(False, "Let requests use LoRA adapters.")
    max_loras: int = option(1, "The most adapters in a step; requests for others wait their turn.")
    max_lora_rank: int = option(16, "The highest rank of an adapter, which sizes the memory set aside for them.")
    max_cpu_loras: int | None = option(None, "The most adapters to hold in memory; more go to temporary files.")
    lora_dtype: Literal["auto", "float16", "bfloat16"] = option(
        "auto", "The type that adapters are rounded to when read; auto keeps the file's."
    )
    lora_target_modules: list[str] | None = option(None, "The only modules that adapters may change, such as o_proj.")
    enable_mixed_moe_lora_format: bool = option(False, "Accepted for vLLM's sake: layouts of experts always mix.")

    speculation: bool = option(True, "Guess tokens ahead wherever that pays. It changes no output.")
    speculative_config: dict[str, Any] = option(
        {}, "How to guess, in place of the default: method (ngram, draft_model, eagle3 or mtp), model, and others."
    )
    spec_method: str | None = option(None, "Short for --speculative-config.method.")
    spec_model: str | None = option(None, "Short for --speculative-config.model.")
    spec_tokens: int | None = option(None, "Short for --speculative-config.num_speculative_tokens.")

    enable_sleep_mode: bool = option(False, "Let /sleep free the cache and the weights.")
    weight_transfer_config: dict[str, Any] | None = option(
        None, "Take new weights from a trainer: backend (nccl), and partial if it may leave some out."
    )

    disable_log_stats: bool = option(False, "Keep no statistics.")
    fail_on_environ_validation: bool = option(False, "Refuse to start if a VLLM_ variable is unknown.")

    def __post_init__(self) -> None:
        if self.batch_invariant is None:  # Read here, since ranks on other machines have other environments.
            self.batch_invariant = is_on("VLLM_BATCH_INVARIANT")

    def overlaps(self, *, on_gpu: bool) -> bool:
        """Whether to plan ahead of the tokens. A pipeline keeps its stages busy with other sequences instead."""
        is_wanted = on_gpu if self.async_scheduling is None else self.async_scheduling
        return is_wanted and self.pipeline_parallel_size == 1

    @property
    def parallelism(self) -> Parallelism:
        """How each copy of the model is split."""
        is_shared = self.enable_expert_parallel and not self.keeps_experts_apart
        sizes = self.tensor_parallel_size, self.pipeline_parallel_size
        return Parallelism(*sizes, self.enable_expert_parallel, self.data_parallel_size if is_shared else 1)

    @property
    def keeps_experts_apart(self) -> str | None:
        """The flag, if any, under which each replica holds all experts in spite of --enable-expert-parallel."""
        flags = {
            "--tensor-parallel-size": self.tensor_parallel_size > 1,
            "--pipeline-parallel-size": self.pipeline_parallel_size > 1,
            "--enable-lora": self.enable_lora,
            "--enable-sleep-mode": self.enable_sleep_mode,
            "--weight-transfer-config": self.weight_transfer_config,
        }
        return next((flag for flag, is_set in flags.items() if is_set), None)

    @property
    def num_ranks(self) -> int:
        """Of all replicas together."""
        return self.parallelism.num_devices * self.data_parallel_size

    @property
    def is_distributed(self) -> bool:
        """Whether the ranks are processes of their own."""
        return self.num_ranks > 1 or self.distributed_executor_backend in ("mp", "ray")

    @property
    def has_tiers(self) -> bool:
        """Whether prefixes are also kept outside the cache."""
        return self.prefix_cache_dir is not None or bool(self.kv_offloading_size)

    @property
    def drafting(self) -> SpeculativeConfig | None:
        """The speculation that was asked for. Without any, `default_speculation.py` chooses."""
        settings = merge_shorthands(self.speculative_config, self.spec_method, self.spec_model, self.spec_tokens)
        return SpeculativeConfig.read(settings, self.model)

    @property
    def draft_args(self) -> "EngineArgs | None":
        """The settings of the draft model, if there is one. It shares only those of loading and the device."""
        if (speculation := self.drafting) is None or speculation.model is None:
            return None
        shared = (
            "download_dir",
            "hf_token",
            "ignore_patterns",
            "use_tqdm_on_load",
            "dtype",
            "backend",
            "kv_cache_dtype",
            "prefix_cache_dir",
        )
        return EngineArgs(
            speculation.model,
            revision=speculation.revision,
            quantization=cast(Any, speculation.quantization),
            language_model_only=True,
            load_format="dummy" if self.load_format == "dummy" else "auto",
            **{name: getattr(self, name) for name in shared},
        )
