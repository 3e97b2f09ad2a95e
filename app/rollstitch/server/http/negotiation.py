"""Which media type a body is in, and which one the reply should be in."""

from functools import lru_cache

from rollstitch.errors import NotAcceptable, UnsupportedMedia, shown
from rollstitch.wire.encoding import JSON, MSGPACK, NDJSON

DOCUMENTS = (JSON, MSGPACK)
STREAMS = (JSON, MSGPACK, NDJSON)
_ALIASES = {"application/x-msgpack": MSGPACK, "application/vnd.msgpack": MSGPACK, "application/jsonl": NDJSON}


def _bare(media_type: str) -> str:
    name = media_type.partition(";")[0].strip().lower()
    return _ALIASES.get(name, name)


def body_type(content_type: str, allowed: tuple[str, ...]) -> str:
    media_type = _bare(content_type) or JSON
    if media_type not in allowed:
        detail = f"Content-Type is {shown(content_type)}; send {' or '.join(allowed)}"
        raise UnsupportedMedia("unsupported_media_type", detail)
    return media_type


@lru_cache(maxsize=256)
def reply_type(accept: str, content_type: str, offered: tuple[str, ...]) -> str:
    """With no preference, a msgpack request gets msgpack and any other JSON."""
    weights = dict(map(_weighted, (accept.strip() or "*/*").split(",")))
    anything = weights.get("application/*", weights.get("*/*", 0.0))
    natural = MSGPACK if _bare(content_type) == MSGPACK else JSON
    best = max(offered, key=lambda offer: (weights.get(offer, anything), offer in weights, offer == natural))
    if weights.get(best, anything) <= 0:
        raise NotAcceptable("not_acceptable", f"Accept is {shown(accept)}; accept {' or '.join(offered)}")
    return best


def _weighted(media_range: str) -> tuple[str, float]:
    weight = media_range.replace(" ", "").partition(";q=")[2].partition(";")[0]
    return _bare(media_range), float(weight) if weight.isascii() and weight.replace(".", "", 1).isdigit() else 1.0
