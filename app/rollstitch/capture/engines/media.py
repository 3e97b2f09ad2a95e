"""Placeholder ids hide which image or sound a model saw, so calls with different media must be told apart here."""

from typing import Any

import orjson
import xxhash

from rollstitch.capture.fields import Json, omitting
from rollstitch.records.media import ORDERED

Placeholders = dict[str, list[tuple[int, int]]]  # the offset and length of each medium, by modality
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "tool_reference")
_TEXT_KEYS = {"type", "text"}
_MEDIA_FIELDS = ("image_data", "audio_data", "video_data", "multimodal_data", "content_parts")
_PROCESSING_FIELDS = ("mm_processor_kwargs", "media_io_kwargs", "images_config", "max_dynamic_patch")
_LONGEST_PATH = 4096  # a longer string without a scheme can only be the content itself
_NO_REFERENCE = ("type", "detail", "format", "text", "modality")


def placeholders_in(given: Json) -> Placeholders:
    """Reads vLLM's ``mm_placeholders``."""
    return {modality: [(place["offset"], place["length"]) for place in places] for modality, places in given.items()}


def media_spans(request: Json, replied: Placeholders, model_call_id: str) -> list[Json] | None:
    """Each medium in its place. A chat's have only an order, and for any others one span stands for them all."""
    if features := request.get("features"):
        places, digests = placeholders_in(features["mm_placeholders"]), features["mm_hashes"]
    elif not (parts := _parts(request)):
        return None
    elif parts == _chat_parts(request):
        named = (ORDERED + _digest(part, request, model_call_id) for part in parts)
        return [{"offset": at, "length": 1, "digest": digest} for at, digest in enumerate(named)]
    else:
        places, digests = replied, {}
        if replied:
            for part in request.get("content_parts", ()):
                modality = part["type"].removeprefix("input_").partition("_")[0]
                digests.setdefault(modality, []).append(_digest(part, request, model_call_id))
        if not places or _counts(places) != _counts(digests):
            return [{"offset": 0, "length": 1, "digest": f"unplaced:{_digest(parts, request, model_call_id)}"}]
    spans = sorted(pair for modality in places for pair in zip(places[modality], digests[modality], strict=True))
    return [{"offset": offset, "length": length, "digest": digest} for (offset, length), digest in spans] or None


def has_media(request: Json) -> bool:
    return bool(_parts(request))


def is_same_when_sent_again(request: Json) -> bool:
    return _is_inline(_parts(request))


def _counts(by_modality: dict[str, list[Any]]) -> dict[str, int]:
    return {modality: len(each) for modality, each in by_modality.items()}


def _digest(media: object, request: Json, model_call_id: str) -> str:
    # What is behind a URL or a path can change between calls, so such a call matches no other.
    described = [media, [request.get(name) for name in _PROCESSING_FIELDS], _is_inline(media) or model_call_id]
    return xxhash.xxh3_128_hexdigest(orjson.dumps(described, option=orjson.OPT_SORT_KEYS))


def _chat_parts(request: Json) -> list[Json]:
    contents = [message.get("content") for message in request.get("messages") or ()]
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [omitting(part, "cache_control") for part in parts if _is_media(part)]


def _parts(request: Json) -> list[Any]:
    prompt = request.get("prompt")
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        holders = [request, *(each for each in prompt if isinstance(each, dict))]
    else:
        holders = [request, prompt] if isinstance(prompt, dict) else [request]
    return _chat_parts(request) + [holder[name] for holder in holders for name in _MEDIA_FIELDS if holder.get(name)]


def _is_media(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    # vLLM lets a part leave out its type.
    return part["type"] not in _TEXT_PARTS if part.get("type") else not part.keys() <= _TEXT_KEYS


def _is_inline(value: object) -> bool:
    if isinstance(value, dict):
        return all(
            "://" not in str(inner)[:16] if name == "data" else name in _NO_REFERENCE or _is_inline(inner)
            for name, inner in value.items()
        )
    if isinstance(value, list):
        return all(map(_is_inline, value))
    if isinstance(value, str):
        return value.startswith("data:") or (len(value) > _LONGEST_PATH and "://" not in value[:16])
    return True
