"""What a result was made with, so that a resumed run cannot mix the answers of two models that have one name."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from octavo.cli.batch_input import BatchLine
from octavo.core.engine_args import EngineArgs
from octavo.core.lora_request import LoRARequest

if TYPE_CHECKING:
    from octavo.checkpoint.locate import Source

_SENTENCE_FILES = (
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "[0-9]*_*/config.json",
)
_CONFIG_FILES = ("config.json", "generation_config.json", *_SENTENCE_FILES)
_TOKENIZER_FILES = ("tokenizer*.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATE_FILES = ("chat_template.*", "additional_chat_templates/*.jinja")
_PIECE_BYTES = 256 << 20
_READ_BYTES = 1 << 20


class Origin:
    """Files count by their content, so a copy of the model resumes too. Nothing is read until a mark is asked for."""

    def __init__(self, args: EngineArgs, chat_template: str | None, loras: Sequence[LoRARequest]) -> None:
        self._args = args
        self._template = chat_template
        self._loras = loras

    def marks(self, line: BatchLine) -> dict[str, str]:
        """Short digests, in the order that results' ids have them. Only the adapter that the line asks for counts."""
        name = (line.body or {}).get("model")
        return self._shared | {"adapter": self._adapters.get(str(name), "0")}

    def read(self) -> None:
        """Call it before the model loads, so that the marks are those of the files that it is loaded from."""
        _ = self._shared, self._adapters

    @cached_property
    def _shared(self) -> dict[str, str]:
        from octavo.checkpoint.locate import config_metadata, open_model, tokenizer_metadata
        from octavo.text.chat_template import load_chat_template

        args = self._args
        template = self._template
        source = open_model(args)
        config = config_metadata(args, source)
        tokenizer = None if args.skip_tokenizer_init else tokenizer_metadata(args, source)

        def files(metadata: object, patterns: Sequence[str]) -> object:
            """A GGUF file holds them all, so it counts whole, unless it does already as the weights."""
            if isinstance(metadata, Path):
                return _checksums(path for pattern in patterns for path in sorted(metadata.glob(pattern)))
            if metadata is None or metadata is source.metadata:
                return None
            return _checksums([path]) if (path := Path(str(metadata))).is_file() else str(path)

        return {
            "model": _mark(None if args.load_format == "dummy" else _weights(source), files(config, _CONFIG_FILES)),
            "tokenizer": _mark(files(tokenizer, _TOKENIZER_FILES)),
            "chat template": _mark(
                files(tokenizer, _TEMPLATE_FILES) if template is None else load_chat_template(template)
            ),
        }

    @cached_property
    def _adapters(self) -> dict[str, str]:
        from octavo.checkpoint.adapter_file import adapter_files

        return {lora.name: _mark(_checksums(adapter_files(lora, self._args))) for lora in self._loras}


def _weights(source: "Source") -> object:
    """A commit on the hub never changes, so its name will do, and nothing has to be downloaded."""
    from octavo.checkpoint.gguf.source import GgufSource
    from octavo.checkpoint.source import SINGLE_FILE, TORCH_FILE

    if isinstance(source, GgufSource):
        paths = sorted({tensor.file.path for tensor in source.metadata.tensors.values()})
        return _checksums(paths) if source.is_folder else (source.commit, [path.name for path in paths])
    if not source.is_folder:
        return source.metadata.name
    paths = [source.metadata / TORCH_FILE] if source.has_only_torch_file() else source.named_weight_files()
    paths += sorted(path for name in (SINGLE_FILE, TORCH_FILE) for path in source.metadata.glob(f"[0-9]*_*/{name}"))
    return _checksums(path for path in paths if path.is_file())


def _checksums(paths: Iterable[Path]) -> list[int]:
    """Of every byte, since a tuned model may differ in one tensor. CRC-32 is enough for changes that hide nothing."""

    def checksum(piece: tuple[Path, int]) -> int:
        value = 0
        with piece[0].open("rb") as file:
            file.seek(piece[1])
            for _ in range(_PIECE_BYTES // _READ_BYTES):
                value = zlib.crc32(file.read(_READ_BYTES), value)
        return value

    pieces = [(path, start) for path in paths for start in range(0, path.stat().st_size, _PIECE_BYTES)]
    with ThreadPoolExecutor() as pool:
        return list(pool.map(checksum, pieces))


def _mark(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:8]
