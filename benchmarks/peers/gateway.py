"""rllm-model-gateway with its defaults, on its SQLite store. It replies first and stores the trace afterwards."""

import asyncio
import sys
from contextlib import closing
from pathlib import Path

import apsw
import numpy as np
import orjson

from benchmarks.harness.servers import serve_app, wait_until
from benchmarks.harness.workloads import Rollout, require

_TRACES = "FROM traces JOIN trace_sessions USING (trace_id) WHERE session_id = ?"


async def check_traces(store: Path, rollout: Rollout, session_ids: list[str]) -> None:
    """From its file, as its own route takes longer to encode the traces than the calls took."""

    def check(database: apsw.Connection, session_id: str) -> None:
        count = f"SELECT count(*) {_TRACES}"
        wait_until(lambda: database.execute(count, [session_id]).get == len(rollout.calls), "the gateway's traces")
        calls = {len(call.prompt): call for call in rollout.calls}
        for (data,) in database.execute(f"SELECT data {_TRACES}", [session_id]):
            trace = orjson.loads(data)
            call = calls.pop(len(trace["prompt_token_ids"]))
            wanted = {"prompt_token_ids": call.prompt, "completion_token_ids": call.generation}
            for name, values in (wanted | {"logprobs": call.logprobs}).items():
                require(np.array_equal(trace[name], values), f"the gateway stored wrong {name}")

    with closing(apsw.Connection(str(store))) as database:
        database.set_busy_timeout(60_000)
        for session_id in session_ids:
            await asyncio.to_thread(check, database, session_id)


if __name__ == "__main__":
    from rllm_model_gateway import GatewayConfig, create_app

    serve_app(create_app(GatewayConfig(workers=[{"url": f"{sys.argv[1]}/v1"}], db_path=sys.argv[2])), lifespan="on")
