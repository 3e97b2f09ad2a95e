"""What a caller asks of the evidence functions, and the rows that `enrich` attaches."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema

from rollstitch.errors import Invalid
from rollstitch.evidence.document import Evidence
from rollstitch.evidence.schema import Count
from rollstitch.records.fields import Id, JsonObject, Label, Listed, StrictModel

Name = Annotated[Label, Field(min_length=1)]
Horizon = Annotated[int, Field(ge=1, le=100_000)]
Format = Literal["parquet", "csv"]


def _digest(text: str) -> str:
    if not (found := re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", text.lower())):
        raise ValueError("is not a SHA-256; give its 64 hexadecimal digits")
    return found[1]


def _evidence(value: Any) -> Evidence:
    if isinstance(value, Evidence):
        return value
    try:
        return Evidence.from_request(value)
    except Invalid as error:
        raise ValueError(f"fails verification: {error.detail}") from None


Digest = Annotated[str, AfterValidator(_digest)]
Verified = Annotated[
    Evidence,
    PlainValidator(_evidence),
    WithJsonSchema({"type": "object", "description": "An EvidenceDocument. In msgpack, a bin of its bytes."}),
]


class Extraction(StrictModel):
    """The filters' times are epoch seconds, and bound when a rollout was opened."""

    cohort_label: Name
    stage: Name
    store_label: Name | None = Field(None, description="Stands in for the store's random id.")
    task_id: Label | None = None
    group_id: Label | None = None
    since: float | None = None
    until: float | None = None
    gain_key: Name | None = Field(None, description="The key of a call's metadata that holds its gain.")
    leave_out_unsealed: bool = False
    min_rollouts: Count | None = None
    max_masked_share: Annotated[float, Field(ge=0, le=1)] | None = None


class Attachment(StrictModel):
    attributes: JsonObject | None = None


class Qualified(Attachment):
    """A qualifier may be left out if the row then still joins in one stratum only."""

    store_id: Name | None = None
    run: Id | None = None
    cohort_label: Name | None = None
    stage: Name | None = None


class RootRow(Qualified):
    source_manifest: str
    sample_index: Count
    sample_key: str


class ModelState(Attachment):
    store_id: Name
    checkpoint_digest: Digest
    label_source_digest: Digest


class TaskDisposition(Qualified):
    task_id: Label
    disposition: Name


class Timing(Qualified):
    rollout_id: Id | None = None
    phase: Name
    seconds: Annotated[float, Field(ge=0)]


class Nomination(Qualified):
    rollout_id: Id
    model_call_id: Label
    nomination: Name


class Analysis(StrictModel):
    analysis_provenance: Annotated[JsonObject, Field(min_length=1)]


class Enrichment(Analysis):
    evidence: Verified
    root_rows: Listed[RootRow] | None = None
    model_states: Listed[ModelState] | None = None
    dispositions: Listed[TaskDisposition] | None = None
    timings: Listed[Timing] | None = None
    nominations: Listed[Nomination] | None = None


class Combination(StrictModel):
    evidence: Annotated[Listed[Verified], Field(min_length=1)]


class Tabulation(StrictModel):
    evidence: Verified
    horizon: Horizon


class TableExport(StrictModel):
    evidence: Verified
    table: Label
    format: Format = "parquet"
    horizon: Horizon | None = Field(None, description="Needed for the tables that `tables` computes.")


@dataclass
class Verification:
    sha256: str
    schema_version: int
    strata: int
    rollouts: int

    @classmethod
    def of(cls, evidence: Evidence) -> "Verification":
        rollouts = sum(len(stratum.tables.rollouts.rollout_id) for stratum in evidence.strata)
        return cls(evidence.sha256, 1, len(evidence.strata), rollouts)
