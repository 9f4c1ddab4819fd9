"""The scheduler's policies, on a runner and a prompt cache without weights."""

import random
from collections import Counter

import pytest
from fakes import LAYERS, VOCABULARY, World, answer

from outcrop.engine.batching import MAX_DECODE_STALL_SECONDS, window_length
from outcrop.engine.request import Failed, Progress, Request
from outcrop.engine.scheduler import MAX_PAUSE_SECONDS
from outcrop.engine.sequence import Phase
from outcrop.errors import OutcropError
from outcrop.runner.work import AwaitRows, DraftStep, Refill, Step, WindowCosts, WindowTurn

MOVES = {
    Phase.WAITING: {Phase.PREFILL, Phase.DECODE, Phase.ENDED},
    Phase.PREFILL: {Phase.DECODE, Phase.WAITING, Phase.PAUSED, Phase.ENDED},
    Phase.DECODE: {Phase.WAITING, Phase.ENDED},
    Phase.PAUSED: {Phase.ENDED},
    Phase.ENDED: set(),
}


def text(seed, length):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def random_world(rng):
    depth = rng.choice([0, 3])
    return World(
        slots=rng.randint(1, 4),
        pool=rng.choice([200, 260, 600]),
        context=200,
        spec=rng.choice([None, depth]),
        chunk=rng.choice([4, 16, 32]),
        window_tokens=rng.choice([0, 48]),
        experts=8,
        experts_per_token=2,
        draft_depth=depth,
        draft_rows=8,
        mtp_sequences=rng.choice([0, 2]),
    )


def random_request(rng, world, earlier):
    prompt = text(rng.randrange(3), rng.choice([0, 0, 140])) + text(rng.random(), rng.randint(1, 50))
    if earlier and rng.random() < 0.25:
        prompt = earlier[-1].sequence.request.prompt
    return Request(
        prompt,
        rng.choice([0, 1, 5, 30, 70]),
        end_tokens=frozenset(rng.choice([(), (), (), [0]])),
        cache_prompt=rng.random() < 0.8,
        slot=rng.choice([None, None, None, rng.randrange(len(world.cache.slots))]),
        scope=rng.choice(["", "", "other"]),
    )


def expected(request, context):
    room = context - len(request.prompt)
    tokens = answer(request.prompt, min(request.max_tokens, room))
    for length, token in enumerate(tokens, 1):
        if token in request.end_tokens:
            return tokens[:length], "eos"
    return tokens, "limit" if request.max_tokens <= room else "context"


def check_queues(world, clients):
    scheduler = world.scheduler
    for sequence in (client.sequence for client in clients):
        assert (sequence in scheduler.waiting) == (sequence.phase is Phase.WAITING)
        assert (sequence in scheduler.running) == (sequence.phase in (Phase.PREFILL, Phase.DECODE))
        assert sequence.phase is not Phase.DECODE or sequence.pending == 1
    held = [client.sequence.slot_id for client in clients if client.sequence.slot_id is not None]
    assert sorted(held) == [slot.id for slot in world.cache.slots if slot.query]


def play(seed):
    """Requests come, and some are cancelled, at random moments. Returns how often each kind of thing happened."""
    rng = random.Random(seed)
    world, clients, seen = random_world(rng), [], Counter()
    world.runner.disk_seconds = rng.choice([0, 0.003])
    world.runner.window_costs = WindowCosts(0.001, rng.choice([1e-5, 0.003]))
    passed_over = Counter()
    while True:
        if len(clients) < 12 and rng.random() < 0.15:
            clients.append(world.submit(random_request(rng, world, clients)))
        if clients and rng.random() < 0.03:
            rng.choice(clients[-2:]).sequence.cancel()
        if rng.random() < 0.02:
            world.scheduler.let_go_of_slots()
        world.now += rng.choice([0, 0, 10])
        before = {client: (client.sequence.phase, len(client.tokens)) for client in clients}
        work = world.step()
        seen[type(work)] += 1
        check_queues(world, clients)
        for client, (phase, tokens) in before.items():
            now = client.sequence.phase
            if now is not phase:
                # A preempted sequence may be admitted again at once, if another has just ended.
                assert now in MOVES[phase] or (phase, now) == (Phase.DECODE, Phase.PREFILL)
                seen[phase, now] += 1
            if phase is now is Phase.DECODE and len(client.tokens) == tokens:
                passed_over[client] += not isinstance(work, DraftStep)
                assert passed_over[client] <= 1, "only one turn of a window may come between two tokens"
            else:
                passed_over[client] = 0
        if work is None:
            assert not world.scheduler.waiting and not world.scheduler.running
            if len(clients) == 12:
                break
        assert seen.total() < 20_000

    world.scheduler.let_go_of_slots()
    assert sorted(world.cache.free_pages) == list(range(world.pages))
    assert Counter(world.ended) == Counter(client.sequence for client in clients)
    for client in clients:
        tokens, reason = expected(client.sequence.request, world.limits.context)
        if client.ending.reason == "cancelled":
            assert client.sequence.cancelled and client.tokens == tokens[: len(client.tokens)]
        else:
            assert (client.tokens, client.ending.reason) == (tokens, reason)
        progress = [event.processed for event in client.events if isinstance(event, Progress)]
        assert progress == sorted(set(progress))
        seen["accepted"] += client.ending.timings.draft_n_accepted
    return seen


def test_every_request_gets_its_own_answer_whatever_else_happens():
    seen = sum((play(seed) for seed in range(80)), Counter())
    preempted = [(Phase.DECODE, Phase.WAITING), (Phase.PREFILL, Phase.WAITING)]
    for kind in (Step, DraftStep, WindowTurn, AwaitRows, Refill, "accepted", (Phase.PREFILL, Phase.PAUSED), *preempted):
        assert seen[kind], f"no run had a {kind}"


@pytest.mark.parametrize("seed", range(10))
def test_requests_are_admitted_in_order_and_the_newest_is_preempted(seed):
    rng = random.Random(seed)
    world = World(slots=3, pool=120)
    sequences = [
        world.submit(Request(text(i, rng.randint(1, 60)), rng.randint(30, 59), cache_prompt=False)).sequence
        for i in range(8)
    ]
    while world.step():
        alive = [sequence for sequence in sequences if sequence.phase is not Phase.ENDED]
        assert [*world.scheduler.running, *world.scheduler.waiting] == alive
    assert world.cache.calls["release"] > len(sequences)


def test_a_request_that_waits_for_pages_is_tried_again_only_when_some_are_freed():
    world = World(slots=2, pool=200)
    world.submit(Request(text(0, 100), 90))
    waiter = world.submit(Request(text(1, 150), 3))
    assert len(world.run()) > 90
    assert (world.cache.calls["acquire"], waiter.tokens) == (3, answer(text(1, 150), 3))


def test_a_request_that_can_never_fit_fails_and_holds_up_nobody():
    world = World(pool=100, context=400)
    hopeless, other = world.submit(Request(text(0, 300), 1)), world.submit(Request([1], 2))
    world.run()
    assert "--max-context" in str(hopeless.ending.error) and other.tokens == answer([1], 2)


def test_one_that_waits_for_its_own_slot_is_overtaken():
    world = World(slots=2)
    first, pinned, free = (world.submit(Request([1], count, slot=slot)) for count, slot in ((20, 0), (1, 0), (1, None)))
    world.run()
    assert world.ended == [free.sequence, first.sequence, pinned.sequence]


@pytest.mark.parametrize(("scope", "rows"), [("", 150 + 2 * 2), ("other", 2 * 152)])
def test_a_shared_prefix_is_computed_once_within_a_scope(scope, rows):
    world = World()
    world.submit(Request([*text(0, 150), 0, 0], 1))
    world.submit(Request([*text(0, 150), 1, 1], 1, scope=scope))
    world.run()
    assert world.runner.rows == rows


@pytest.mark.parametrize("window", [0, 32])
def test_neither_long_nor_short_prompts_starve(window):
    world = World(slots=2, step_rows=16, window_tokens=window, experts=8, experts_per_token=2)
    long = world.submit(Request(text(0, 200), 1)).sequence
    for seed in range(1, 13):
        world.submit(Request(text(seed, 32), 1))
    world.run()
    assert 3 < world.ended.index(long) < 9


def test_a_slow_prompt_is_cut_to_the_time_that_decoding_may_wait():
    world = World(pool=1000, step_rows=512, chunk=512)
    world.runner.row_seconds = MAX_DECODE_STALL_SECONDS / 60
    world.submit(Request([1], 100))
    world.step()
    world.submit(Request(text(0, 800), 1))
    _, *rows = (sum(item.count for item in work.items) for work in world.run() if len(work.items) == 2)
    assert len(rows) > 10 and 40 < min(rows[:-1]) <= max(rows) <= 60


def seconds_for_a_prompt(disk_seconds, costs):
    """Returns the time for 16,384 tokens, and the lengths of their windows."""
    world = World(pool=17000, chunk=512, step_rows=512, window_tokens=16384)
    world.runner.disk_seconds, world.runner.window_costs = disk_seconds, costs
    client = world.submit(Request(text(0, 16384), 1))
    windows = {id(work.item): work.item.count for work in world.run() if isinstance(work, WindowTurn)}
    assert client.tokens == answer(text(0, 16384), 1)
    return world.runner.seconds, list(windows.values())


def test_windows_run_behind_a_slow_disk_and_the_last_is_no_longer_than_it_must_be():
    costs = WindowCosts(transfer_seconds=0.75, token_seconds=150e-6)
    seconds, windows = seconds_for_a_prompt(256e-6, costs)
    assert len(windows) > 2 and seconds < 16384 * 256e-6 + 1.25 * costs.transfer_seconds


@pytest.mark.parametrize(("disk_seconds", "transfer_seconds"), [(8e-6, 0.75), (256e-6, 10)])
def test_a_window_is_not_cut_short_if_the_rows_are_quick_or_the_experts_slow(disk_seconds, transfer_seconds):
    assert seconds_for_a_prompt(disk_seconds, WindowCosts(transfer_seconds, 150e-6))[1] == [16384]


@pytest.mark.parametrize("window", [0, 2000])
def test_a_prompt_and_an_answer_beside_it_each_get_about_half_of_the_time(window):
    def read(world):
        began = world.runner.seconds
        reader = world.submit(Request(text(0, 2000), 1))
        while not reader.tokens:
            world.step()
        return world.runner.seconds - began

    lone, shared = (World(pool=3000, chunk=128, step_rows=130, window_tokens=window) for _ in range(2))
    lone.runner.window_costs = shared.runner.window_costs = WindowCosts(0, 1e-4)
    talker = shared.submit(Request([1], 900))
    shared.step()
    lone_seconds, shared_seconds = read(lone), read(shared)
    step_seconds = 11 * shared.runner.row_seconds
    assert shared_seconds < 2 * lone_seconds and len(talker.tokens) * step_seconds > 0.55 * lone_seconds


def test_a_short_wait_for_rows_is_not_worth_a_second_window():
    """With these figures of an H200, two windows took a tenth longer than one."""
    costs = WindowCosts(transfer_seconds=0.76, token_seconds=84e-6)
    assert window_length(32768, 8448, 0.26, costs) == 32768
    assert window_length(32768, 8448, 4.5, costs) == 8448


def test_an_answer_goes_on_while_a_window_waits_for_the_disk():
    world = World(pool=1000, window_tokens=64)
    world.runner.disk_seconds = 0.01
    talker = world.submit(Request([1], 900))
    world.step()
    reader = world.submit(Request(text(0, 60), 1))
    while not reader.tokens:
        world.step()
    assert len(talker.tokens) * 11 * world.runner.row_seconds > 0.99 * 60 * world.runner.disk_seconds


def cancelled_in_a_window(world):
    client = world.submit(Request(text(0, 60), 2))
    while not client.events:
        world.step()
    client.sequence.cancel()
    while client.sequence.phase is not Phase.PAUSED:
        world.step()
    assert client.ending.reason == "cancelled"
    return client


@pytest.mark.parametrize(
    ("change", "resumes"),
    [({}, True), ({"scope": "other"}, False), ({"cache_prompt": False}, False), ({"prompt": text(1, 60)}, False)],
)
def test_only_a_retry_takes_over_a_paused_window(change, resumes):
    world = World(window_tokens=64)
    cancelled_in_a_window(world)
    retry = world.submit(Request(**{"prompt": text(0, 60), "max_tokens": 2} | change))
    turns = sum(isinstance(work, WindowTurn) for work in world.run())
    assert (turns, retry.ending.timings.cache_n) == ((LAYERS - 1, 20) if resumes else (LAYERS, 0))
    assert retry.tokens == answer(retry.sequence.request.prompt, 2)


def test_a_pause_ends_in_time_only_if_it_slows_somebody():
    world = World(window_tokens=64)
    world.submit(Request([1], 50))
    world.step()
    paused = cancelled_in_a_window(world).sequence
    for seconds, phase in ((MAX_PAUSE_SECONDS - 1, Phase.PAUSED), (2, Phase.ENDED)):
        world.now += seconds
        world.step()
        assert paused.phase is phase
    paused = cancelled_in_a_window(world := World(window_tokens=64)).sequence
    world.now += 100 * MAX_PAUSE_SECONDS
    assert world.step() is None and paused.phase is Phase.PAUSED


@pytest.mark.parametrize("depth", [0, 3])
def test_an_answer_goes_on_from_the_token_that_a_constraint_put_for_its_end(depth):
    class NeverEnding:
        def allowed(self, ahead=()):
            return None

        def accept(self, token):
            return token or 1

    world = World(spec=depth, draft_depth=depth, draft_rows=8, mtp_sequences=1)
    client = world.submit(Request([2, 3], 60, end_tokens=frozenset([0]), guide=NeverEnding()))
    world.run()
    said = [answer([2, 3, *client.tokens[:length]], 1)[0] for length in range(60)]
    assert 0 in said and client.tokens == [token or 1 for token in said]


@pytest.mark.parametrize("method", ["allowed", "accept"])
def test_a_bug_in_a_constraint_is_logged_and_ends_only_its_answer(method, caplog):
    methods = {"allowed": lambda *_: None, "accept": lambda _, token: token, method: lambda *_: 1 / 0}
    world = World()
    faulty, other = world.submit(Request([1], 5, guide=type("Buggy", (), methods)())), world.submit(Request([2], 5))
    world.run()
    assert "ZeroDivisionError" in str(faulty.ending.error) and "ZeroDivisionError" in caplog.text
    assert other.tokens == answer([2], 5)


def test_a_listener_that_raises_is_logged_and_gets_no_answer_with_a_gap(caplog):
    def emit(event):
        if len(client.events) == 3 and not caplog.text:
            raise RuntimeError("the event loop is closed")
        client.events.append(event)

    world = World(spec=3, draft_depth=3, draft_rows=8, mtp_sequences=2)
    client, other = world.submit(Request([1], 50)), world.submit(Request([2], 50))
    world.outbox.subscribe(client.sequence, emit)
    world.run()
    assert client.tokens == answer([1], 2) and "the event loop is closed" in str(client.ending.error)
    assert caplog.text.count("could not be delivered") == 1 and other.tokens == answer([2], 50)


def test_a_failure_reaches_every_request_once_whatever_the_scheduler_does_afterwards():
    world = World(slots=1)
    clients = [world.submit(Request([1], count)) for count in (1, 5, 5)]
    world.step(), world.step()
    world.outbox.fail_all(error := OutcropError("the GPU has gone"))
    world.run()
    assert clients[0].ending.reason == "limit" and [each.ending for each in clients[1:]] == [Failed(error)] * 2
