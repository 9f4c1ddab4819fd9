// The two ends of a mixture of experts: choosing a token's experts, and summing their outputs. dispatch.h lies between.
#pragma once

// For a long step. In a short one, dispatch chooses the experts itself.
FN void route(const Route& a, Team t) {
    if (t.y < *a.size) choose(a, t.y, a.logits[t.y]);
}

// Team x takes one head. Pair p is head p % heads of row p / heads.
FN void list_heads(const ListHeads& a, Team t) {
    int rows = *a.size;
    int jobs = ceil_div(rows, a.job_tokens);
    EACH(row, rows) a.routes.order[t.x * rows + row] = row * a.heads + t.x;
    EACH(j, jobs) {
        int done = j * a.job_tokens;
        u8* offset = (u8*)(t.x * a.head_bytes);
        a.routes.jobs[t.x * jobs + j] = Job{offset, nullptr, t.x * rows + done, min(a.job_tokens, rows - done)};
    }
    if (t.x == 0 && team_rank() == 0) {
        a.routes.job_count() = a.heads * jobs;
        a.routes.pair_count() = a.heads * rows;
    }
}

// Spins until the CPU has written the present ticket to `flag`. After one timeout, no wait lasts any more.
FN void await_cpu(const u32* flag, Lanes& lanes, i64 timeout_ns) {
    u64 start = now_ns();
    while (!load_volatile(&lanes.failed) && load_acquire(flag) != lanes.ticket) {
        if ((i64)(now_ns() - start) > timeout_ns) lanes.failed = LANES_TIMED_OUT;
    }
}

// Waits until a layer's experts have come from the disk, and counts the time since the last such point as transfer.
FN void await_experts(const AwaitExperts& a, Team t) {
    if (team_rank() != 0) return;
    Lanes& lanes = *a.lanes;
    if (a.mailbox && lanes.reading) {
        await_cpu(&a.mailbox->read, lanes, a.timeout_ns);
        fence_system();
    }
    u64 time = now_ns();
    lanes.transfer_ns += time - lanes.arrived;
    lanes.arrived = time;
}

// It runs before the host waits for the CPU lane, so that the wait does not count as the GPU lane's time.
FN void end_gpu_lane(const AwaitExperts& a, Team t) {
    if (team_rank() == 0) a.lanes->gpu_done = now_ns();
}

// Updates a lane's running average of nanoseconds per expert.
FN void learn_cost(float& cost, float nanoseconds, float work) {
    constexpr float OLD_WORK = 12;        // The average weighs as much as a measurement of this many experts.
    constexpr float MAX_RISE = 2;         // A measurement is capped, so that one stall does not close a lane.
    constexpr float IDLE_DECAY = 0.998f;  // A lane without work grows cheaper, so that it is tried again in the end.
    float old = cost;
    cost =
        work > 0 ? old + work / (work + OLD_WORK) * (min(nanoseconds / work, MAX_RISE * old) - old) : old * IDLE_DECAY;
}

// One thread calls this when the GPU's experts are done. It waits for the CPU's, and records what both lanes took.
FN void time_lanes(const Combine& a) {
    Lanes& lanes = *a.lanes;
    u64 gpu_done = lanes.gpu_done ? lanes.gpu_done : now_ns();
    bool matmuls_pulled = lanes.pulled > lanes.moved;
    if (matmuls_pulled) lanes.transfer_ns += gpu_done - lanes.arrived;
    float cpu_nanoseconds = 0;
    if (lanes.posted) {
        await_cpu(&a.mailbox->reply, lanes, a.timeout_ns);
        lanes.cpu_ns += now_ns() - gpu_done;
        cpu_nanoseconds = load_volatile(&a.mailbox->nanoseconds);  // These two loads cross PCIe together.
        lanes.backlog = load_volatile(&a.mailbox->backlog);
    }
    // A layer that waited for the disk, or had no misses, says nothing about the lanes.
    if (lanes.reading || !(lanes.pulled || lanes.posted)) return;
    learn_cost(a.cost->pull, gpu_done - lanes.started, lanes.pulled);
    learn_cost(a.cost->cpu, cpu_nanoseconds, lanes.cpu_work);
}

// Sums token y's experts in the router's order. Team x takes a slice of the columns. The CPU lane runs this too, for
// its own pairs, and that sum is the GPU's cpu_out.
FN void combine(const Combine& a, Team t) {
    if (t.y >= *a.size) return;
    const float* weights = a.weights + t.y * a.top_k;
    bool needs_cpu = false;
    if (a.mailbox) {
        for (int k = 0; k < a.top_k; k++) needs_cpu |= runs_elsewhere(weights[k]);
        if (team_rank() == 0 && t.x == 0 && t.y == 0) {
            time_lanes(a);
        } else if (team_rank() == 0 && needs_cpu) {
            await_cpu(&a.mailbox->reply, *a.lanes, a.timeout_ns);
        }
        sync_team();
    }
    int share = ceil_div(a.cols, t.width);
    int first = t.x * share;
    int n = min(share, a.cols - first);
    float* sum = (float*)t.shared;
    float gate = a.shared_gate ? sigmoid(a.shared_gate[t.y][0]) : 1;
    EACH(i, n) {
        float from_cpu = needs_cpu ? load_volatile(a.cpu_out[t.y] + first + i) : 0;
        sum[i] = from_cpu + (a.shared ? gate * a.shared[t.y][first + i] : 0);
    }
    UNROLL_BY(5) for (int k = 0; k < a.top_k; k++) {
        float weight = weights[k];
        const float* y = a.y[t.y * a.top_k + k] + first;
        if (!runs_elsewhere(weight)) {
            EACH(i, n) sum[i] += weight * y[i];
        }
    }
    EACH(i, n) a.out[t.y][first + i] = sum[i];
}
