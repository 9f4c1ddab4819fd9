"""Prints an answer as it is generated, for `run` and `chat`."""

from itertools import chain
from typing import Any

from outcrop.api.generation import Chunk, speeds
from outcrop.cli.answerer import Answerer, Prompt
from outcrop.cli.terminal import bars, say, write
from outcrop.engine.request import Progress, Timings

Message = dict[str, str]


def opening_messages(system_message: str | None) -> list[Message]:
    return [] if system_message is None else [{"role": "system", "content": system_message}]


class AnswerPrinter:
    """Writes one answer's text to stdout, and its reasoning, progress and speeds to stderr.

    `message` always holds what has been printed so far, so an interrupted answer is not lost. Only the main thread
    may use it.
    """

    def __init__(self) -> None:
        self._reasoning = ""
        self._content = ""

    @property
    def message(self) -> Message:
        return {"role": "assistant", "content": self._content, "reasoning_content": self._reasoning}

    def show(self, answerer: Answerer, prompt: Prompt, options: dict[str, Any]) -> None:
        def show_prefill(event: Progress) -> None:
            if event.processed < event.total:
                progress("Reading the prompt", event.processed, event.total)

        with answerer.answer(prompt, options, show_prefill) as chunks:
            with bars(in_bytes=False) as progress:
                first_chunk = next(chunks)
            for chunk in chain([first_chunk], chunks):
                self._show_chunk(chunk)
        write("\n")
        if chunk.finish_reason == "context":
            say("warning: The answer was cut short because the context is full. Raise --max-context.")
        assert chunk.timings
        say(_summary(chunk.timings))

    def _show_chunk(self, chunk: Chunk) -> None:
        self._reasoning += chunk.reasoning
        ends_reasoning = self._reasoning and not self._content and (chunk.text or chunk.timings)
        self._content += chunk.text
        say(chunk.reasoning, end="\n\n" if ends_reasoning else "")
        write(chunk.text)


def _summary(timings: Timings) -> str:
    prefill_speed, decode_speed = speeds(timings)
    prefill = f"prompt {timings.prompt_n} tokens at {prefill_speed:.1f}/s"
    if timings.cache_n:
        prefill += f" after {timings.cache_n} reused"
    parts = [prefill, f"answer {timings.predicted_n} at {decode_speed:.1f}/s"]
    if timings.expert_hit_rate is not None:
        parts.append(f"{timings.expert_hit_rate:.0%} of experts found in VRAM")
    return f"[{', '.join(parts)}]"
