"""The evidence routes. Only `extract` reads the store. In msgpack, a document or a file travels as one bin."""

from collections.abc import Callable
from typing import Any

from rollstitch.evidence import Evidence, combine, enrich, report, tables
from rollstitch.evidence.flat import sendable
from rollstitch.evidence.formats import table_file
from rollstitch.evidence.page import POLICY
from rollstitch.evidence.requests import Combination, Enrichment, Extraction, TableExport, Tabulation, Verification
from rollstitch.evidence.schema import EvidenceDocument
from rollstitch.evidence.stored import extract_run
from rollstitch.server.http.access import READ
from rollstitch.server.http.exchange import Exchange
from rollstitch.server.http.negotiation import DOCUMENTS, body_type
from rollstitch.server.http.routing import Routes
from rollstitch.wire import encoding
from rollstitch.wire.parsing import parse_document

routes = Routes(is_side_work=True)
_PAGE, _FILE = ("text/html", encoding.MSGPACK), ("application/octet-stream", encoding.MSGPACK)


@routes.add("POST", "/v1/evidence/extract", READ, body=Extraction, reply=EvidenceDocument)
async def extract_evidence(exchange: Exchange) -> None:
    """The evidence of the run, or of a filter within it, as canonical JSON. In msgpack, a bin of those bytes."""
    request = await exchange.document(Extraction)
    await _exactly(exchange, lambda: extract_run(exchange.service.store, exchange.run, request).to_bytes())


@routes.add("POST", "/v1/evidence/verify", READ, body=EvidenceDocument, reply=Verification)
async def verify_evidence(exchange: Exchange) -> None:
    """Checks a document's exact bytes, its SHA-256, its schema and its references."""
    media_type = body_type(exchange.content_type, DOCUMENTS)
    data = await exchange.body()

    def verify() -> Verification:
        sent = parse_document(data, media_type) if media_type == encoding.MSGPACK else data
        return Verification.of(Evidence.from_request(sent))

    await exchange.reply_with(verify)


@routes.add("POST", "/v1/evidence/combine", READ, body=Combination, reply=EvidenceDocument)
async def combine_evidence(exchange: Exchange) -> None:
    """One document from several, whatever their order."""
    request = await exchange.document(Combination)
    await _exactly(exchange, lambda: combine(request.evidence).to_bytes())


@routes.add("POST", "/v1/evidence/enrich", READ, body=Enrichment, reply=EvidenceDocument)
async def enrich_evidence(exchange: Exchange) -> None:
    """The document with outside rows attached. A row that does not join is an error."""
    request = dict(await exchange.document(Enrichment))
    await _exactly(exchange, lambda: enrich(request.pop("evidence"), **request).to_bytes())


@routes.add("POST", "/v1/evidence/tables", READ, body=Tabulation, reply=dict[str, dict[str, list[Any]]])
async def evidence_tables(exchange: Exchange) -> None:
    """Family by scene, all steps by scene and the risk set, each as its columns."""
    request = await exchange.document(Tabulation)

    def columns() -> dict[str, Any]:
        found = tables(request.evidence, request.horizon)
        return {name: dict(sendable(table).columns) for name, table in found.items()}

    await exchange.reply_with(columns)


@routes.add("POST", "/v1/evidence/export", READ, body=TableExport, reply=bytes, gives=_FILE)
async def export_evidence(exchange: Exchange) -> None:
    """One table as a Parquet or CSV file."""
    request = await exchange.document(TableExport)
    await _exactly(exchange, lambda: table_file(request))


@routes.add("POST", "/v1/evidence/report", READ, body=Tabulation, reply=str, gives=_PAGE)
async def evidence_report(exchange: Exchange) -> None:
    """One self-contained HTML page."""
    request = await exchange.document(Tabulation)
    exchange.reply_headers["Content-Security-Policy"] = POLICY
    await _exactly(exchange, lambda: report(request.evidence, request.horizon).encode())


async def _exactly(exchange: Exchange, make: Callable[[], bytes]) -> None:
    await (exchange.reply_with(make) if exchange.reply_type == encoding.MSGPACK else exchange.reply_bytes(make))
