// From a step's chosen experts to work lists: where each expert is, who computes it, and what the tiers keep.
//
// VRAM and RAM are both caches that evict their coldest. A victim in VRAM that has no copy in RAM trades places with
// the newcomer, so an expert that was in memory stays there, and slots that had a copy in RAM always have one.
#pragma once

constexpr float HALF_LIFE = 64;    // tokens; the best of 1 to 256 in a replay of the yardstick's routes
constexpr float KEEP_LEAD = 2;     // uses by which a miss must beat its victim to be pulled whatever that costs
constexpr float EXTRA_ROW = 0.2f;  // the CPU's time for each further row of an expert, against the first

// sorted[i] is the index with the i-th highest key, for i below `wanted` at least. Keys are from ranked().
template <class Key>
FN void rank(int* sorted, int n, int wanted, Key key) {
    if (wanted > 8) {
        FEW(i, n) {
            int place = 0;
            u64 mine = key(i);
            for (int j = 0; j < n; j++) place += key(j) > mine;
            sorted[place] = i;
        }
    } else if (warp() == 0) {
        u64 last = ~0ull;
        UNROLL_BY(1) for (int i = 0; i < min(wanted, n); i++)
            sorted[i] = index_of(last = warp_max(n, (u64)0, [&](int j) { return key(j) < last ? key(j) : 0; }));
    }
}

// One layer's state in the team's shared memory: 52 bytes per expert, and the counters.
struct Dispatcher {
    enum { JOBS, PAIRS, CPU_JOBS, CPU_PAIRS, HITS, MISSES, PULLS, CROSSINGS, MOVES, KEEPS, READS, IN_TRANSIT };
    static constexpr int COUNTERS = 16;
    const Dispatch& a;
    const Tiers& tiers;
    int rows, n, live;
    bool frozen;
    int* counter;
    u8** home;                               // per expert: where RAM has it now, if anywhere
    int *uses, *next, *on_cpu, *slot, *ram;  // per expert
    float *heat, *slot_heat;
    int *owner, *coldest;  // per slot of the tier that is choosing victims
    int *missed, *best;

    FN Dispatcher(const Dispatch& args, u8* shared)
        : a(args), tiers(args.tiers), rows(*a.route.size), n(a.route.experts) {
        CacheState cache_state = *a.cache_state;
        frozen = cache_state.frozen,
        live = tiers.cached ? (cache_state.slots + tiers.layers - 1 - tiers.layer) / tiers.layers : 0;
        counter = (int*)shared, home = (u8**)(counter + COUNTERS);
        uses = (int*)(home + n), next = uses + n, on_cpu = next + n, slot = on_cpu + n, ram = slot + n;
        owner = ram + n, coldest = owner + n, missed = coldest + n, best = missed + n;
        heat = (float*)(best + n), slot_heat = heat + n;
    }

    FN u8* slot_address(int s) const { return tiers.slots + s * tiers.slot_stride; }
    FN int miss(int i) const { return missed[best[i]]; }
    FN float cpu_work(int e) const { return 1 + EXTRA_ROW * (uses[e] - 1); }

    FN void enlist(int e, u8* weights, const u8* source = nullptr, bool cpu = false) {
        int tile = cpu ? uses[e] : a.job_tokens, jobs = ceil_div(uses[e], tile);
        int job = atomic_add(counter + (cpu ? CPU_JOBS : JOBS), jobs),
            first = atomic_add(counter + (cpu ? CPU_PAIRS : PAIRS), uses[e]);
        UNROLL_BY(1) for (int j = 0; j < jobs; j++)
            (cpu ? a.cpu : a.local).jobs[job + j] =
                Job{weights, source, first + j * tile, min(tile, uses[e] - j * tile)};
        next[e] = first, on_cpu[e] = cpu;
    }

    FN void load_tables() {
        FEW(i, COUNTERS) counter[i] = 0;
        FEW(e, n) {
            uses[e] = 0, slot[e] = tiers.slot_of[e], ram[e] = tiers.ram_of[e], heat[e] = tiers.heat[e];
            if (slot[e] >= live) slot[e] = tiers.slot_of[e] = -1;  // its slot is lent
        }
    }

    // A long step counts as its tokens would have, had each expert's uses been spread evenly over it.
    FN void find_misses() {
        float fade = exp2f(-rows / HALF_LIFE), worth = (1 - fade) / (rows * (1 - exp2f(-1 / HALF_LIFE)));
        FEW(e, n) {
            tiers.heat[e] = heat[e] = heat[e] * fade + uses[e] * worth;
            if (!uses[e] || slot[e] >= 0) continue;
            i64 prefetched = tiers.prefetched ? tiers.prefetched[e] : 0;
            if (prefetched > 0) {
                enlist(e, (u8*)prefetched);
                continue;
            }
            missed[atomic_add(counter + MISSES, 1)] = e;
            home[e] = ram[e] >= 0 ? tiers.ram + ram[e] * tiers.bytes : (u8*)-prefetched;
            if (!home[e]) best[atomic_add(counter + READS, 1)] = e;
        }
    }

    // Orders the slots of one tier, coldest first. An empty one is colder than any other.
    template <class Heat>
    FN void rank_slots(int slots, int wanted, const int* place, Heat heat_of) {
        FEW(s, slots) owner[s] = -1, slot_heat[s] = -HUGE_FLOAT;
        sync_team();
        FEW(e, n)
            if (place[e] >= 0 && slots) owner[place[e]] = e, slot_heat[place[e]] = heat_of(e);
        sync_team();
        rank(coldest, slots, wanted, [&](int s) { return ranked(-slot_heat[s], s); });
        sync_team();
    }

    // Finds RAM for the experts that must come from the disk. A prompt's only pass through, or it would flush the rest.
    FN void plan_reads() {
        int slots = a.short_step && !frozen ? tiers.ram_slots : 0;
        // Copies of what VRAM holds go first, those of the slots that get lent last.
        rank_slots(slots, counter[READS], ram, [&](int e) {
            return slot[e] >= 0 ? (float)(slot[e] - n) : uses[e] ? HUGE_FLOAT : heat[e];
        });
        FEW(i, counter[READS]) {
            int e = best[i], r = i < slots && slot_heat[coldest[i]] < HUGE_FLOAT ? coldest[i] : -1;
            if (r >= 0) {
                if (owner[r] >= 0) ram[owner[r]] = tiers.ram_of[owner[r]] = -1;
                ram[e] = tiers.ram_of[e] = r, home[e] = tiers.ram + r * tiers.bytes;
            } else {
                int at = atomic_add(counter + IN_TRANSIT, 1);
                home[e] = tiers.transit + (at < tiers.transit_slots ? at : 0) * tiers.bytes;
            }
            a.reads[i] = Read{home[e], e};
        }
        sync_team();
    }

    // How many of the misses, best first, cross PCIe: the split at which both lanes end soonest.
    FN int count_pulls(int misses, Cost cost, float& credit) const {
        int limit = tiers.pinned ? misses : 0, pulls = 0;
        if (a.pull_share >= 0) {
            credit += a.pull_share * misses;
            pulls = (int)credit, credit -= pulls;
            return min(pulls, limit);
        }
        auto worth_keeping = [&](int i) {
            return a.short_step && !frozen && i < live && heat[miss(i)] > slot_heat[coldest[i]] + KEEP_LEAD;
        };
        float cpu = 0;
        for (int i = 0; i < misses; i++) cpu += cost.cpu * cpu_work(miss(i));
        while (pulls < limit && ((pulls + 1) * cost.pull < cpu || worth_keeping(pulls)))
            cpu -= cost.cpu * cpu_work(miss(pulls++));
        return pulls;
    }

    // The i-th best miss meets the i-th coldest slot. In a short step it goes straight there; in a long one to the
    // stage, and on to the slot afterwards. With nowhere to go, it is read from RAM where it lies. The products
    // pull it themselves, unless several jobs need it.
    FN void pull(int i) {
        int e = miss(i), s = i < live && !frozen ? coldest[i] : -1, victim = s < 0 ? -1 : owner[s],
            jobs = ceil_div(uses[e], a.job_tokens);
        bool staged = i < tiers.stage_slots, swap = victim >= 0 && ram[victim] < 0 && ram[e] >= 0;
        bool keep = s >= 0 && (a.short_step && ram[e] >= 0 ? slot_heat[s] < HUGE_FLOAT : heat[e] > slot_heat[s]);
        keep &= swap ? a.short_step && jobs == 1 : a.short_step || staged;
        if (keep) {
            tiers.slot_of[e] = s;
            if (victim >= 0) tiers.slot_of[victim] = -1;
            if (swap) tiers.ram_of[victim] = ram[e], tiers.ram_of[e] = -1;
        }
        atomic_add(counter + CROSSINGS, staged ? 1 : jobs);
        if (!staged) return keep ? enlist(e, slot_address(s), home[e] + swap) : enlist(e, home[e]);
        u8* stage = tiers.stage + i * tiers.bytes;
        if (keep) a.keeps[atomic_add(counter + KEEPS, 1)] = Copy{stage, slot_address(s), tiers.bytes};
        if (jobs > 1) a.pulls[atomic_add(counter + MOVES, 1)] = Copy{home[e], stage, tiers.bytes};
        enlist(e, stage, jobs > 1 ? nullptr : home[e]);
    }

    FN void share_misses(Cost cost, float& credit) {
        int misses = counter[MISSES];
        if (!a.mailbox) {
            FEW(i, misses) enlist(missed[i], home[missed[i]]);
            return;
        }
        rank(best, misses, misses,
             [&](int i) { return ranked(uses[missed[i]] + heat[missed[i]] / (4 * HALF_LIFE), i); });
        rank_slots(frozen ? 0 : live, misses, slot,
                   [&](int e) { return uses[e] && a.short_step ? HUGE_FLOAT : heat[e]; });
        if (team_rank() == 0) counter[PULLS] = count_pulls(misses, cost, credit);
        sync_team();
        FEW(i, misses) {
            if (i < counter[PULLS])
                pull(i);
            else
                enlist(miss(i), home[miss(i)], nullptr, true);
        }
        sync_team();  // pulls come before hits in the job list, so that they start first
    }

    FN void account(Lanes totals) {
        int hits = counter[HITS], pulled = counter[PULLS], left = counter[MISSES] - pulled;
        totals.hits += hits, totals.pulls += pulled, totals.misses += left;
        totals.hit_bytes += hits * tiers.bytes, totals.pull_bytes += counter[CROSSINGS] * tiers.bytes;
        totals.miss_bytes += left * tiers.bytes, totals.disk_bytes += counter[READS] * tiers.bytes;
        totals.cpu_work = left + EXTRA_ROW * (counter[CPU_PAIRS] - left);
        totals.pulled = pulled, totals.moved = counter[MOVES];
        totals.reading = counter[READS], totals.posted = a.mailbox && (left || counter[READS]),
        totals.ticket += totals.posted;
        totals.failed |= max(counter[IN_TRANSIT], min(counter[READS], 1)) > tiers.transit_slots;  // against the plan
        totals.started = totals.arrived = now_ns();
        *a.lanes = totals;
        a.local.sizes[0] = counter[JOBS], a.local.sizes[1] = counter[PAIRS];
        a.moves[0] = counter[MOVES], a.moves[1] = counter[KEEPS];
        if (totals.posted || !a.mailbox) *a.read_count = totals.failed ? 0 : counter[READS];
    }

    FN void post() {
        int top_k = a.route.top_k;
        FEW(p, rows * top_k) a.cpu.weights[p] = -a.local.weights[p];
        for (int first = 0; first < rows; first += n) {  // only the rows that the CPU needs cross PCIe
            int count = min(n, rows - first);
            FEW(r, count) {
                missed[r] = 0;
                for (int k = 0; k < top_k; k++) missed[r] |= a.local.weights[(first + r) * top_k + k] < 0;
            }
            sync_team();
            int chunks = ceil_div(a.cols, 4);
            EACH(i, count * chunks)
                if (missed[i / chunks])
                    ((Chunk*)a.cpu_x[first + i / chunks])[i % chunks] =
                        ((const Chunk*)a.x[first + i / chunks])[i % chunks];
            sync_team();
        }
        if (team_rank()) return;
        a.cpu.sizes[0] = counter[CPU_JOBS], a.cpu.sizes[1] = counter[CPU_PAIRS];
        a.mailbox->program = a.program, a.mailbox->rows = rows;
        store_release(&a.mailbox->request, a.lanes->ticket);
    }
};

FN void dispatch(const Dispatch& a, Team t) {
    Dispatcher d(a, t.shared);
    int pairs = d.rows * a.route.top_k;
    Cost cost = *a.cost;
    d.load_tables();
    await_inputs();
    Lanes totals = *a.lanes;
    if (a.short_step)
        WARPS(r, d.rows) choose(a.route, r, a.route.logits[r]);
    sync_team();
    EACH(p, pairs) atomic_add(d.uses + a.route.ids[p], 1);
    sync_team();
    d.find_misses();
    sync_team();
    if (d.counter[d.READS]) d.plan_reads();
    if (d.counter[d.MISSES]) d.share_misses(cost, totals.credit);
    FEW(e, d.n)
        if (d.uses[e] && d.slot[e] >= 0) atomic_add(d.counter + d.HITS, 1), d.enlist(e, d.slot_address(d.slot[e]));
    sync_team();
    FEW(p, pairs) {
        int e = a.route.ids[p];
        (d.on_cpu[e] ? a.cpu : a.local).order[atomic_add(d.next + e, 1)] = p;
        if (d.on_cpu[e]) a.local.weights[p] = -a.local.weights[p];
    }
    if (team_rank() == 0) d.account(totals);
    if (!a.mailbox || !(d.counter[d.CPU_JOBS] || d.counter[d.READS])) return;
    sync_team();
    d.post();
}
