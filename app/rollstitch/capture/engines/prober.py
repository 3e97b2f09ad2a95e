"""Asks an engine about one kind of call: on its own paths where it has them, and else by replies of one token."""

import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any

from rollstitch.capture.asking import Asker, Unanswered
from rollstitch.capture.engines.dialect import Dialect, Wanted
from rollstitch.capture.engines.errors import MISSHAPEN
from rollstitch.capture.engines.profile import Kind, Mode, Profile
from rollstitch.capture.engines.reader import EngineName, ReplyReader
from rollstitch.capture.fields import Json
from rollstitch.records.capture import ENGINE_SENTINEL, HIGHEST_LOGPROB

log = logging.getLogger(__name__)

HEAD_SIZE = 4
_WARM, _COLD = 2.0, 0.5
_LEAST_BEST_LOGPROB = -math.log(2**24)  # the best token has at least an even share of the vocabulary
_LEAST_SPREAD = 0.01
_CANNOT_TELL = (400, 401, 403, 404, 405, 422, 501)  # any other error may pass, so nothing is concluded from it


class Prober:
    def __init__(self, asker: Asker, engine: EngineName, dialect: type[Dialect], kind: Kind) -> None:
        self._asker, self._engine, self._dialect, self.kind = asker, engine, dialect, kind
        self.request = dialect.probe | ({} if kind.model is None else {"model": kind.model})

    async def profile(self, describe: Callable[["Prober", Profile], Awaitable[None]]) -> Profile:
        """Raises `Unanswered` for a failure that may pass, such as a wrong key or an adapter that is not loaded."""
        profile = Profile(mode=_mode_of(await self.head(_WARM), await self.head(_COLD)))
        try:
            await describe(self, profile)
        except MISSHAPEN as error:
            log.warning("the engine describes itself in an unknown form: %a", error)
        return profile

    async def head(self, temperature: float, **fields: Any) -> list[float]:
        """The best logprobs of a first token, best first. Empty if the engine does not give them."""
        dialect = self._dialect(self.request | fields, Wanted(heads=HEAD_SIZE))
        # An engine that returns sampling masks refuses a call without a top_k.
        dialect.state_sampling({"temperature": temperature, "top_k": 4 * HEAD_SIZE})
        reader = ReplyReader(self._engine, dialect.request)
        reader.add(await self.ask(self.kind.path, dialect.request, cannot_tell=(400, 422)) or [])
        values = [value for choice in reader.choices for value in choice.heads.logprobs]
        return sorted((value for value in values if isinstance(value, int | float)), reverse=True)[:HEAD_SIZE]

    async def ask(self, path: str, request: Json | None = None, cannot_tell: tuple[int, ...] = _CANNOT_TELL) -> Any:
        try:
            return await self._asker.ask(path, request)
        except Unanswered as error:
            if error.status not in cannot_tell:
                raise
            log.info("%a", str(error))
            return None


def _mode_of(warm: list[float], cold: list[float]) -> Mode | None:
    """Temperature divides the distances between processed logprobs, and leaves those between raw ones alone."""
    if len(warm) < HEAD_SIZE or len(cold) < HEAD_SIZE or warm[-1] <= ENGINE_SENTINEL:
        return None
    for head in (warm, cold):
        if not _LEAST_BEST_LOGPROB < head[0] <= HIGHEST_LOGPROB or sum(map(math.exp, head)) > 1.05:
            return "logits"
    if (spread := warm[0] - warm[-1]) < _LEAST_SPREAD:
        return None
    # Halfway between the two ratios, as an engine's arithmetic differs a little from batch to batch.
    return "processed" if (cold[0] - cold[-1]) / spread > math.sqrt(_WARM / _COLD) else "raw"
