"""What an API keeps from one call of a rollout to the next. It is stored on the captures, so any replica has it."""

from collections.abc import Callable

from rollstitch.client.asynchronous import AsyncClient


class History:
    def __init__(self, client_of: Callable[[str], AsyncClient]) -> None:
        self._client_of = client_of  # a run
