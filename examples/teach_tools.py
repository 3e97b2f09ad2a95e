"""Saves a copy of SmolLM2 that reasons and calls a tool of its own accord, for live_agents.py to run on a CPU.

A grammar could force the calls instead, but vLLM's logprobs under a grammar are not those of a forward pass.
"""

import argparse
import json
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SPARE_TOKENS = {
    "<repo_name>": "<think>",
    "<reponame>": "</think>",
    "<file_sep>": "<tool_call>",
    "<filename>": "</tool_call>",
}
# Like those of most reasoning models, it leaves old reasoning out. So no prompt that it renders extends the one before.
TEMPLATE = """\
{% if tools %}<|im_start|>system
Tools: {{ tools | map(attribute="function.name") | join(", ") }}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ (message.content or "") | trim }}{% for call in message.tool_calls or [] %}<tool_call>
{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
PLANS = ("I will add them.", "This needs the tool.", "A sum, so add.", "Let me ask the tool.")
FINDINGS = ("That is the sum.", "Now I know.", "The tool has answered.", "Good.")
ANSWERS = ("It is {}.", "The sum is {}.", "That makes {}.", "{}.")
STEPS = 40


def save_tokenizer(model_name: str, folder: Path):
    AutoTokenizer.from_pretrained(model_name).save_pretrained(folder)
    text = (folder / "tokenizer.json").read_text()
    for spare, name in SPARE_TOKENS.items():
        text = text.replace(spare, name)
    definition = json.loads(text)
    for token in definition["added_tokens"]:
        token["special"] = token["content"] not in SPARE_TOKENS.values()  # or parsers would not see them
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return AutoTokenizer.from_pretrained(folder)


def lesson() -> list[tuple[str, bool]]:
    """The pieces of a chat of two sums, each with whether the model says it."""
    pieces = [("<|im_start|>system\nTools: add<|im_end|>", False)]

    def turn(role: str, heard: str, thought: str, said: str) -> None:
        pieces.append((f"\n<|im_start|>{role}\n{heard}<|im_end|>\n<|im_start|>assistant\n", False))
        pieces.append((f"<think>\n{thought}\n</think>\n\n{said}<|im_end|>", True))

    for _ in range(2):
        a, b = random.randrange(10), random.randrange(10)
        call = json.dumps({"name": "add", "arguments": {"a": a, "b": b}})
        turn("user", f"What is {a} + {b}?", random.choice(PLANS), f"<tool_call>\n{call}\n</tool_call>")
        turn("tool", str(a + b), random.choice(FINDINGS), random.choice(ANSWERS).format(a + b))
    return pieces


def teach(model, tokenizer) -> None:
    embeddings, layers = model.model.embed_tokens.weight, model.model.layers
    with torch.no_grad():  # the spare tokens were hardly trained, so they start as words
        words = tokenizer.convert_tokens_to_ids(["Think", "Answer", "Call", "End"])
        embeddings[tokenizer.convert_tokens_to_ids(list(SPARE_TOKENS.values()))] += embeddings[words]
    model.requires_grad_(False)
    layers[-12:].requires_grad_(True)
    optimizer = torch.optim.Adam(layers[-12:].parameters(), lr=6e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, STEPS)
    for step in range(1, STEPS + 1):
        pieces = [(tokenizer.encode(text), is_said) for text, is_said in lesson()]
        ids = [token for tokens, _ in pieces for token in tokens]
        labels = [token if is_said else -100 for tokens, is_said in pieces for token in tokens]
        loss = model(torch.tensor([ids]), labels=torch.tensor([labels])).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to save it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags = parser.parse_args()
    random.seed(0)
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    teach(model, save_tokenizer(flags.model, flags.folder))
    model.save_pretrained(flags.folder)


if __name__ == "__main__":
    main()
