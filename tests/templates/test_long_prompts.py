"""Only what a long prompt adds to the last one is parsed."""

from tests.capture.support import CHAT, parsed, post, with_middleware
from tests.templates.engine import Reply, ScriptedVllm


async def test_a_long_chat_is_captured_exactly_and_its_agent_gets_the_ids_it_asks_for(server, client, stream):
    engine, messages = ScriptedVllm(lambda _: Reply("Yes."), "llama3.1"), []
    async with with_middleware(engine, server) as url:
        for wants_ids in (False, True, False):
            messages.append({"role": "user", "content": "Is this long? " * 300 + "Say."})
            request = CHAT | {"messages": messages, "stream": stream, "return_token_ids": wants_ids}
            reply = parsed(await post(f"{client.base_url(url, 'r')}/chat/completions", request))
            assert (reply[0] if stream else reply)["prompt_token_ids"] == (engine.log[-1].prompt if wants_ids else None)
            messages.append({"role": "assistant", "content": "Yes."})
    captures = [each for each in (await client.captures("r", prompts="full")).records if not hasattr(each, "kind")]
    assert [each.prompt_token_ids.tolist() for each in captures] == [each.prompt for each in engine.log]
