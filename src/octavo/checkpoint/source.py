"""Finds a model's files, in a folder or on the Hugging Face hub, and fetches only those that Octavo reads."""

import re
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from octavo.checkpoint.hub import HubRepo
from octavo.checkpoint.json_file import read_json_object
from octavo.core.errors import StartupError

MODELOPT_FILE = "hf_quant_config.json"
QUANTISER_FILES = {
    "quantize_config.json": "AutoGPTQ",
    "quant_config.json": "AutoAWQ",
}
"""Where some tools describe their format, with no word of it in config.json."""
METADATA_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "modules.json",  # This and the next three are sentence-transformers'.
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "[0-9]*_*/config.json",
    MODELOPT_FILE,
    *QUANTISER_FILES,
)
VOCABULARY_FILES = ("tekken.json", "tiktoken.model", "vocab.json", "merges.txt", "vocab.txt")
"""These are read, and so downloaded, only where there is no tokenizer.json."""
INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
TORCH_FILE = "pytorch_model.bin"
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class LocalFolder:
    """A folder, with the interface of `HubRepo`."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def folder(self) -> Path:
        return self._path

    def file_names(self) -> Collection[str]:
        return [path.name for path in self._path.glob("*")]

    def list_files(self, signs: Sequence[str]) -> Collection[str]:
        """With the GGUF files one folder down, where repositories keep a model of several parts."""
        return [*self.file_names(), *(path.relative_to(self._path).as_posix() for path in self._path.glob("*/*.gguf"))]

    def fetch_metadata(self, patterns: Sequence[str]) -> None:
        """Everything is here already."""

    def fetch(self, name: str) -> Path | None:
        path = self._path / name
        return path if path.is_file() else None


class ModelSource:
    """A folder if `name` is one, else a repository on the hub. What is cached is used without any network."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        download_dir: str | None = None,
        token: str | bool | None = None,
        ignore_patterns: str | Sequence[str] | None = None,
    ) -> None:
        self.name = name
        self._ignore_patterns = ignore_patterns
        self.files = locate_files(name, revision, download_dir, token)
        self.is_folder = isinstance(self.files, LocalFolder)

    @property
    def metadata(self) -> Path:
        return self.metadata_folder()

    def metadata_folder(self) -> Path:
        """A folder with whichever config, tokenizer, template and generation files the model has."""
        folder = self.folder_with(METADATA_FILES)
        if not (folder / "tokenizer.json").is_file():
            for name in set(VOCABULARY_FILES).intersection(self.files.file_names() or ()):
                self.files.fetch(name)
        return folder

    def folder_with(self, patterns: Sequence[str]) -> Path:
        """A folder with whichever files match. Use one source for one set of patterns."""
        self.files.fetch_metadata(patterns)
        return self.files.folder()

    def weight_files(self, is_spare: Callable[[str], bool] = lambda name: False) -> list[Path]:
        """The model's safetensors files, downloaded if need be, less the shards that hold only spare tensors."""
        if self._ignores(SINGLE_FILE) or not (self.metadata_folder() / SINGLE_FILE).is_file():
            self.files.fetch(INDEX_FILE)
        if lack := self.lack_of_weights(is_spare):
            raise StartupError(lack)
        names = self._weight_names(self.metadata_folder(), is_spare)
        return [path for name in names if (path := self.files.fetch(name))]

    def lack_of_weights(self, is_spare: Callable[[str], bool]) -> str | None:
        """Why `weight_files` would fail, as far as that shows without a download."""
        folder = self.metadata_folder()
        listed = self.files.file_names()
        names = self._weight_names(folder, is_spare)
        if needed := next(filter(self._ignores, names or [SINGLE_FILE]), None):
            return (
                f"--ignore-patterns leaves out {needed}, and {self.name} has no other copy of those weights; narrow it."
            )
        if not names:
            return (
                f"{self.name} has no safetensors weights and no GGUF file; convert it with "
                "transformers' save_pretrained, or pass --load-format dummy for random weights."
            )
        for name in names:
            if not (folder / name).is_file() and (self.is_folder or (listed is not None and name not in listed)):
                return f"{self.name} lacks its weight file {name}; download or copy the checkpoint again."
        return None

    def named_weight_files(self, is_spare: Callable[[str], bool] = lambda name: False) -> list[Path]:
        """Where the weights belong, whether or not they are there."""
        folder = self.metadata_folder()
        return [folder / name for name in self._weight_names(folder, is_spare)]

    def present_weight_files(self, is_spare: Callable[[str], bool] = lambda name: False) -> list[Path]:
        """`weight_files()` if they are all on this machine already, else none."""
        paths = self.named_weight_files(is_spare)
        return paths if all(path.is_file() for path in paths) else []

    def has_only_torch_file(self) -> bool:
        """Whether it has `pytorch_model.bin`, and no safetensors beside that."""
        names = {*(path.name for path in self.metadata.iterdir()), *(self.files.file_names() or ())}
        has_safetensors = any(name.endswith(".safetensors") and "/" not in name for name in names)
        return TORCH_FILE in names and not has_safetensors and not self._ignores(TORCH_FILE)

    def _weight_names(self, folder: Path, is_spare: Callable[[str], bool]) -> list[str]:
        # The single file wins, as in transformers: saving over a sharded checkpoint can leave its index behind.
        if (folder / SINGLE_FILE).is_file() and not self._ignores(SINGLE_FILE):
            return [SINGLE_FILE]
        if (folder / INDEX_FILE).is_file():
            return _shard_names(folder / INDEX_FILE, is_spare)
        known = self.files.file_names()
        if known is None or (SINGLE_FILE in known and not self._ignores(SINGLE_FILE)):
            return [SINGLE_FILE]
        return sorted(name for name in known if _is_unindexed_shard(name) and not self._ignores(name))

    def _ignores(self, name: str) -> bool:
        return is_ignored(name, self._ignore_patterns)


def is_ignored(name: str, patterns: str | Sequence[str] | None) -> bool:
    """Whether --ignore-patterns matches a file."""
    return any(fnmatchcase(name, pattern) for pattern in ([patterns] if isinstance(patterns, str) else patterns or ()))


def locate_files(
    name: str, revision: str | None, download_dir: str | None, token: str | bool | None
) -> LocalFolder | HubRepo:
    try:
        path = Path(name).expanduser()
        is_folder = bool(name) and path.is_dir()
        is_file = path.is_file()
    except (OSError, RuntimeError) as error:
        raise StartupError(f"The model {name!r} cannot be opened ({error}); check the path.") from error
    if is_folder:
        return LocalFolder(path)
    if is_file:
        raise StartupError(
            f"{name} is a file; pass the folder that holds config.json and the weights, or a GGUF model."
        )
    if not HUB_NAME.fullmatch(name):
        raise StartupError(f"There is no folder {name!r}; pass a model's folder, or a hub name such as owner/model.")
    return HubRepo(name, revision, download_dir, token)


def _is_unindexed_shard(name: str) -> bool:
    is_other_copy = "/" in name or name.startswith(("consolidated", "adapter_", "."))
    return name.endswith(".safetensors") and not is_other_copy


def _shard_names(index: Path, is_spare: Callable[[str], bool]) -> list[str]:
    weight_map = read_json_object(index).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map and all(isinstance(v, str) for v in weight_map.values())):
        raise StartupError(f"{index} has no valid weight_map; download or copy the checkpoint again.")
    names = sorted({shard for tensor, shard in weight_map.items() if not is_spare(tensor)})
    for name in names:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise StartupError(f"{index} names {name!r}, outside the checkpoint; put the shards beside the index.")
    return names
