"""A runner and a prompt cache without weights, and a scheduler on top of them.

The model is a hash chain. It reads its past from the KV pages and state buffers that the scheduler hands it, and
checks that the two agree, so a wrong page, buffer or position is an error or changes the answer.
"""

from bisect import bisect
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import takewhile

from outcrop.config import Config
from outcrop.engine.drafts.drafter import Drafter
from outcrop.engine.outbox import Outbox
from outcrop.engine.request import Failed, Finished, Token
from outcrop.engine.sampling import Sampler
from outcrop.engine.scheduler import Scheduler
from outcrop.engine.sequence import Sequence
from outcrop.memory.pools import SequenceMemory
from outcrop.runner.work import AwaitRows, Cost, DraftStep, Limits, Refill, Result, WindowCosts, WindowTurn

PAGE, LAYERS, VOCABULARY, SPARE_STATES = 8, 3, 4, 3
LIMITS = Limits(
    context=400,
    vocabulary=VOCABULARY,
    step_rows=32,
    step_samples=12,
    chunk=16,
    state_buffers=range(100),
    drafts_need_states=True,
)


def advance(state, token):
    return (state * 31 + token + 1) % 1_000_003


def state_after(tokens):
    return reduce(advance, tokens, 0)


def next_token(state):
    return state // 7 % VOCABULARY


def answer(prompt, count):
    """What the model says when it is alone."""
    state, tokens = state_after(prompt), []
    for _ in range(count):
        tokens.append(next_token(state))
        state = advance(state, tokens[-1])
    return tokens


def common_prefix(one, other):
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


class Device:
    def __init__(self):
        self.cells = {}
        self.states = {}

    def write(self, memory, start, tokens):
        for position, token in enumerate(tokens, start):
            self.cells[memory.pages[position // PAGE], position % PAGE] = token

    def read(self, memory):
        return [self.cells[memory.pages[position // PAGE], position % PAGE] for position in range(memory.length)]


class FakeReadAhead:
    """A disk that brings one token's rows after another, on the runner's clock."""

    def __init__(self, runner, tokens, start):
        self._runner, self._tokens, self._start = runner, tokens, start
        self._ready_at = []

    def extend(self, end):
        assert end <= len(self._tokens)
        while self._start + len(self._ready_at) < end:
            self._ready_at.append(max([self._runner.seconds, *self._ready_at[-1:]]) + self._runner.disk_seconds)

    def arrived(self):
        return self._start + bisect(self._ready_at, self._runner.seconds)

    def seconds_until(self, end):
        times = self._ready_at[: max(end - self._start, 0)]
        return max(times[-1] - self._runner.seconds, 0) if times else 0

    def wait(self, end, seconds):
        left = self.seconds_until(end)
        self._runner.seconds += min(left, seconds) + 1e-9
        return left <= seconds

    def cancel(self):
        self._ready_at.clear()


class FakeRunner:
    def __init__(self, limits, device):
        self.limits = limits
        self.rows = 0  # that it has computed
        self.seconds = 0.0  # that all its work has taken
        self.row_seconds = 1e-4
        self.disk_seconds = 0.0  # for each token's rows of the tables
        self.window_costs = WindowCosts()
        self._device = device
        self._window = None
        self._lent = False

    @property
    def can_refill(self):
        return self._lent and not self._window

    def read_ahead(self, tokens, start):
        return FakeReadAhead(self, tokens, start)

    def close_window(self):
        self._window = None

    def run(self, work):
        began = self.seconds
        result = self._run(work)
        self.seconds += result.cost.busy_ns / 1e9
        result.cost = Cost(busy_ns=int(1e9 * (self.seconds - began)))
        return result

    def _run(self, work):
        if isinstance(work, AwaitRows):
            work.read_ahead.wait(work.end, work.patience)
            return Result([], Cost())
        if isinstance(work, Refill):
            self._lent = False
            return Result([], Cost())
        if isinstance(work, WindowTurn):
            return self._turn(work.item, work.patience)
        rows = sum(item.count for item in work.items)
        cost = Cost(busy_ns=int(1e9 * self.row_seconds * (rows + 10)))
        if isinstance(work, DraftStep):
            assert 0 < rows <= self.limits.mtp_sequences
            return Result([self._guess(item) for item in work.items], cost, [0.9] * rows)
        assert 0 < rows <= self.limits.step_rows
        assert all(0 < item.count <= self.limits.chunk or item.drafts for item in work.items)
        assert sum(len(item.samples) for item in work.items) <= self.limits.step_samples
        for item in work.items:
            for spec in item.samples:
                if spec.late_mask:
                    spec.late_mask()
        return Result([token for item in work.items for token in self._compute(item)], cost)

    def _guess(self, item):
        """It is right three times in four, and spoils the buffer that it may write."""
        self._device.states[item.memory.slots[1]] = None
        state = state_after([*item.tokens, *item.drafts])
        return next_token(state) if state % 4 else state % 3

    def _turn(self, item, patience):
        assert item.count <= self.limits.window_tokens
        tokens, layer = self._window or (item.ids(0), 0)
        assert tokens == item.ids(0)
        self._lent = True
        cost = Cost()
        if layer or item.read_ahead.wait(item.memory.length + item.count, patience):
            layer += 1
            cost = Cost(busy_ns=int(1e9 * self.window_costs.seconds(item.count) / LAYERS))
        self._window = (tokens, layer)
        if layer < LAYERS:
            return Result([], cost, window_progress=item.memory.length + item.count * layer // LAYERS)
        self._window = None
        return Result(self._compute(item), cost)

    def _compute(self, item):
        memory, device = item.memory, self._device
        state = device.states[memory.slots[0]] if memory.length else 0
        assert state == state_after(device.read(memory))
        device.write(memory, memory.length, item.ids(0))
        self.rows += item.count
        sampled = []
        for length, token in enumerate(item.ids(0), memory.length + 1):
            state = advance(state, token)
            sampled.append(next_token(state))
            if length in item.marks:
                device.states[item.marks[length]] = state
        device.states[memory.slots[1]] = state
        return sampled[item.count - len(item.samples) :]


@dataclass(eq=False)
class FakeSlot:
    id: int
    memory: SequenceMemory
    query: object = None  # of the sequence that holds it
    why = None
    checkpoint_pending = False

    @property
    def keeps(self):
        return len(self.query.ids) > 0


class FakeCache:
    """Remembers all that was computed in each scope, and restores any prefix of it."""

    def __init__(self, slots, pages, device):
        self.slots = [FakeSlot(i, SequenceMemory([2 * i, 2 * i + 1])) for i in range(slots)]
        self.free_pages = list(range(pages))
        self.states = self
        self.embeddings = None
        self.calls = Counter()
        self._spares = list(range(2 * slots, 2 * slots + SPARE_STATES))
        self._device = device
        self._kept = []

    def borrow(self):
        return self._spares.copy()

    def claim(self, borrowed):
        assert set(borrowed) <= set(self._spares)

    def acquire(self, query):
        self.calls["acquire"] += 1
        tokens = query.ids.tolist()
        slot = next((each for each in self.slots if not each.query and query.slot in (None, each.id)), None)
        if not slot or not self.grow(slot, query.length):
            return None
        running = [(each.query, self._device.read(each.memory)) for each in self.slots if each.query]
        sources = [known for earlier, known in self._kept + running if self._may_share(query, earlier)]
        reused = max((common_prefix(tokens[:-1], known) for known in sources), key=len, default=[])
        slot.query = query
        slot.memory.length = len(reused)
        self._device.write(slot.memory, 0, reused)
        self._device.states[slot.memory.slots[0]] = state_after(reused)
        return slot

    def _may_share(self, query, other):
        return len(other.ids) > 0 and query.namespace == other.namespace

    def grow(self, slot, length):
        needed = -(-length // PAGE) - len(slot.memory.pages)
        if needed > len(self.free_pages):
            return False
        slot.memory.pages += [self.free_pages.pop() for _ in range(needed)]
        return True

    def shared_prefix(self, query, slot):
        if not self._may_share(query, slot.query):
            return 0
        return len(common_prefix(query.ids[:-1].tolist(), slot.query.ids.tolist()))

    def add_checkpoint(self, slot, position):
        assert slot.memory.length < position <= len(slot.query.ids)

    def checkpoints_due(self, slot, count):
        return {}

    def commit(self, slot, count, state=None):
        slot.memory.commit(count)
        if state is not None:
            self._spares[self._spares.index(state)] = slot.memory.slots[0]
            slot.memory.slots[0] = state

    def release(self, slot, tokens):
        self.calls["release"] += 1
        if tokens:
            assert list(tokens[: slot.memory.length]) == self._device.read(slot.memory)
            self._kept.append((slot.query, list(tokens[: slot.memory.length])))
        self.free_pages += slot.memory.pages
        slot.memory.pages.clear()
        slot.memory.length = 0
        slot.query = None


@dataclass(eq=False)
class Client:
    sequence: Sequence
    events: list = field(default_factory=list)

    @property
    def tokens(self):
        return [event.id for event in self.events if isinstance(event, Token)]

    @property
    def ending(self):
        (ending,) = (event for event in self.events if isinstance(event, Finished | Failed))
        assert ending is self.events[-1]
        return ending


class World:
    """Does what the engine's loop does, one piece of work at a time, on a clock that the test sets."""

    def __init__(self, slots=3, pool=400, spec=None, **limits):
        device = Device()
        self.limits = replace(LIMITS, **{"context": pool} | limits)
        self.pages = -(-pool // PAGE) + slots - 1
        self.runner = FakeRunner(self.limits, device)
        self.cache = FakeCache(slots, self.pages, device)
        self.outbox = Outbox()
        self.now = 0.0
        self.ended = []
        drafter = Drafter(self.limits, self.cache, Config(spec=spec))
        self.scheduler = Scheduler(
            self.runner, self.cache, drafter, self.outbox, lambda each, _: self.ended.append(each), lambda: self.now
        )

    def submit(self, request):
        client = Client(Sequence(request, Sampler(request.sampling, VOCABULARY)))
        self.outbox.subscribe(client.sequence, client.events.append)
        self.scheduler.add(client.sequence)
        return client

    def step(self):
        work = self.scheduler.next()
        if work:
            self.scheduler.finish(work, self.runner.run(work))
        self.outbox.deliver()
        return work

    def run(self):
        """Returns all the work that it took to become idle."""
        done = []
        while work := self.step():
            done.append(work)
            assert len(done) < 10_000
        return done
