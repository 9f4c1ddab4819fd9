"""llama-server's command line in Outcrop's words, so that a script written for it starts `outcrop serve`.

Flags that would change what clients get, like --lora and --ssl-key-file, are not here, and so stay errors.
"""

import re
from collections import deque
from collections.abc import Mapping, Sequence

# Each of our flags, with its other spellings and variables.
SPELLINGS = {
    "--model": "-m -hf -hfr --hf-repo LLAMA_ARG_MODEL LLAMA_ARG_HF_REPO",
    "--max-context": "-c --ctx-size LLAMA_ARG_CTX_SIZE",
    "--parallel": "-np LLAMA_ARG_N_PARALLEL",
    "--threads": "-t LLAMA_ARG_THREADS",
    "--prompt-cache": "-ctxcp --ctx-checkpoints --swa-checkpoints",
    "--cache-ram": "-cram LLAMA_ARG_CACHE_RAM",
    "--kv": "-ctk -ctv --cache-type-k --cache-type-v LLAMA_ARG_CACHE_TYPE_K LLAMA_ARG_CACHE_TYPE_V",
    "--host": "LLAMA_ARG_HOST",
    "--port": "LLAMA_ARG_PORT",
    "--api-key": "LLAMA_API_KEY",
    "--api-key-file": "LLAMA_ARG_API_KEY_FILE",
    "--alias": "-a LLAMA_ARG_ALIAS",
    "--allow-origin": "--cors-origins",
    "--idle-unload": "--sleep-idle-seconds",
    "--sse-ping-interval": "",
    "--chat-template-file": "LLAMA_ARG_CHAT_TEMPLATE_FILE",
    "--max-tokens": "-n --predict --n-predict",
    "--temperature": "--temp",
    "--top-k": "",
    "--reasoning": "-rea",
    "--seed": "-s",
}
OURS = {word: flag for flag, words in SPELLINGS.items() for word in (flag, *words.split())}
# What its -1 means. None is our default.
MINUS_ONE: dict[str, str | None] = dict.fromkeys(("--parallel", "--threads", "--cache-ram", "--max-tokens", "--seed"))
MINUS_ONE |= dict.fromkeys(("--idle-unload", "--sse-ping-interval", "--top-k"), "0")
SWITCHES = {"--no-cache-prompt": ["--prompt-cache=0"]}

# Placement, batching, drafts, logs and samplers that Outcrop lacks. A pattern for those with a value, and for the rest.
UNNEEDED_VALUES = re.compile(
    r"""-(ngld?|fa|u?b|tbd?|ct[kv]d|otd?|ncmoed?|ncffn|sm|ts|mg|devd?|fit[tc]?|Cr?b?d?|cms|sps|to|lv|lm|lzm|mm
    |[cmt]d|hfr?d)|--((n-)?gpu-layers|flash-attn|u?batch-size|threads-(batch|http)|override-tensor
    |n-cpu-(moe|ffn)|moe-cache-[a-z-]+|split-mode|tensor-split|main-gpu|fit(-target|-ctx)?|numa|cpu-(mask|range|strict)
    |prio(-batch)?|poll|load-mode|lazy-mode|keep|cache-reuse|checkpoint-min-step|slot-prompt-similarity|defrag-thold
    |timeout|log-(file|colors|verbosity)|verbosity|reasoning-format|mmproj|[a-z-]+-draft|draft(-[a-z-]+)?
    |spec-(type|replace|(draft|ngram|synth)-[a-z0-9-]+)|samplers|typical(-p)?
    |dry-[a-z-]+|xtc-[a-z]+|mirostat(-lr|-ent)?|top-n-?sigma)
    """,
    re.VERBOSE,
)
UNNEEDED_SWITCHES = re.compile(
    r"""-(cmoed?|n?kvo|kvu|cb|nocb|v)|--(jinja|cpu-moe|mlock|swa-full|no-host|metrics|props|slots|cache-prompt|verbose
    |log-disable|no-mmproj|(no-)?(mmap|direct-io|kv-offload|kv-unified|cont-batching|context-shift|warmup|repack|perf
    |op-offload|mmproj-offload|webui|ui|log-prefix|log-timestamps|spec-draft-backend-sampling)|spec-default)""",
    re.VERBOSE,
)


def translate(words: Sequence[str], environment: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Our words for them, and the flags that were dropped. Its variables give way to any flag, and to ours."""
    left, ours, unneeded = deque(words), list[str](), list[str]()

    def valued() -> bool:
        return bool(left) and not re.match("--?[a-zA-Z]", left[0])

    while left:
        flag, joined, value = (word := left.popleft()).partition("=")
        flag = flag.replace("_", "-") if flag.startswith("--") else flag
        if flag in OURS and flag.startswith("-") and (joined or valued()):
            ours += _option(OURS[flag], value if joined else left.popleft())
        elif UNNEEDED_VALUES.fullmatch(flag) or UNNEEDED_SWITCHES.fullmatch(flag):
            unneeded.append(flag)
            while valued() and not joined and UNNEEDED_VALUES.fullmatch(flag):  # -fa may have none, --spec-replace two
                left.popleft()
        else:
            ours += SWITCHES.get(flag, [word])
    given = {word.partition("=")[0] for word in ours}
    for variable, flag in OURS.items():
        own = f"OUTCROP_{flag[2:].upper().replace('-', '_')}"
        if environment.get(variable) and not environment.get(own) and flag not in given:
            ours += _option(flag, environment[variable])
    return ours, [*dict.fromkeys(unneeded)]


def _option(flag: str, value: str) -> list[str]:
    if flag == "--reasoning":
        return ["--reasoning-budget=0"] if value == "off" else []
    if flag == "--kv" and re.fullmatch("b?f16|i?q[0-9]_[a-z0-9]+", value):  # if K or V is quantised, both are
        return ["--kv=int8"] * ("q" in value)
    meant = MINUS_ONE.get(flag, value) if value == "-1" else value
    return [] if meant is None else [f"{flag}={meant}"]
