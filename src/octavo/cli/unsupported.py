"""vLLM's flags for features that Octavo lacks. They parse like any other, and are then refused with the reason."""

from collections.abc import Mapping
from typing import Any

from octavo.cli.flags import Flag, FlagKind
from octavo.core.errors import ValidationError

# An entry is `--name[,alias] [kind] [=neutral value|another]`. A neutral value asks for what Octavo does anyway, and
# passes; so do a switch that is off and empty JSON.
_TABLE = {
    "Octavo runs a model as one process on one device": (
        "--tensor-parallel-size,-tp =1",
        "--pipeline-parallel-size,-pp =1",
        "--data-parallel-size,-dp =1",
        "--decode-context-parallel-size,-dcp =1",
        "--enable-expert-parallel,-ep switch",
        "--disable-custom-all-reduce switch =True",
        "--fully-sharded-loras switch =True",
        "--distributed-executor-backend =uni|mp",
        "--nnodes,-n =1",
        "--node-rank,-r =0",
        "--master-addr =127.0.0.1",
        "--api-server-count,-asc =1",
    ),
    "Octavo does not quantise weights yet": ("--quantization,-q =None",),
    "Octavo runs only its own model code": ("--model-impl =auto|vllm",),
    "Octavo serves only models that generate text": (
        "--runner =auto|generate",
        "--convert =auto|none",
        "--pooler-config json",
    ),
    "Octavo takes no images or audio": (
        "--limit-mm-per-prompt json",
        "--mm-processor-kwargs json",
        "--default-mm-loras json",
        "--language-model-only switch =True",
        "--allowed-local-media-path =",
    ),
    "Octavo picks its own kernels and compiles no graphs": (
        "--compilation-config,-cc json",
        "--optimization-level,-O =0|2",
        "--attention-backend =auto",
        "--attention-config,-ac json",
    ),
    "Octavo plans each step after the last, and streams every token": (
        "--async-scheduling switch",
        "--stream-interval =1",
    ),
    "Octavo does not limit its queue yet": ("--max-num-queued-reqs", "--max-num-queued-tokens"),
    "Octavo keeps its weights and cache where it computes": (
        "--cpu-offload-gb =0|0.0",
        "--kv-offloading-size =0|0.0",
        "--kv-transfer-config json",
        "--kv-events-config json",
        "--enable-sleep-mode switch",
    ),
    "Octavo does not speculate yet": (
        "--speculative-config,-sc json",
        "--spec-method",
        "--spec-model",
        "--spec-tokens",
    ),
    "Octavo applies the whole of an adapter, or refuses it": ("--lora-target-modules list",),
    "Octavo does not parse tool calls or reasoning yet": (
        "--enable-auto-tool-choice switch",
        "--tool-call-parser",
        "--tool-parser-plugin =",
        "--reasoning-parser =",
    ),
    "Octavo speaks plain HTTP on a TCP port, and leaves TLS, CORS, prefixes and middleware to a proxy": (
        "--uds",
        "--ssl-keyfile",
        "--ssl-certfile",
        "--ssl-ca-certs",
        "--root-path =",
        "--middleware",
        "--allowed-origins json",
        '--allowed-methods json =["*"]',
        '--allowed-headers json =["*"]',
        "--allow-credentials switch",
    ),
    "Octavo reports on itself only through its log and /metrics": (
        "--enable-request-id-headers switch",
        "--enable-server-load-tracking switch",
        "--otlp-traces-endpoint",
    ),
    "Octavo ends open requests at once when it stops": ("--shutdown-timeout =0",),
}
_KINDS: Mapping[str, FlagKind] = {"switch": "switch", "list": "list", "json": "json"}
_ALWAYS_NEUTRAL: Mapping[FlagKind, tuple[str, ...]] = {"switch": ("False",), "json": ("{}", "[]", "null")}


def _read(entry: str) -> tuple[Flag, tuple[str, ...]]:
    declaration, equals, values = entry.partition(" =")
    names, _, kind = declaration.partition(" ")
    name, *aliases = names.split(",")
    return Flag(name, _KINDS.get(kind, "value"), aliases=tuple(aliases)), tuple(values.split("|") if equals else ())


def unsupported_flags() -> list[Flag]:
    return [_read(entry)[0] for entries in _TABLE.values() for entry in entries]


def refuse_unsupported(values: Mapping[str, Any]) -> None:
    for reason, entries in _TABLE.items():
        for flag, neutral in map(_read, entries):
            if flag.key in values and str(values[flag.key]) not in neutral + _ALWAYS_NEUTRAL.get(flag.kind, ()):
                remedy = f"remove it or set it to {neutral[0]}" if neutral and neutral[0] else "remove it"
                raise ValidationError(f"{flag.name} cannot be honoured, as {reason}; {remedy}.")
