"""A checkpoint's tokenizer.json as it stands, or its other vocabulary, with its special tokens and chat templates."""

import operator
import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, get_args

import tokenizers

from octavo.checkpoint.locate import Metadata
from octavo.core.checks import check_unicode, wrong
from octavo.core.errors import ValidationError
from octavo.text.chat_template import ChatTemplate, ChatTemplates, check_chat
from octavo.text.control_tokens import ChatPrompt, ControlTokens, window
from octavo.text.deepseek_chat import DeepSeekChat
from octavo.text.deepseek_formats import FORMATS
from octavo.text.detokenizer import Detokenizer, TokenBytes
from octavo.text.framing import Frame
from octavo.text.gguf_tokenizer import read_gguf_tokenizer
from octavo.text.harmony_chat import HarmonyChat, is_harmony
from octavo.text.messages import ContentFormat
from octavo.text.parsing.channels import ANALYSIS
from octavo.text.parsing.choice import Parsers, choose_parsers, taught_parsers
from octavo.text.parsing.reasoning import REASONING_FORMATS
from octavo.text.parsing.tool_formats import TOOL_FORMATS, ToolFormat
from octavo.text.picture_marks import PictureMarks
from octavo.text.piecewise import PIECE_CHARACTERS, SHORT_CHARACTERS, PieceEncoder
from octavo.text.tokenizer_files import read_tokenizer_folder
from octavo.text.word_cache import WordCache, splits_at_spaces

_PIECE_TOKENS = 1 << 12
# Texts up to this length are always encoded to their ends, in about a tenth of a second.
_WINDOW_CHARACTERS = 1 << 18
# A text of more windows than this is never encoded whole for want of a safe cut.
_MAX_UNCUT_WINDOWS = 4
# Tokens this near to any other cut are dropped, as they may differ from those of the whole text.
_CUT_MARGIN_TOKENS = 1024
# Harmony's tags also part one speaker from the next, so no answer may hold them.
_ANSWER_MARKUP = "\n".join(
    [text for one in TOOL_FORMATS.values() if not one.has_channels for text in one.markup()]
    + [text for one in REASONING_FORMATS.values() if one.start != ANALYSIS for text in (one.start, one.end)]
)


class Tokenizer:
    """Any thread may use it. Methods that share a name with transformers' take the same arguments."""

    def __init__(self, metadata: Metadata, mode: str = "hf") -> None:
        """`mode` is a value of `--tokenizer-mode` or a `model_type`. One with a built-in chat format selects it."""
        parts = read_tokenizer_folder(metadata) if isinstance(metadata, Path) else read_gguf_tokenizer(metadata)
        self._backend, self.special_tokens_map, templates, implied = parts
        self.pieces = TokenBytes(self._backend)
        self._encoder = PieceEncoder(self._backend)
        self._built_in = DeepSeekChat(mode) if mode in FORMATS else implied
        self._templates = ChatTemplates(templates, self.special_tokens_map, self._built_in)

        ids = {name: self._backend.token_to_id(token) for name, token in self.special_tokens_map.items()}
        self.bos_token, self.bos_token_id = self.special_tokens_map.get("bos_token"), ids.get("bos_token")
        self.eos_token, self.eos_token_id = self.special_tokens_map.get("eos_token"), ids.get("eos_token")
        self.pad_token, self.pad_token_id = self.special_tokens_map.get("pad_token"), ids.get("pad_token")
        added = self._backend.get_added_tokens_decoder()
        self._added_ids: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        marked = [token_id for token_id, token in added.items() if token.special]
        self._special_ids = frozenset(token_id for token_id in (*marked, *ids.values()) if token_id is not None)

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    @property
    def all_special_ids(self) -> list[int]:
        return sorted(self._special_ids)

    @property
    def end_token_ids(self) -> list[int]:
        """The EOS token, and those with which the model's chat format ends an answer or hands over to a tool."""
        tool_format = self.choose_parsers(None, None, None).tool_format
        ends = (self.eos_token_id, *map(self._added_ids.get, tool_format.end_tokens if tool_format else ()))
        return [token_id for token_id in ends if token_id is not None]

    @property
    def chat_template(self) -> str | None:
        """The model's default template."""
        return self._templates.named.get("default")

    def added_tokens_in(self, text: str) -> dict[str, int]:
        """The ids of the added tokens, special or not, that the text spells. White space is no marker."""
        return {token: token_id for token, token_id in self._added_ids.items() if token in text and token.strip()}

    def choose_parsers(self, tools: str | None, reasoning: str | None, chat_template: str | None) -> Parsers:
        """Those that are named, or else those that suit the chats which `render_chat` writes with this template."""
        if chat_template is None and self._built_in:
            return choose_parsers(tools, reasoning, self._built_in.parsers)
        source = "\n".join(self._templates.named.values()) if chat_template is None else chat_template
        return choose_parsers(tools, reasoning, taught_parsers(source, self._added_ids))

    def to_json(self) -> str:
        """The text of tokenizer.json."""
        return str(self._backend.to_str())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        first, *others = self._encoder.encode(*self._reader_for(text), add_special_tokens)
        for token_ids in others:
            first += token_ids
        return first

    def encode_compactly(self, text: str, add_special_tokens: bool) -> "array[int]":
        """The same ids in 4 bytes each, where a list takes up to 40."""
        compact = array("I")
        for token_ids in self._encoder.encode(*self._reader_for(text), add_special_tokens):
            compact.fromlist(token_ids)
        return compact

    def encode_enough(
        self, text: str, count: int, *, from_end: bool, add_special_tokens: bool
    ) -> tuple[list[int], bool]:
        """Encode all of `text`, or enough at one end to give over `count` tokens; also say whether it was all.

        Time and memory thus follow `count`, however enormous the text. The ids are those of the whole, unless three
        windows in a row have no safe cut. The text is then cut anyway, far from the tokens that are kept.
        """

        def end_of(size: int) -> str:
            return window(text, len(text) - size, len(text)) if from_end else window(text, 0, size)

        size = least = max(_WINDOW_CHARACTERS, 6 * count)
        while size < len(text):
            token_ids = self._encoder.encode_end(*self._reader_for(end_of(size)), add_special_tokens, from_end)
            if len(token_ids) <= count and size >= _MAX_UNCUT_WINDOWS * least:
                token_ids = self.encode(end_of(size // _MAX_UNCUT_WINDOWS), add_special_tokens)
                token_ids = token_ids[_CUT_MARGIN_TOKENS:] if from_end else token_ids[:-_CUT_MARGIN_TOKENS]
            if len(token_ids) > count:
                return token_ids, False
            size *= 2
        return self.encode(text, add_special_tokens), True

    def encode_each_enough(self, texts: Sequence[str], count: int, *, from_end: bool) -> list[tuple[list[int], bool]]:
        """`encode_enough` for checked texts, without special tokens, by the quickest way that gives the same ids."""
        longest = max([sys.maxsize if isinstance(text, ChatPrompt) else len(text) for text in texts])
        if longest <= SHORT_CHARACTERS and (words := self._word_cache):
            return [(words.encode(text), True) for text in texts]
        if longest <= PIECE_CHARACTERS and len(texts) > 1:
            return [(one.ids, True) for one in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [self.encode_enough(text, count, from_end=from_end, add_special_tokens=False) for text in texts]

    def frame(self) -> Frame:
        return Frame.of(self._backend)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        """Ids that the tokenizer lacks give no text."""
        detokenizer = self.detokenizer(skip_special_tokens=skip_special_tokens)
        ids = token_ids if isinstance(token_ids, Iterable) else [token_ids]
        return "".join(map(detokenizer.add, map(operator.index, ids))) + detokenizer.finish()

    def decode_in_pieces(self, token_ids: Sequence[int]) -> Iterator[str]:
        """The text of `decode`, which for a million long tokens is too much to hold."""
        detokenizer = self.detokenizer(skip_special_tokens=False)
        for start in range(0, len(token_ids), _PIECE_TOKENS):
            yield "".join(map(detokenizer.add, token_ids[start : start + _PIECE_TOKENS]))
        yield detokenizer.finish()

    def detokenizer(
        self,
        prompt_token_ids: Sequence[int] = (),
        *,
        skip_special_tokens: bool = True,
        spaces_between_special_tokens: bool = True,
        kept_token_ids: Sequence[int] = (),
    ) -> Detokenizer:
        """A decoder for the tokens that follow a prompt."""
        skipped = self._special_ids if skip_special_tokens else frozenset()
        if kept_token_ids:
            skipped = skipped.difference(kept_token_ids)
        return Detokenizer(
            self.pieces,
            skipped_ids=skipped,
            unspaced_ids=frozenset() if spaces_between_special_tokens else self._special_ids,
            at_start=not any(self.pieces[token_id] for token_id in prompt_token_ids if token_id not in skipped),
        )

    def token_bytes(self, token_id: int) -> bytes:
        """Exactly what the token adds to a text, a leading space included. It may be part of a character."""
        return self.pieces[token_id]

    def token_text(self, token_id: int) -> str:
        """`token_bytes` as text, with U+FFFD for a part of a character."""
        return self.pieces[token_id].decode(errors="replace")

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        """The vocabulary's spelling of one id or of several; None for an unknown one."""
        return list(map(self.pieces.spelling, ids)) if isinstance(ids, Iterable) else self.pieces.spelling(ids)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """The id of one token or of several; None for an unknown one."""
        to_id = self._backend.token_to_id
        return to_id(tokens) if isinstance(tokens, str) else list(map(to_id, tokens))

    def render_chat(
        self,
        messages: Iterable[Any],
        *,
        chat_template: str | None = None,
        content_format: ContentFormat = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        documents: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tool_format: ToolFormat | None = None,
        fits: bool = True,
        pictures: PictureMarks | None = None,
    ) -> ChatPrompt:
        """The prompt for messages in OpenAI's form, to be encoded without special tokens. Raises `ValidationError`.

        `chat_template` is Jinja source or the name of one of the model's templates. It is never read as a path:
        `load_chat_template` does that for values that come from the operator. With `fits`, what the template would
        drop is put where it prints it, with tools and calls in `tool_format`, or else in the template's own.
        With `pictures`, the messages may hold its marks and parts that are pictures, and each gets one placeholder.
        """
        renderer = self._templates.choose(chat_template, has_tools=bool(tools))
        if fits and isinstance(renderer, ChatTemplate) and is_harmony(renderer):
            renderer = HarmonyChat(renderer)
        if content_format not in get_args(ContentFormat):
            raise wrong("chat_template_content_format", "auto, string or openai", content_format)
        variables = {"tools": tools or None, "documents": documents, **(chat_template_kwargs or {})}
        for name, given in (("tools", tools), ("documents", documents)):
            if given and variables[name] != given:
                raise ValidationError(f"chat_template_kwargs cannot replace the {name}.", "chat_template_kwargs")
        tool_format = tool_format or renderer.tool_format
        own_markup = () if tool_format.has_channels else tool_format.markup()
        try:
            messages = pictures.take_from(messages) if pictures else messages
            chat = check_chat(messages, add_generation_prompt, continue_final_message, variables, tool_format)
            write = renderer.writer(chat, content_format, continues=continue_final_message, fits=fits)
            render = partial(self._control_tokens.render, call_markup="\n".join((_ANSWER_MARKUP, *own_markup)))
            if pictures and pictures.attachments:
                prompt = render(lambda one: pictures.as_text(write(one)), replace(chat, pictures=pictures))
                prompt.attachments = pictures.in_order_of(write(chat))
            else:
                prompt = render(write, chat)
        except RecursionError:
            raise ValidationError("The messages or the template's arguments nest too deeply.", "messages") from None
        check_unicode("messages", prompt)
        return prompt

    def apply_chat_template(
        self,
        conversation: Iterable[Any],
        tools: Sequence[Any] | None = None,
        documents: Sequence[Any] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **chat_template_kwargs: Any,
    ) -> str | list[int]:
        """For scripts, under transformers' name and defaults. As there, the template prints only what it likes."""
        text = self.render_chat(
            conversation,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            documents=documents,
            chat_template_kwargs=chat_template_kwargs,
            fits=False,
        )
        return self.encode(text, add_special_tokens=False) if tokenize else text

    def _reader_for(self, text: str) -> tuple[tokenizers.Tokenizer, str]:
        if not isinstance(text, str):
            raise wrong("prompt", "a string", text)
        check_unicode("prompt", text)
        return self._control_tokens.encoder_for(text) if isinstance(text, ChatPrompt) else (self._backend, text)

    @cached_property
    def _word_cache(self) -> WordCache | None:
        return WordCache(self._backend) if splits_at_spaces(self._backend) else None

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self._backend, self._special_ids)
