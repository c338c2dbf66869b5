"""What `octavo plan` prints: one record of figures, as JSON or as a few lines."""

from collections.abc import Mapping
from typing import Any

from octavo.core.default_speculation import Choice
from octavo.core.engine_info import ModelInfo
from octavo.core.memory import bytes_per_sequence, bytes_per_token, format_bytes, sequence_limit
from octavo.core.slot_budget import slots_for
from octavo.loading.capacity import USUAL_CONTEXT, CapacityEstimator, Setup


def describe(estimator: CapacityEstimator, model: ModelInfo, setup: Setup, refusals: list[str]) -> dict[str, Any]:
    """Sizes are those of the fullest device, unless their names say otherwise. `refusals` are what stops `serve`."""
    capacity = estimator.capacity(setup)
    asked = None if setup.args.max_model_len == -1 else setup.args.max_model_len
    goal = asked or (model.max_context if capacity.sizes else min(model.max_context, USUAL_CONTEXT))
    remedies = [] if capacity.context >= goal else list(estimator.remedies(setup, goal))
    lengths = [] if model.is_encoder else sorted({capacity.context, min(capacity.context, USUAL_CONTEXT)} - {0})
    rank_info = capacity.model
    replicas = setup.args.data_parallel_size
    choice = capacity.speculation or Choice(setup.args, rank_info or model)
    if choice.model.drafter is None:
        model = model.without_drafter or model
    state_bytes = slots_for(choice.args, choice.model).slot_bytes
    return {
        "model": setup.args.model,
        "family": model.family,
        "pooling": model.pooling and model.pooling.describe(),
        "keeps_cache": not model.is_encoder,
        "num_parameters": model.num_parameters,
        "weight_dtype": model.weight_dtype,
        "cache_dtype": (rank_info or model).cache_dtype,
        "model_weight_bytes": model.weight_bytes,
        "model_context": model.max_context,
        "device": setup.device.name,
        "device_memory_bytes": setup.device.total_memory_bytes,
        "num_devices": setup.num_ranks,
        "num_replicas": replicas,
        "weight_bytes": rank_info and rank_info.weight_bytes,
        "adapter_bytes": rank_info and rank_info.adapter_bytes,
        "speculation": choice.describe() or None,
        "drafter_bytes": model.drafter and model.drafter.weight_bytes,
        "tower_parameters": model.vision and model.vision.num_parameters,
        "tower_weight_bytes": model.vision and model.vision.weight_bytes,
        "tower_cache_bytes": model.vision and model.vision.cache_bytes,
        "tower_working_bytes": model.vision and model.tower_bytes,
        "cache_bytes_per_token": rank_info and bytes_per_token(rank_info.states),
        "cache_bytes_per_sequence": rank_info and bytes_per_sequence(rank_info.states) + state_bytes,
        "cache_bytes": capacity.sizes and capacity.sizes.cache_bytes,
        "recurrent_state_bytes": rank_info and state_bytes,
        "num_recurrent_states": capacity.sizes and capacity.sizes.layout.slots.count,
        "fits": capacity.refusal is None,
        "reason": capacity.refusal,
        "context": capacity.context,
        "longest_context": estimator.longest_context(setup),
        "users": [{"tokens": tokens, "users": replicas * capacity.users(tokens)} for tokens in lengths],
        "max_num_seqs": sequence_limit(setup.args, setup.device),
        "remedies": [_remedy(setup, remedy, estimator) | {"serve_can_run": not refusals} for remedy in remedies],
        "serve_cannot_run": refusals,
    }


def _remedy(old: Setup, new: Setup, estimator: CapacityEstimator) -> dict[str, Any]:
    def flags(setup: Setup) -> dict[str, object]:
        executor = setup.args.distributed_executor_backend
        return {
            "--tensor-parallel-size": setup.parallel.tensor,
            "--pipeline-parallel-size": setup.parallel.pipeline,
            "--enable-expert-parallel": setup.parallel.experts,
            "--distributed-executor-backend": None if executor == "uni" and setup.num_ranks > 1 else executor,
            "--kv-cache-dtype": setup.args.kv_cache_dtype,
            "--gpu-memory-utilization": setup.args.gpu_memory_utilization,
            "--max-model-len": setup.args.max_model_len,
            "--kv-cache-memory-bytes": setup.args.kv_cache_memory_bytes,
            "--num-gpu-blocks-override": setup.args.num_gpu_blocks_override,
        }

    changed = {name: value for name, value in flags(new).items() if value != flags(old)[name]}
    return {
        "flags": " ".join(name if value is True else f"{name} {value}" for name, value in changed.items() if value),
        "without": [name for name, value in changed.items() if value is None],
        "num_devices": new.num_ranks,
        "context": estimator.capacity(new).context,
    }


def format_report(report: Mapping[str, Any]) -> str:
    count = report["num_devices"]
    each = " on each device" * (report["num_devices"] > 1)
    parameters = report["num_parameters"]
    size = f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
    rows = {
        "Model": [f"{report['model']} ({report['family']}, {size} parameters, {report['weight_dtype']})"],
        "Device": [f"{f'{count} x ' * (count > 1)}{report['device']} ({format_bytes(report['device_memory_bytes'])})"],
    }
    if report["pooling"]:
        rows["Tasks"] = [report["pooling"]]
    if report["weight_bytes"] is not None:
        whole = f"; {format_bytes(report['model_weight_bytes'])} unsplit" * (count > report["num_replicas"])
        adapters = f", and {format_bytes(report['adapter_bytes'])} for adapters" * bool(report["adapter_bytes"])
        rows["Weights"] = [f"{format_bytes(report['weight_bytes'])}{each}{whole}{adapters}"]
        rates = [f"{report['cache_bytes_per_token']:,} bytes a token"] * bool(report["cache_bytes_per_token"])
        rates += [f"up to {format_bytes(report['cache_bytes_per_sequence'])} a sequence"] * bool(
            report["cache_bytes_per_sequence"]
        )
        pool = f"{format_bytes(report['cache_bytes'])} of " if report["fits"] else ""
        rows["Cache"] = [f"{pool}{report['cache_dtype']}{each}, at {' and '.join(rates)}"]
    if not report["keeps_cache"]:
        rows["Cache"] = ["None, as an encoder takes each text in one step"]
    if count := report["num_recurrent_states"]:
        size = format_bytes(report["recurrent_state_bytes"])
        rows["States"] = [f"The cache includes {count} float32 states of {size}: one a user, and the rest snapshots"]
    if report["speculation"]:
        counted = f"; its {format_bytes(report['drafter_bytes'] or 0)} and its cache are counted above"
        rows["Drafts"] = [report["speculation"] + counted * bool(report["drafter_bytes"])]
    if report["tower_parameters"]:
        weights, working, kept = (
            format_bytes(report[f"tower_{part}_bytes"]) for part in ("weight", "working", "cache")
        )
        rows["Pictures"] = [
            f"A tower of {report['tower_parameters'] / 1e6:.3g}M more parameters, whose {weights} are counted above",
            f"Up to {working} to read the largest picture, and {kept} of the host's memory for outputs",
        ]
    rows["Fits"] = ["Yes" if report["fits"] else f"No. {report['reason']}"]
    if report["longest_context"]:
        chosen = f"{report['context']:,} tokens; " * (report["context"] not in (0, report["longest_context"]))
        rows["Context"] = [
            f"{chosen}{report['longest_context']:,} tokens at most, of the model's {report['model_context']:,}"
        ]
    rows["Users"] = [
        f"{entry['users']} at once with {entry['tokens']:,} tokens each"
        + ", the limit of --max-num-seqs" * (entry["users"] == report["max_num_seqs"] * report["num_replicas"])
        for entry in report["users"]
    ]
    remedies = [_format_remedy(remedy, report) for remedy in report["remedies"]]
    if report["fits"]:
        rows["For more"] = remedies
    else:
        rows["To fit"] = remedies or ["No flags would do: it takes more memory, or a smaller model."]
    lines = [f"{label * (index == 0):10}{text}" for label, texts in rows.items() for index, text in enumerate(texts)]
    if report["serve_cannot_run"]:
        lines += [
            "",
            "This version's `octavo serve` cannot run this plan:",
            *(f"  {text}" for text in report["serve_cannot_run"]),
        ]
    return "\n".join(lines)


def _format_remedy(remedy: Mapping[str, Any], report: Mapping[str, Any]) -> str:
    change = " ".join([remedy["flags"], *(f"drop {name}" for name in remedy["without"])]).strip()
    notes = [f"{remedy['context']:,} tokens"]
    notes += [f"{remedy['num_devices']} devices"] * (remedy["num_devices"] > report["num_devices"])
    return f"{change}  ({'; '.join(notes)})"
