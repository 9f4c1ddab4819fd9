"""The dense Qwen3.5, 3.6 and 3.8 models: their mixtures with one network in place of the experts."""

from dataclasses import replace
from functools import partial

from outcrop.memory.layout import Layout
from outcrop.models.architecture import Architecture
from outcrop.models.blocks.feed_forward import dense_network
from outcrop.models.step import Block
from outcrop.models.text import qwen35moe


def _network(layout: Layout, prefix: str, width: int) -> Block:
    return dense_network(layout, prefix, width, layout.settings.count("feed_forward_length"))


CONVERSION = replace(qwen35moe.CONVERSION, model_types={"qwen3_5": qwen35moe.DEFAULTS})

ARCHITECTURE = Architecture("qwen35", partial(qwen35moe.build, network=_network), CONVERSION, qwen35moe.MTP_FILE)
