"""Every option, declared once. Its keyword, its flag and its `OUTCROP_<NAME>` variable all come from here."""

import json
import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic.dataclasses import dataclass

from outcrop.errors import OutcropError
from outcrop.validation import AUTO, MAX_NUMBER, Form, Options, number

MAX_ADAPTERS = 32
MAX_LORA_SCALE = 1000
MIN_VRAM_GIB = 0.001


@dataclass(frozen=True)
class AutoChunk:
    """The value `auto:N` of `prefill`: the planner chooses a chunk of at most `max_tokens`."""

    max_tokens: Annotated[int, Field(ge=1, le=MAX_NUMBER)]

    @classmethod
    def parse(cls, value: Any) -> Any:
        if isinstance(value, str) and value.startswith("auto:"):
            return cls(int(value.removeprefix("auto:")))
        return value

    def __str__(self) -> str:
        return f"auto:{self.max_tokens}"


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _thousands(value: object) -> object:
    """Contexts are counted in units of 1,024, so 64k is 65,536."""
    match = re.fullmatch(r"(\d{1,9})[kK]", value) if isinstance(value, str) else None
    return 1024 * int(match[1]) if match else value


def _parse_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def _as_list(entries: object) -> object:
    return [entries] if isinstance(entries, str) else entries


def _flatten(entries: tuple[str, ...]) -> tuple[str, ...]:
    """Each entry may itself list several names, separated by commas."""
    names = (name.strip() for entry in entries for name in entry.split(","))
    return tuple(name for name in names if name)


def _refuse_blank_entries(entries: tuple[str, ...]) -> tuple[str, ...]:
    if not all(_flatten((entry,)) for entry in entries):
        raise ValueError("an entry is blank")
    return entries


def _refuse_blank(text: str | None) -> str | None:
    if text is not None and not text.strip():
        raise ValueError("it is blank")
    return text


def _paths_as_text(entries: object) -> object:
    """Text may list several paths with commas between them. A `Path` is one, whatever is in its name."""
    listed = entries if isinstance(entries, list | tuple) else [entries]
    paths: list[object] = []
    for entry in listed:
        paths += _listed_paths(entry) if isinstance(entry, str) else [_path_as_text(entry)]
    return paths


def _listed_paths(text: str) -> tuple[str, ...]:
    is_one_file = os.path.exists(text) or os.path.exists(text.rpartition(":")[0])  # noqa: PTH110
    return (text,) if is_one_file else _flatten((text,))


def _path_and_scale(entry: str) -> tuple[str, float]:
    path, _, scale = entry.rpartition(":")
    if not path or not abs(float(scale)) <= MAX_LORA_SCALE:
        raise ValueError("it has no path, or no usable scale")
    return path, float(scale)


def _check_scales(entries: tuple[str, ...]) -> tuple[str, ...]:
    for entry in entries:
        _path_and_scale(entry)
    return entries


def _split_numbers(value: object) -> object:
    return value.split(",") if isinstance(value, str) and "," in value else value


Switch = Annotated[bool, Form("", "true or false")]
File = Annotated[str | None, BeforeValidator(_path_as_text), Form("FILE", "a path")]
Folder = Annotated[str | None, BeforeValidator(_path_as_text), Form("DIR", "a path")]
JsonObject = Annotated[
    dict[str, Any] | None, BeforeValidator(_parse_json), Form("JSON", 'a JSON object like {"enable_thinking": false}')
]
ChunkSize = Annotated[
    Annotated[int, Field(ge=1, le=MAX_NUMBER)] | AutoChunk | None,
    BeforeValidator(AutoChunk.parse),
    AUTO,
    Form("auto[:N]|N", "auto, auto:N or a whole number N of at least 1"),
]
DeviceName = Annotated[
    str,
    Field(pattern=r"^(auto|cpu|cuda|cuda:[0-9]{1,3}(,[0-9]{1,3}){0,15})$"),
    Form("auto|cpu|cuda[:N,...]", "auto, cpu, cuda, or cuda and the numbers of cards, like cuda:1 or cuda:0,2"),
]
VramGib = Annotated[float, Field(ge=MIN_VRAM_GIB, le=MAX_NUMBER)]
VramBudgets = Annotated[
    VramGib | Annotated[tuple[VramGib, ...], Field(min_length=1, max_length=16)] | None,
    BeforeValidator(_split_numbers),
    AUTO,
    Form("auto|F[,...]", f"auto, a number of at least {MIN_VRAM_GIB}, or one for each card, like 12,16"),
]
Names = Annotated[
    tuple[str, ...],
    BeforeValidator(_as_list),
    AfterValidator(_flatten),
    Form("NAME", "names separated by commas", repeatable=True),
]
Files = Annotated[tuple[str, ...], BeforeValidator(_paths_as_text), Form("FILE", "paths", repeatable=True)]
ScaledFiles = Annotated[
    tuple[str, ...],
    BeforeValidator(_paths_as_text),
    AfterValidator(_check_scales),
    Form("FILE:SCALE", f"a path and a scale of up to {MAX_LORA_SCALE:,}, like a.gguf:0.5", repeatable=True),
]

# An unset shell variable becomes empty text. For these options, taking that as "none" would open the server to all.
Host = Annotated[
    str,
    AfterValidator(str.strip),
    AfterValidator(_refuse_blank),
    Form("NAME", "a host name or an address", refuses_empty=True),
]
Keys = Annotated[
    tuple[str, ...],
    BeforeValidator(_as_list),
    AfterValidator(_refuse_blank_entries),
    AfterValidator(_flatten),
    Form("KEY", "keys separated by commas", repeatable=True, refuses_empty=True, secret=True),
]
KeyFile = Annotated[
    str | None,
    BeforeValidator(_path_as_text),
    AfterValidator(_refuse_blank),
    Form("FILE", "a path", refuses_empty=True),
]


@dataclass(frozen=True)
class Config(Options):
    """The engine's options. For a number, None stands for `auto`."""

    device: Annotated[DeviceName, Field(description="where to compute; auto takes all the GPUs that help")] = "auto"
    threads: Annotated[
        int | None, number("CPU threads; auto is the physical cores that this process may use", ge=1, le=1024), AUTO
    ] = None
    cpu_instructions: Annotated[
        Literal["auto", "avx512", "avx-vnni", "avx2", "portable"],
        Field(description="the newest instruction set that the CPU's kernels may use"),
    ] = "auto"
    gpu_kernels: Annotated[
        Literal["auto", "pascal"], Field(description="pascal gives any card the kernels that use no tensor cores")
    ] = "auto"
    max_context: Annotated[
        int | None,
        number("tokens like 64k, shared by all sequences; 0 is the model's, auto the longest that costs little", ge=0),
        BeforeValidator(_thousands),
        AUTO,
    ] = None
    parallel: Annotated[
        int | None, number("sequences that run at once; auto is 4, or fewer on a small card", ge=1, le=256), AUTO
    ] = None
    deterministic: Annotated[
        Switch, Field(description="identical results on one machine, whatever is cached or batched; may be slower")
    ] = False
    vram_budget_gib: Annotated[
        VramBudgets, Field(description="VRAM for the whole process, on each card; auto is free less reserve")
    ] = None
    vram_reserve_mib: Annotated[
        int | None, number("VRAM left to other programs; auto is 512, or 1,280 on a card with a display", ge=0), AUTO
    ] = None
    expert_cache: Annotated[int | None, number("experts kept in VRAM; auto is as many as fit", ge=0), AUTO] = None
    pcie_frac: Annotated[
        float | None, number("share of cache misses pulled over PCIe; auto follows timings", ge=0, le=1), AUTO
    ] = None
    resident_budget_gib: Annotated[
        float | None, number("RAM for experts; the rest stay on disk; auto follows free memory", ge=0), AUTO
    ] = None
    pinned_budget_gib: Annotated[
        float | None, number("RAM to pin for experts and the prompt cache; auto is what the driver allows", ge=0), AUTO
    ] = None
    resident_experts: Annotated[
        Switch, Field(description="keep all the experts in RAM that fit, leaving little free")
    ] = False
    prefill: Annotated[ChunkSize, Field(description="prompt tokens per chunk; auto:N picks up to N")] = None
    prefill_window: Annotated[
        int | None, number("prompt tokens taken through one layer at a time; 0 is off", ge=0), AUTO
    ] = None
    kv: Annotated[Literal["fp16", "int8", "f32"], Field(description="format of the KV cache")] = "fp16"
    kv_resident: Annotated[
        int | None, number("tokens of sparse attention's KV kept in VRAM; a longer context lies in RAM", ge=0), AUTO
    ] = None
    spec: Annotated[
        int | None, number("draft tokens per step; auto follows measured speed, 0 is off", ge=0, le=31), AUTO
    ] = None
    spec_min_p: Annotated[float, number("least confidence for a draft token", ge=0, le=1)] = 0
    mtp: Annotated[
        File, Field(description="a draft head's file, folder or owner/repo, if the model has none in or beside it")
    ] = None
    mmproj: Annotated[
        File, Field(description="a vision tower's file or owner/repo, if the model has none beside it")
    ] = None
    no_mmproj: Annotated[Switch, Field(description="read no images, and fetch no vision tower")] = False
    image_max_tokens: Annotated[
        int | None, number("most tokens for one image; auto depends on the model", ge=1, le=8192), AUTO
    ] = None
    lora: Annotated[Files, Field(description="LoRA adapters, which get a scale of 1")] = ()
    lora_scaled: Annotated[ScaledFiles, Field(description="LoRA adapters with scales of their own")] = ()
    lora_init_without_apply: Annotated[
        Switch, Field(description="give every adapter a scale of 0, unless a request says")
    ] = False
    prompt_cache: Annotated[int, number("checkpoints kept per conversation; 0 turns reuse off", ge=0, le=1024)] = 8
    prompt_cache_root: Annotated[
        int, number("tokens from which a system prompt and tools get a checkpoint of their own", ge=1)
    ] = 256
    cache_ram: Annotated[
        int | None, number("MiB of RAM for conversations; auto is what is spare, up to 8,192", ge=0), AUTO
    ] = None
    cache_spill_mib: Annotated[int, number("MiB of disk for conversations; 0 is off", ge=0)] = 32768
    cache_dir: Annotated[Folder, Field(description="where conversations are stored, if not in the cache folder")] = None
    slot_save_path: Annotated[Folder, Field(description="where /slots may save and restore conversations")] = None
    chat_template_file: Annotated[File, Field(description="a Jinja chat template to use instead of the model's")] = None
    chat_template_kwargs: Annotated[
        JsonObject, Field(description="the chat template's variables, unless a request sets them")
    ] = None
    reasoning: Annotated[
        Literal["auto", "on", "off"],
        Field(description="whether the model reasons, unless a request says; auto leaves it to the template"),
    ] = "auto"
    reasoning_budget: Annotated[
        int, number("most tokens of reasoning, unless a request says; 0 turns it off, -1 is no limit", ge=-1)
    ] = -1
    trace: Annotated[File, Field(description="write a timeline that Perfetto opens")] = None
    quiet: Annotated[Switch, Field(description="do not show the memory plan, nor a line for each request")] = False

    @property
    def cards(self) -> tuple[int, ...]:
        """The numbers of the GPUs that `device` names, if it names any."""
        _, _, numbers = self.device.partition(":")
        return tuple(map(int, numbers.split(","))) if numbers else ()

    @property
    def vram_budgets(self) -> tuple[float, ...]:
        budgets = self.vram_budget_gib or ()
        return budgets if isinstance(budgets, tuple) else (budgets,)

    def vram_budget_of(self, place: int) -> float | None:
        """A single budget holds for each of the GPUs."""
        budgets = self.vram_budgets
        return budgets[place if len(budgets) > 1 else 0] if budgets else None

    @property
    def cache_ram_bytes(self) -> int:
        """What the options ask for the prompt cache. It is 0 for `auto`."""
        return (self.cache_ram or 0) << 20 if self.prompt_cache else 0

    @property
    def wants_own_tower(self) -> bool:
        """Whether a vision tower that comes with the model is to be fetched or converted."""
        return not self.no_mmproj and self.mmproj is None

    @property
    def adapters(self) -> list[tuple[str, float]]:
        """Each one's path and scale, in the order of their ids."""
        return [(path, 1.0) for path in self.lora] + [_path_and_scale(entry) for entry in self.lora_scaled]

    def __post_init__(self) -> None:
        """Spells out `reasoning`, which is short for a value of one of two other options."""
        if len(self.adapters) > MAX_ADAPTERS:
            raise OutcropError(f"At most {MAX_ADAPTERS} LoRA adapters can be loaded. Merge some into the model.")
        if self.cards and len(self.vram_budgets) not in (0, 1, len(self.cards)):
            raise OutcropError(
                f"--vram-budget-gib has {len(self.vram_budgets)} budgets, which does not suit --device {self.device}. "
                "Give one for each card, or one for them all."
            )
        if self.reasoning == "on":
            variables = {"enable_thinking": True} | (self.chat_template_kwargs or {})
            object.__setattr__(self, "chat_template_kwargs", variables)
        elif self.reasoning == "off":
            object.__setattr__(self, "reasoning_budget", 0)


@dataclass(frozen=True)
class Serving(Options):
    """The server's options."""

    host: Annotated[Host, Field(description="address to listen on")] = "127.0.0.1"
    port: Annotated[int, number("port to listen on; 0 takes a free one", ge=0, le=65535)] = 8080
    allow_host: Annotated[
        Names, Field(description="host names to answer to, besides localhost and addresses; * is any")
    ] = ()
    allow_origin: Annotated[
        Names, Field(description="web origins that may call the server, like http://localhost:3000; * is any")
    ] = ()
    api_key: Annotated[Keys, Field(description="keys, one of which every client must send")] = ()
    api_key_file: Annotated[KeyFile, Field(description="more keys, one on each line")] = None
    alias: Annotated[Names, Field(description="names to list the model under, instead of its file's")] = ()
    max_tokens: Annotated[
        int | None, number("longest answer for requests that set no limit; auto is none", ge=0), AUTO
    ] = None
    max_queue: Annotated[int, number("answers that may wait for a slot; further requests get a 429", ge=0)] = 256
    sse_ping_interval: Annotated[
        float, number("seconds of silence before a stream gets a keep-alive; 0 is never", ge=0)
    ] = 10
    drain_seconds: Annotated[float, number("time that answers get to end after SIGTERM", ge=0)] = 20
    idle_unload: Annotated[float, number("free the model's memory after this many idle seconds; 0 is never", ge=0)] = 0
    log_file: Annotated[File, Field(description="append the log to this file too")] = None
    no_slots: Annotated[Switch, Field(description="do not list the slots at /slots")] = False
    no_webui: Annotated[Switch, Field(description="do not serve the web page")] = False
