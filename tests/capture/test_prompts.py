"""A long prompt reads as one parse of the whole reply would read it, whatever came before."""

import numpy as np
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstitch.capture.address import Address
from rollstitch.capture.prompts import Prompts

START = b",".join(b"%d" % id_ for id_ in range(2000))
SHAPES = [
    b'{"prompt_token_ids":[%b],"choices":[]}',
    b'{"choices":[{"prompt_token_ids":[%b]},{"prompt_token_ids":[1]}]}',
    b'{"kv_transfer_params":{"prompt_token_ids":[%b]},"prompt_token_ids":[1]}',
    b'[{"prompt_token_ids":[%b]}]',
]
ENDINGS = st.lists(st.sampled_from([b",5", b"5", b",", b",-1", b",1.5", b",true", b",[1]", b" ", b',"]"']), max_size=3)


def as_json(event):
    return orjson.dumps(event, option=orjson.OPT_SERIALIZE_NUMPY)


@given(st.lists(st.tuples(st.sampled_from(SHAPES), ENDINGS), max_size=6))
def test_any_series_of_replies_reads_as_it_parses(replies):
    prompts, address, read = Prompts(2**20), Address("a", "r", 0, ""), []
    for shape, ending in replies:
        data = shape % b"".join([START, *ending])
        try:
            expected = orjson.loads(data)
        except orjson.JSONDecodeError:
            with pytest.raises(orjson.JSONDecodeError):
                prompts.read(address, data, read.append)
        else:
            event = prompts.read(address, data, lambda event: read.append(as_json(event)))
            assert read.pop() == as_json(expected) and orjson.loads(orjson.dumps(event)) == expected


def test_a_prompt_that_changes_after_a_long_start_is_read_anew():
    prompts, address, read = Prompts(2**20), Address("a", "r", 0, ""), []
    for ending in (b",1,2", b",3,2,4"):
        prompts.read(address, SHAPES[0] % (START + ending), lambda event: read.append(event["prompt_token_ids"]))
    assert isinstance(read[1], np.ndarray) and read[1][-3:].tolist() == [3, 2, 4]
