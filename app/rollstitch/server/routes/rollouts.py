"""The routes of the main job: push, seal, read, retire."""

from functools import partial
from typing import Any

from starlette.responses import Response

from rollstitch.errors import Invalid, TooLarge
from rollstitch.records.capture import Capture, Event
from rollstitch.records.fields import checked_id
from rollstitch.records.replies import (
    Batch,
    Deleted,
    IngestReport,
    Opened,
    PublicRecord,
    Retired,
    RolloutPage,
    Runs,
)
from rollstitch.records.requests import (
    LARGEST_BATCH,
    BatchRequest,
    CaptureQuery,
    Listing,
    Opening,
    RetireRequest,
    SealRequest,
    View,
)
from rollstitch.records.trajectory import Trajectory
from rollstitch.records.validation import validated
from rollstitch.server.http.access import PUSH, READ, TRAIN
from rollstitch.server.http.exchange import Exchange
from rollstitch.server.http.negotiation import STREAMS, body_type
from rollstitch.server.http.routing import Routes, problem_of
from rollstitch.server.settings import MIB
from rollstitch.service.catalog import list_rollouts
from rollstitch.service.intake import Intake
from rollstitch.text.breaks import add_text
from rollstitch.wire import body, encoding
from rollstitch.wire.encoding import LazyList, LazyMap
from rollstitch.wire.framing import framer_for

routes = Routes()
RECORDS = Capture | Event | list[Capture | Event]


@routes.add("POST", "/v1/captures", PUSH, body=RECORDS, takes=STREAMS, reply=IngestReport)
async def push(exchange: Exchange) -> Response:
    """Stores one record, a list or a stream, of any rollouts, and replies once they are durable."""
    return await _ingest(exchange, None)


@routes.add("POST", "/v1/rollouts/{rollout_id}/captures", PUSH, body=RECORDS, takes=STREAMS, reply=IngestReport)
async def push_to_rollout(exchange: Exchange) -> Response:
    """Stores one record, a list or a stream, of this rollout, and replies once they are durable."""
    return await _ingest(exchange, exchange.key.rollout_id)


async def _ingest(exchange: Exchange, rollout_id: str | None) -> Response:
    service, settings = exchange.service, exchange.settings
    framer = framer_for(body_type(exchange.content_type, STREAMS), settings.max_record_mb * MIB)
    intake = service.intake(exchange.run, rollout_id)
    async for piece, last in body.pieces(exchange.request, settings.max_body_mb * MIB, service.workers):
        before = intake.count
        await intake.take(framer, piece, last)
        if intake.has_given_up or framer.is_broken:
            break
        if intake.count > before:  # the framer holds no more than the start of the next record
            exchange.request.app.state.admission.release(exchange.request)
    return report_of(exchange, intake)


def report_of(exchange: Exchange, intake: Intake) -> Response:
    report = intake.report
    if not report.rejected:
        return exchange.reply(report)
    problem = problem_of(intake.status, report.rejected[0].code, report.rejected[0].detail)
    return exchange.reply(vars(report) | vars(problem), intake.status)


@routes.add("POST", "/v1/rollouts/{rollout_id}/seal", TRAIN, body=SealRequest, reply=Trajectory)
async def seal(exchange: Exchange) -> Response:
    """Freezes the rollout and returns its trajectory. Masking is an answer, not an error."""
    snapshot = await exchange.service.seal(exchange.key, await exchange.document(SealRequest))
    return await exchange.stream(partial(exchange.service.delivery.one, snapshot))


@routes.add("POST", "/v1/batches", TRAIN, body=BatchRequest, reply=Batch)
async def seal_batch(exchange: Exchange) -> Response:
    """Seals many rollouts and streams their trajectories in the order asked."""
    request = await exchange.document(BatchRequest)
    snapshots = await exchange.service.seal_batch(exchange.run, request)
    trajectories = exchange.service.delivery.batch(snapshots, request.advantage)
    return await exchange.stream(lambda: LazyMap(trajectories=LazyList(len(snapshots), trajectories)))


@routes.add("POST", "/v1/retire", TRAIN, body=RetireRequest, reply=Retired)
async def retire(exchange: Exchange) -> Response:
    """Frees the arrays of exactly the snapshots that were consumed. The public records stay."""
    request = await exchange.document(RetireRequest)
    return exchange.reply(Retired(await exchange.service.retire(exchange.run, request.rollouts)))


@routes.add("POST", "/v1/rollouts", TRAIN, body=Opening | list[Opening], reply=Opened | list[Opened])
async def open_rollouts(exchange: Exchange) -> Response:
    """Opens one rollout or a list. A higher attempt discards the earlier one."""
    openings = await exchange.read(_openings)
    if isinstance(openings, list):
        return exchange.reply(await exchange.service.open(exchange.run, openings))
    return exchange.reply((await exchange.service.open(exchange.run, [openings]))[0])


def _openings(value: Any) -> Opening | list[Opening]:
    if not isinstance(value, list):
        return validated(Opening, value)
    if len(value) > LARGEST_BATCH:
        raise TooLarge("body_too_large", f"the list has {len(value)} items; open at most {LARGEST_BATCH} at once")
    openings: list[Opening] = []
    try:
        openings.extend(validated(Opening, each) for each in value)
    except Invalid as error:
        raise Invalid(error.code, f"item {len(openings)}: {error.detail}") from None
    return openings


@routes.add("GET", "/v1/rollouts/{rollout_id}/trajectory", READ, query=View, reply=Trajectory)
async def get_trajectory(exchange: Exchange) -> Response:
    """A sealed rollout again, in any view."""
    snapshot = await exchange.service.look(exchange.key, exchange.query(View))
    return await exchange.stream(partial(exchange.service.delivery.one, snapshot))


@routes.add(
    "GET",
    "/v1/rollouts/{rollout_id}/captures",
    PUSH + READ,
    query=CaptureQuery,
    reply=list[Capture | Event],
    gives=STREAMS,
)
async def get_captures(exchange: Exchange) -> Response:
    """The stored records, as a stream that can be pushed again.

    The header `X-Cursor` is the next `after`. `X-Restarted: true` says that the id was reopened since the cursor was
    given, so this reply starts from the beginning.
    """
    excerpt, records = await exchange.service.records(exchange.key, exchange.query(CaptureQuery))
    if exchange.reply_type == encoding.JSON:
        chunks = encoding.chunks(LazyList(len(excerpt.entries), records), encoding.JSON)
    else:
        chunks = (encoding.dumps(record, exchange.reply_type) for record in records)
    return await exchange.stream_chunks(
        chunks, {"X-Cursor": excerpt.cursor, "X-Restarted": str(excerpt.restarted).lower()}
    )


@routes.add("GET", "/v1/rollouts", READ, query=Listing, reply=RolloutPage)
async def get_rollouts(exchange: Exchange) -> Response:
    """A page of the run's rollouts."""
    return await exchange.stream(partial(list_rollouts, exchange.service.store, exchange.run, exchange.query(Listing)))


@routes.add("GET", "/v1/rollouts/{rollout_id}", READ, reply=PublicRecord)
async def get_rollout(exchange: Exchange) -> Response:
    """The rollout's public record. It holds no token-level arrays, and outlives them."""
    record = await exchange.service.public_record(exchange.key)

    def in_words() -> PublicRecord:
        if exchange.tokenizer:
            add_text(record.breaks, exchange.tokenizer.decode)
        return record

    return await exchange.stream(in_words)


@routes.add("DELETE", "/v1/rollouts/{rollout_id}", TRAIN, reply=Deleted)
async def delete_rollout(exchange: Exchange) -> Response:
    """Forgets the rollout, so that its id can be used again. Safe to repeat."""
    return exchange.reply(Deleted(await exchange.service.delete([exchange.key])))


@routes.add("GET", "/v1/runs", READ, reply=Runs)
async def get_runs(exchange: Exchange) -> Response:
    """Every run in the store."""
    return exchange.reply(await exchange.service.runs())


@routes.add("DELETE", "/v1/runs/{name}", TRAIN, reply=Deleted)
async def delete_run(exchange: Exchange) -> Response:
    """Forgets every rollout of the run."""
    run = checked_id("the URL's run", exchange.request.path_params["name"])
    return exchange.reply(Deleted(await exchange.service.delete_run(run)))
