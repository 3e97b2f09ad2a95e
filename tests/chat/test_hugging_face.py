"""Against SmolLM2's tokenizer and template, and the libraries that train from a pack."""

import pytest
from hypothesis import given, settings

from rollstitch.chat.conversation import read_conversation
from rollstitch.chat.pack import Pack
from rollstitch.chat.render import END, START, Renderer
from rollstitch.chat.requests import Rendering
from rollstitch.chat.tokens import ExampleEncoder
from rollstitch.text.tokenizer import TextEncoder, Tokenizer
from tests.chat.corpora import ORDINARY, assistant, conversations, lines_of, numbered, packed, user

pytestmark = pytest.mark.model
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
WORDS = [*ORDINARY, "Hello", " world", "),", '"', "🙂"]


@pytest.fixture(scope="module", params=["PreTrainedTokenizerFast", "AutoTokenizer"])
def reference(request):
    import transformers

    return getattr(transformers, request.param).from_pretrained(MODEL)


@pytest.fixture(scope="module")
def encoder(reference, tmp_path_factory):
    if type(reference).__name__.startswith("GPT2"):
        # This class replaces the pre-tokenizer in tokenizer.json, so its ids are matched through a file that it saves.
        reference.save_pretrained(folder := tmp_path_factory.mktemp("saved"))
        return TextEncoder(Tokenizer.load(str(folder)), [START, END])
    return TextEncoder(Tokenizer.load(MODEL), [START, END])


@settings(derandomize=True, deadline=None)
@given(row=conversations(WORDS))
def test_a_prefix_without_a_ledger_is_the_models_own_template(reference, encoder, row):
    rendering, conversation = Rendering(keep_messages=99, default_system=DEFAULT_SYSTEM), read_conversation(row)
    messages = [{"role": "system", "content": row["system"]}] if "system" in row else []
    messages += row["turns"]
    text = reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert Renderer(rendering).prefix(conversation) == text
    assert ExampleEncoder(encoder, rendering, 2048).prefix(conversation) == ids


@settings(derandomize=True, deadline=None)
@given(row=conversations(WORDS))
def test_prefixes_with_ledgers_have_the_ids_of_their_text(reference, encoder, row):
    rendering, conversation = Rendering(keep_messages=1), read_conversation(row)
    examples = ExampleEncoder(encoder, rendering, 2048)
    plan = examples.plan([conversation])
    found = [prefix for prefix, _, _ in next(examples.examples(plan, encoder.encode(plan.texts)))]
    expected = [reference.encode(example.problem) for example in Renderer(rendering).examples(conversation)]
    assert [memoryview(prefix).cast("H").tolist() for prefix in found] == expected


def test_datasets_loads_json_lines_whose_first_rows_have_no_step_or_reference(tmp_path):
    from datasets import load_dataset

    rich = [{"turns": [user(f"q{n}"), assistant("a", "note")], "reference": "r"} for n in range(50)]
    packed(numbered(300) + rich, tmp_path / "pack", layout="jsonl", validation_fraction=0.2)
    lines = {split: lines_of(tmp_path / f"pack/{split}.jsonl") for split in ("train", "validation")}
    loaded = load_dataset(str(tmp_path / "pack"), cache_dir=str(tmp_path / "cache"), chunksize=4096)
    assert {split: rows.to_list() for split, rows in loaded.items()} == lines
    alone = load_dataset("json", data_files=str(tmp_path / "pack/train.jsonl"), cache_dir=str(tmp_path / "cache"))
    assert alone["train"].to_list() == lines["train"]


def test_torch_batches_a_pack_and_transformers_loads_its_tokenizer(tmp_path):
    from torch.utils.data import DataLoader
    from transformers import PreTrainedTokenizerFast

    packed(numbered(5), tmp_path, Tokenizer.load(MODEL), seq_len=64)
    assert next(iter(DataLoader(Pack(tmp_path), batch_size=4)))["tokens"].shape == (4, 64)
    saved = PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"))
    assert saved.encode("<|think_64|>") == [Pack(tmp_path).metadata["size_token_ids"]["64"]]
