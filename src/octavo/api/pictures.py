"""A prompt's pictures: reading them, and giving each the run of tokens that its tiles stand behind."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from octavo.core.checks import check_text, wrong
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import EngineInfo
from octavo.core.errors import PromptTooLongError, SettingError, StartupError, ValidationError
from octavo.core.pictures import TileSpan
from octavo.media.decoders import MAX_DECODERS
from octavo.media.errors import PictureError
from octavo.media.processor_file import read_processor_file
from octavo.media.processors import PROCESSORS
from octavo.media.processors.base import Picture, Processor
from octavo.media.reader import PictureReader, Recipe
from octavo.media.settings import MediaSettings, check_object, read_background
from octavo.media.sources import is_remote
from octavo.text.control_tokens import replace_token, token_offsets
from octavo.text.picture_marks import Attachment, PictureMarks, refusal
from octavo.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

PICTURE_KEYS = ("multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs")
"""Of a prompt. The ids are only a client's shortcut for hashing, and Octavo always hashes the content."""
MAX_DOWNLOADS = 16
_TIMEOUTS_PER_PROMPT = 12
# Apart, so that a slow site holds up no picture that came with its request.
_LOCAL = ThreadPoolExecutor(MAX_DECODERS, "octavo-pictures")
_REMOTE = ThreadPoolExecutor(MAX_DOWNLOADS, "octavo-downloads")


@dataclass(frozen=True)
class PictureOptions:
    """What one request asks of its pictures. The keywords are unchecked."""

    param: str
    """The field that an error blames."""
    cache_salt: str | None = None
    processor_kwargs: Any = None
    io_kwargs: Any = None
    only_counts: bool = False
    """Whether only their tokens are wanted. The pixels are then dropped, and the context is no limit."""


class PictureIntake:
    """Any thread may use it."""

    def __init__(self, args: EngineArgs, info: EngineInfo, tokenizer: Tokenizer | None) -> None:
        self._settings = MediaSettings.read(args)
        self._reader = PictureReader(self._settings)
        self._tokenizer = tokenizer
        self._max_model_len = info.max_model_len
        self._stored: Mapping[str, Any] = {}
        self._processor: Processor | None = None
        self.why_not = self._choose_processor(args, info)
        """None if the model takes pictures. It ends the sentence "This model takes no pictures, as ..."."""
        if self.why_not and args.mm_processor_kwargs:
            logger.warning("--mm-processor-kwargs has no effect: this model takes no pictures, as %s.", self.why_not)

    def new_marks(self) -> PictureMarks:
        """For one chat."""
        if self._processor is None:
            return PictureMarks("", "", self.why_not)
        return PictureMarks(self._processor.placeholder, self._processor.mention)

    def close(self) -> None:
        self._reader.decoders.close()

    def forget(self) -> None:
        self._reader.cache.clear()

    def read(self, attachments: Sequence[Attachment], options: PictureOptions) -> list[Picture]:
        """This blocks while they are fetched and decoded."""
        return list(self._each(attachments, options)) if attachments else []

    async def read_async(
        self, attachments: Sequence[Attachment], options: PictureOptions
    ) -> AsyncGenerator[Picture, None]:
        """One at a time, so that requests take turns, and cancelling stops the rest."""
        pictures, loop = self._each(attachments, options), asyncio.get_running_loop()
        for one in attachments:
            yield await loop.run_in_executor(_REMOTE if is_remote(one.source) else _LOCAL, next, pictures)

    def tokenise(
        self, prompt: str | list[int], pictures: Sequence[Picture], param: str, *, add_special_tokens: bool
    ) -> tuple[list[int], tuple[TileSpan, ...]]:
        """The tokens and the spans for a prompt that has a placeholder for each picture.

        Token ids may also have all the pictures' tokens already, as a processor or an earlier output gave them.
        """
        processor = self._processor
        assert processor is not None, "the pictures have been read"
        vision = processor.vision
        tiles = [tile for picture in pictures for tile in picture.tiles]
        is_whole = not isinstance(prompt, str) and prompt.count(vision.image_token_id) == sum(
            picture.num_tokens for picture in pictures
        )
        if isinstance(prompt, str):
            # As text, since the markers may end in line feeds, which join those beside them in one token.
            offsets = token_offsets(prompt, processor.placeholder)
            _check_count(processor.placeholder, len(offsets), len(pictures), param)
            text = replace_token(prompt, processor.placeholder, offsets, [picture.text for picture in pictures])
            given = self._require_tokenizer(param).encode(text, add_special_tokens)
        else:
            given = prompt if is_whole else self._with_markers(prompt, pictures, processor.placeholder, param)
        if not is_whole:
            _check_count(processor.image_token, given.count(vision.image_token_id), len(tiles), param)

        token_ids: list[int] = []
        spans, done = [], 0
        for tile in tiles:
            place = given.index(vision.image_token_id, done)
            token_ids += given[done:place]
            spans.append(span := vision.span(len(token_ids), tile))
            token_ids += [vision.image_token_id] * span.num_tokens
            done = place + (span.num_tokens if is_whole else 1)
        token_ids += given[done:]
        if is_whole and token_ids != given:
            raise ValidationError("The prompt's runs of image tokens are not as long as its pictures need.", param)
        return token_ids, tuple(spans)

    def _with_markers(
        self, token_ids: list[int], pictures: Sequence[Picture], placeholder: str, param: str
    ) -> list[int]:
        """What the text of these ids would give with each picture's text in place of its placeholder."""
        tokenizer = self._require_tokenizer(param)
        placeholder_id = tokenizer.convert_tokens_to_ids(placeholder)
        _check_count(placeholder, token_ids.count(placeholder_id), len(pictures), param)

        def line_feeds(ids: list[int]) -> str:
            return text if ids and not (text := tokenizer.token_text(ids[0])).strip("\n") else ""

        result: list[int] = []
        done = 0
        for picture in pictures:
            place = token_ids.index(placeholder_id, done)
            result += token_ids[done:place]
            before = line_feeds(result[-1:]) if picture.text.startswith("\n") else ""
            after = line_feeds(token_ids[place + 1 : place + 2]) if picture.text.endswith("\n") else ""
            result[len(result) - bool(before) :] = tokenizer.encode(before + picture.text + after, False)
            done = place + 1 + bool(after)
        return result + token_ids[done:]

    def _each(self, attachments: Sequence[Attachment], options: PictureOptions) -> Iterator[Picture]:
        param = options.param
        if self._processor is None:
            raise refusal(f"{attachments[0].where} is a picture", self.why_not, param)
        if len(attachments) > (limit := self._settings.max_pictures):
            message = f"The prompt has {len(attachments)} pictures, and may have {limit} (--limit-mm-per-prompt)."
            raise ValidationError(message, param)
        recipe = self._recipe(self._processor, options)
        num_tokens, seconds_left = 0, _TIMEOUTS_PER_PROMPT * self._settings.fetching.timeout_seconds
        for source, where in attachments:
            if seconds_left <= 0:
                message = f"The prompt's URLs took over {_TIMEOUTS_PER_PROMPT} times VLLM_IMAGE_FETCH_TIMEOUT in all."
                raise ValidationError(message, param)
            start = time.monotonic()
            try:
                picture = self._reader.read(source, recipe)
            except PictureError as error:
                raise ValidationError(f"The picture in {where} {error}.", param) from None
            seconds_left -= time.monotonic() - start if is_remote(source) else 0
            num_tokens += picture.num_tokens
            if options.only_counts:
                picture = replace(picture, tiles=tuple(replace(tile, pixels=b"") for tile in picture.tiles))
            elif num_tokens >= self._max_model_len:  # This bounds a request's pixels.
                raise PromptTooLongError(num_tokens, self._max_model_len, is_exact=False)
            yield picture

    def _recipe(self, processor: Processor, options: PictureOptions) -> Recipe:
        if options.processor_kwargs:
            keywords = self._settings.processor_kwargs, check_object("mm_processor_kwargs", options.processor_kwargs)
            try:
                processor = processor.read(processor.vision, processor.image_token, self._stored, *keywords)
            except ValidationError as error:
                raise ValidationError(f"In mm_processor_kwargs, {error}", "mm_processor_kwargs") from None
        background = read_background("media_io_kwargs", options.io_kwargs or {}, self._settings.background)
        return Recipe(processor, background, options.cache_salt)

    def _choose_processor(self, args: EngineArgs, info: EngineInfo) -> str | None:
        """Returns the reason if there is none. A checkpoint whose files are at fault still serves text."""
        if (vision := info.model.vision) is None:
            return info.model.why_no_vision
        if self._settings.max_pictures == 0:
            return "--limit-mm-per-prompt allows none"
        read = PROCESSORS[vision.kind].read
        token = self._tokenizer.convert_ids_to_tokens(vision.image_token_id) if self._tokenizer else None
        token = token or f"token {vision.image_token_id}"
        try:
            self._stored = read_processor_file(args)
            read(vision, token, self._stored)
        except (StartupError, ValidationError) as error:
            logger.warning("This model will take no pictures, as its processor's settings are at fault: %s", error)
            return "its preprocessor_config.json is missing or unsupported; the log of its start has the cause"
        try:
            self._processor = read(vision, token, self._stored, self._settings.processor_kwargs)
        except ValidationError as error:
            raise SettingError(f"In --mm-processor-kwargs, {error}") from None
        return None

    def _require_tokenizer(self, param: str) -> Tokenizer:
        if self._tokenizer is None:
            message = "Under --skip-tokenizer-init, a prompt must hold all of its pictures' tokens already."
            raise ValidationError(message, param)
        return self._tokenizer


def pictures_of(prompt: Any) -> tuple[list[Attachment], PictureOptions]:
    """Those of a prompt in any of its forms."""
    fields = prompt if isinstance(prompt, Mapping) else {}
    if (data := fields.get("multi_modal_data")) is None:
        return [], PictureOptions("multi_modal_data")
    given = {kind: value for kind, value in check_object("multi_modal_data", data).items() if value is not None}
    images = given.pop("image", [])
    if others := [kind for kind, value in given.items() if not (isinstance(value, list) and not value)]:
        raise wrong("multi_modal_data", "an object whose only key is image", others[0])
    where = 'multi_modal_data["image"]'
    is_many = isinstance(images, list | tuple)
    attachments = (
        [Attachment(one, f"{where}[{n}]") for n, one in enumerate(images)] if is_many else [Attachment(images, where)]
    )
    salt = fields.get("cache_salt")
    salt = None if salt is None else check_text("cache_salt", salt)
    return attachments, PictureOptions("multi_modal_data", salt, fields.get("mm_processor_kwargs"))


def _check_count(token: str, count: int, expected: int, param: str) -> None:
    if count != expected:
        raise ValidationError(
            f"The prompt has {token} {count} times, and its pictures need it {expected} times.", param
        )
