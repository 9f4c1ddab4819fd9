from types import SimpleNamespace

import pytest

from outcrop.config import Config
from outcrop.memory.capacity import Capacity
from outcrop.memory.settings import Settings

YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 32768}


@pytest.mark.parametrize(
    ("keys", "asked", "pool", "sequence"),
    [
        ({"context_length": 8192}, None, 8192, 8192),
        ({"context_length": 8192}, 4096, 4096, 4096),
        ({"context_length": 8192}, 65536, 65536, 8192),
        ({"context_length": 262144}, None, 32768, 32768),
        ({"context_length": 262144}, 0, 262144, 262144),
        ({"context_length": 40960} | YARN, 200000, 200000, 131072),
        ({"context_length": 4096} | YARN, 200000, 200000, 4096),
    ],
)
def test_a_sequence_is_limited_by_the_pool_and_by_the_trained_context(keys, asked, pool, sequence):
    file = SimpleNamespace(architecture="llama", path="m", metadata={f"llama.{key}": keys[key] for key in keys})
    capacity = Capacity.of(Config(max_context=asked), Settings(file))
    assert (capacity.pool_tokens, capacity.sequence_tokens) == (pool, sequence)
