"""Reads a row of a chat corpus: our own form, OpenAI's ``messages`` or ShareGPT's ``conversations``.

Corpora carry fields of their own, so an unknown one is ignored, unless it looks like one of ours misspelt.
"""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from rollstitch.errors import Invalid, shown

LEDGER_LABEL = "Notes:"
_FORMS = {"turns": ("role", "content"), "messages": ("role", "content"), "conversations": ("from", "value")}
_ROW_FIELDS = frozenset({*_FORMS, "system", "reference", "source", "source_id"})
_TURN_FIELDS = frozenset({"role", "content", "from", "value", "thinking", "weight"})
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}
_NEAR_MISSES = {"system_prompt": "system", "system_message": "system", "notes": "thinking"}


class Conversation(NamedTuple):
    """N turns, as parallel lists: a corpus has too many for an object each."""

    system: str | None
    roles: list[str]  # [N]
    contents: list[str]  # [N]
    notes: list[list[str]]  # [N]; trimmed, none blank
    taught: list[int]  # the turns that give an example
    reference: str | None  # of the last of them
    source: str
    source_id: str | None


def read_conversation(row: object, source: str = "") -> Conversation:
    """``source`` is for a row that names none."""
    if not isinstance(row, dict):
        _refuse(f"it is {shown(row)}; give one object for each conversation")
    if not row.keys() <= _ROW_FIELDS:
        _refuse_misspelling("", row, _ROW_FIELDS)
    form = _form_of(row)
    roles, contents, notes, taught = _read_turns(form, row[form])
    system = None if row.get("system") is None else checked_system("system", row["system"])
    if roles[0] == "system":
        if system and system != contents[0]:
            _refuse(f"system and {form}[0] are different system prompts; keep one")
        system = contents[0]
        del roles[0], contents[0], notes[0]
        taught = [turn - 1 for turn in taught]
    if taught and taught[0] == 0:
        del taught[0]  # an opening turn answers nothing
    reference = _label("reference", row.get("reference"))
    if taught and "assistant" in roles[taught[-1] + 1 :]:
        reference = None  # it belongs to a turn that is not taught
    source = _label("source", row.get("source")) or source
    source_id = _label("source_id", row.get("source_id"))
    return Conversation(system, roles, contents, notes, taught, reference, source, source_id)


def read_at(place: str, row: object, source: str = "") -> Conversation:
    try:
        return read_conversation(row, source)
    except Invalid as error:
        raise Invalid(error.code, f"{place}: {error.detail}") from None


def read_conversations(rows: Iterable[object]) -> Iterable[Conversation]:
    return (read_at(f"conversations[{index}]", row) for index, row in enumerate(rows))


def checked_system(place: str, text: object) -> str:
    if not isinstance(text, str):
        _refuse(f"{place} is {shown(text)}; give text")
    if LEDGER_LABEL in text and text.rstrip().splitlines()[-1].lstrip().startswith(LEDGER_LABEL):
        _refuse(f"{place} ends in a line that starts with {LEDGER_LABEL!r}, and would pass for the ledger; reword it")
    return text


def _form_of(row: dict[str, Any]) -> str:
    # Tables that mix the forms give each row the others' columns too, empty.
    forms = [name for name in _FORMS if row.get(name)]
    if len(forms) > 1:
        _refuse(f"{' and '.join(forms)} both hold turns; keep one")
    if not forms:
        _refuse("turns is missing or empty; give turns, OpenAI's messages or ShareGPT's conversations")
    if not isinstance(row[forms[0]], list):
        _refuse(f"{forms[0]} is {shown(row[forms[0]])}; give a list of turns")
    return forms[0]


def _read_turns(form: str, turns: list[Any]) -> tuple[list[str], list[str], list[list[str]], list[int]]:
    roles, contents, notes, taught = [], [], [], []
    for index, turn in enumerate(turns):
        role_field, content_field = _FORMS[form]
        try:
            role, content = _ROLES[turn[role_field]], turn[content_field]
            is_usual = type(content) is str and role != "system" and len(turn) == 2 + ("thinking" in turn)
        except (KeyError, TypeError):
            is_usual = False
        if not is_usual:
            role, content = _read_turn(f"{form}[{index}]", turn)
        roles.append(role)
        contents.append(content)
        thinking = turn.get("thinking")
        notes.append([] if thinking is None else _read_notes(form, index, role, thinking))
        if role == "assistant" and (is_usual or turn.get("weight") != 0):
            taught.append(index)
    return roles, contents, notes, taught


def _read_turn(place: str, turn: object) -> tuple[str, str]:
    if not isinstance(turn, dict):
        _refuse(f"{place} is {shown(turn)}; give an object with a role and its content")
    _refuse_misspelling(f"{place}.", turn, _TURN_FIELDS)
    role_field, content_field = ("from", "value") if turn.get("from") is not None else ("role", "content")
    name, content = turn.get(role_field), turn.get(content_field)
    if not isinstance(name, str) or (role := _ROLES.get(name.strip().lower())) is None:
        _refuse(f"{place}.{role_field} is {_found(name)}; use user, assistant, system or tool")
    for field in ("tool_calls", "function_call"):
        if turn.get(field):
            _refuse(f"{place}.{field} has no ChatML form; write the call into the content, as your model spells it")
    if turn.get("weight") not in (None, 0, 1):
        _refuse(f"{place}.weight is {shown(turn['weight'])}; use 0 for a turn that gives no example, or 1")
    text = _read_content(f"{place}.{content_field}", content)
    return role, checked_system(f"{place}.{content_field}", text) if role == "system" else text


def _read_content(place: str, content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        _refuse(f"{place} is {_found(content)}; give text")
    for index, part in enumerate(content):
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            _refuse(f"{place}[{index}] is not a text part; examples hold only text, so remove it")
    return "".join(part["text"] for part in content)


def _read_notes(form: str, index: int, role: str, thinking: object) -> list[str]:
    listed: Any = thinking if isinstance(thinking, list) else [thinking]
    try:
        notes = list(filter(None, map(str.strip, listed)))
    except TypeError:
        wrong = next(note for note in listed if not isinstance(note, str))
        _refuse(f"{form}[{index}].thinking holds {shown(wrong)}; give a list of notes, each of them text")
    if notes and role != "assistant":
        _refuse(f"{form}[{index}].thinking is on a {role} turn; only the assistant has notes")
    return notes


def _label(field: str, value: object) -> str | None:
    """Tables turn "12" into 12, or into 12.0 in a column with gaps."""
    if value is None or isinstance(value, str):
        return value or None
    if isinstance(value, bool) or not isinstance(value, int | float):
        _refuse(f"{field} is {shown(value)}; give text")
    if value != value:
        return None  # NaN is a table's gap
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _refuse_misspelling(place: str, fields: Mapping[Any, Any], known: frozenset[str]) -> None:
    for name, value in fields.items():
        if name not in known and value and (meant := _meant(str(name)[:80], known)) and meant not in fields:
            _refuse(f"{place}{str(name)[:80]} is not a known field; did you mean {meant}?")


@lru_cache(maxsize=1024)
def _meant(name: str, known: frozenset[str]) -> str | None:
    name = name.strip().lower()
    alike = get_close_matches(_NEAR_MISSES.get(name, name), known, n=1, cutoff=0.82)
    # A row has one of the forms, and its absence has an error of its own.
    return alike[0] if alike and alike[0] not in _FORMS else None


def _found(value: object) -> str:
    return "missing" if value is None else shown(value)


def _refuse(detail: str) -> NoReturn:
    raise Invalid("invalid_conversation", detail)
