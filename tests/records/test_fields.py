import pytest
from pydantic import TypeAdapter, ValidationError

from rollstitch.records.fields import AnyObject, JsonObject, Listed

BINARY_KEYS = dict.fromkeys(number.to_bytes(2) for number in range(1000))


@pytest.mark.parametrize(
    ("kind", "value"), [(JsonObject, BINARY_KEYS), (AnyObject, BINARY_KEYS), (Listed[str], [0] * 1000)]
)
def test_a_thousand_wrong_keys_or_items_make_one_fault(kind, value):
    with pytest.raises(ValidationError) as raised:
        TypeAdapter(kind).validate_python(value, strict=True)
    assert raised.value.error_count() == 1
