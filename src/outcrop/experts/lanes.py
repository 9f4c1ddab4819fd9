"""Records a layer's mixture of experts: on the CPU alone, or as hits, PCIe pulls and CPU misses at once."""

from dataclasses import dataclass

from outcrop.experts.cpu_lane import CPU_TIMEOUT_NS, CpuLane
from outcrop.experts.disk import Disk
from outcrop.experts.prediction import Predictor, RouterInputs
from outcrop.experts.tiers import Tiers
from outcrop.experts.work_lists import VALUE_BYTES, WorkLists
from outcrop.kernels import structs, table
from outcrop.kernels.memory import Array, ceil_div
from outcrop.kernels.ops import Ops
from outcrop.kernels.specs import RouterSpec, SharedExpert
from outcrop.kernels.table import Kernel, Launch
from outcrop.memory.layout import Experts

WATCHED_TIMEOUT_NS = 10**9  # On a card with a display's watchdog, a kernel waits no longer than this for the CPU.
PULL_BY_COST = -1.0
PULLER_THREADS = 512
PROCESSORS_PER_PULLER = 8  # A block that pulls ahead carries about 4 GB/s, and takes a matmul's place on its processor.


@dataclass(frozen=True)
class ExpertRuntime:
    """Everything that the lanes work with, once the model is loaded."""

    tiers: Tiers
    disk: Disk
    cpu: CpuLane | None  # It is None if the CPU runs the whole step.
    pull_share: float | None  # This share of the misses crosses PCIe. None leaves it to the measured costs.


@dataclass
class Lanes:
    """It lasts for one recording. Without a `runtime` the launches cannot run, and serve only to size the buffers."""

    ops: Ops
    cache_state: Array
    runtime: ExpertRuntime | None
    stage_frames: int = 0  # A long step pulls experts to a stage of this size, which lies just below its buffers.
    prefetched: Array | None = None  # In a window, it holds the addresses of the experts that were brought ahead.
    repeatable: bool = False  # The program leaves its inputs as they were, so it can run again.
    predictor: Predictor | None = None

    def __post_init__(self) -> None:
        self._stage_free_from = len(self.ops.emitter.launches)  # No launch from this one on has used the stage.

    def moe(
        self,
        layer: Experts,
        router: RouterSpec,
        x: Array,
        logits: Array,
        out: Array,
        shared: SharedExpert | None = None,
        router_inputs: RouterInputs | None = None,
    ) -> None:
        """out = the weighted sum of the experts that the logits choose for each row of x, and of the shared one.

        The shared expert's two matmuls overlap the dispatch and the routed experts' first matmul. With
        `router_inputs`, the choice can be predicted while the layer before is still running.
        """
        ops = self.ops
        lists = WorkLists(ops.emitter.buffers, layer, ops.emitter.rows, ops.emitter.job_tokens)
        first_round, *later_rounds = self._rounds(layer)
        self._pull_ahead(layer)
        predicted = self._predict(layer, router, router_inputs) if router_inputs else None
        dispatch = self._dispatch(layer, router, x, logits, lists, first_round, predicted)
        shared_hidden = None
        if shared:
            shared_hidden = ops.matmul(x, shared.gate_up, inputs_ready=True)
            shared_hidden = ops.epilogue(shared_hidden, shared.after_gate_up)
        self._bring_experts(layer, lists, dispatch)
        network = lists.network(ops, layer, x)
        network.gate_up()
        shared_out = None
        if shared and shared_hidden:
            activation = shared.after_gate_up.next_activation
            shared_out = ops.matmul(shared_hidden, shared.down, None, activation, inputs_ready=True)
        network.down()
        for experts in later_rounds:
            again = dispatch.clone()
            again.first_expert = experts.start
            again.end_expert = experts.stop
            ops.emitter.dispatch(again)
            self._bring_experts(layer, lists, again)
            network.gate_up()
            network.down()
        if self._has_stage:
            keep_count = dispatch.moves + VALUE_BYTES
            ops.emitter.move(keep_count, dispatch.keeps, teams_per_copy=16, at_once=16)
        self._stage_free_from = len(ops.emitter.launches)
        if self._waits_on_host:
            ops.emitter.emit(table.END_GPU_LANE, self._waiting(dispatch), (1,), 32)
            self._wait_on_host(table.AWAIT_REPLY)
        args = structs.Combine(
            size=ops.size,
            weights=lists.weights,
            y=network.out,
            shared=shared_out,
            shared_gate=shared.gate if shared else None,
            cpu_out=self._cpu.out if self._cpu else None,
            out=out,
            cost=dispatch.cost,
            lanes=dispatch.lanes,
            mailbox=dispatch.mailbox,
            timeout_ns=self._timeout_ns,
            cols=out.cols,
            top_k=router.top_k,
        )
        ops.emitter.combine(args)

    def _pull_ahead(self, layer: Experts) -> None:
        """Has the layer's likeliest misses cross PCIe beside all that was recorded since the stage was last used."""
        if not self.runtime or not self.stage_frames or self.runtime.pull_share is not None:
            return
        emitter = self.ops.emitter
        tiers = self._tiers_args(self.runtime.tiers, layer)
        args = structs.PullAhead(tiers=tiers, cache_state=self.cache_state, experts=layer.count)
        blocks = ceil_div(emitter.capabilities.processors, PROCESSORS_PER_PULLER)
        pulling = Launch(table.PULL_AHEAD, args, (blocks,), PULLER_THREADS, shared=2 * VALUE_BYTES * layer.count)
        emitter.launches.insert(self._stage_free_from, pulling)
        emitter.emit(table.STOP_PULLING_AHEAD, args, (1,), 32)

    def _predict(self, layer: Experts, router: RouterSpec, inputs: RouterInputs) -> structs.Predicted | None:
        if not self.predictor or not self.runtime:
            return None
        tiers = self.runtime.tiers
        if tiers.plan.cache_frames == tiers.plan.needs.all_frames:
            return None
        cost = tiers.cost(layer, self.ops.emitter.rows)
        return self.predictor.predict(layer, router, inputs, self._tiers_args(tiers, layer), cost)

    def _rounds(self, layer: Experts) -> list[range]:
        """The experts that are computed together: all, unless the CPU's RAM cannot hold those that a step may use."""
        if self.runtime and self._cpu is None and self.runtime.tiers.plan.transit.in_parts:
            room = self.runtime.tiers.plan.transit_bytes // layer.nbytes
            if room < self.ops.emitter.rows * layer.top_k:
                return [range(first, min(first + room, layer.count)) for first in range(0, layer.count, room)]
        return [range(layer.count)]

    @property
    def _cpu(self) -> CpuLane | None:
        return self.runtime.cpu if self.runtime else None

    @property
    def _has_stage(self) -> bool:
        """Whether experts may lie in a stage, from which the dispatch kernel can choose some to keep."""
        in_window_on_gpu = self.prefetched is not None and self._cpu is not None
        return bool(self.stage_frames) or in_window_on_gpu

    @property
    def _disk(self) -> Disk | None:
        """It is None if the step cannot find an expert there: all are in memory, or a window has brought them."""
        if self.runtime and self.runtime.tiers.plan.transit.frames and self.prefetched is None:
            return self.runtime.disk
        return None

    @property
    def _timeout_ns(self) -> int:
        return WATCHED_TIMEOUT_NS if self.ops.emitter.capabilities.has_watchdog else CPU_TIMEOUT_NS

    @property
    def _waits_on_host(self) -> bool:
        """Whether the host waits for the CPU lane, while the GPU runs nothing that a watchdog could time.

        That is slower than a kernel's wait. So a short step that reads no disk takes its chance, and is run again if
        the CPU was late.
        """
        emitter = self.ops.emitter
        takes_its_chance = self.repeatable and emitter.short_step and self._disk is None
        return emitter.capabilities.has_watchdog and self._cpu is not None and not takes_its_chance

    def _waiting(self, dispatch: structs.Dispatch) -> structs.AwaitExperts:
        return structs.AwaitExperts(lanes=dispatch.lanes, mailbox=dispatch.mailbox, timeout_ns=self._timeout_ns)

    def _wait_on_host(self, kernel: Kernel[structs.AwaitExperts]) -> None:
        assert self._cpu
        self.ops.emitter.launches.append(self._cpu.waiting(kernel))

    def _dispatch(
        self,
        layer: Experts,
        router: RouterSpec,
        x: Array,
        logits: Array,
        lists: WorkLists,
        experts: range,
        predicted: structs.Predicted | None,
    ) -> structs.Dispatch:
        """Records the choice of experts, and the kernel that shares them among the lanes."""
        emitter = self.ops.emitter
        take = emitter.buffers.take
        runtime = self.runtime
        cpu = self._cpu
        reader_lists = cpu.lists if cpu else lists
        route = structs.Route(
            size=self.ops.size,
            logits=logits,
            ids=lists.chosen,
            weights=lists.weights,
            experts=router.experts,
            top_k=router.top_k,
            bias=router.bias,
            total=router.total,
        )
        args = structs.Dispatch(
            route=route,
            x=x,
            cols=x.cols,
            local=lists.routes,
            first_expert=experts.start,
            end_expert=experts.stop,
            short_step=emitter.short_step,
            job_tokens=emitter.job_tokens,
            hit_job_tokens=emitter.hit_job_tokens(router.experts, router.top_k),
            cache_state=self.cache_state,
            pulls=take(layer.count * structs.Copy.dtype.itemsize),
            keeps=take(layer.count * structs.Copy.dtype.itemsize),
            moves=take(2 * VALUE_BYTES),
            reads=reader_lists.reads,
            read_count=reader_lists.read_count,
            pull_share=self._pull_share,
            tiers=self._tiers_args(runtime.tiers, layer) if runtime else None,
            predicted=predicted,
            cost=runtime.tiers.cost(layer, emitter.rows) if runtime else None,
            lanes=runtime.tiers.lane_totals if runtime else None,
            cpu=cpu.lists.routes if cpu else None,
            cpu_x=cpu.x if cpu else None,
            cpu_ids=cpu.lists.chosen if cpu and layer.vectors else None,
            mailbox=cpu.mailbox if cpu else None,
            program=cpu.add_program(layer, emitter.rows, self._disk) if cpu else 0,
        )
        emitter.dispatch(args)
        return args

    @property
    def _pull_share(self) -> float:
        if self.ops.emitter.deterministic:
            return 1.0  # One device computes all of a layer's experts.
        if self.runtime and self.runtime.pull_share is not None:
            return self.runtime.pull_share
        return PULL_BY_COST

    def _tiers_args(self, tiers: Tiers, layer: Experts) -> structs.Tiers:
        stage = self.ops.emitter.buffers.base - self.stage_frames * tiers.plan.needs.largest_expert
        return tiers.args(layer, stage, self.stage_frames, self.prefetched)

    def _bring_experts(self, layer: Experts, lists: WorkLists, dispatch: structs.Dispatch) -> None:
        """Records the reads from the disk and the pulls to the stage, which must end before the matmuls start."""
        emitter = self.ops.emitter
        waiting = self._waiting(dispatch)
        disk = self._disk
        if disk:
            if self._cpu is None:  # Otherwise the CPU lane reads them.
                teams = emitter.capabilities.processors
                emitter.launches.append(disk.launch(layer, teams, lists.reads, lists.read_count))
            elif self._waits_on_host:
                self._wait_on_host(table.AWAIT_READS)
            emitter.await_experts(waiting)
        if self.stage_frames:
            emitter.move(dispatch.moves, dispatch.pulls, teams_per_copy=16, at_once=8)
            emitter.await_experts(waiting)
