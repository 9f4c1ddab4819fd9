// From router logits to work lists: which experts, where each is, who computes it, and what the cache keeps.
#pragma once

constexpr float HALF_LIFE = 64;    // tokens; the best of 1 to 256 in a replay of the yardstick's routes
constexpr float KEEP_LEAD = 2;     // uses by which a miss must beat its victim to be pulled whatever that costs
constexpr float EXTRA_ROW = 0.2f;  // the CPU's time for each further row of an expert, against the first

// One warp takes the top k of a row, and the softmax over them.
FN void choose(const Route& a, int row, const float* logits) {
    float* weights = a.weights + row * a.top_k;
    float top = 0, sum = 0;
    u64 last = ~0ull;
    for (int k = 0; k < a.top_k; k++) {
        last = warp_max(a.experts, (u64)0, [&](int e) { return ranked(logits[e], e) < last ? ranked(logits[e], e) : 0; });
        if (k == 0) top = value_of(last);
        float weight = fast_exp(value_of(last) - top);
        sum += weight;
        if (lane() == 0) a.ids[row * a.top_k + k] = index_of(last), weights[k] = weight;
    }
    sync_warp();
    LANES(k, a.top_k) weights[k] = most(weights[k] / sum, 1e-30f);  // never 0, since the sign will mark the device
}

FN void route(const Route& a, Team t) {
    if (t.y < *a.size) choose(a, t.y, a.logits[t.y]);
}

// sorted[i] is the index with the i-th highest key.
template <class Key> FN void rank(int* sorted, int n, Key key) {
    EACH(i, n) {
        int place = 0;
        u64 mine = key(i);
        for (int j = 0; j < n; j++) place += key(j) > mine;
        sorted[place] = i;
    }
}

// One layer's state while a step's experts are shared out, in the team's shared memory.
struct Dispatcher {
    enum { JOBS, PAIRS, CPU_JOBS, CPU_PAIRS, MISSES, HITS, PULLS, KEEPS, COUNTERS };
    const Dispatch& a;
    int *counter, *uses, *next, *slot, *on_cpu, *owner, *missed, *best, *coldest;
    float *heat, *slot_heat;

    FN Dispatcher(const Dispatch& args, u8* shared) : a(args), counter((int*)shared) {
        int n = a.route.experts;
        uses = counter + COUNTERS, next = uses + n, slot = next + n, on_cpu = slot + n, owner = on_cpu + n;
        missed = owner + n, best = missed + n, coldest = best + n;
        heat = (float*)(coldest + n), slot_heat = heat + n;
    }

    FN u8* slot_address(int s) const { return a.slots + s * a.slot_stride; }
    FN int miss(int i) const { return missed[best[i]]; }
    FN float cpu_work(int e) const { return 1 + EXTRA_ROW * (uses[e] - 1); }

    FN void enlist(int e, u8* weights, const u8* source, bool cpu) {
        int tile = cpu ? uses[e] : a.tile, jobs = ceil_div(uses[e], tile);
        int job = take(counter + (cpu ? CPU_JOBS : JOBS), jobs), first = take(counter + (cpu ? CPU_PAIRS : PAIRS), uses[e]);
        for (int j = 0; j < jobs; j++)
            (cpu ? a.cpu : a.here).jobs[job + j] = Job{weights, source, first + j * tile, least(tile, uses[e] - j * tile)};
        next[e] = first, on_cpu[e] = cpu;
    }

    // A long step counts as its tokens would have, had each expert's uses been spread evenly over it.
    FN void warm(int rows) {
        float fade = exp2f(-rows / HALF_LIFE), worth = (1 - fade) / (rows * (1 - exp2f(-1 / HALF_LIFE)));
        EACH(e, a.route.experts) {
            a.heat[e] = heat[e] = heat[e] * fade + uses[e] * worth;
            // Without a stage a pull lands in its slot at once, so a slot in use cannot be a victim.
            if (slot[e] >= 0) owner[slot[e]] = e, slot_heat[slot[e]] = uses[e] && !a.stage ? HUGE_FLOAT : heat[e];
            if (slot[e] < 0 && uses[e]) missed[take(counter + MISSES, 1)] = e;
        }
    }

    // How many of the misses, best first, cross PCIe: the split at which both lanes end soonest.
    FN int pulls(int misses, Cost cost, float& credit) const {
        int limit = !a.pinned ? 0 : a.stage && a.pull_share < 1 ? least(misses, a.stage_slots) : misses, n = 0;
        if (a.pull_share >= 0) {
            credit += a.pull_share * misses;
            n = (int)credit, credit -= n;
            return least(n, limit);
        }
        float cpu = 0;
        for (int i = 0; i < misses; i++) cpu += cost.cpu * cpu_work(miss(i));
        while (n < limit && ((n + 1) * cost.pull < cpu || (!a.stage && n < a.live && worth_keeping(n))))
            cpu -= cost.cpu * cpu_work(miss(n++));
        return n;
    }

    FN bool worth_keeping(int i) const { return heat[miss(i)] > slot_heat[coldest[i]] + KEEP_LEAD; }

    // The i-th best miss meets the i-th coldest slot. With nowhere to go, it is read from RAM where it lies.
    FN void pull(int i) {
        int e = miss(i), s = i < a.live ? coldest[i] : -1;
        u8* ram = a.ram + e * a.bytes;
        bool keep = s >= 0 && (a.stage ? i < a.stage_slots && heat[e] > slot_heat[s] : slot_heat[s] < HUGE_FLOAT);
        if (keep) {
            a.slot_of[e] = s;
            if (owner[s] >= 0) a.slot_of[owner[s]] = -1;
        }
        if (i < a.stage_slots) {
            u8* staged = a.stage + i * a.bytes;
            a.pulls[i] = Copy{ram, staged, a.bytes};
            if (keep) a.keeps[take(counter + KEEPS, 1)] = Copy{staged, slot_address(s), a.bytes};
            enlist(e, staged, nullptr, false);
        } else {
            enlist(e, keep ? slot_address(s) : ram, keep ? ram : nullptr, false);
        }
    }

    FN void share_out(int rows) {
        Cost cost = *a.cost;
        Lanes totals = *a.lanes;
        warm(rows);
        sync();
        int misses = counter[MISSES];
        if (misses) {
            rank(best, misses, [&](int i) { return ranked(uses[missed[i]] + heat[missed[i]] / (4 * HALF_LIFE), missed[i]); });
            rank(coldest, a.live, [&](int s) { return ranked(-slot_heat[s], s); });
            sync();
            if (member() == 0) counter[PULLS] = pulls(misses, cost, totals.credit);
            sync();
            EACH(i, misses) {
                if (i < counter[PULLS]) pull(i);
                else enlist(miss(i), a.ram + miss(i) * a.bytes, nullptr, true);
            }
            sync();  // pulls come first in the job list, so that they start first
        }
        EACH(e, a.route.experts) if (uses[e] && slot[e] >= 0) take(counter + HITS, 1), enlist(e, slot_address(slot[e]), nullptr, false);
        sync();
        if (member()) return;
        int hits = counter[HITS], pulled = counter[PULLS], left = misses - pulled;
        totals.hits += hits, totals.pulls += pulled, totals.misses += left;
        totals.hit_bytes += hits * a.bytes, totals.pull_bytes += pulled * a.bytes, totals.miss_bytes += left * a.bytes;
        totals.cpu_work = left + EXTRA_ROW * (counter[CPU_PAIRS] - left);
        totals.pulled = a.stage ? 0 : pulled;  // a long step's time says little about the link
        totals.ticket += left > 0;
        totals.started = now();
        *a.lanes = totals;
        if (a.stage) a.moves[0] = least(pulled, a.stage_slots), a.moves[1] = counter[KEEPS];
    }

    FN void post(int rows) {
        int top_k = a.route.top_k;
        EACH(p, rows * top_k) a.cpu.weights[p] = -a.here.weights[p];
        for (int r = 0; r < rows; r++) {
            bool needed = false;
            for (int k = 0; k < top_k; k++) needed |= a.here.weights[r * top_k + k] < 0;
            if (needed) EACH(i, a.cols) a.cpu_x[r][i] = a.x[r][i];
        }
        if (member() == 0) {
            a.cpu.sizes[0] = counter[CPU_JOBS], a.cpu.sizes[1] = counter[CPU_PAIRS];
            a.mailbox->program = a.program, a.mailbox->rows = rows;
        }
        sync();
        if (member() == 0) publish(&a.mailbox->request, a.lanes->ticket);
    }
};

FN void dispatch(const Dispatch& a, Team t) {
    Dispatcher d(a, t.shared);
    int rows = *a.route.size, n = a.route.experts, pairs = rows * a.route.top_k;
    EACH(i, Dispatcher::COUNTERS) d.counter[i] = 0;
    EACH(e, n) {
        d.uses[e] = 0;
        if (!a.slot_of) continue;
        d.slot[e] = a.slot_of[e], d.heat[e] = a.heat[e], d.owner[e] = -1, d.slot_heat[e] = -1;
        if (d.slot[e] >= a.live) d.slot[e] = a.slot_of[e] = -1;  // its slot is lent to this step's buffers
    }
    if (a.route.logits.data) WARPS(r, rows) choose(a.route, r, a.route.logits[r]);
    sync();
    EACH(p, pairs) take(d.uses + a.route.ids[p], 1);
    sync();
    if (a.slot_of) d.share_out(rows);
    else EACH(e, n) if (d.uses[e]) d.enlist(e, a.ram + e * a.bytes, nullptr, false);
    sync();
    EACH(p, pairs) {
        int e = a.route.ids[p];
        (d.on_cpu[e] ? a.cpu : a.here).order[take(d.next + e, 1)] = p;
        if (d.on_cpu[e]) a.here.weights[p] = -a.here.weights[p];
    }
    if (member() == 0) a.here.sizes[0] = d.counter[Dispatcher::JOBS], a.here.sizes[1] = d.counter[Dispatcher::PAIRS];
    if (!d.counter[Dispatcher::CPU_JOBS]) return;
    sync();
    d.post(rows);
}

// One stall must not close a lane, and a lane that stands idle is tried again in the end.
FN void learn(float& cost, float nanoseconds, float work) {
    cost = work > 0 ? cost + 0.1f * (least(nanoseconds / work, 2 * cost) - cost) : cost * 0.998f;
}

// Sums a token's experts in the router's order, whichever lane ran them. Team x takes a slice of the columns.
FN void combine(const Combine& a, Team t) {
    if (t.y >= *a.size) return;
    const float* weights = a.weights + t.y * a.top_k;
    bool wait = false;
    if (a.mailbox) {
        for (int k = 0; k < a.top_k; k++) wait |= weights[k] < 0;
        if (member() == 0) {
            Lanes& lanes = *a.lanes;
            bool timer = t.x == 0 && t.y == 0 && (lanes.pulled || lanes.cpu_work > 0);
            u64 start = now();
            if (wait || (timer && lanes.cpu_work > 0))
                while (!fresh(&lanes.timed_out) && receive(&a.mailbox->reply) != lanes.ticket)
                    if (now() - start > a.patience) lanes.timed_out = 1;
            if (timer) {
                learn(a.cost->pull, start - lanes.started, lanes.pulled);
                learn(a.cost->cpu, lanes.cpu_work > 0 ? fresh(&a.mailbox->nanoseconds) : 0, lanes.cpu_work);
            }
        }
        sync();
    }
    int share = ceil_div(a.cols, t.width), at = t.x * share, n = least(share, a.cols - at);
    float *sum = (float*)t.shared, gate = a.shared.data ? sigmoid(a.shared_gate[t.y][0]) : 0;
    EACH(i, n) sum[i] = (wait ? fresh(a.cpu_out[t.y] + at + i) : 0) + (a.shared.data ? gate * a.shared[t.y][at + i] : 0);
    UNROLL_BY(5) for (int k = 0; k < a.top_k; k++) {
        float weight = weights[k];
        const float* y = a.y[t.y * a.top_k + k] + at;
        if (weight > 0) EACH(i, n) sum[i] += weight * y[i];
    }
    EACH(i, n) a.out[t.y][at + i] = sum[i];
}
