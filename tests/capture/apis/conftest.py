import pytest

from tests.capture.apis.agents import MessagesAgent, ResponsesAgent


@pytest.fixture(params=[MessagesAgent, ResponsesAgent], ids=["messages", "responses"])
def kind(request):
    return request.param
