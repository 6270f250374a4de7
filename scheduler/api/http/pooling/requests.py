"""The body of each route. These models check only types, because `PoolCalls` checks the ranges for every API."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import Field

from phalanx.errors import InvalidRequestError
from phalanx.scheduler.api.http.openai.fields import Body, Fields, Int32, Items, TokenIds
from phalanx.scheduler.frontend.pooler import PoolOptions
from phalanx.scheduler.text.openai_tokens import TokenVocabulary

_PAIR_NAMES = (("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2"))


class PoolingBody(Body):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        # Each would change the result, unless it is null, empty or has one of these values.
        # vLLM's:
        "activation": (True,),
        "chat_template": (),
        "chat_template_kwargs": (),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "instruction": (),
        "messages": (),
        "softmax": (True,),
        # Those of Cohere, Jina, Voyage and TEI:
        "input_type": (),
        "max_chunks_per_doc": (),
        "output_dimension": (),
        "rank_fields": (["text"],),
        "raw_scores": (False,),
        "task": (),
    }

    truncate_prompt_tokens: Int32 | None = Field(
        None, description="Cuts each input to this many tokens; -1 is the model's limit. Default: a longer is refused."
    )
    truncation_side: Literal["left", "right"] | None = Field(None, description="The end that is cut. Default: right.")
    cache_salt: str | None = None
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    request_id: str | None = Field(None, description="Used if there is no X-Request-Id header.")

    def options(self) -> PoolOptions:
        return PoolOptions(**self._given())

    def _given(self) -> dict[str, Any]:
        found = {name: getattr(self, name, None) for name in PoolOptions.__dataclass_fields__}
        return {name: value for name, value in found.items() if value is not None}


class EmbeddingsBody(PoolingBody):
    input: str | TokenIds | Items[str] | Items[TokenIds] = Field(examples=["Once upon a time"])
    encoding_format: Literal["float", "base64"] | None = Field(None, description="base64 is little-endian float32.")
    dimensions: Int32 | None = Field(None, description="Keeps the start of each vector. Normalising comes after.")
    normalize: bool | None = Field(None, description="Whether vectors have unit length. Default: as the model says.")
    use_activation: bool | None = Field(None, description="vLLM's other name for normalize.")
    prompt_name: str | None = Field(None, description="One of the model's prompts, such as query. Empty for none.")
    add_special_tokens: bool | None = None
    token_vocabulary: TokenVocabulary | None = Field(
        None, description="Whose token ids the input has. Default: the only one of the two that they fit."
    )

    def inputs(self) -> Sequence[str] | Sequence[Sequence[int]]:
        is_one = isinstance(self.input, str) or (self.input and isinstance(self.input[0], int))
        return cast(Sequence[str], [self.input] if is_one else self.input)

    def _given(self) -> dict[str, Any]:
        return {"token_vocabulary": None, "normalize": self.use_activation} | super()._given()


class _ScoringBody(PoolingBody):
    use_activation: bool | None = Field(None, description="false gives a reranker's logit, with no sigmoid.")
    max_tokens_per_query: Int32 | None = Field(None, description="Cuts each query to this many tokens.")
    max_tokens_per_doc: Int32 | None = Field(None, description="Cuts each document to this many tokens.")


class ScoreBody(_ScoringBody):
    """One query against each document, or each query against the document in its place."""

    queries: str | Items[str] | None = None
    documents: str | Items[str] | None = None
    items: str | Items[str] | None = Field(None, description="Another name for documents.")
    text_1: str | Items[str] | None = Field(None, description="Another name for queries.")
    text_2: str | Items[str] | None = Field(None, description="Another name for documents.")
    data_1: str | Items[str] | None = Field(None, description="Another name for queries.")
    data_2: str | Items[str] | None = Field(None, description="Another name for documents.")

    def texts(self) -> tuple[Sequence[str], Sequence[str]]:
        given = {name for names in _PAIR_NAMES for name in names if getattr(self, name) is not None}
        for first, second in _PAIR_NAMES:
            if given == {first, second}:
                return _listed(getattr(self, first)), _listed(getattr(self, second))
        raise InvalidRequestError("Set queries and documents, or else text_1 and text_2.", "queries")


class RerankDocument(Fields):
    text: str


class RerankBody(_ScoringBody):
    query: str
    documents: str | Items[str | RerankDocument]
    top_n: Annotated[int, Field(ge=0, lt=2**31)] | None = Field(None, description="Default, and 0: all.")
    return_documents: bool | None = Field(None, description="false leaves the texts out of the results.")

    def texts(self) -> tuple[Sequence[str], Sequence[str]]:
        return [self.query], [each if isinstance(each, str) else each.text for each in _listed(self.documents)]


def _listed(given: str | Sequence[Any]) -> Sequence[Any]:
    return [given] if isinstance(given, str) else given
