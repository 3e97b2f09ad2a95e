"""The chat routes. They read nothing but the request and the store, and use only the operator's tokenizer."""

from collections.abc import Iterator
from contextlib import aclosing
from functools import lru_cache
from itertools import chain

from rollstitch.chat.conversation import read_at, read_conversations
from rollstitch.chat.render import END, START, Renderer
from rollstitch.chat.requests import (
    Examples,
    ExamplesRequest,
    Prefix,
    PrefixRequest,
    RolloutExample,
    RolloutExamples,
    RolloutExamplesRequest,
    RolloutReport,
)
from rollstitch.chat.stored import examples_by_rollout
from rollstitch.chat.tokens import ExampleEncoder
from rollstitch.errors import Invalid, TooLarge
from rollstitch.server.http.access import READ
from rollstitch.server.http.exchange import Exchange
from rollstitch.server.http.negotiation import STREAMS
from rollstitch.server.http.routing import Routes
from rollstitch.text.tokenizer import TextEncoder, Tokenizer
from rollstitch.wire import encoding
from rollstitch.wire.encoding import Chunk, LazyList, LazyMap, ListInPieces

routes = Routes(is_side_work=True)
MOST_CHARACTERS = 2**28


@routes.add("POST", "/v1/chat/examples", READ, body=ExamplesRequest, reply=Examples)
async def chat_examples(exchange: Exchange) -> None:
    """An example for each assistant turn: a ledger of notes stands in for the messages that have left the window."""
    request = await exchange.document(ExamplesRequest)

    def examples() -> Iterator[Chunk]:
        renderer, conversations = Renderer(request), list(read_conversations(request.conversations))
        if (size := sum(map(renderer.problem_characters, conversations))) > MOST_CHARACTERS:
            detail = (
                f"the problems would hold about {size} characters, past the limit of {MOST_CHARACTERS}; "
                "send fewer conversations, lower keep_messages, or use rollstitch chat examples"
            )
            raise TooLarge("too_large", detail)
        count = sum(len(conversation.taught) for conversation in conversations)
        found = LazyList(count, chain.from_iterable(map(renderer.examples, conversations)))
        yield from encoding.chunks(LazyMap(examples=found), exchange.reply_type)

    await exchange.write(examples())


@routes.add("POST", "/v1/chat/prefix", READ, body=PrefixRequest, reply=Prefix)
async def chat_prefix(exchange: Exchange) -> None:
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

    await exchange.reply_with(prefix)


@routes.add(
    "POST", "/v1/chat/rollout-examples", READ, body=RolloutExamplesRequest, reply=RolloutExamples, gives=STREAMS
)
async def rollout_examples(exchange: Exchange) -> None:
    """An example for each trained turn of the run's sealed rollouts. Masked rollouts never appear.

    In msgpack and NDJSON the reply is a stream of examples that ends with `{report}`.
    """
    request = await exchange.document(RolloutExamplesRequest)
    wants_text = exchange.state.tokenizer is not None if request.text is None else request.text
    decode = _tokenizer(exchange, "text").decode if wants_text else None
    report, media_type = RolloutReport(), exchange.reply_type
    listed = ListInPieces("examples", 0, media_type)

    def encoded(examples: Iterator[RolloutExample]) -> Iterator[Chunk]:
        return (
            listed.add(examples) if media_type == encoding.JSON else (encoding.dumps(e, media_type) for e in examples)
        )

    rollouts = examples_by_rollout(exchange.service, exchange.run, request, decode, report, exchange.share)
    async with aclosing(rollouts):
        async for examples in rollouts:
            await exchange.write(encoded(examples))
    is_json = media_type == encoding.JSON
    exchange.reply_encoded(listed.end(report=report) if is_json else encoding.dumps({"report": report}, media_type))


def _tokenizer(exchange: Exchange, field: str) -> Tokenizer:
    if exchange.state.tokenizer is None:
        raise Invalid("tokenizer_needed", f"{field} needs a tokenizer; start the server with --tokenizer")
    return exchange.state.tokenizer


@lru_cache(maxsize=1)
def _text_encoder(tokenizer: Tokenizer) -> TextEncoder:
    return TextEncoder.of_trained(tokenizer, [START, END])
