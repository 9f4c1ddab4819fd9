"""The dense Qwen3 models: Qwen3's mixtures with one network in place of the experts."""

from outcrop.models.architecture import Architecture
from outcrop.models.conversion import Conversion
from outcrop.models.text import qwen3moe

ARCHITECTURE = Architecture("qwen3", qwen3moe.build, Conversion(model_types={"qwen3": {"head_dim": 128}}))
