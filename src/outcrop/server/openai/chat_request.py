"""A request of OpenAI's Chat Completions, as a conversation."""

from typing import Annotated, Literal

from pydantic import AliasChoices, AliasPath, Field

from outcrop.chat.conversation import Conversation
from outcrop.server.common.body import Body, Count, Many, either
from outcrop.server.common.generate import ChatBody
from outcrop.server.common.tools import custom_call, custom_tool, function_call, named_choice
from outcrop.server.http.replies import Json
from outcrop.server.openai.choices import ChoicesBody
from outcrop.server.openai.tool_choice import ChosenTools, ToolChoice, read_tool_choice

Arguments = Annotated[str | Json, either("JSON text")]


class Named(Body):
    name: str


class FunctionCall(Named):
    arguments: Arguments = "{}"


class CustomCall(Named):
    input: str = ""


class ToolCall(Body):
    id: str | int = ""
    function: Json | None = None
    custom: CustomCall | None = None

    def as_function(self) -> Json:
        if self.custom:
            return custom_call(str(self.id), self.custom.name, self.custom.input)
        return {"id": str(self.id), "type": "function", "function": self.function}


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str | Many[Json] | None, either("text or a list of parts")] = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Many[ToolCall] | None = None
    function_call: FunctionCall | None = None
    tool_call_id: str | None = None
    name: str | None = None


class CustomTool(Named):
    description: str = ""
    grammar: str = Field("", validation_alias=AliasPath("format", "grammar", "definition"))


class Tool(Body):
    """Only a custom tool is read here. A function is passed on as it was written, since templates print it."""

    custom: CustomTool | None = None


class ChatRequest(ChatBody, ChoicesBody):
    messages: Annotated[Many[Message], Field(min_length=1)]
    tools: Many[Json] = []
    read_tools: Many[Tool] = Field([], validation_alias="tools")
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    # These two came before `tools` and `tool_choice`. An answer to them has at most one call, in `function_call`.
    functions: Many[Json] = []
    function_call: Annotated[Literal["auto", "none"] | Named, either("auto, none or a function's name")] = "auto"
    reasoning_effort: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_effort", AliasPath("reasoning", "effort"))
    )
    logprobs: bool = False
    top_logprobs: Count = 0

    @property
    def uses_functions(self) -> bool:
        return bool(self.functions) and not self.tools

    def custom_names(self) -> set[str]:
        return {tool.custom.name for tool in self.read_tools if tool.custom}

    def _history(self) -> list[Json]:
        history = []
        function_call_id = ""  # The old calls have no ids: a result answers the latest one.
        for place, message in enumerate(self.messages):
            given = {"reasoning_content": message.reasoning_content, "tool_call_id": message.tool_call_id}
            given["name"] = message.name
            said: Json = {"role": message.role, "content": message.content}
            said |= {key: value for key, value in given.items() if value is not None}
            if message.tool_calls:
                said["tool_calls"] = [call.as_function() for call in message.tool_calls]
            elif message.function_call:
                function_call_id = f"function{place}"
                call = message.function_call
                said["tool_calls"] = [function_call(function_call_id, call.name, call.arguments)]
            if message.role == "function":
                said |= {"role": "tool", "tool_call_id": function_call_id}
            history.append(said)
        return history

    def _tools(self) -> list[Json]:
        tools = [{"type": "function", "function": function} for function in self.functions]
        for written, read in zip(self.tools, self.read_tools, strict=True):
            custom = read.custom
            tools.append(custom_tool(custom.name, custom.description, custom.grammar) if custom else written)
        return tools

    def _chosen_tools(self) -> ChosenTools:
        if isinstance(self.function_call, Named):
            return ChosenTools(named_choice(self.function_call.name))
        return read_tool_choice("none" if self.function_call == "none" else self.tool_choice)

    def conversation(self) -> Conversation:
        chosen = self._chosen_tools()
        return Conversation(
            messages=self._history(),
            tools=self._tools(),
            tool_choice=chosen.choice,
            allowed_tools=chosen.allowed,
            parallel_tool_calls=self.parallel_tool_calls and not self.uses_functions,
            add_generation_prompt=self.add_generation_prompt,
            constraint=self.constraint(self.response_format.constraint("response_format")),
            reasoning_effort=self.reasoning_effort,
            reasoning_budget=self.reasoning_budget,
            variables=self.chat_template_kwargs,
        )
