"""POST /tokenize and /detokenize, and GET /tokenizer_info."""

from typing import Annotated, Any

from starlette.requests import Request
from starlette.responses import Response

from octavo.api.sampling_rule import check_in_vocabulary
from octavo.core.checks import check_integer, check_list
from octavo.core.errors import ValidationError
from octavo.server.http.body import Body
from octavo.server.http.json_writer import LongArray, LongString
from octavo.server.http.sending import json_response, long_json_response
from octavo.server.protocols.generation import ModelChoice
from octavo.server.protocols.openai.chat import ChatInput, Messages
from octavo.server.protocols.validation import Described, TokenIds
from octavo.server.service import Service


class TokenizeRequest(ChatInput):
    """It needs either `prompt` or `messages`."""

    prompt: str | None = None
    messages: Messages = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(ModelChoice):
    tokens: Annotated[Any, Described(TokenIds)]


async def tokenize(service: Service, request: Request, body: Body[TokenizeRequest]) -> Response:
    """Turn a prompt or a chat into tokens."""
    fields = body.fields
    service.find_model(fields.model)
    tokenizer = service.llm.get_tokenizer()
    is_chat = fields.messages is not None
    if is_chat == (fields.prompt is not None):
        raise ValidationError("Give either prompt or messages.", "prompt")
    add_special_tokens = not is_chat if fields.add_special_tokens is None else fields.add_special_tokens
    if fields.prompt is None:
        conversation = await body.offload(fields.conversation, service, body.num_bytes)
        options = fields.picture_options(service, request, "messages")
        token_ids = await conversation.encode(service, options, add_special_tokens=add_special_tokens)
    else:
        token_ids = await service.encode(fields.prompt, "prompt", add_special_tokens=add_special_tokens)
    texts = LongArray(token_ids, tokenizer.convert_ids_to_tokens) if fields.return_token_strs else None
    content = {"count": len(token_ids), "max_model_len": service.llm.info.max_model_len}
    return await long_json_response({**content, "tokens": LongArray(token_ids), "token_strs": texts}, len(token_ids))


async def tokenizer_info(service: Service, request: Request) -> Response:
    """tokenizer_config.json, with the special tokens and the template that are in force."""
    tokenizer = service.llm.get_tokenizer()
    stored = {key: value for key, value in tokenizer.init_kwargs.items() if not key.endswith("_file")}
    info = {"tokenizer_class": "PreTrainedTokenizerFast"} | stored | tokenizer.special_tokens_map
    return json_response(info | {"chat_template": service.args.chat_template or tokenizer.chat_template})


async def detokenize(service: Service, request: Request, body: Body[DetokenizeRequest]) -> Response:
    """Turn tokens into text."""
    service.find_model(body.fields.model)
    tokenizer = service.llm.get_tokenizer()
    given = body.fields.tokens

    def check() -> list[int]:
        token_ids = [check_integer("tokens", one) for one in check_list("tokens", given, service.max_text_length)]
        check_in_vocabulary("tokens", token_ids, max(len(tokenizer), service.llm.info.model.vocab_size))
        return token_ids

    token_ids = await body.offload(check)
    return await long_json_response({"prompt": LongString(tokenizer.decode_in_pieces(token_ids))}, len(token_ids))
