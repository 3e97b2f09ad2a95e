"""Parts of a reply that an API cannot carry as they are. Each is spelled so that its echo can be read back."""

import base64
import binascii
import re

import orjson

_PLAIN_ID = re.compile(r"[A-Za-z0-9_-]+")  # Anthropic's pattern, to which some clients cut an id down
_ESCAPED = "escaped_"
_SEAL = base64.b64encode(b"rollstitch:1").decode()


def agent_call_id(engine_id: str) -> str:
    if _PLAIN_ID.fullmatch(engine_id) and not engine_id.startswith(_ESCAPED):
        return engine_id
    return _ESCAPED + base64.urlsafe_b64encode(engine_id.encode()).decode().rstrip("=")


def engine_call_id(agent_id: str) -> str:
    """Some templates print it, as Kimi's does ``functions.search:0``."""
    if not agent_id.startswith(_ESCAPED):
        return agent_id
    try:
        return base64.urlsafe_b64decode(agent_id.removeprefix(_ESCAPED) + "==").decode()
    except ValueError:
        return agent_id


def sealed(reasoning: str) -> str:
    """For the opaque field that an agent hands back. It is no secret and no proof: the captures are the proof."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unsealed(seal: str | None) -> str:
    """Empty for another provider's, which no engine could read."""
    return binascii.a2b_base64(seal[len(_SEAL) :]).decode() if seal and seal.startswith(_SEAL) else ""


def object_arguments(arguments: str) -> str:
    """A model may write anything. A ``tool_use`` block holds only an object, and SGLang renders nothing else."""
    try:
        if isinstance(orjson.loads(arguments), dict):
            return arguments
    except orjson.JSONDecodeError:
        if not arguments.strip():
            return "{}"
    return orjson.dumps({"invalid_arguments": arguments}).decode()
