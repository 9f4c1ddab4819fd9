"""One dialect for each family of models. To add a family, write its file and list it here."""

from outcrop.chat.dialects.deepseek import DEEPSEEK_V3_2, DEEPSEEK_V4, DEEPSEEK_V4_1
from outcrop.chat.dialects.gemma import GEMMA
from outcrop.chat.dialects.glm import GLM
from outcrop.chat.dialects.granite import GRANITE
from outcrop.chat.dialects.harmony import HARMONY
from outcrop.chat.dialects.llama import LLAMA
from outcrop.chat.dialects.mistral import MISTRAL, MISTRAL_LIST
from outcrop.chat.dialects.qwen import QWEN_JSON, QWEN_XML

DIALECTS = (
    QWEN_XML,
    QWEN_JSON,
    GRANITE,
    MISTRAL,
    MISTRAL_LIST,
    LLAMA,
    GLM,
    GEMMA,
    HARMONY,
    DEEPSEEK_V3_2,
    DEEPSEEK_V4,
    DEEPSEEK_V4_1,
)
TAUGHT = QWEN_JSON  # A model whose template has no calls at all is taught this one.
REASONING_SYNTAXES = tuple(dict.fromkeys(dialect.reasoning for dialect in DIALECTS if dialect.reasoning))
