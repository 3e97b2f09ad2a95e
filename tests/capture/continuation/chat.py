"""An agent that keeps only text, and what the service recorded of each of its calls."""

from dataclasses import dataclass

from rollstitch.records.capture import Capture
from tests.capture.continuation.tape import UNSEEN_ALLOWED_IDS
from tests.capture.support import agent_at, complete

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_OF_TURN, NEW_LINE = 2, 198
# SmolLM2's tokens for "<|im_end|>\n<|im_start|>user\nMore.<|im_end|>\n<|im_start|>assistant\n".
THEN_MORE = [END_OF_TURN, NEW_LINE, 1, 4093, NEW_LINE, 5507, 30, END_OF_TURN, NEW_LINE, 1, 520, 9531, NEW_LINE]
# The model can only spell "aaaaaa" letter by letter, which the tokenizer never does.
DRIFTING = {UNSEEN_ALLOWED_IDS: [81], "max_tokens": 6}


def user(text):
    return {"role": "user", "content": text}


@dataclass
class Turn:
    request: dict
    reply: object
    capture: Capture

    @property
    def messages(self):
        message = self.reply.choices[0].message
        echo = {"role": "assistant", "content": message.content or None}
        if message.tool_calls:
            fields = {"id": True, "type": True, "function": {"name", "arguments"}}
            echo["tool_calls"] = [call.model_dump(include=fields) for call in message.tool_calls]
        return [*self.request["messages"], echo]

    @property
    def prompt(self):
        return self.capture.prompt_token_ids.tolist()

    @property
    def sequence(self):
        return self.prompt + self.capture.generation_token_ids.tolist()

    @property
    def outcome(self):
        return self.capture.metadata["continuation"]["outcome"]

    def continues(self, parent):
        is_stated = self.capture.parent_call_id == parent.capture.model_call_id
        return is_stated and self.prompt[: len(parent.sequence)] == parent.sequence


@dataclass
class Chat:
    client: object
    url: str

    async def send(self, messages, stream=False, headers=None, attempt=0, **fields):
        request = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 6} | fields
        request = {name: value for name, value in request.items() if value is not None}
        base_url = f"{self.url}/runs/{self.client.connection.run}/rollouts/r/attempts/{attempt}/v1"
        async with agent_at(base_url, default_headers=headers, timeout=300) as agent:
            reply = await complete(agent, stream, extra_body=request)
        captures = [record for record in (await self.client.captures("r")).records if isinstance(record, Capture)]
        return Turn(request, reply, captures[-1])

    async def start(self, text="Say a word.", **fields):
        return await self.send([user(text)], **fields)

    async def more(self, turn, text="More.", **fields):
        return await self.send([*turn.messages, user(text)], **fields)
