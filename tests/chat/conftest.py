import pytest

from rollstitch.text.tokenizer import Tokenizer
from tests.cli.conftest import rollstitch as rollstitch


@pytest.fixture(scope="session")
def tokenizer(tokenizer_file):
    return Tokenizer.load(str(tokenizer_file))
