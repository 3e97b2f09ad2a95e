"""Pushes engines' raw replies. Only the server reads their tokens, so its landmarks tell when a call has vanished."""

import uuid
from typing import Any

import msgpack
from xxhash import xxh3_128_hexdigest

from rollstitch.client.compression import Compressor
from rollstitch.client.connection import Connection
from rollstitch.client.debts import UNDELIVERED, Debts
from rollstitch.client.pushing import error_of, unencodable
from rollstitch.errors import Rejected
from rollstitch.records.fields import checked_id
from rollstitch.records.replies import Rejection
from rollstitch.records.stand_in import Ids, ids_of
from rollstitch.wire import encoding


class Completions:
    def __init__(self, connection: Connection, compressor: Compressor, debts: Debts) -> None:
        self._connection, self._compressor, self._debts = connection, compressor, debts
        self._nicknames: set[str] = set()  # under which calls that have no id are owed

    async def push(self, rollout_id: str, body: dict[str, Any]) -> list[str]:
        path, given_id = f"/v1/rollouts/{checked_id('rollout_id', rollout_id)}/completions", body.get("model_call_id")
        ids = _ids(rollout_id, body)
        follows = body.pop("follows", None) or self._compressor.landmark(rollout_id, ids["attempt"])
        try:
            content = encoding.pack(body | {"request": dict(body["request"]), "follows": follows})
        except Exception as error:  # converting a caller's array runs the caller's code
            self.owe(rollout_id, body, f"its reply was never stored: {unencodable(error)!a}")
            await self._debts.pay()
            raise Rejected("invalid_record", f"the reply for {rollout_id}: {unencodable(error)}") from error
        if not given_id:  # the server names such a call, so until it answers, the bytes must stand for it
            ids["model_call_id"] = f"undelivered-{xxh3_128_hexdigest(content.removesuffix(encoding.pack(follows)))}"
        try:
            report = msgpack.unpackb((await self._connection.send("POST", path, content, lane="push")).content)
        except BaseException:
            self._debts.add("begin", ids, UNDELIVERED)
            if not given_id:
                self._nicknames.add(ids["model_call_id"])
            raise
        if ids["model_call_id"] in self._nicknames:
            self._nicknames.discard(ids["model_call_id"])
            self._debts.add("cancel", ids, "it arrived under the id that the server gave it")
        if report["landmark"] and not body.get("side_call"):  # no later prompt holds a side call's reply
            self._compressor.set_landmark(rollout_id, ids["attempt"], report["landmark"])
        await self._debts.pay()
        if report["rejected"]:
            raise error_of(Rejection(**report["rejected"][-1]))
        return list(report["model_call_ids"])

    def owe(self, rollout_id: str, body: dict[str, Any], reason: str) -> None:
        """For a reply that was never encoded."""
        ids = _ids(rollout_id, body)
        self._debts.add("begin", ids | {"model_call_id": ids["model_call_id"] or f"unsent-{uuid.uuid4().hex}"}, reason)


def _ids(rollout_id: str, body: dict[str, Any]) -> Ids:
    stated = {"model_call_id": body.get("model_call_id"), "attempt": body.get("attempt") or 0}
    return ids_of({"rollout_id": rollout_id} | stated)
