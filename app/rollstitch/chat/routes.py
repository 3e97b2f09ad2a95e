"""The chat routes. They read nothing but the request and the store, and use only the operator's tokenizer."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain

from starlette.responses import Response

from rollstitch.chat.conversation import read_at, read_conversations
from rollstitch.chat.render import END, START, Renderer
from rollstitch.chat.requests import (
    Examples,
    ExamplesRequest,
    Prefix,
    PrefixRequest,
    RolloutExamples,
    RolloutExamplesRequest,
)
from rollstitch.chat.stored import RolloutExampleStream
from rollstitch.chat.tokens import ExampleEncoder
from rollstitch.errors import Invalid, TooLarge
from rollstitch.server.http.access import READ
from rollstitch.server.http.exchange import Exchange
from rollstitch.server.http.negotiation import STREAMS
from rollstitch.server.http.routing import Routes
from rollstitch.text.tokenizer import TextEncoder, Tokenizer
from rollstitch.wire import encoding
from rollstitch.wire.encoding import Chunk, LazyList, LazyMap

routes = Routes()
MOST_CHARACTERS = 2**28


@routes.add("POST", "/v1/chat/examples", READ, body=ExamplesRequest, reply=Examples)
async def chat_examples(exchange: Exchange) -> Response:
    """An example for each assistant turn: a ledger of notes stands in for the messages that have left the window."""
    request = await exchange.document(ExamplesRequest)

    def examples() -> LazyMap:
        renderer, conversations = Renderer(request), list(read_conversations(request.conversations))
        if (size := sum(map(renderer.problem_characters, conversations))) > MOST_CHARACTERS:
            detail = (
                f"the problems would hold about {size} characters, past the limit of {MOST_CHARACTERS}; "
                "send fewer conversations, lower keep_messages, or use rollstitch chat examples"
            )
            raise TooLarge("too_large", detail)
        count = sum(len(conversation.taught) for conversation in conversations)
        return LazyMap(examples=LazyList(count, chain.from_iterable(map(renderer.examples, conversations))))

    return await exchange.stream(examples)


@routes.add("POST", "/v1/chat/prefix", READ, body=PrefixRequest, reply=Prefix)
async def chat_prefix(exchange: Exchange) -> Response:
    """The prompt for the conversation's next turn, exactly as an example of that turn would have it."""
    request = await exchange.document(PrefixRequest)

    def prefix() -> Prefix:
        conversation = read_at("conversation", request.conversation)
        text = Renderer(request).prefix(conversation)
        if not request.token_ids:
            return Prefix(text)
        if len(text) > (longest := exchange.settings.max_context_tokens):
            raise TooLarge("too_large", f"the prefix has over {longest} characters to tokenize; lower keep_messages")
        encoder = _text_encoder(_tokenizer(exchange, "token_ids"))
        return Prefix(text, ExampleEncoder(encoder, request, longest).prefix(conversation))

    return await exchange.stream(prefix)


@routes.add(
    "POST", "/v1/chat/rollout-examples", READ, body=RolloutExamplesRequest, reply=RolloutExamples, gives=STREAMS
)
async def rollout_examples(exchange: Exchange) -> Response:
    """An example for each trained turn of the run's sealed rollouts. Masked rollouts never appear.

    In msgpack and NDJSON the reply is a stream of examples that ends with `{report}`.
    """
    request = await exchange.document(RolloutExamplesRequest)
    wants_text = exchange.tokenizer is not None if request.text is None else request.text
    decode = _tokenizer(exchange, "text").decode if wants_text else None
    examples = RolloutExampleStream(exchange.service, exchange.run, request, decode)
    if exchange.reply_type == encoding.JSON:  # which, unlike msgpack, needs no list's length in advance
        return await exchange.stream(lambda: LazyMap(examples=LazyList(0, examples), report=examples.report))

    def records() -> Iterator[Chunk]:
        yield from (encoding.dumps(example, exchange.reply_type) for example in examples)
        yield encoding.dumps({"report": examples.report}, exchange.reply_type)

    return await exchange.stream_chunks(records())


def _tokenizer(exchange: Exchange, field: str) -> Tokenizer:
    if exchange.tokenizer is None:
        raise Invalid("tokenizer_needed", f"{field} needs a tokenizer; start the server with --tokenizer")
    return exchange.tokenizer


@lru_cache(maxsize=1)
def _text_encoder(tokenizer: Tokenizer) -> TextEncoder:
    return TextEncoder.of_trained(tokenizer, [START, END])
