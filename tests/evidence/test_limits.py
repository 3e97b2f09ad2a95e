"""A small request makes neither a huge error nor a huge reply, and a large cell is no fault."""

import json

import duckdb
import pytest

from rollstitch import Invalid
from rollstitch.errors import TooLarge
from rollstitch.evidence import Evidence, combine, enrich, export, flat_table
from rollstitch.evidence.enrichment import JOINS
from tests.evidence.small_store import add, cells
from tests.support import call

WHY = {"commit": "1"}


@pytest.mark.parametrize("field", [*JOINS, "evidence"])
async def test_a_long_list_is_refused_at_its_first_bad_item(field, evidence, http):
    action, body = "enrich", {"evidence": evidence.to_payload(), "analysis_provenance": WHY}
    if field == "evidence":
        action, body = "combine", {}
    reply = await http.post(f"/v1/evidence/{action}", json=body | {field: [{}] * 50_000})
    assert reply.status_code == 422
    assert f"{field}[0]" in reply.json()["detail"]
    assert f"{field}[1]" not in reply.json()["detail"]


async def test_a_flood_of_unknown_fields_is_counted_and_not_read(evidence):
    flooded = evidence.to_payload() | {str(number): 0 for number in range(5000)}
    with pytest.raises(Invalid, match="5000 fields that do not fit"):
        Evidence.from_bytes(json.dumps(flooded).encode())
    with pytest.raises(Invalid, match="an object of 5002 fields"):
        Evidence.from_payload(flooded)


@pytest.mark.parametrize(("table", "column"), [("scenes", "scene_id"), ("rollouts", "rollout_id")])
async def test_an_id_that_other_ids_repeat_is_bounded(table, column, evidence):
    payload = evidence.to_payload()
    payload["evidence"]["strata"][0]["tables"][table][column][0] = "x" * 2000
    with pytest.raises(Invalid, match=f"{table}.{column}.0 does not fit"):
        Evidence.from_payload(payload)


async def test_labels_repeated_over_a_long_horizon_are_refused(evidence, client):
    labelled = await client.extract_evidence("c" * 1000, "s" * 1000, store_label="x" * 1000)
    with pytest.raises(TooLarge, match="lower horizon"):
        await client.evidence_tables(labelled, 100_000)
    with pytest.raises(TooLarge, match="lower horizon"):
        await client.export_evidence(labelled, "risk_set", format="csv", horizon=100_000)


async def test_text_that_enrich_would_copy_too_often_is_refused(client):
    await add(client, "r", [call("a", [1], [2])])
    many = combine([await client.extract_evidence("c", str(stage), store_label="east") for stage in range(40)])
    state = {"store_id": "east", "checkpoint_digest": "0" * 64, "label_source_digest": "1" * 64}
    large = {"text": "x" * 2**23}
    with pytest.raises(TooLarge, match=r"model_states\[0\]: attributes is copied"):
        enrich(many, WHY, model_states=[state | {"attributes": large}])
    with pytest.raises(TooLarge, match="analysis_provenance is copied"):
        enrich(many, large, model_states=[state])


async def test_parquet_holds_a_row_past_duckdbs_default_size(evidence, tmp_path):
    rich = enrich(evidence, WHY, timings=[{"phase": "all", "seconds": 1, "attributes": {"log": "x" * 40_000_000}}])
    export(rich, tmp_path / "out")
    found = duckdb.read_parquet(str(tmp_path / "out" / "timings.parquet")).select("length(attributes)").fetchall()
    assert found == [(len(text),) for (text,) in cells(flat_table(rich, "timings"), "attributes")]
