"""The routes that answer with trajectories. Only here are the service's deliveries encoded."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from rollstitch.assembly.response import with_response
from rollstitch.records import replies
from rollstitch.records.carrier import CARRIER_FIELDS
from rollstitch.records.requests import BatchRequest, SealRequest, View
from rollstitch.records.sample import Sample
from rollstitch.records.trajectory import Trajectory
from rollstitch.server.http.access import READ, TRAIN
from rollstitch.server.http.exchange import Exchange
from rollstitch.server.http.routing import RouteTable
from rollstitch.service import seal as sealing
from rollstitch.service.batches import seal_all
from rollstitch.service.delivery import Delivery
from rollstitch.service.snapshots import Look
from rollstitch.wire import encoding
from rollstitch.wire.encoding import Chunk, LazyList, LazyMap, ListInPieces, Plain, field_by_field

routes = RouteTable()
_WRITTEN_WHOLE_BYTES = 4 * 2**20
_JSON_GROWTH = 3  # an array is spelt out whole, in about this many times its bytes


@routes.add("POST", "/v1/rollouts/{rollout_id}/seal", TRAIN, body=SealRequest, reply=Trajectory)
async def seal(exchange: Exchange) -> None:
    """Freezes the rollout and returns its trajectory. Masking is an answer, not an error."""
    key, request = exchange.key, await exchange.document(SealRequest)
    await _send(exchange, await sealing.seal(exchange.service, key, request, exchange.share))


@routes.add("GET", "/v1/rollouts/{rollout_id}/trajectory", READ, query=View, reply=Trajectory)
async def get_trajectory(exchange: Exchange) -> None:
    """A sealed rollout again, in any view."""
    exchange.end_if_caller_leaves()
    look = Look(exchange.key, exchange.query(View))
    await _send(exchange, await sealing.deliver_one(exchange.service, look, exchange.share))


@routes.add("POST", "/v1/batches", TRAIN, body=BatchRequest, reply=replies.Batch)
async def seal_batch(exchange: Exchange) -> None:
    """Seals many rollouts and streams their trajectories in the order asked. With `seal` false, it only reads."""
    request = await exchange.document(BatchRequest)
    batch = await seal_all(exchange.service, exchange.run, request, exchange.share)
    await send_batch(exchange, len(request.rollouts), batch.blocks())


async def send_batch(exchange: Exchange, length: int, blocks: AsyncGenerator[list[Delivery], None]) -> None:
    trajectories, left = ListInPieces("trajectories", length, exchange.reply_type), length
    async with aclosing(blocks):
        async for block in blocks:
            left -= len(block)
            cannot_fail = not left and not any(delivery.rebuild for delivery in block)  # which reads the store
            await exchange.write(trajectories.add(map(_for_the_wire, block)), cannot_fail)
    exchange.reply_encoded(trajectories.end())


async def _send(exchange: Exchange, delivery: Delivery) -> None:
    if exchange.reply_type != encoding.MSGPACK:
        exchange.share.add_reply(_JSON_GROWTH * delivery.size)
    elif delivery.view.format != "response" and _is_small(delivery):
        return exchange.reply(_for_the_wire(delivery))
    return await exchange.write(_chunks(delivery, exchange.reply_type))


def _is_small(delivery: Delivery) -> bool:
    return delivery.rebuild is None and max(delivery.size, delivery.reply_size) < _WRITTEN_WHOLE_BYTES


def _chunks(delivery: Delivery, media_type: str) -> Iterator[Chunk]:
    yield from encoding.chunks(_for_the_wire(delivery), media_type)  # lazily, so that a worker does it


def _for_the_wire(delivery: Delivery) -> Any:
    trajectory = delivery.trajectory
    if delivery.view.format == "response":
        return with_response(replace(trajectory, samples=list(delivery.samples())))
    name, rows = ("tree", delivery.tree()) if delivery.view.format == "tree" else ("samples", delivery.samples())
    if _is_small(delivery):
        whole = trajectory.envelope() | {name: list(rows)}
        has_null_logprobs = any(branch.sampling_mask for branch in delivery.kept)  # which are left out
        return whole if has_null_logprobs else Plain(whole)
    in_pieces = LazyList(delivery.sample_count, map(_in_pieces, rows))
    return LazyMap(trajectory.envelope() | {"calls": Plain(trajectory.calls), name: in_pieces})


def _in_pieces(sample: Sample) -> LazyMap:
    fields = field_by_field(sample)
    fields["turns"] = Plain(sample.turns)
    fields.update((name, field_by_field(fields[name])) for name in CARRIER_FIELDS if fields[name])
    return fields
