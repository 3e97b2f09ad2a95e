"""Schemathesis against a server of its own: no 5xx, no reply later than 10 s, and every reply as the schema says."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from io import BytesIO
from pathlib import Path
from urllib.parse import urlencode

import msgpack
import schemathesis

from benchmarks.harness.servers import REPOSITORY, serving

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
LONGEST_QUERY = 60_000  # past a URL of 64 KiB the HTTP parser answers, and the service never sees the request


@schemathesis.hook
def filter_case(context: object, case: schemathesis.Case) -> bool:
    return len(urlencode(case.query or {}, doseq=True, errors="surrogatepass")) <= LONGEST_QUERY


@schemathesis.hook
def before_call(context: object, case: schemathesis.Case, kwargs: object) -> None:
    for body in case.body if isinstance(case.body, list) else [case.body]:
        if not isinstance(body, dict):
            continue
        # A seal may be asked to wait for an hour, which is no hang.
        if isinstance(wait := body.get("wait_seconds"), int | float) and 0.01 < wait <= 3600:
            body["wait_seconds"] = 0.01
        # A schema cannot say that these agree, and a capture in which they do not never reaches the store.
        if isinstance(tokens := body.get("generation_token_ids"), list) and body.get("generation_log_probs") == []:
            body["generation_log_probs"] = [-1.0] * len(tokens)
        if "rollout_id" in body and "rollout_id" in (case.path_parameters or {}):
            body["rollout_id"] = case.path_parameters["rollout_id"]


@schemathesis.deserializer("application/msgpack")
def from_msgpack(context: schemathesis.DeserializationContext, response: schemathesis.Response) -> object:
    def bins_as_text(fields: dict[str, object]) -> dict[str, object]:
        return {name: value.hex() if isinstance(value, bytes) else value for name, value in fields.items()}

    values = list(msgpack.Unpacker(BytesIO(response.content), object_hook=bins_as_text))
    offered = context.operation.definition.raw["responses"]["200"]["content"]
    if "application/x-ndjson" in offered:
        return values
    if isinstance(value := values[0], bytes):  # an evidence document or a file, as it is sent in the other type
        return json.loads(value) if "application/json" in offered else value.hex()
    return value


@schemathesis.deserializer("application/x-ndjson")
def from_lines(context: object, response: schemathesis.Response) -> object:
    return [json.loads(line) for line in response.content.splitlines()]


@schemathesis.serializer("application/msgpack")
def as_msgpack(context: object, value: object) -> bytes:
    def plain(other: object) -> object:
        return getattr(other, "data", str(other))  # Schemathesis's binary strings, and integers past 64 bits

    return msgpack.packb(value, default=plain, unicode_errors="surrogatepass")


@schemathesis.serializer("application/x-ndjson")
def as_lines(context: object, value: object) -> bytes:
    return "\n".join(json.dumps(each, default=str) for each in (value if isinstance(value, list) else [value])).encode()


def _main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", default="60", help="default: 60")
    parser.add_argument("--seed", default="0", help="default: 0")
    parser.add_argument("--phases", default="coverage,fuzzing,stateful", help="default: coverage,fuzzing,stateful")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder) / "store") as server:
        command = [
            *(Path(sys.executable).with_name("schemathesis"), "run", REPOSITORY / "openapi" / "openapi.json"),
            *("--url", server.url, "--checks", CHECKS, "--request-timeout", "10", "--max-redirects", "0"),
            *("--max-time", flags.seconds, "--seed", flags.seed, "--phases", flags.phases),
            *("--suppress-health-check", "all", "--generation-database", "none"),
        ]
        hooks = {"SCHEMATHESIS_HOOKS": "fuzz.api", "PYTHONPATH": str(REPOSITORY)}
        return subprocess.run(command, cwd=folder, env=os.environ | hooks).returncode


if __name__ == "__main__":
    sys.exit(_main())
