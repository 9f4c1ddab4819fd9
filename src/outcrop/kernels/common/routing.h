// The two ends of a mixture of experts: choosing a token's experts, and summing their outputs.
#pragma once

FN void route(const Route& a, Team t) {
    if (t.y < *a.size) choose(a, t.y, a.logits[t.y]);
}

// Waits for the CPU to acknowledge the request in progress.
FN void await_cpu(const u32* flag, Lanes& lanes, i64 timeout_ns) {
    for (u64 start = now_ns(); !load_volatile(&lanes.failed) && load_acquire(flag) != lanes.ticket;)
        if ((i64)(now_ns() - start) > timeout_ns) lanes.failed = 1;
}

// The point by which a layer's experts have come from the disk, or over PCIe.
FN void await_experts(const AwaitExperts& a, Team) {
    if (team_rank()) return;
    Lanes& lanes = *a.lanes;
    if (a.mailbox && lanes.reading) await_cpu(&a.mailbox->read, lanes, a.timeout_ns), fence_system();
    u64 time = now_ns();
    lanes.transfer_ns += time - lanes.arrived, lanes.arrived = time;
}

// Much work is strong evidence. One stall must not close a lane, and one that stands idle is tried again in the end.
FN void learn(float& cost, float nanoseconds, float work) {
    cost = work > 0 ? cost + work / (work + 12) * (min(nanoseconds / work, 2 * cost) - cost) : cost * 0.998f;
}

FN void time_lanes(const Combine& a) {
    Lanes& lanes = *a.lanes;
    u64 start = now_ns();
    if (lanes.pulled > lanes.moved) lanes.transfer_ns += start - lanes.arrived;
    if (lanes.posted) await_cpu(&a.mailbox->reply, lanes, a.timeout_ns), lanes.cpu_ns += now_ns() - start;
    if (lanes.reading || !(lanes.pulled || lanes.posted)) return;
    learn(a.cost->pull, start - lanes.started, lanes.pulled);
    learn(a.cost->cpu, lanes.posted ? load_volatile(&a.mailbox->nanoseconds) : 0, lanes.cpu_work);
}

// Sums a token's experts in the router's order, whichever lane ran them. Team x takes a slice of the columns.
FN void combine(const Combine& a, Team t) {
    if (t.y >= *a.size) return;
    const float* weights = a.weights + t.y * a.top_k;
    bool wait = false;
    if (a.mailbox) {
        for (int k = 0; k < a.top_k; k++) wait |= weights[k] < 0;
        if (team_rank() == 0 && t.x == 0 && t.y == 0)
            time_lanes(a);
        else if (team_rank() == 0 && wait)
            await_cpu(&a.mailbox->reply, *a.lanes, a.timeout_ns);
        sync_team();
    }
    int share = ceil_div(a.cols, t.width), at = t.x * share, n = min(share, a.cols - at);
    float *sum = (float*)t.shared, gate = a.shared.data ? sigmoid(a.shared_gate[t.y][0]) : 0;
    EACH(i, n)
        sum[i] =
            (wait ? load_volatile(a.cpu_out[t.y] + at + i) : 0) + (a.shared.data ? gate * a.shared[t.y][at + i] : 0);
    UNROLL_BY(5) for (int k = 0; k < a.top_k; k++) {
        float weight = weights[k];
        const float* y = a.y[t.y * a.top_k + k] + at;
        if (!(weight < 0))
            EACH(i, n) sum[i] += weight * y[i];
    }
    EACH(i, n) a.out[t.y][at + i] = sum[i];
}
