"""One function per command. Results go to stdout, and everything else to stderr."""

import gc
import json
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from itertools import chain

from outcrop.api.generation import speeds
from outcrop.api.runtime import Runtime
from outcrop.chat.conversation import Conversation
from outcrop.cli.flags import SAMPLING, answer_options, given, options
from outcrop.cli.terminal import bars, plain, say, write
from outcrop.config import Config, Serving
from outcrop.engine.request import Progress
from outcrop.errors import ContextOverflowError, RequestError
from outcrop.files.gguf import ModelFile
from outcrop.files.head import attach
from outcrop.files.locate import locate
from outcrop.files.outline import outline
from outcrop.memory.plan.plan import Plan
from outcrop.memory.plan.report import as_json, as_table

BENCH_PROMPT, BENCH_ANSWER = 2048, 128


@contextmanager
def _load(args: Namespace) -> Iterator[Runtime]:
    config = options(Config, args)
    if args.command == "run":  # a prompt cache that it cannot use would still take RAM, and time to pin
        config = replace(config, prompt_cache=0)
    with outline(args.model) as file:
        if file:
            for line in _shown(_planned(file, config), config):
                say(line)
            say("Ctrl-C stops the download, and the next run carries on from there.")
    with bars(in_bytes=True) as progress:
        runtime = Runtime(args.model, config, progress)
    with closing(runtime):
        say(f"{runtime.name}: {runtime.scheduler.summary}")
        yield runtime


def _answer(runtime: Runtime, asked: str | Conversation, args: Namespace, said: dict[str, str]) -> None:
    """Prints an answer as it comes. The message `said` collects it, so that an interrupted one is not lost."""

    def reading(event: Progress) -> None:
        if event.processed < event.total:
            progress("Reading the prompt", event.processed, event.total)

    chosen = answer_options(args) | {"cache_prompt": args.command == "chat"}  # `run` has no next turn
    if isinstance(asked, str):
        generation = runtime.prepare(runtime.encode(asked), **chosen)
    else:
        generation = runtime.prepare_chat(asked, **chosen)
    with closing(generation.follow(reading)) as chunks:
        with bars(in_bytes=False) as progress:
            first = next(chunks)
        for chunk in chain([first], chunks):
            said["reasoning_content"] += chunk.reasoning
            ends_thought = said["reasoning_content"] and not said["content"] and (chunk.text or chunk.timings)
            said["content"] += chunk.text
            say(chunk.reasoning, end="\n\n" if ends_thought else "")
            write(chunk.text)
    timings = chunk.timings
    assert timings
    write("\n")
    if chunk.finish_reason == "context":
        say("warning: The answer was cut short because the context is full. Raise --max-context.")
    prefill, decode = speeds(timings)
    hits = "" if timings.expert_hit_rate is None else f", {timings.expert_hit_rate:.0%} of experts found in VRAM"
    reused = f" after {timings.cache_n} reused" if timings.cache_n else ""
    read = f"prompt {timings.prompt_n} tokens at {prefill:.1f}/s{reused}"
    say(f"[{read}, answer {timings.predicted_n} at {decode:.1f}/s{hits}]")


def _blank() -> dict[str, str]:
    return {"role": "assistant", "content": "", "reasoning_content": ""}


def _opening(args: Namespace) -> list[dict[str, str]]:
    return [] if args.system is None else [{"role": "system", "content": args.system}]


def run(args: Namespace) -> None:
    text = (sys.stdin and sys.stdin.read()) if args.prompt == "-" else args.prompt
    if not text:
        raise RequestError("The prompt is empty. Give a question, or - to read one from standard input.")
    with _load(args) as runtime:
        asked: str | Conversation = text
        if runtime.template or args.system is not None:
            asked = Conversation(messages=[*_opening(args), {"role": "user", "content": text}])
        else:
            say("warning: The model has no chat template, so it continues the prompt instead of answering it.")
        _answer(runtime, asked, args, _blank())


def _questions() -> Iterator[str]:
    if interactive := sys.stdin.isatty() and sys.stdout.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` editing and history)
        say("Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D or /exit leaves.")
    while True:
        try:
            line = input("\n> " * interactive).strip()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            continue  # it drops the line, not the conversation
        if line == "/exit":
            return
        if line:
            yield line


def chat(args: Namespace) -> None:
    with _load(args) as runtime:
        history = _opening(args)
        runtime.render(Conversation(messages=[*history, {"role": "user", "content": "Hi"}]))  # fails now if it cannot
        for line in _questions():
            if line == "/clear":
                history = _opening(args)
                continue
            asked, said = [*history, {"role": "user", "content": line}], _blank()
            try:
                _answer(runtime, Conversation(messages=asked), args, said)
            except KeyboardInterrupt:
                write("\n")
            except ContextOverflowError as error:
                say(f"error: {error} /clear starts a new conversation.")
                continue
            history = [*asked, said]


def serve(args: Namespace) -> None:
    from outcrop.server.app import Server  # only this command pays for the web framework's import

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # a second one does not wait for answers
        server.service.draining = True

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if args.unneeded:
        say(f"Outcrop does not need these options of llama-server, and ignores them: {' '.join(args.unneeded)}")
    with suppress(KeyboardInterrupt), Server(serving := options(Serving, args)) as server, _load(args) as runtime:
        # The engine's thread needs the GIL between steps of a few milliseconds. So it must not wait Python's usual
        # 5 ms for a handler to let go, nor for a collection that walks everything loaded so far.
        sys.setswitchinterval(0.0005)
        gc.freeze()
        runtime.sampling = runtime.sampling.updated(given(SAMPLING, args))
        signal.signal(signal.SIGTERM, terminate)
        server.serve(runtime)
        say(f"Listening on {server.url}")
        failure = None
        while not server.service.draining:
            time.sleep(0.2)
            if not failure and (failure := runtime.scheduler.failure):  # stay, so that clients and /health learn why
                say(f"error: The engine has stopped, and the server needs a restart: {failure}")
            if serving.idle_unload:
                runtime.unloader.unload_after(serving.idle_unload)
        server.drain()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # closing saves the prompt cache


def _planned(file: ModelFile, config: Config) -> Plan:
    from outcrop.runner.devices import plan_only

    with bars(in_bytes=True) as progress:
        attach(file, config, progress)
    return plan_only(file, config)


def _shown(planned: Plan, config: Config) -> list[str]:
    return [as_table(planned)] * (not config.quiet) + [f"warning: {each}" for each in planned.warnings]


def plan(args: Namespace) -> None:
    config = options(Config, args)
    with outline(args.model) as file:
        if not file:
            with bars(in_bytes=True) as progress:
                file = ModelFile(locate(args.model, progress))
        with file:
            planned = _planned(file, config)
    if config.device == "auto" and config.vram_budget_gib and not planned.has_vram:
        say("warning: No card can be used, so this plan is for the CPU. Add --device cuda to imagine one.")
    for line in [json.dumps(as_json(planned))] if args.json else _shown(planned, config):
        print(line)


def doctor(_: Namespace) -> None:
    from outcrop.cli.doctor import examine

    examine()


def cache(args: Namespace) -> None:
    from outcrop.cache.disk.folder import Folder, files_of, location

    def size(files: dict[str, int]) -> str:
        return f"{sum(files.values()) / 2**20:,.1f} MiB"

    folder = Folder(location(options(Config, args).cache_dir))
    entries = folder.scan() if args.action == "list" else folder.clear()
    for entry in entries if args.action == "list" else ():
        print(plain(f"{len(entry.snapshot.tokens):>9,} tokens {size(entry.files):>14}  {entry.shape.model}"))
    total = f"{len(entries)} conversation{'s' * (len(entries) != 1)}, {size(files_of(entries))}"
    print(plain(f"{'Cleared ' * (args.action == 'clear')}{total}, in {folder.path.parent}"))


def bench(args: Namespace) -> None:
    from outcrop.cli.bench import measure

    with _load(args) as runtime:
        answer = min(BENCH_ANSWER, runtime.scheduler.context // 2)
        prompt = min(BENCH_PROMPT, runtime.scheduler.context - answer)
        say("Measuring...")
        report = measure(runtime.scheduler, prompt, answer)
    if args.json:
        print(json.dumps({"model": runtime.name, **asdict(report)}))
        return
    print(plain(f"{runtime.name} on {report.device}, {report.threads} threads\n"))
    print(f"Prefill   {report.prefill_tps:9.1f} tokens/s over {report.prompt_tokens} tokens")
    print(f"Decode    {report.decode_tps:9.1f} tokens/s over {report.answer_tokens} tokens")
    if report.hit_rate is not None:
        print(f"Hit rate  {report.hit_rate:9.1%} (PCIe pulls count as misses)")
    print("\nDecoding       GB/s   Ceiling    Share")
    for lane in report.bandwidth:
        share = f"{lane.achieved_gbps / lane.ceiling_gbps:.0%}" if lane.ceiling_gbps else "-"
        print(f"{lane.name:<10}{lane.achieved_gbps:9.1f}{lane.ceiling_gbps:10.1f}{share:>9}")
