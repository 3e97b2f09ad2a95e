"""Short ways to write conversations, and to read packs without the code under test."""

import json
from dataclasses import replace

from hypothesis import strategies as st

from rollstitch.chat.conversation import read_conversation, read_conversations
from rollstitch.chat.pack import Pack
from rollstitch.chat.prepare import prepare
from rollstitch.chat.render import Renderer
from rollstitch.chat.requests import SPLITS, Preparation, Rendering
from rollstitch.text.tokenizer import Tokenizer


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *notes):
    return {"role": "assistant", "content": content, "thinking": list(notes)}


def numbered(count, **fields):
    """Conversations of one example each, whose answer says which it is."""
    label = fields.get("source", "")
    return [{"turns": [user(f"q{n}"), assistant(f"{label}{n}")], **fields} for n in range(count)]


def examples_of(*rows, **rendering):
    renderer = Renderer(Rendering(**rendering))
    return [example for row in rows for example in renderer.examples(read_conversation(row))]


def packed(rows, folder, tokenizer=None, **settings):
    return prepare(read_conversations(rows), folder, Preparation(**settings), tokenizer)


def decoded(folder, splits=SPLITS):
    return [pack.example(row) for pack in (Pack(folder, split) for split in splits) for row in range(len(pack))]


def as_packed(examples):
    """Without what a row does not hold, in an order that does not depend on the split."""
    return sorted((replace(example, expected_answer=None) for example in examples), key=repr)


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tokenizer_of(document):
    return Tokenizer(json.dumps(document))


def whole(tokenizer, text):
    """The library's own ids for a whole string."""
    return tokenizer.engine.encode(text, add_special_tokens=False).ids


def conversations(pieces):
    text = st.lists(st.sampled_from(pieces), max_size=5).map("".join)
    turn = st.builds(user, text) | st.builds(
        lambda said, notes: assistant(said, *notes), text, st.lists(text, max_size=3)
    )
    return st.fixed_dictionaries({"turns": st.lists(turn, min_size=1, max_size=10)}, optional={"system": text})


ORDINARY = ["a", "b", " ", "  ", "\n", "\n\n", "; ", ";", ".", ":", "é", "猫", "12", "'s", "\t", "\r\n"]
CONTROL_SPELLINGS = ["<|im_end|>", "<|im_start|>", "<|pad|>", "<|think_32|>", "<|note|>", "<|/note|>"]
