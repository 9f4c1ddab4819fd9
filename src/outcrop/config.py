"""Every option, declared once. Its keyword, its flag and its `OUTCROP_<NAME>` variable all come from here."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self, get_args

from outcrop.errors import OutcropError


@dataclass(frozen=True)
class Kind:
    """The values that an option takes."""

    placeholder: str  # in --help
    wanted: str  # in errors
    read: Callable[[Any], Any]  # from text or a Python value; raises ValueError, TypeError or KeyError


def number(low: float, high: float = 2**31 - 1, *, whole: bool = True, auto: bool = False) -> Kind:
    def read(value: Any) -> float | None:
        if auto and value in (None, "auto"):
            return None
        result = int(str(value)) if whole else float(str(value))  # through text, so that 2.5 and True are refused
        if not low <= result <= high:
            raise ValueError
        return result

    span = f"from {low} to {high}" if high < 2**31 - 1 else f"of at least {low}"
    wanted = f"{'auto or ' * auto}a {'whole ' * whole}number {span}"
    return Kind("auto|" * auto + ("N" if whole else "F"), wanted, read)


def choice(*names: str) -> Kind:
    return Kind("|".join(names), " or ".join(names), {name: name for name in names}.__getitem__)


def _names(value: Any) -> tuple[str, ...]:
    listed = value if isinstance(value, str) else ",".join(value)
    return tuple(name.strip() for name in listed.split(",") if name.strip())


_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
SWITCH = Kind("", "true or false", lambda value: _TRUTH[str(value).lower()])
TEXT = Kind("NAME", "text", str.strip)
NAMES = Kind("NAME", "names separated by commas", _names)
KEYS = Kind("KEY", "keys separated by commas", _names)
_TOKENS = number(1, auto=True)


def _chunk(value: Any) -> int | str | None:
    limited = isinstance(value, str) and value.startswith("auto:")
    return f"auto:{number(1).read(value[5:])}" if limited else _TOKENS.read(value)


CHUNK = Kind("auto[:N]|N", "auto, auto:N or a whole number N of at least 1", _chunk)
PATH = Kind("FILE", "a path", lambda value: value if value is None else os.fspath(value))
FOLDER = Kind("DIR", "a path", PATH.read)


def _object(value: Any) -> dict[str, Any] | None:
    return value if value is None else {**(json.loads(value) if isinstance(value, str) else value)}


OBJECT = Kind("JSON", 'a JSON object like {"enable_thinking": false}', _object)


@dataclass(frozen=True)
class Option:
    kind: Kind
    help: str
    short: str | None = None  # llama.cpp's spelling

    def read(self, value: object, source: str) -> Any:
        try:
            return self.kind.read(value)
        except (ValueError, TypeError, KeyError):
            raise OutcropError(f"{source} must be {self.kind.wanted}, not {value!r}.") from None


@dataclass(frozen=True)
class Options:
    """A set of options, each a field annotated with its `Option`. Values are checked on construction."""

    @classmethod
    def declared(cls) -> dict[str, Option]:
        return {field.name: get_args(field.type)[1] for field in fields(cls)}

    @classmethod
    def load(cls, **given: object) -> Self:
        """What is given wins over the environment, and the environment over the defaults."""
        declared = cls.declared()
        if unknown := sorted(given.keys() - declared.keys()):
            raise OutcropError(f"There is no option {unknown[0]!r}. The options are {', '.join(declared)}.")
        for name, option in declared.items():
            if name not in given and (text := os.environ.get(variable := f"OUTCROP_{name.upper()}")):
                given[name] = option.read(text, variable)
        return cls(**given)

    def __post_init__(self) -> None:
        for name, option in self.declared().items():
            object.__setattr__(self, name, option.read(getattr(self, name), name))


@dataclass(frozen=True)
class Config(Options):
    """The engine's options. None stands for `auto`."""

    device: Annotated[
        Literal["auto", "cuda", "cpu"],
        Option(choice("auto", "cuda", "cpu"), "where to compute; auto takes the graphics card if there is one"),
    ] = "auto"
    threads: Annotated[
        int | None,
        Option(number(1, 1024, auto=True), "CPU threads; auto is the physical cores that this process may use", "-t"),
    ] = None
    max_context: Annotated[
        int | None,
        Option(number(0, auto=True), "tokens, shared by all sequences; 0 is the model's, auto that up to 32,768", "-c"),
    ] = None
    parallel: Annotated[int, Option(number(1, 256), "sequences that run at once; further requests wait", "-np")] = 4
    deterministic: Annotated[
        bool, Option(SWITCH, "identical results on one machine, whatever is cached or batched; may be slower")
    ] = False
    vram_budget_gib: Annotated[
        float | None,
        Option(number(0.001, whole=False, auto=True), "VRAM for the whole process; auto is free less reserve"),
    ] = None
    vram_reserve_mib: Annotated[int, Option(number(0), "VRAM left to other programs when the budget is auto")] = 512
    expert_cache: Annotated[
        int | None, Option(number(0, auto=True), "experts kept in VRAM; auto is as many as fit")
    ] = None
    pcie_frac: Annotated[
        float | None,
        Option(number(0, 1, whole=False, auto=True), "share of cache misses pulled over PCIe; auto follows timings"),
    ] = None
    resident_budget_gib: Annotated[
        float | None,
        Option(number(0, whole=False, auto=True), "RAM for experts; the rest stay on disk; auto follows free memory"),
    ] = None
    resident_experts: Annotated[
        bool,
        Option(SWITCH, "keep all the experts in RAM that fit, leaving little free"),
    ] = False
    prefill: Annotated[int | str | None, Option(CHUNK, "prompt tokens per chunk; auto:N picks up to N")] = None
    prefill_window: Annotated[
        int | None, Option(number(0, auto=True), "prompt tokens taken through one layer at a time; 0 is off")
    ] = None
    kv: Annotated[
        Literal["fp16", "int8", "f32"],
        Option(choice("fp16", "int8", "f32"), "format of the KV cache"),
    ] = "fp16"
    kv_resident: Annotated[
        int, Option(number(0), "tokens of sparse attention's KV kept in VRAM; a longer context lies in RAM")
    ] = 65536
    spec: Annotated[
        int | None, Option(number(0, 31, auto=True), "draft tokens per step; auto follows measured speed, 0 is off")
    ] = None
    spec_min_p: Annotated[float, Option(number(0, 1, whole=False), "least confidence for a draft token")] = 0
    mtp: Annotated[
        str | None, Option(PATH, "a draft head's file or owner/repo, if the model has none in or beside it")
    ] = None
    prompt_cache: Annotated[int, Option(number(0, 1024), "checkpoints kept per conversation; 0 turns reuse off")] = 8
    prompt_cache_root: Annotated[
        int, Option(number(1), "tokens from which a system prompt and tools get a checkpoint of their own")
    ] = 256
    cache_ram: Annotated[
        int | None, Option(number(0, auto=True), "MiB of RAM for conversations; auto is what is spare, up to 8,192")
    ] = None
    cache_spill_mib: Annotated[int, Option(number(0), "MiB of disk for conversations; 0 is off")] = 32768
    cache_dir: Annotated[
        str | None,
        Option(FOLDER, "where conversations are stored, if not in the cache folder"),
    ] = None
    slot_save_path: Annotated[str | None, Option(FOLDER, "where /slots may save and restore conversations")] = None
    chat_template_file: Annotated[
        str | None,
        Option(PATH, "a Jinja chat template to use instead of the model's"),
    ] = None
    chat_template_kwargs: Annotated[
        dict[str, Any] | None, Option(OBJECT, "the chat template's variables, unless a request sets them")
    ] = None
    reasoning_budget: Annotated[
        int, Option(number(-1), "most tokens of reasoning, unless a request says; 0 turns it off, -1 is no limit")
    ] = -1
    trace: Annotated[str | None, Option(PATH, "write a timeline that Perfetto opens")] = None
    quiet: Annotated[bool, Option(SWITCH, "do not show the memory plan, nor a line for each request")] = False


@dataclass(frozen=True)
class Serving(Options):
    """The server's options."""

    host: Annotated[str, Option(TEXT, "address to listen on")] = "127.0.0.1"
    port: Annotated[int, Option(number(0, 65535), "port to listen on; 0 takes a free one")] = 8080
    allow_host: Annotated[
        tuple[str, ...], Option(NAMES, "host names to answer to, besides localhost and addresses; * is any")
    ] = ()
    allow_origin: Annotated[
        tuple[str, ...], Option(NAMES, "web origins that may call the server, like http://localhost:3000; * is any")
    ] = ()
    api_key: Annotated[tuple[str, ...], Option(KEYS, "keys, one of which every client must send")] = ()
    api_key_file: Annotated[str | None, Option(PATH, "more keys, one on each line")] = None
    alias: Annotated[tuple[str, ...], Option(NAMES, "names to list the model under, instead of its file's")] = ()
    max_tokens: Annotated[
        int | None, Option(number(0, auto=True), "longest answer for requests that set no limit; auto is none", "-n")
    ] = None
    max_queue: Annotated[int, Option(number(0), "answers that may wait for a slot; further requests get a 429")] = 256
    sse_ping_interval: Annotated[
        float, Option(number(0, whole=False), "seconds of silence before a stream gets a keep-alive; 0 is never")
    ] = 10
    drain_seconds: Annotated[float, Option(number(0, whole=False), "time that answers get to end after SIGTERM")] = 20
    idle_unload: Annotated[
        float, Option(number(0, whole=False), "free the model's memory after this many idle seconds; 0 is never")
    ] = 0
    no_slots: Annotated[bool, Option(SWITCH, "do not list the slots at /slots")] = False
