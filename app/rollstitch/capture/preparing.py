"""Makes the engine's request for a call that has begun: under the run's settings, continued, and within the context."""

from dataclasses import dataclass
from functools import partial

import orjson
from starlette.types import ASGIApp, Scope

from rollstitch.capture.address import SOURCE, Address
from rollstitch.capture.apis import Api
from rollstitch.capture.asking import Asker, Unanswered
from rollstitch.capture.continuation import Continuer, Plan
from rollstitch.capture.engines.dialect import CHAT, Dialect, Wanted
from rollstitch.capture.engines.engine import Engine
from rollstitch.capture.engines.errors import MISSHAPEN
from rollstitch.capture.engines.grammar import ToolUse
from rollstitch.capture.engines.media import has_media
from rollstitch.capture.engines.prober import Prober
from rollstitch.capture.engines.profile import Kind, Profile
from rollstitch.capture.engines.sampling import LIMITS, max_tokens_in
from rollstitch.capture.engines.served import ENGINES
from rollstitch.capture.fields import Json, omitting
from rollstitch.capture.policy import sampled_by
from rollstitch.capture.recorder import Clients
from rollstitch.capture.settings import CaptureSettings
from rollstitch.capture.upstream import Upstream
from rollstitch.errors import Invalid
from rollstitch.records.settings import CallSettings

_TEMPLATE_TOKENS = 4096  # more than any template adds to the bytes of a request


@dataclass(frozen=True, slots=True)
class Request:
    """An agent's, in the engine's words."""

    address: Address
    api: Api
    scope: Scope
    fields: Json


@dataclass(frozen=True, slots=True)
class Prepared:
    dialect: Dialect
    plan: Plan | None
    profile: Profile
    body: bytes


class Preparer:
    def __init__(self, app: ASGIApp, settings: CaptureSettings, clients: Clients) -> None:
        self._app, self._settings, self._engine = app, settings, ENGINES[settings.engine]
        is_live = self._engine.streams_live if settings.live_streams is None else settings.live_streams
        self._wanted = Wanted(settings.heads, settings.routes, is_live)
        self._continuer = Continuer(app, self._engine, clients)

    def dialect(self, path: str, fields: Json) -> Dialect:
        """Raises for a request that cannot be captured."""
        return self._engine.dialects[path](fields, self._wanted)

    async def prepare(self, request: Request, upstream: Upstream, told: CallSettings, is_side_call: bool) -> Prepared:
        scope = {**request.scope, SOURCE: upstream.url}
        path, asker = request.api.engine_path, Asker(self._app, scope)
        fields = self._under_settings(path, request.fields, told, is_side_call)
        # An agent chose its limit for another model, so it gives way to the context. An engine would refuse the call.
        gives_way = path == CHAT and (request.api.max_tokens_is_ceiling or told.model or told.sampling)
        if ceiling := max_tokens_in(fields) if gives_way else None:
            fields = omitting(fields, *LIMITS)
        plan = None
        if self._settings.continuation == "exact" and path == CHAT:
            plan = await self._continuer.plan(request.address, scope, fields, is_side_call)
        profile = await self._profile(upstream, path, fields, asker)
        if ceiling and await self._has_room(ceiling, fields, plan, profile, asker):
            fields = fields | {"max_tokens": ceiling}
        dialect = self.dialect(path, fields)
        dialect.state_sampling(profile.defaults)
        return Prepared(dialect, plan, profile, encoded(dialect.request | plan.added if plan else dialect.request))

    def _under_settings(self, path: str, fields: Json, told: CallSettings, is_side_call: bool) -> Json:
        if told.model:
            fields = fields | {"model": told.model}
        if not told.sampling or is_side_call:
            return fields
        dialect = self._engine.dialects[path]
        if dialect.nests_sampling:
            parameters = sampled_by(told.sampling, fields.get("sampling_params") or {}, dialect.limit_names)
            return fields | {"sampling_params": parameters}
        return dict(sampled_by(told.sampling, fields, dialect.limit_names))

    async def _profile(self, upstream: Upstream, path: str, fields: Json, asker: Asker) -> Profile:
        kind = Kind(path, model_in(fields), ToolUse.of(fields))
        prober = Prober(asker, self._settings.engine, self._engine.dialects[path], kind)
        return await upstream.profile(kind, partial(prober.profile, self._engine.describe))

    async def _has_room(self, tokens: int, chat: Json, plan: Plan | None, profile: Profile, asker: Asker) -> bool:
        """True where that is not known, since without a limit the reply could pass it."""
        if profile.context is None:
            return True
        longest_prompt = profile.context - tokens
        if plan is not None and plan.prompt is not None:
            return len(plan.prompt) < longest_prompt
        if longest_prompt <= 0:
            return False
        try:
            if len(encoded(chat)) + _TEMPLATE_TOKENS < longest_prompt and not has_media(chat):
                return True  # no token is shorter than a byte
            return await count_tokens(asker, self._engine, chat) < longest_prompt
        except (Unanswered, *MISSHAPEN):
            return True


async def count_tokens(asker: Asker, engine: Engine, chat: Json) -> int:
    """Of the chat's plain rendering."""
    return int((await asker.ask(engine.count_path, omitting(chat, *LIMITS, "stream", "stream_options")))["count"])


def model_in(fields: Json) -> str | None:
    return model if isinstance(model := fields.get("model"), str) else None


def encoded(fields: Json) -> bytes:
    try:
        return orjson.dumps(fields)
    except orjson.JSONEncodeError as error:
        raise Invalid("malformed_body", f"the body cannot be passed on ({error}); nest it less deeply") from None
