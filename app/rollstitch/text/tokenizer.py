"""A Hugging Face tokenizer, by name or path. Only an operator or a local user ever names one, never a request."""

from pathlib import Path
from typing import Any

from rollstitch.records.errors import Invalid


def load_definition(name_or_path: str) -> Any:
    """The library's own ``Tokenizer``, from a ``tokenizer.json``, a folder that holds one, or a name on the Hub."""
    try:
        import tokenizers
    except ImportError:
        raise Invalid("tokenizer_needed", "a tokenizer needs the extra: pip install '.[tokenizer]'") from None
    path = Path(name_or_path).expanduser()
    try:
        if path.exists():
            return tokenizers.Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        return tokenizers.Tokenizer.from_pretrained(name_or_path)
    except Exception as error:  # the library raises plain Exception
        cause = str(error).strip().partition("\n")[0]
        detail = (
            f"cannot load the tokenizer {name_or_path} ({cause}); name a tokenizer.json, its folder, or a Hub model"
        )
        raise Invalid("tokenizer_needed", detail) from None


class Tokenizer:
    def __init__(self, definition: Any) -> None:
        self.definition = definition
        # tokenizers 1 compiles a definition before use. transformers still requires 0.x, so both are met.
        self._engine = definition.compile() if hasattr(definition, "compile") else definition

    @classmethod
    def load(cls, name_or_path: str) -> "Tokenizer":
        return cls(load_definition(name_or_path))

    def decode(self, ids: list[int]) -> str:
        return str(self._engine.decode(ids, skip_special_tokens=False))
