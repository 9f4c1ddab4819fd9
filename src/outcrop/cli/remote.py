"""Has a server on this machine answer for `run` and `chat`, just as a copy of the model in their own process would."""

import json
import math
import secrets
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import fields
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from outcrop import library
from outcrop.api.generation import Chunk, FinishReason
from outcrop.api.options import answer_options, file_sampling
from outcrop.chat.conversation import Json
from outcrop.cli.announcement import Announcement, comparable, live_servers, stamp
from outcrop.cli.terminal import bars, say
from outcrop.config import Config
from outcrop.engine.request import Progress, Timings
from outcrop.errors import ContextOverflowError, OutcropError
from outcrop.files.gguf import ModelFile
from outcrop.files.locate import hub_name
from outcrop.images import Image
from outcrop.opening import locate
from outcrop.validation import MAX_NUMBER

# These change what the model says. The others only place it, so the server's count unless the user has set them.
SHAPING_OPTIONS = (
    "chat_template_file",
    "chat_template_kwargs",
    "reasoning_budget",
    "lora",
    "mmproj",
    "image_max_tokens",
)


def find_server(model: str, config: Config) -> "RemoteModel | None":
    servers = list(live_servers())
    path = _local_file(model, config) if servers else None
    if not path:
        return None
    ours = comparable(config)
    defaults = comparable(Config(quiet=config.quiet))
    compared = [name for name, value in ours.items() if name in SHAPING_OPTIONS or value != defaults[name]]
    for server in servers:
        name = _name_on(server, path)
        if name is None:
            continue
        differing = [option for option in compared if ours[option] != server.options.get(option)]
        if not differing:
            return RemoteModel(server, name, path, config)
        flag = "--" + differing[0].replace("_", "-")
        say(f"The server at {server.url} has this model with another {flag}, so it is not used.")
    return None


def _local_file(model: str, config: Config) -> Path | None:
    """None if nothing of the repository is here, so that no server can have it."""
    on_hub = hub_name(model)
    if on_hub and not any(each.name.partition(":")[0] == on_hub.repo for each in library.pulled()):
        return None
    with bars(in_bytes=True) as progress:
        return locate(model, progress, config.wants_own_tower)


def _name_on(server: Announcement, path: Path) -> str | None:
    if server.model:
        return "" if server.model == stamp(path) else None
    return next((model.name for model in library.pulled() if stamp(model.path) == stamp(path)), None)


class RemoteModel:
    """Holds no connection between answers. Every request spells out its settings, so the server's defaults are idle."""

    def __init__(self, server: Announcement, name: str, path: Path, config: Config) -> None:
        self.url = server.url
        self._key = server.key
        self._name = name
        scales = [0.0 if config.lora_init_without_apply else scale for _, scale in config.adapters]
        self._lora = [{"id": number, "scale": scale} for number, scale in enumerate(scales)]
        with ModelFile(path) as file:
            self._sampling = file_sampling(file.metadata)
            self.has_template = bool(config.chat_template_file or file.metadata.get("tokenizer.chat_template"))

    def check(self, messages: Sequence[Json]) -> None:
        with self._post("/apply-template", {"messages": messages}):
            pass

    def answer(
        self, prompt: str | Sequence[Json], options: dict[str, Any], on_progress: Callable[[Progress], None]
    ) -> AbstractContextManager[Iterator[Chunk]]:
        chosen = answer_options(self._sampling, options)
        limit = MAX_NUMBER if chosen.max_tokens is None else chosen.max_tokens
        body = vars(chosen) | {
            "max_tokens": limit,
            "seed": secrets.randbelow(MAX_NUMBER) if chosen.seed is None else chosen.seed,
            "logit_bias": [(token, False if bias == -math.inf else bias) for token, bias in chosen.logit_bias.items()],
            "lora": self._lora,
            "stream": True,
            "return_progress": True,
        }
        if isinstance(prompt, str):
            return closing(self._chunks("/v1/completions", body | {"prompt": prompt}, on_progress))
        return closing(self._chunks("/v1/chat/completions", body | {"messages": prompt}, on_progress))

    def _chunks(
        self, route: str, body: dict[str, Any], on_progress: Callable[[Progress], None]
    ) -> Generator[Chunk, None, None]:
        with self._post(route, body) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise _error(event)
                if progress := event.get("prompt_progress"):
                    on_progress(Progress(progress["processed"], progress["total"], progress["cache"]))
                chunk = _chunk(event, body["max_tokens"])
                if chunk != Chunk():
                    yield chunk
                if chunk.finish_reason:
                    return
        raise self._gone()

    @contextmanager
    def _post(self, route: str, body: Json) -> Iterator[HTTPResponse]:
        """Leaving the block hangs up, which cancels the answer."""
        data = json.dumps({**body, "model": self._name}, default=Image.data_url)
        try:
            with closing(HTTPConnection(urlsplit(self.url).netloc)) as connection:
                connection.request("POST", route, data, {"Authorization": f"Bearer {self._key}"})
                with connection.getresponse() as response:
                    if response.status >= 400:
                        raise _error(json.load(response))
                    yield response
        except (OSError, HTTPException):
            raise self._gone() from None

    def _gone(self) -> OutcropError:
        return OutcropError(f"The server at {self.url} has stopped answering. Start it again, or run this again.")


def _error(reply: Json) -> OutcropError:
    error = reply["error"]
    if "n_ctx" in error:
        return ContextOverflowError(error["n_prompt_tokens"], error["n_ctx"])
    return OutcropError(error["message"])


def _chunk(event: Json, max_tokens: int) -> Chunk:
    (choice,) = event["choices"]
    delta = choice.get("delta", {})
    text = choice.get("text") or delta.get("content") or ""
    reasoning = delta.get("reasoning_content", "")
    if not choice.get("finish_reason"):
        return Chunk(text=text, reasoning=reasoning)
    timings = Timings(**{field.name: event["timings"][field.name] for field in fields(Timings)})
    reason: FinishReason = "eos"
    if choice["finish_reason"] == "length":
        reason = "limit" if timings.predicted_n >= max_tokens else "context"
    return Chunk(text=text, reasoning=reasoning, finish_reason=reason, timings=timings)
