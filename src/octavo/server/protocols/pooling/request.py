"""The bodies of the pooling routes."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import PydanticCustomError

from octavo.core.pooling import PoolingTask
from octavo.server.http.json_writer import Json
from octavo.server.protocols.generation import QueuedRequest
from octavo.server.protocols.validation import Described, Fields, Hidden, Items, Object, TokenIds, refused

EmbedDtype = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
Endianness = Literal["native", "big", "little"]
EmbeddingType = Literal["float", "base64", "binary", "ubinary"]

_TEXT_ONLY = refused("Octavo takes only text and token ids")


def _refuse_normalize(value: Any) -> None:
    """False too asks for something."""
    raise PydanticCustomError(
        "refused", "cannot be honoured, as {reason}", {"reason": "use_activation has replaced it"}
    )


class Document(Fields):
    text: str


Texts = Annotated[Any, Described(str | Document | list[str | Document])]


class PoolingFields(QueuedRequest):
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    chat_template_kwargs: Object | None = None

    normalize: Annotated[Hidden, BeforeValidator(_refuse_normalize)] = None
    padding: Annotated[Hidden, refused("Octavo pads no input", "do_not_pad")] = None
    mm_processor_kwargs: Annotated[Hidden, _TEXT_ONLY] = None
    media_io_kwargs: Annotated[Hidden, _TEXT_ONLY] = None


class ClassifyRequest(PoolingFields):
    """It has `input` or `messages`. Either may hold one chat, or a list of chats."""

    input: Annotated[Any, Described(str | list[str] | TokenIds | list[TokenIds] | list[Json] | list[list[Json]])] = None
    messages: Annotated[Any, Described(list[Json] | list[list[Json]])] = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template: str | None = None


class EmbeddingRequest(ClassifyRequest):
    dimensions: int | None = Field(None, ge=1)
    input_type: str | None = None
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    embed_dtype: EmbedDtype = "float32"
    endianness: Endianness = "native"

    prompt_name: Annotated[Hidden, refused("input_type names the model's prompt")] = None


class PoolingRequest(EmbeddingRequest):
    task: PoolingTask | None = None


class PairFields(PoolingFields):
    instruction: str | None = None
    max_tokens_per_query: int = Field(0, ge=0)
    max_tokens_per_doc: int = Field(0, ge=0)


class ScoreRequest(PairFields):
    """It has one of the names for the queries, and one for the documents."""

    queries: Texts = None
    text_1: Texts = None
    data_1: Texts = None
    documents: Texts = None
    items: Texts = None
    text_2: Texts = None
    data_2: Texts = None


class RerankRequest(PairFields):
    query: str
    documents: Texts
    top_n: int = Field(0, ge=0)
    return_documents: bool = True

    rank_fields: Annotated[Hidden, refused("only a document's text is ranked", ["text"])] = None


class TextPart(Fields):
    type: Literal["text"]
    text: str


class CohereInput(Fields):
    content: Items[TextPart] = Field(max_length=1024)


class CohereEmbedRequest(QueuedRequest):
    """It has `texts` or `inputs`."""

    texts: Annotated[Any, Described(list[str])] = None
    inputs: Annotated[Any, Described(list[CohereInput])] = None
    input_type: str | None = None
    embedding_types: Items[EmbeddingType] = Field(["float"], min_length=1, max_length=16)
    output_dimension: int | None = Field(None, ge=1)
    truncate: Literal["NONE", "START", "END"] | None = None
    max_tokens: int | None = Field(None, ge=1)

    images: Annotated[Hidden, _TEXT_ONLY] = None
