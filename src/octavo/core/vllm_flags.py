"""The flags of vLLM that Octavo does not take as they are: the one table behind the CLI, the keywords and the docs.

An entry is `--name[,alias] [kind] [=value|value]`, with values that ask for what Octavo does anyway and so pass in
silence. An entry `--name :value|value` is about those values of a flag that Octavo does have.
"""

from collections.abc import Mapping

Table = Mapping[str, tuple[str, ...]]

REFUSED: Table = {
    "Octavo splits a model by tensor, layer and expert, and never a context": (
        "--decode-context-parallel-size,-dcp =1",
    ),
    "Octavo starts its own ranks, and reaches other machines with --distributed-executor-backend ray": (
        "--distributed-executor-backend :external_launcher",
        "--nnodes,-n =1",
        "--node-rank,-r =0",
        "--headless switch",
    ),
    "Octavo runs on CPUs and on NVIDIA's and AMD's GPUs": ("--device :tpu|xpu|hpu|neuron|openvino",),
    "Octavo has its own integer formats, --quantization int8 and int4": ("--load-format :bitsandbytes",),
    "Octavo's FP8 cache is called fp8, and this one is Intel Gaudi's": ("--kv-cache-dtype :fp8_inc",),
    "Octavo serves only models that generate text": (
        "--runner =auto|generate",
        "--convert =auto|none",
        "--pooler-config json",
    ),
    "Octavo takes no images, audio or embeddings": (
        "--mm-processor-kwargs json",
        "--media-io-kwargs json",
        "--default-mm-loras json",
        "--allowed-local-media-path",
        "--enable-prompt-embeds switch",
    ),
    "Octavo keeps its weights and cache where it computes": (
        "--cpu-offload-gb =0",
        "--kv-offloading-size =0",
        "--kv-transfer-config json",
        "--kv-events-config json",
        "--enable-sleep-mode switch",
    ),
}

IGNORED: Table = {
    "Octavo picks its own kernels, and the sizes of its graphs": (
        "--compilation-config,-cc json",
        "--optimization-level,-O =0|2",
        "--attention-backend =auto",
        "--attention-config,-ac json",
        "--moe-backend =auto",
        "--max-cudagraph-capture-size",
        "--cudagraph-capture-sizes list",
        "--max-seq-len-to-capture",
        "--cuda-graph-sizes list",
        "--disable-cascade-attn switch",
    ),
    "Octavo runs its own code for every model": ("--model-impl =auto|vllm", "--code-revision"),
    "Octavo reads config.json, tokenizer.json and safetensors files, or else GGUF": (
        "--load-format :hf|pt|npcache|mistral|runai_streamer|tensorizer|fastsafetensors|sharded_state",
        "--config-format :mistral",
        "--tokenizer-mode :slow|mistral",
        "--safetensors-load-strategy",
        "--max-parallel-loading-workers",
    ),
    "the server and the engine share one process": (
        "--api-server-count,-asc =1",
        "--disable-frontend-multiprocessing switch",
        "--tokenizer-pool-size =0",
    ),
    "ranks find each other by themselves, and exchange values through torch.distributed alone": (
        "--disable-custom-all-reduce switch =true",
        "--master-addr =127.0.0.1",
        "--master-port",
    ),
    "adapters are split as the weights that they change are": ("--fully-sharded-loras switch =true",),
    "Octavo plans one step at a time, on one budget of tokens": (
        "--num-scheduler-steps =1",
        "--disable-async-output-proc switch",
        "--max-num-partial-prefills =1",
        "--long-prefill-token-threshold =0",
    ),
    "a preempted sequence is recomputed, never swapped out": ("--swap-space =0", "--preemption-mode =recompute"),
    "the default cache is as small, and more precise": ("--kv-cache-dtype :bfloat16",),
    "FP8 keys and values have no scale, and int8 and latent entries always compute their own": (
        "--calculate-kv-scales switch",
    ),
    "Octavo has one cache manager, which keys blocks by SHA-256": (
        "--use-v2-block-manager switch",
        "--disable-hybrid-kv-cache-manager switch",
        "--prefix-caching-hash-algo =sha256",
    ),
    "every request with images or audio is refused": (
        "--limit-mm-per-prompt json",
        "--language-model-only switch =true",
        "--mm-processor-cache-gb =0",
        "--disable-mm-preprocessor-cache switch",
        "--trust-request-mm-kwargs switch",
    ),
    "Octavo loads only LoRA adapters that add no tokens": (
        "--lora-extra-vocab-size",
        "--enable-prompt-adapter switch",
    ),
    "a reasoning parser is all that reasoning needs": ("--enable-reasoning switch",),
    "Octavo has one grammar engine": ("--guided-decoding-disable-fallback switch",),
    "a trace always has all of a request's times": ("--collect-detailed-traces list",),
}

RENAMED: Mapping[str, str] = {
    "--guided-decoding-backend": "--structured-outputs-config.backend",
    "--guided-decoding-disable-any-whitespace switch": "--structured-outputs-config.disable_any_whitespace",
    "--guided-decoding-disable-additional-properties switch": (
        "--structured-outputs-config.disable_additional_properties"
    ),
    "--rope-scaling json": "--hf-overrides.rope_scaling",
    "--rope-theta": "--hf-overrides.rope_theta",
    "--task": "--runner",
    "--override-pooler-config json": "--pooler-config",
    "--speculative-model": "--speculative-config.model",
    "--num-speculative-tokens": "--speculative-config.num_speculative_tokens",
    "--ngram-prompt-lookup-max": "--speculative-config.prompt_lookup_max",
    "--ngram-prompt-lookup-min": "--speculative-config.prompt_lookup_min",
    "--worker-use-ray switch": "--distributed-executor-backend ray",
}
"""Each old flag with today's, which takes the old one's value unless it is followed by its own."""

SERVER_KEYWORDS = (
    "enable_log_requests",
    "disable_log_requests",
    "max_num_queued_reqs",
    "max_num_queued_tokens",
    "otlp_traces_endpoint",
    "shutdown_timeout",
)
"""Keywords of vLLM's engine that only the server acts on here."""
