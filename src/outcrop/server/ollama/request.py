"""The requests of Ollama's /api/chat and /api/generate, as prompts."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from outcrop.api.prompt import Prompt
from outcrop.api.runtime import Runtime
from outcrop.chat.conversation import Constraint, Conversation
from outcrop.chat.infill import Gap
from outcrop.errors import RequestError
from outcrop.server.common.body import Body, Count, Many, either
from outcrop.server.common.generate import ChatBody
from outcrop.server.common.tools import function_call
from outcrop.server.http.replies import Json


class Function(Body):
    name: str
    arguments: Annotated[Json | str, either("an object")] = {}


class ToolCall(Body):
    id: str = ""
    function: Function


def _lower(role: object) -> object:
    """Ollama takes a role in any letter case."""
    return role.lower() if isinstance(role, str) else role


class Message(Body):
    role: Annotated[Literal["system", "developer", "user", "assistant", "tool"], BeforeValidator(_lower)]
    content: str = ""
    thinking: str = ""
    images: Many[str] = []
    tool_calls: Many[ToolCall] = []
    tool_name: str = ""
    tool_call_id: str = ""

    def parts(self, place: str) -> str | list[Json]:
        """Images are bare base64, and come before the text."""
        images: list[Json] = []
        for number, data in enumerate(self.images):
            url = data if data.startswith("data:") else f"data:;base64,{data}"
            images.append({"type": "image_url", "image_url": url, "place": f"{place}images[{number}]"})
        return [*images, {"type": "text", "text": self.content}] if images else self.content


class OllamaBody(ChatBody):
    stream: bool = True
    n: Literal[1] = 1
    options: Json = {}
    format: Annotated[Literal["", "json"] | Json, either('"json" or a schema')] = ""
    think: Annotated[bool | str | None, either("true, false or a level like low")] = None
    keep_alive: Annotated[float | str | None, either("a number or a duration")] = None
    logprobs: bool = False
    top_logprobs: Count = 0

    @model_validator(mode="before")
    @classmethod
    def _lift_options(cls, body: object) -> object:
        """Ollama's options have llama.cpp's names, but for one."""
        if not isinstance(body, dict) or not isinstance(body.get("options"), dict):
            return body
        options = body["options"]
        return {"n_predict": options.get("num_predict")} | options | body

    @property
    def asks_to_unload(self) -> bool:
        return bool(re.fullmatch(r"0+(\.0*)?[a-z]*", str(self.keep_alive)))

    @property
    def is_empty(self) -> bool:
        """Such a request only loads the model, or unloads it."""
        raise NotImplementedError

    def encode(self, runtime: Runtime) -> Prompt:
        return runtime.encode_chat(self.conversation())

    def _format(self) -> Constraint | None:
        schema = {"type": "object"} if self.format == "json" else self.format
        return self.constraint(Constraint("json_schema", schema, "format") if schema else None)

    def _conversation(self, messages: list[Json], tools: list[Json]) -> Conversation:
        return Conversation(
            messages=messages,
            tools=tools,
            constraint=self._format(),
            thinking=self.think if isinstance(self.think, bool) else None,
            reasoning_effort=self.think if isinstance(self.think, str) else None,
            reasoning_budget=self.reasoning_budget,
            variables=self.chat_template_kwargs,
        )


class OllamaChatRequest(OllamaBody):
    messages: Many[Message] = []
    tools: Many[Json] = []

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def conversation(self) -> Conversation:
        history = []
        unanswered: dict[str, str] = {}  # These are the names of the latest calls, by their ids.
        for place, message in enumerate(self.messages):
            said: Json = {"role": message.role, "content": message.parts(f"messages[{place}].")}
            if message.thinking:
                said["reasoning_content"] = message.thinking
            if message.tool_calls:
                calls = {call.id or f"{place}.{n}": call.function for n, call in enumerate(message.tool_calls)}
                said["tool_calls"] = [function_call(key, call.name, call.arguments) for key, call in calls.items()]
                unanswered = {key: call.name for key, call in calls.items()}
            if message.role == "tool":
                said["tool_call_id"] = _take_answered(unanswered, message)
            history.append(said)
        return self._conversation(history, self.tools)


def _take_answered(unanswered: dict[str, str], result: Message) -> str:
    """Most clients send no ids. A result then answers the first open call of its tool, or of any if it names none."""
    key = result.tool_call_id
    if key not in unanswered:
        key = next((key for key, name in unanswered.items() if result.tool_name in ("", name)), "")
    unanswered.pop(key, None)
    return key


class OllamaGenerateRequest(OllamaBody):
    prompt: str = ""
    system: str = ""
    suffix: str = ""
    images: Many[str] = []
    raw: bool = False
    template: str = ""
    context: Many[int] = Field([], description="It must be empty.")

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def conversation(self) -> Conversation:
        system: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        question = Message(role="user", content=self.prompt, images=self.images)
        return self._conversation([*system, {"role": "user", "content": question.parts("")}], [])

    def encode(self, runtime: Runtime) -> Prompt:
        if self.template:
            raise RequestError("template takes Go templates, which Outcrop cannot run. Send the whole prompt with raw.")
        if self.context:
            raise RequestError("context is not available. Send the earlier messages to /api/chat.")
        if self.images and (self.raw or self.suffix):
            raise RequestError("images need the chat template. Remove raw and suffix.")
        if self.suffix:
            return runtime.encode_infill(Gap(self.prompt, self.suffix), self._format())
        if self.raw or not (runtime.template or self.system or self.images):
            return runtime.encode(self.prompt, self._format())
        return super().encode(runtime)
