"""Reads a PEFT adapter, once and whole: nothing that happens to its files afterwards can change it."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from octavo.backends.base import HostTensor
from octavo.checkpoint.adapter_config import AdapterConfig
from octavo.checkpoint.adapter_layout import (
    Factors,
    allowed_targets,
    changes_tower,
    frozen_heads,
    match_classifier,
    match_modules,
)
from octavo.checkpoint.formats import WEIGHT_DTYPES
from octavo.checkpoint.heads import are_equal, stored_head
from octavo.checkpoint.json_file import read_json_object
from octavo.checkpoint.locate import open_model
from octavo.checkpoint.safetensors_file import StoredTensor, read_header
from octavo.checkpoint.source import ModelSource
from octavo.checkpoint.text_names import text_name
from octavo.core.adapter import Adapter
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import ModelInfo
from octavo.core.errors import StartupError, ValidationError
from octavo.core.lora_request import LoRARequest

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_ALIGNMENT = 64


def check_adapter(request: LoRARequest, args: EngineArgs) -> None:
    """Fetch an adapter, and make the checks that need no model."""
    with _refusing(request):
        folder = _fetch(request, args)
        AdapterConfig(read_json_object(folder / CONFIG_FILE))
        read_header(folder / WEIGHTS_FILE)


def adapter_files(request: LoRARequest, args: EngineArgs) -> list[Path]:
    with _refusing(request):
        folder = _fetch(request, args)
    return [folder / CONFIG_FILE, folder / WEIGHTS_FILE]


def read_adapter(request: LoRARequest, model: ModelInfo, args: EngineArgs, *, in_memory: bool) -> Adapter:
    """Unless `in_memory`, the tensors end up in a nameless temporary file, which the system pages in and out."""
    with _refusing(request):
        folder = _fetch(request, args)
        stamps = _stamps(folder)
        config = AdapterConfig(read_json_object(folder / CONFIG_FILE))
        stored = read_header(folder / WEIGHTS_FILE)
        shapes = {name: tensor.shape for name, tensor in stored.items()}
        head = match_classifier(shapes, config, model.classifier_shapes)
        shapes = {name: shape for name, shape in shapes.items() if name not in head.values()}
        targets = model.adapter_targets
        modules = match_modules(shapes, config, targets, args.max_lora_rank, interleaved=model.interleaves_experts)
        for name in frozen_heads(stored):
            _check_base_head(name, stored[name], args)
        wanted = {name: stored[name] for factors in modules for name in (factors.a, factors.b)}
        wanted |= {name: stored[name] for name in head.values()}
        tensors = _read_tensors(folder / WEIGHTS_FILE, wanted, WEIGHT_DTYPES.get(args.lora_dtype))
        if _stamps(folder) != stamps:
            raise ValidationError("its files changed while they were read; load it again.")
        for factors in modules:
            _check_finite(factors.a, tensors[factors.a], 1.0)
            _check_finite(factors.b, tensors[factors.b], factors.scale)
        for name in head.values():
            _check_finite(name, tensors[name], 1.0)
        digest = _digest(modules, head, tensors)
        if not in_memory:
            tensors = _move_to_file(tensors)
        updates = {name: update for one in modules for name, update in one.updates(tensors[one.a], tensors[one.b])}
        if both := next((module for module in updates if f"{module}.weight" in head), None):
            raise ValidationError(f"it both replaces and adapts {both!r}; merge it instead.")
        if args.lora_target_modules:
            allowed = allowed_targets(targets, args.lora_target_modules)
            if not (updates := {name: update for name, update in updates.items() if name in allowed}):
                raise ValidationError("it changes none of the modules that --lora-target-modules names.")
        has_tower = changes_tower(stored) and not args.lora_target_modules
        return Adapter(request.name, digest, updates, has_tower, head={key: tensors[head[key]] for key in head})


@contextmanager
def _refusing(request: LoRARequest) -> Iterator[None]:
    try:
        yield
    except (StartupError, ValidationError, OSError, MemoryError) as error:
        reason = "there is no memory left for it." if isinstance(error, MemoryError) else error
        raise ValidationError(f"The adapter {request.name!r} is refused: {reason}") from error


def _fetch(request: LoRARequest, args: EngineArgs) -> Path:
    if Path(request.path).is_file():
        raise ValidationError(f"{request.path} is a file; pass the folder that holds {CONFIG_FILE}.")
    source = ModelSource(request.path, None, args.download_dir, args.hf_token)
    folder = source.folder_with((CONFIG_FILE, WEIGHTS_FILE))
    if not (folder / CONFIG_FILE).is_file():
        raise ValidationError(f"{request.path} has no {CONFIG_FILE}; pass a folder that PEFT saved an adapter in.")
    if not (folder / WEIGHTS_FILE).is_file():
        raise ValidationError(f"{request.path} has no {WEIGHTS_FILE}, the only format that Octavo reads.")
    return folder


def _check_base_head(name: str, copy: StoredTensor, args: EngineArgs) -> None:
    """PEFT loads the copy in place of the model's head. Only a head in plain floats can be compared with it."""
    source = open_model(args)
    if args.load_format == "dummy" or not isinstance(source, ModelSource):
        return
    headers = map(read_header, source.present_weight_files())
    head = stored_head({text_name(key): tensor for header in headers for key, tensor in header.items()})
    if head and head.dtype.name in WEIGHT_DTYPES and not are_equal(head, copy, allow_rounding=True):
        raise ValidationError(f"{name!r} replaces the model's head with other values; merge the adapter instead.")


def _stamps(folder: Path) -> list[tuple[int, int, int]]:
    statuses = ((folder / name).stat() for name in (CONFIG_FILE, WEIGHTS_FILE))
    return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]


def _read_tensors(path: Path, stored: Mapping[str, StoredTensor], dtype: np.dtype[Any] | None) -> dict[str, HostTensor]:
    tensors = {}
    with path.open("rb") as file, np.errstate(all="ignore"):
        for name, entry in stored.items():
            if entry.dtype.name not in WEIGHT_DTYPES:
                raise ValidationError(f"{name!r} is {entry.dtype.name}, and not bfloat16, float16 or float32.")
            file.seek(entry.offset)
            if len(data := file.read(entry.num_bytes)) < entry.num_bytes:
                raise ValidationError("its files changed while they were read; load it again.")
            tensor = np.frombuffer(data, entry.dtype).reshape(entry.shape)
            tensors[name] = tensor if dtype is None else tensor.astype(dtype, copy=False)
    return tensors


def _check_finite(name: str, tensor: HostTensor, scale: float) -> None:
    with np.errstate(all="ignore"):
        if not np.isfinite(tensor.astype(np.float32, copy=False) * np.float32(scale)).all():
            raise ValidationError(f"{name!r} holds NaN, or values too large for its type.")


def _digest(modules: Iterable[Factors], head: Mapping[str, str], tensors: Mapping[str, HostTensor]) -> str:
    """Of all that decides the adapter's effect. Each description fixes the length of the bytes that follow it."""
    content = sha256()
    for factors in modules:
        pair = tensors[factors.a], tensors[factors.b]
        content.update(repr((factors, [(tensor.dtype.name, tensor.shape) for tensor in pair])).encode())
        for tensor in pair:
            content.update(tensor.view(np.uint8).data)
    for replaced, name in head.items():
        tensor = tensors[name]
        content.update(repr((replaced, tensor.dtype.name, tensor.shape)).encode())
        content.update(tensor.view(np.uint8).data)
    return content.hexdigest()


def _move_to_file(tensors: Mapping[str, HostTensor]) -> dict[str, HostTensor]:
    offsets = []
    with tempfile.TemporaryFile(prefix="octavo-adapter-") as file:
        for tensor in tensors.values():
            offsets.append(file.seek(-file.tell() % _ALIGNMENT, 1))
            file.write(tensor.view(np.uint8).data)
        file.flush()
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return {
        name: np.frombuffer(pages, tensor.dtype, tensor.size, offset).reshape(tensor.shape)
        for (name, tensor), offset in zip(tensors.items(), offsets, strict=True)
    }
