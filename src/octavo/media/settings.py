"""The flags and variables that govern pictures, checked before any weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from octavo.core import environment
from octavo.core.checks import check_integer, check_list, check_number, check_text, wrong
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import SettingError, ValidationError
from octavo.media.addresses import canonical_host

Colour = tuple[int, int, int]

WHITE: Colour = (255, 255, 255)
DEFAULT_MAX_PICTURES = 999
_MODALITIES = ("image", "video", "audio")
"""vLLM's. Settings for the last two pass, as every video and sound is refused."""


@dataclass(frozen=True)
class FetchRules:
    hosts: frozenset[str]
    """If there are any, they are the only hosts, and may have any address. If not, any public address will do."""
    timeout_seconds: float
    max_bytes: int
    follows_redirects: bool


@dataclass(frozen=True)
class MediaSettings:
    fetching: FetchRules
    local_folder: Path | None
    max_pixels: int
    max_pictures: int
    cache_bytes: int
    background: Colour
    processor_kwargs: Mapping[str, Any]

    @classmethod
    def read(cls, args: EngineArgs) -> "MediaSettings":
        fetching = FetchRules(
            frozenset(),
            environment.number("VLLM_IMAGE_FETCH_TIMEOUT"),
            environment.count("VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB") << 20,
            environment.is_on("VLLM_MEDIA_URL_ALLOW_REDIRECTS", default=True),
        )
        try:
            return cls(
                replace(fetching, hosts=_hosts(args.allowed_media_domains)),
                _folder(args.allowed_local_media_path),
                environment.count("VLLM_MAX_IMAGE_PIXELS"),
                _max_pictures(args.limit_mm_per_prompt),
                int(check_number("--mm-processor-cache-gb", args.mm_processor_cache_gb, 0, 1 << 20) * (1 << 30)),
                read_background("--media-io-kwargs", args.media_io_kwargs, WHITE),
                check_object("--mm-processor-kwargs", args.mm_processor_kwargs),
            )
        except ValidationError as error:
            raise SettingError(str(error)) from None


def check_object(param: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise wrong(param, "an object", value)
    return value


def read_background(param: str, media_io_kwargs: Any, default: Colour) -> Colour:
    """What shows through a transparent picture."""
    options = check_object(param, _by_modality(param, media_io_kwargs).get("image") or {})
    if unknown := options.keys() - {"rgba_background_color"}:
        raise wrong(param, "an object whose image has only rgba_background_color", unknown.pop())
    colour = options.get("rgba_background_color", default)
    if not (isinstance(colour, list | tuple) and len(colour) == 3):
        raise wrong(param, "an object whose rgba_background_color has red, green and blue", colour)
    red, green, blue = (check_integer(param, value, 0, 255) for value in colour)
    return red, green, blue


def _by_modality(param: str, value: Any) -> Mapping[str, Any]:
    if unknown := [key for key in check_object(param, value) if key not in _MODALITIES]:
        raise wrong(param, f"an object with the keys {', '.join(_MODALITIES)}", unknown[0])
    return check_object(param, value)


def _max_pictures(limits: Any) -> int:
    limit = _by_modality("--limit-mm-per-prompt", limits).get("image", DEFAULT_MAX_PICTURES)
    if isinstance(limit, Mapping):  # Its width and height only size vLLM's profiling run.
        limit = limit.get("count", DEFAULT_MAX_PICTURES)
    return check_integer("--limit-mm-per-prompt.image", limit, 0)


def _hosts(names: Any) -> frozenset[str]:
    flag = "--allowed-media-domains"
    hosts = set()
    for name in check_list(flag, names or (), 1 << 16):
        if (host := canonical_host(check_text(flag, name))) is None:
            raise wrong(flag, "whole names or addresses, with no scheme, port or wildcard", name)
        hosts.add(host)
    return frozenset(hosts)


def _folder(path: str | None) -> Path | None:
    if not path:
        return None
    if not (folder := Path(path).expanduser().resolve()).is_dir():
        raise wrong("--allowed-local-media-path", "a folder", str(path))
    return folder
