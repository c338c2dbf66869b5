"""A repository on the Hugging Face hub, seen through the hub's cache.

The cache is read directly, so a cached model starts with no request and without importing an HTTP client. Once a
revision is cached it stands for that commit, and missing files come from the same one.
"""

import json
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from octavo.core.errors import StartupError

logger = logging.getLogger(__name__)

COMMIT = re.compile(r"[0-9a-f]{40}")


class HubRepo:
    def __init__(self, name: str, revision: str | None, download_dir: str | None, token: str | None) -> None:
        from huggingface_hub import constants

        self._name = name
        self._revision = revision or "main"
        self._token = token
        self._cache = Path(download_dir or constants.HF_HUB_CACHE).expanduser()
        self._storage = self._cache / f"models--{name.replace('/', '--')}"
        self._commit = self._cached_commit()
        self._has_metadata = False

    def folder(self) -> Path:
        assert self._commit is not None, "fetch_metadata comes first"
        return self._storage / "snapshots" / self._commit

    def file_names(self) -> Collection[str] | None:
        """The commit's files, if the cache holds their list."""
        try:
            return set(json.loads((self._storage / "trees" / f"{self._commit}.json").read_bytes())["files"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def fetch_metadata(self, names: Sequence[str]) -> None:
        """Resolve the revision, and download those of these small files that the repository has."""
        if self._has_metadata:
            return
        if self._commit is None or not all(self._is_settled(name) for name in names):
            from huggingface_hub import snapshot_download

            with self._explained("its config and tokenizer"):
                folder = snapshot_download(
                    self._name,
                    revision=self._commit or self._revision,
                    cache_dir=self._cache,
                    token=self._token,
                    allow_patterns=list(names),
                )
            self._commit = Path(folder).name
        self._has_metadata = True

    def fetch(self, name: str) -> Path | None:
        """Download one file unless it is cached. None means that the repository has no such file."""
        if not self._is_settled(name):
            from huggingface_hub import hf_hub_download

            logger.info("Downloading %s of %s", name, self._name)
            with self._explained(name):
                hf_hub_download(self._name, name, revision=self._commit, cache_dir=self._cache, token=self._token)
        path = self.folder() / name
        return path if path.is_file() else None

    def _cached_commit(self) -> str | None:
        if COMMIT.fullmatch(self._revision):
            return self._revision
        try:
            commit = (self._storage / "refs" / self._revision).read_text().strip()
        except (OSError, ValueError):
            return None
        return commit if COMMIT.fullmatch(commit) else None

    def _is_settled(self, name: str) -> bool:
        """Whether the file is either cached or known not to exist."""
        if (self.folder() / name).is_file() or (self._storage / ".no_exist" / self.folder().name / name).is_file():
            return True
        known = self.file_names()
        return known is not None and name not in known

    @contextmanager
    def _explained(self, wanted: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.LocalEntryNotFoundError as error:
            raise StartupError(self._unreachable(wanted, error.__cause__)) from error
        except errors.EntryNotFoundError:
            return  # The caller finds no file, and knows whether that matters.
        except Exception as error:  # The hub's client lets through the errors of whichever transport it uses.
            raise StartupError(self._failure(wanted, error)) from error

    def _unreachable(self, wanted: str, cause: BaseException | None) -> str:
        from huggingface_hub import constants

        lack = f"{self._name} is not a folder, the cache lacks {wanted}"
        if constants.HF_HUB_OFFLINE:
            return f"{lack}, and HF_HUB_OFFLINE forbids a download; unset it, or pass a folder that holds the model."
        return f"{lack}, and the hub did not deliver ({_reason(cause)}); check the name, the network and HF_TOKEN."

    def _failure(self, wanted: str, error: Exception) -> str:
        from huggingface_hub import errors

        name = self._name
        if isinstance(error, errors.GatedRepoError):
            return f"{name} is gated; accept its terms on the hub, then set HF_TOKEN or pass --hf-token."
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return (
                f"{name} is neither a folder nor a model on the hub; check the name, or set HF_TOKEN if it is private."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            if self._commit not in (None, self._revision):
                return f"The hub no longer has the cached commit of {name}; delete {self._storage} and start again."
            return f"{name} has no revision {self._revision!r}; pass one of its branches, tags or commits."
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            return f"{name} cannot be saved in {self._cache} ({error.strerror}); fix that or pass --download-dir."
        return f"Downloading {wanted} for {name} failed ({_reason(error)}); check the network and start again."


def _reason(error: BaseException | None) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP status {response.status_code}"
    return str(error or "").strip().partition("\n")[0].rstrip(".") or "no answer"
