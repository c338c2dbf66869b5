"""For the kinds of model that are often published only as `pytorch_model.bin`: drafts, embedders and classifiers."""

from collections.abc import Callable, Sequence
from pathlib import Path

from octavo.checkpoint.source import TORCH_FILE, ModelSource
from octavo.checkpoint.tensors import Checkpoint
from octavo.checkpoint.torch_file import read_torch_file
from octavo.loading.model_spec import ModelSpec


class TorchFileSpec(ModelSpec):
    def lack_of_weights(self) -> str | None:
        source = self._source
        return None if isinstance(source, ModelSource) and source.has_only_torch_file() else super().lack_of_weights()

    def _weight_files(self, is_spare: Callable[[str], bool], *, download: bool) -> list[Path]:
        source = self._source
        if self._is_dummy or not (isinstance(source, ModelSource) and source.has_only_torch_file()):
            return super()._weight_files(is_spare, download=download)
        path = source.files.fetch(TORCH_FILE) if download else source.metadata / TORCH_FILE
        return [path] if path and path.is_file() else []

    def _headers(self, paths: Sequence[Path]) -> Checkpoint:
        if [path.name for path in paths] != [TORCH_FILE]:
            return super()._headers(paths)
        checkpoint, rename = super()._headers([]), self.family.conventions.model_name
        checkpoint.stored = {rename(name): tensor for name, tensor in read_torch_file(paths[0]).items()}
        return checkpoint
