"""Placeholder ids hide which image or sound a model saw, so calls with different media must be told apart here."""

from typing import Any

import orjson
import xxhash

from rollstitch.records.errors import shown

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "tool_reference")
_TEXT_KEYS = {"type", "text"}
_MEDIA_FIELDS = ("image_data", "audio_data", "video_data", "multimodal_data", "content_parts", "features")
_PROCESSING_FIELDS = ("mm_processor_kwargs", "media_io_kwargs", "images_config", "max_dynamic_patch")
_LONGEST_PATH = 4096  # a longer string without a scheme can only be the content itself
_NO_REFERENCE = ("type", "detail", "format", "text", "modality", "data")


class Media:
    """What a request showed the model besides text."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._placed = _placed(request.get("features"))
        parts = [] if self._placed else _parts(request)
        self._is_inline = all(map(_is_inline, parts))
        described = [parts, [request.get(name) for name in _PROCESSING_FIELDS]]
        self._digest = xxhash.xxh3_128_hexdigest(orjson.dumps(described, option=orjson.OPT_SORT_KEYS)) if parts else ""

    def spans(self, model_call_id: str) -> list[dict[str, Any]] | None:
        """Where the engine does not place the media, one span on the first token stands for them all."""
        if not self._digest:
            return self._placed or None
        # What is behind a URL or a path can change between calls, so such a call matches no other.
        digest = self._digest if self._is_inline else f"{self._digest}:{model_call_id}"
        return [{"offset": 0, "length": 1, "digest": f"unplaced:{digest}"}]


def _placed(features: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The spans in a request to vLLM's generate route."""
    if not features:
        return []
    spans = []
    for modality, places in (features.get("mm_placeholders") or {}).items():
        digests = features["mm_hashes"][modality]
        if len(digests) != len(places):
            raise ValueError(f"features has {len(digests)} hashes for {len(places)} places of {shown(modality)}")
        spans += [
            {"offset": place["offset"], "length": place["length"], "digest": digest}
            for place, digest in zip(places, digests, strict=True)
        ]
    return sorted(spans, key=lambda span: span["offset"])


def _parts(request: dict[str, Any]) -> list[Any]:
    contents = [message.get("content") for message in request.get("messages") or ()]
    parts = [part for content in contents if isinstance(content, list) for part in content if _is_media(part)]
    prompt = request.get("prompt")
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        holders = [request, *(each for each in prompt if isinstance(each, dict))]
    else:
        holders = [request, prompt] if isinstance(prompt, dict) else [request]
    return parts + [holder[name] for holder in holders for name in _MEDIA_FIELDS if holder.get(name)]


def _is_media(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    # vLLM lets a part leave out its type.
    return part["type"] not in _TEXT_PARTS if part.get("type") else not part.keys() <= _TEXT_KEYS


def _is_inline(value: object) -> bool:
    if isinstance(value, dict):
        return all(name in _NO_REFERENCE or _is_inline(inner) for name, inner in value.items())
    if isinstance(value, list):
        return all(map(_is_inline, value))
    if isinstance(value, str):
        return value.startswith("data:") or (len(value) > _LONGEST_PATH and "://" not in value[:16])
    return True
