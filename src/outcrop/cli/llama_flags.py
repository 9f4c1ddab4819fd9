"""llama-server's command line in Outcrop's words, so that a script written for it starts `outcrop serve`.

Flags that would change what clients get, like --ssl-key-file, are in no table here, and so stay errors.
"""

import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from outcrop.errors import OutcropError

# Each of our flags that takes a value, with llama-server's other spellings of it.
SPELLINGS = {
    "--model": ("-m", "-hf", "-hfr", "--hf-repo"),
    "--max-context": ("-c", "--ctx-size"),
    "--parallel": ("-np",),
    "--threads": ("-t",),
    "--prompt-cache": ("-ctxcp", "--ctx-checkpoints", "--swa-checkpoints"),
    "--cache-ram": ("-cram",),
    "--kv": ("-ctk", "-ctv", "--cache-type-k", "--cache-type-v"),
    "--mmproj": ("-mm",),
    "--host": (),
    "--port": (),
    "--api-key": (),
    "--api-key-file": (),
    "--alias": ("-a",),
    "--log-file": (),
    "--allow-origin": ("--cors-origins",),
    "--idle-unload": ("--sleep-idle-seconds",),
    "--sse-ping-interval": (),
    "--chat-template-file": (),
    "--max-tokens": ("-n", "--predict", "--n-predict"),
    "--temperature": ("--temp",),
    "--top-k": (),
    "--reasoning": ("-rea",),
    "--seed": ("-s",),
}
OUR_FLAG = {spelling: flag for flag, spellings in SPELLINGS.items() for spelling in (flag, *spellings)}

SWITCHES = {
    "--no-cache-prompt": "--prompt-cache=0",
    "--no-mmproj-auto": "--no-mmproj",
    "--no-ui": "--no-webui",
}

VARIABLES = {
    "LLAMA_ARG_MODEL": "--model",
    "LLAMA_ARG_HF_REPO": "--model",
    "LLAMA_ARG_CTX_SIZE": "--max-context",
    "LLAMA_ARG_N_PARALLEL": "--parallel",
    "LLAMA_ARG_THREADS": "--threads",
    "LLAMA_ARG_CACHE_RAM": "--cache-ram",
    "LLAMA_ARG_CACHE_TYPE_K": "--kv",
    "LLAMA_ARG_CACHE_TYPE_V": "--kv",
    "LLAMA_ARG_MMPROJ": "--mmproj",
    "LLAMA_ARG_HOST": "--host",
    "LLAMA_ARG_PORT": "--port",
    "LLAMA_API_KEY": "--api-key",
    "LLAMA_ARG_API_KEY_FILE": "--api-key-file",
    "LLAMA_ARG_ALIAS": "--alias",
    "LLAMA_ARG_CHAT_TEMPLATE_FILE": "--chat-template-file",
    "LLAMA_ARG_REASONING": "--reasoning",
}
# If one of these were empty and counted as unset, the server would have no key.
KEY_VARIABLES = ("LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE")

# Values that llama-server writes differently. None leaves our default.
VALUES: dict[str, dict[str, str | None]] = {
    "--parallel": {"-1": None},
    "--threads": {"-1": None},
    "--cache-ram": {"-1": None},
    "--max-tokens": {"-1": None},
    "--seed": {"-1": None},
    "--idle-unload": {"-1": "0"},
    "--sse-ping-interval": {"-1": "0"},
    "--top-k": {"-1": "0"},
    # If either K or V is quantised, both are. So a 16-bit type must not undo an earlier flag.
    "--kv": dict.fromkeys(("f16", "bf16"), None)
    | dict.fromkeys(("q8_0", "q6_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"), "int8"),
    "--reasoning": dict.fromkeys(("1", "true", "enabled"), "on")
    | dict.fromkeys(("0", "false", "disabled"), "off")
    | {"-1": "auto"},
}

# The flags that Outcrop has no use for, by topic. A `*` stands for any text.
UNNEEDED_WITH_VALUES = {
    "placement": "-ngl --gpu-layers --n-gpu-layers -ot --override-tensor -ncmoe --n-cpu-moe -ncffn --n-cpu-ffn "
    "--moe-cache-* -sm --split-mode -ts --tensor-split -mg --main-gpu -dev -fit -fitt -fitc --fit --fit-target "
    "--fit-ctx -lm --load-mode -lzm --lazy-mode",
    "threads": "-tb --threads-batch --threads-http --numa -C -Cb -Cr -Crb --cpu-mask* --cpu-range* --cpu-strict* "
    "--prio --prio-batch --poll --poll-batch",
    "batching": "-b --batch-size -ub --ubatch-size -fa --flash-attn",
    "cache": "--keep --cache-reuse -cms --checkpoint-min-step -sps --slot-prompt-similarity --defrag-thold",
    "drafts": "--*-draft --draft --draft-* --spec-draft-* --spec-ngram-* --spec-synth-* --spec-type --spec-replace "
    "-md -cd -td -tbd -hfd -hfrd -ngld -devd -otd -ncmoed -ctkd -ctvd -Cd -Cbd -Crd -Crbd",
    "samplers": "--samplers --typical --typical-p --dry-* --xtc-* --mirostat* --top-nsigma --top-n-sigma",
    "logs": "--log-colors -lv --verbosity --log-verbosity",
    "server": "-to --timeout --image-min-tokens --reasoning-format",
}
UNNEEDED_SWITCHES = {
    "placement": "-cmoe --cpu-moe --mlock --mmap --no-mmap --direct-io --no-direct-io --no-host --repack -nr "
    "--no-repack --op-offload --no-op-offload -kvo --kv-offload -nkvo --no-kv-offload --warmup --no-warmup",
    "batching": "-cb --cont-batching -nocb --no-cont-batching",
    "cache": "--cache-prompt --swa-full -kvu --kv-unified -no-kvu --no-kv-unified --context-shift --no-context-shift",
    "drafts": "-cmoed --spec-default --no-spec-draft-backend-sampling",
    "logs": "-v --verbose --log-verbose --log-disable --log-prefix --no-log-prefix --log-timestamps "
    "--no-log-timestamps --perf --no-perf",
    "server": "--jinja --metrics --props --slots --ui --webui --mmproj-auto --mmproj-offload --no-mmproj-offload",
}
# With these values of --reasoning-format, llama-server's clients find the reasoning inside the answer's text.
REASONING_IN_CONTENT = ("none", "deepseek-legacy")


def translate(words: Sequence[str], environment: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Our words for llama-server's, and the flags that were dropped."""
    remaining = deque(words)
    ours: list[str] = []
    unneeded: list[str] = []
    while remaining:
        word = remaining.popleft()
        flag, equals_sign, value = word.partition("=")
        if flag.startswith("--"):
            flag = flag.replace("_", "-")
        if flag in OUR_FLAG and (equals_sign or _value_follows(remaining)):
            ours += _our_words(OUR_FLAG[flag], value if equals_sign else remaining.popleft())
        elif _is_listed(flag, UNNEEDED_WITH_VALUES.values()):
            values = [value] if equals_sign else _take_values(remaining)
            _check_droppable(flag, values)
            unneeded.append(flag)
        elif _is_listed(flag, UNNEEDED_SWITCHES.values()):
            unneeded.append(flag)
        else:
            ours.append(SWITCHES.get(flag, word))
    given = {word.partition("=")[0] for word in ours}
    return ours + _from_variables(environment, given), list(dict.fromkeys(unneeded))


def _is_listed(flag: str, topics: Iterable[str]) -> bool:
    return any(fnmatchcase(flag, pattern) for topic in topics for pattern in topic.split())


def _value_follows(remaining: deque[str]) -> bool:
    """A negative number is a value, though it starts like a flag."""
    return bool(remaining) and not re.match("--?[a-zA-Z]", remaining[0])


def _take_values(remaining: deque[str]) -> list[str]:
    """Most flags have one value, but -fa may have none, and --spec-replace has two."""
    values = []
    while _value_follows(remaining):
        values.append(remaining.popleft())
    return values


def _check_droppable(flag: str, values: Sequence[str]) -> None:
    if flag == "--reasoning-format" and values and values[0] in REASONING_IN_CONTENT:
        raise OutcropError(
            f"--reasoning-format {values[0]} is not available: reasoning always comes apart from the answer, in "
            "reasoning_content. Leave the flag out."
        )


def _our_words(flag: str, value: str) -> list[str]:
    meant = VALUES.get(flag, {}).get(value, value)
    return [] if meant is None else [f"{flag}={meant}"]


def _from_variables(environment: Mapping[str, str], given_flags: set[str]) -> list[str]:
    """llama-server's variables count only where neither a flag nor our own variable is set."""
    words = []
    for variable, flag in VARIABLES.items():
        our_variable = "OUTCROP_" + flag.removeprefix("--").upper().replace("-", "_")
        if variable not in environment or flag in given_flags or environment.get(our_variable):
            continue
        if environment[variable]:
            words += _our_words(flag, environment[variable])
        elif variable in KEY_VARIABLES:
            raise OutcropError(f"{variable} is empty. Give it a value, or leave it out altogether.")
    return words
