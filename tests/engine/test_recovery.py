"""An engine that fails, hangs or loses its file is replaced or gives up. Either way, nobody waits for ever."""

import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from queue import SimpleQueue

import httpx
import pytest
from support import scripted
from support.cached import ATTENTION, HYBRID, OPTIONS, Reply, text
from support.converted import tiny_file
from support.edited import Copy
from support.scripted import PATIENCE
from support.steps import open_rigged
from support.waiting import eventually

from outcrop import ContextOverflowError, Engine
from outcrop.api.supervisor import GIL_SWITCH_SECONDS, MAX_RECOVERIES, Supervisor
from outcrop.config import Config
from outcrop.engine.request import Failed, Finished, Request, Token
from outcrop.engine.stall import STALL_SECONDS, StalledError
from outcrop.errors import OutcropError
from outcrop.experts.prefetch import Prefetcher
from outcrop.files.gguf import ModelChangedError, ModelFile
from outcrop.sampling import Sampling

HOUR = 3600


def greedy(prompt, max_tokens=4, **fields):
    return Request(prompt, max_tokens, Sampling(temperature=0), **fields)


class Outcome:
    def __init__(self, supervisor, request):
        self._events = SimpleQueue()
        supervisor.submit(request, self._events.put)

    def wait(self):
        """Returns its tokens, and its error or None."""
        tokens = []
        while not isinstance(event := self._events.get(timeout=PATIENCE), Finished | Failed):
            tokens += [event.id] if isinstance(event, Token) else []
        return tokens, getattr(event, "error", None)


@pytest.fixture
def start(tmp_path):
    with ExitStack() as opened:

        def start(path=None, open_loop=open_rigged, idle_unload=None, **options):
            file = opened.enter_context(ModelFile(path or tiny_file(HYBRID)))
            config = Config(**OPTIONS | {"parallel": 1, "spec": 0, "cache_dir": tmp_path / "cache"} | options)
            return opened.enter_context(closing(Supervisor(file, config, None, idle_unload, open_loop)))

        yield start


def before_step(loop, number, action):
    steps = count()
    loop.runner.before = lambda work: action() if next(steps) == number else None


def break_down():
    raise OutcropError("Experts did not reach the GPU in time.")


@pytest.mark.parametrize("fault", [break_down, lambda: 1 / 0], ids=["expected", "bug"])
def test_a_failed_engine_is_loaded_again_with_its_conversations(start, fault, caplog):
    supervisor = start()
    first, earlier = supervisor.loop, Reply(supervisor, greedy(text(0, 70))).wait()
    before_step(first, 1, fault)
    running, waiting = first.call(lambda: [Outcome(supervisor, greedy(text(seed, 70))) for seed in (1, 2)])
    assert running.wait() == waiting.wait() == ([], first.failure) and "The engine stopped" in caplog.text
    assert Reply(supervisor, greedy([*earlier.history, 1])).wait().cached == 73
    assert supervisor.loop is not first and supervisor.failure is None


def test_an_errand_that_breaks_the_engine_ends_every_request(start):
    supervisor, outcomes = start(), []
    with pytest.raises(OutcropError, match="did not reach"):
        supervisor.loop.call(lambda: (outcomes.append(Outcome(supervisor, greedy([1]))), break_down()))
    assert "did not reach" in str(outcomes[0].wait()[1])
    eventually(lambda: supervisor.loop.failure is None)  # No request is needed for that.


def test_only_failures_in_a_row_make_it_give_up(start):
    supervisor = start(tiny_file(ATTENTION), prompt_cache=0)

    def fail():
        with supervisor.loaded() as loop:
            before_step(loop, 0, break_down)
        assert Outcome(supervisor, greedy([1])).wait()[1]

    fail()
    Reply(supervisor, greedy([1])).wait()
    for _ in range(MAX_RECOVERIES + 1):
        fail()
    with pytest.raises(OutcropError, match="did not reach"):
        Outcome(supervisor, greedy([1]))
    assert supervisor.failure


class LateLoader:
    """Runs the loader's tasks in order, when the test says so."""

    def __init__(self):
        self.tasks = []

    def submit(self, task):
        self.tasks.append(task)

    def shutdown(self, wait):
        pass


def test_a_load_that_is_left_over_from_one_failure_does_not_serve_the_next(start, monkeypatch):
    loader = LateLoader()
    monkeypatch.setattr("outcrop.api.supervisor.fixed_pool", lambda size, name: loader)
    loops = []

    def open_loop(*args):
        loops.append(open_rigged(*args))
        return loops[-1]

    def fail():
        before_step(supervisor.loop, 0, break_down)
        assert Outcome(supervisor, greedy([1])).wait()[1]

    supervisor = start(tiny_file(ATTENTION), open_loop, prompt_cache=0)
    fail()
    first = Outcome(supervisor, greedy([1]))
    loader.tasks.pop(0)()  # The recovery serves it, so the load that it asked for is left over.
    tokens, error = first.wait()
    assert error is None
    fail()
    second = Outcome(supervisor, greedy([1]))
    while loader.tasks:
        loader.tasks.pop(0)()
    assert second.wait() == (tokens, None)
    assert len(loops) == 3


def test_a_step_that_hangs_fails_all_who_wait_and_does_not_hold_up_closing(start):
    supervisor, reached, released = start(), threading.Event(), threading.Event()
    loop = supervisor.loop
    before_step(loop, 2, lambda: (reached.set(), released.wait(PATIENCE)))
    running, waiting = Outcome(supervisor, greedy([1], 9)), Outcome(supervisor, greedy([2]))
    assert reached.wait(PATIENCE)
    with ThreadPoolExecutor(1) as other:
        errand = other.submit(loop.erase_slot, 0)
        supervisor.watch(STALL_SECONDS / 2)
        assert supervisor.failure is None
        supervisor.watch(STALL_SECONDS)
        assert isinstance(supervisor.failure, StalledError) and errand.exception(PATIENCE) is supervisor.failure
    tokens, error = running.wait()
    assert (len(tokens), error, waiting.wait()) == (2, supervisor.failure, ([], supervisor.failure))
    began = time.monotonic()
    supervisor.close()
    assert time.monotonic() - began < PATIENCE / 2
    released.set()
    eventually(lambda: not loop.slots()[0].busy)


def test_experts_that_never_arrive_fail_their_window(start, monkeypatch):
    released, bring = threading.Event(), Prefetcher.__call__
    monkeypatch.setattr("outcrop.runner.deliveries.MAX_DELIVERY_SECONDS", 0.05)
    monkeypatch.setattr(Prefetcher, "__call__", lambda *args: released.wait(PATIENCE) and bring(*args))
    supervisor = start(prefill_window=64)
    assert "did not arrive" in str(Outcome(supervisor, greedy(text(0, 64))).wait()[1])
    released.set()
    assert Outcome(supervisor, greedy([1])).wait()[1] is None


def test_a_reload_that_hangs_fails_all_who_wait(start, tmp_path):
    def open_loop(*args):
        if stand_in.latest:
            reached.set()
            released.wait(PATIENCE)
        return stand_in(*args)

    stand_in, reached, released = scripted.stand_in(), threading.Event(), threading.Event()
    supervisor = start(scripted.write_model(tmp_path / "m.gguf"), open_loop)
    supervisor.unload_after(0)
    waiting = Outcome(supervisor, greedy([1]))
    assert reached.wait(PATIENCE)
    supervisor.watch(HOUR)
    assert isinstance(waiting.wait()[1], StalledError)
    supervisor.close()
    released.set()


def test_the_supervisor_has_its_own_idle_timer_and_tunes_the_gil(start, tmp_path):
    sys.setswitchinterval(0.005)
    supervisor = start(scripted.write_model(tmp_path / "m.gguf"), scripted.stand_in(), idle_unload=0.01)
    assert sys.getswitchinterval() == pytest.approx(GIL_SWITCH_SECONDS)
    eventually(lambda: supervisor.unloaded and supervisor.loop.closed)
    assert Outcome(supervisor, greedy([1], 2)).wait() == ([2, 3], None)


def overwrite(path):
    """Zeroes the embedding in place, which every step reads from the file."""
    with ModelFile(path) as file:
        tensor = file.tensors["token_embd.weight"]
    with Path(path).open("r+b") as opened:
        opened.seek(tensor.offset)
        opened.write(bytes(tensor.nbytes))


def test_no_token_of_an_overwritten_file_is_delivered_or_cached(start, tmp_path):
    supervisor = start(path := Path(shutil.copy(tiny_file(HYBRID), tmp_path / "m.gguf")))
    right = Reply(supervisor, greedy(text(0, 20), 9, cache_prompt=False)).wait().history[20:]
    before_step(supervisor.loop, 3, lambda: overwrite(path))
    tokens, error = Outcome(supervisor, greedy(text(0, 20), 9)).wait()
    assert tokens == right[:3] and isinstance(error, ModelChangedError)
    eventually(lambda: supervisor.failure is error)
    supervisor.close()
    assert not list(tmp_path.rglob("*.manifest"))


def test_a_file_that_is_overwritten_while_unloaded_is_not_loaded(start, tmp_path):
    supervisor = start(path := Path(shutil.copy(tiny_file(HYBRID), tmp_path / "m.gguf")))
    supervisor.unload_after(0)
    overwrite(path)
    tokens, error = Outcome(supervisor, greedy([1])).wait()
    assert tokens == [] and isinstance(error, ModelChangedError) and supervisor.failure is error


def test_a_server_that_cannot_recover_exits_with_an_error(tmp_path):
    path = shutil.copy(tiny_file(ATTENTION), tmp_path / "m.gguf")
    command = [sys.executable, "-m", "outcrop", "serve", "-m", path, "--port", "0", "--device", "cpu", "-c", "64"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if "Listening on" in line).split()[-1]
            overwrite(path)
            reply = httpx.post(f"{url}/completion", json={"prompt": [1]}, trust_env=False, timeout=PATIENCE)
            assert reply.is_error and "overwritten" in reply.text
            assert server.wait(PATIENCE) == 1
            last_words = server.stderr.read()
            assert "overwritten" in last_words and "Traceback" not in last_words
        finally:
            server.kill()


def test_a_sequence_ends_at_the_trained_context_however_large_the_pool_is(tmp_path):
    copy = Copy(tiny_file(ATTENTION))
    copy.set("context_length", 100)
    with Engine(copy.write(tmp_path / "m.gguf"), **OPTIONS) as engine:
        *_, last = engine.generate(text(0, 90), ignore_eos=True)
        assert (last.finish_reason, last.timings.predicted_n) == ("context", 10)
        for prompt in (text(0, 100), "rock " * 5000):
            with pytest.raises(ContextOverflowError, match=r"length is 100 tokens\. The model was trained for no more"):
                engine.generate(prompt)


def test_the_monitor_and_the_slots_keep_scopes_apart(start):
    loop = start(parallel=2).loop
    for scope, length in (("a", 30), ("b", 50), ("a", 10)):
        Reply(loop, greedy(text(length, length), 3, scope=scope)).wait()
    loop.call(lambda: None)
    for scope, prompts in (("a", [10, 30]), ("b", [50]), ("", [])):
        assert [row["prompt"] for row in loop.monitor.requests(scope)] == prompts
        assert sum(sample["read"] for sample in loop.monitor.samples(scope)) == sum(prompts)
    assert ("a", 12) in [(slot.scope, slot.tokens) for slot in loop.slots()]


def test_work_starts_no_thread_and_closing_leaves_none(start):
    def threads():
        return set(threading.enumerate()) - others

    others = set(threading.enumerate())
    supervisor, seen = start(prefill_window=64, parallel=2), set()
    at_start = threads()
    supervisor.loop.runner.before = lambda work: seen.update(threads())
    for reply in [Reply(supervisor, greedy(text(seed, 150))) for seed in range(3)]:
        reply.wait()
    assert seen == at_start
    supervisor.close()
    eventually(lambda: not threads())
