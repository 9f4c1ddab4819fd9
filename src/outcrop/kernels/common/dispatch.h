// From a step's chosen experts to work lists: where each expert is, who computes it, and what the tiers keep.
//
// A frame is room for one expert. An expert in VRAM is a hit. Any other is a miss, which is either pulled over PCIe or
// left to the CPU. Only a miss in pinned RAM can be pulled. So the CPU, when idle, moves hot experts there.
//
// VRAM and RAM are both caches that evict their coldest. A victim in VRAM that has no copy in RAM trades places with
// the newcomer, so an expert that was in memory stays there, and frames that had a copy in RAM always have one.
#pragma once

constexpr float HALF_LIFE = 64;     // Heat halves in this many tokens. It did best of 1 to 256 on recorded routes.
constexpr float KEEP_LEAD = 2;      // A miss that is this much hotter than its victim is pulled, whatever that costs.
constexpr float SWAP_LEAD = 1;      // A miss that has come early takes part in a swap only if it is this much hotter.
constexpr float EXTRA_ROW = 0.2f;   // The CPU's time for each further row of an expert, relative to the first.
constexpr float EMPTY_WORTH = 2;    // An empty frame counts as a victim this hot, since other misses will soon fill it.
constexpr int HEAT_UNIT = 1 << 20;  // A long step sums heat in integers, and this is the heat of its last row's use.

// One layer's dispatch. Every thread of the team has its own Dispatcher, and they all point to the same tables in
// shared memory: the counters, the arrivals, and then 14 arrays with room for every expert. No tier has more frames
// than there are experts.
struct Dispatcher {
    enum Counter {
        JOBS,          // In the local list.
        PAIRS,         // In the local list.
        CPU_JOBS,      // In the CPU lane's list.
        CPU_PAIRS,     // In the CPU lane's list.
        HITS,          // Experts in a frame.
        MISSES,        // Experts that are not in VRAM.
        MISSED_PAIRS,  // Their pairs.
        PULLABLE,      // Misses that the GPU can reach.
        PULLS,         // Misses that the GPU computes.
        GUESSED,       // Experts that were pulled ahead, and are used.
        CROSSINGS,     // Times that an expert crosses PCIe. One that is read in place crosses once for each job.
        MOVES,         // Entries of a.pulls.
        KEEPS,         // Entries of a.keeps.
        STAGED,        // Experts in a stage.
        READS,         // Misses that are only on the disk.
        IN_TRANSIT,    // Those of them that RAM does not keep.
        PREDICTED,     // Misses that were predicted.
        EARLY_BYTES,   // Bytes of the pulls that the prediction has brought.
        COUNTERS = 18
    };

    static constexpr float EMPTY = -HUGE_FLOAT;  // The heat of a frame that holds nothing.
    static constexpr float IN_USE = HUGE_FLOAT;  // The heat of a frame that this step needs.

    const Dispatch& a;
    const Tiers& tiers;
    int rows, experts;
    int live_frames;   // This layer's frames in VRAM that are not lent.
    int extra_frames;  // So many of them, the first, lie outside the arena.
    int pulled_ahead;  // Experts that are in the stage already.
    bool frozen;
    int* counter;
    Arrivals* arrivals;
    // These have an entry for each expert.
    u8** ram_address;  // Where the host has a miss in RAM, or will once it is read.
    int* uses;         // Its pairs in this step.
    int* next_pair;    // Where its next pair goes in Routes.order.
    int* on_cpu;
    int* staged_at;          // Its place in the stage, or -1.
    int *frame, *ram_frame;  // Its frames at the start of the step. Each is negative if it has none.
    float* heat;
    // These have an entry for each frame of the tier that rank_frames() was last called for.
    float* frame_heat;
    int* owner;
    int* coldest;
    // These are lists.
    int* missed;  // The experts that missed.
    int* best;    // First the experts that are only on the disk, and later the indices of `missed`, best first.
    u32* keys;    // The scratch memory of rank().
    static_assert(COUNTERS * sizeof(int) + sizeof(Arrivals) == DISPATCH_FIXED_BYTES);
    static_assert(sizeof(u8*) + 13 * sizeof(int) == DISPATCH_EXPERT_BYTES);

    FN Dispatcher(const Dispatch& args, u8* shared)
        : a(args), tiers(args.tiers), rows(*a.route.size), experts(a.route.experts) {
        CacheState cache = *a.cache_state;
        frozen = cache.frozen_first <= tiers.layer && tiers.layer < cache.frozen_end;
        extra_frames = cache.extra_frames;
        live_frames = tiers.live_frames(cache);
        pulled_ahead = tiers.stage_frames ? tiers.ahead->arrived() : 0;
        counter = (int*)shared;
        arrivals = (Arrivals*)(counter + COUNTERS);
        ram_address = (u8**)(arrivals + 1);
        uses = (int*)(ram_address + experts);
        next_pair = uses + experts;
        on_cpu = next_pair + experts;
        staged_at = on_cpu + experts;
        frame = staged_at + experts;
        ram_frame = frame + experts;
        owner = ram_frame + experts;
        coldest = owner + experts;
        missed = coldest + experts;
        best = missed + experts;
        keys = (u32*)(best + experts);
        heat = (float*)(keys + experts);
        frame_heat = heat + experts;
    }

    // Adds to a counter, and returns what it was before.
    FN int count(Counter which, int n = 1) { return atomic_add(counter + which, n); }

    // Sets sorted[i] to the index with the i-th highest score, at least for each i below `wanted`. Of equal scores, the
    // first ranks highest. The caller must sync the team before it reads the order, and before it ranks again.
    template <class Score>
    FN void rank(int* sorted, int n, int wanted, Score score) {
        constexpr int REDUCTION_COST = 64;  // A warp finds a maximum in about the time of so many comparisons.
        FEW(i, n) keys[i] = ordered(score(i));
        sync_team();
        if (wanted * (n / lanes() + REDUCTION_COST) > n * ceil_div(n, team_size())) {
            FEW(i, n) {
                int place = 0;
                u32 mine = keys[i];
                UNROLL_BY(8) for (int j = 0; j < n; j++)
                    place += keys[j] > mine || (keys[j] == mine && j < i) ? 1 : 0;
                sorted[place] = i;
            }
        } else if (warp() == 0) {
            u64 last = ~0ull;
            UNROLL_BY(1) for (int i = 0; i < min(wanted, n); i++) {
                last = warp_max(n, (u64)0, [&](int j) {
                    u64 key = ranked_key(keys[j], j);
                    return key < last ? key : 0;
                });
                sorted[i] = index_of(last);
            }
        }
    }

    FN u8* frame_address(int f) const {
        return f < extra_frames ? tiers.extra[f] : tiers.frames + (f - extra_frames) * tiers.frame_stride;
    }
    FN int replaceable_frames() const { return a.short_step && !frozen ? live_frames : 0; }  // Before the matmuls.
    FN int ranked_miss(int i) const { return missed[best[i]]; }
    static FN float cpu_work(int experts, int pairs) { return experts + EXTRA_ROW * (pairs - experts); }

    // A miss without a frame in RAM is in transit, which is always pinned.
    FN bool is_pullable(int e) const { return tiers.cached && ram_frame[e] < tiers.pinned_frames; }
    FN u8* pull_address(int e) const {
        return ram_frame[e] >= 0 ? tiers.pinned + ram_frame[e] * tiers.bytes : ram_address[e];
    }

    // Where the expert is in a stage, this step's or a window's, or null.
    FN u8* stage_address(int e) const {
        if (staged_at[e] >= 0) return tiers.stage + staged_at[e] * tiers.bytes;
        return tiers.prefetched && prefetched_to_vram(tiers.prefetched[e]) ? (u8*)tiers.prefetched[e] : nullptr;
    }

    FN int arrived_bytes(int e) const { return arrivals->bytes_of(e, tiers.bytes); }
    FN u8* arrived_address(int e) const { return a.predicted.stage + arrivals->place_of(e) * tiers.bytes; }

    // Lists the jobs of expert e, and reserves room for its pairs.
    FN void enlist(int e, u8* weights, const u8* source = nullptr, int early_bytes = 0, bool cpu = false) {
        u8* early = early_bytes ? arrived_address(e) : nullptr;
        int local_tokens = frame[e] >= 0 ? a.hit_job_tokens : a.job_tokens;
        int job_tokens = cpu ? uses[e] : local_tokens;
        int jobs = ceil_div(uses[e], job_tokens);
        int first_job = count(cpu ? CPU_JOBS : JOBS, jobs);
        int first_pair = count(cpu ? CPU_PAIRS : PAIRS, uses[e]);
        const Routes& routes = cpu ? a.cpu : a.local;
        UNROLL_BY(1) for (int j = 0; j < jobs; j++) {
            int done = j * job_tokens;
            int tokens = min(job_tokens, uses[e] - done);
            routes.jobs[first_job + j] = Job{weights, source, first_pair + done, tokens, early, early_bytes};
        }
        next_pair[e] = first_pair;
        on_cpu[e] = cpu;
    }

    FN void enlist_on_cpu(int e) { enlist(e, ram_address[e], nullptr, 0, true); }

    // It reads nothing that the previous kernel writes.
    FN void load_tables() {
        FEW(i, COUNTERS) counter[i] = 0;
        FEW(e, experts) {
            uses[e] = 0;
            next_pair[e] = 0;
            staged_at[e] = -1;
            frame[e] = tiers.frame_of[e];
            ram_frame[e] = tiers.ram_of[e];
            heat[e] = tiers.heat[e];
            bool lent = frame[e] >= live_frames;
            if (lent) frame[e] = tiers.frame_of[e] = -1;
        }
    }

    // It must follow a barrier, since every thread has read `tiers.ahead`.
    FN void take_pulled_ahead() {
        FEW(i, pulled_ahead) staged_at[tiers.listed_ahead[i]] = i;
        if (tiers.stage_frames && team_rank() == 0) *tiers.ahead = Ahead{};
    }

    // A long step's rows warm their experts as they would have one by one, so that an answer starts with the experts
    // of its prompt's end. The sums wait in `next_pair`, which is not in use yet.
    FN void count_uses(int pairs) {
        EACH(pair, pairs) {
            int e = a.route.ids[pair];
            if (!a.takes(e)) continue;
            atomic_add(uses + e, 1);
            if (a.short_step) continue;
            int age = rows - 1 - pair / a.route.top_k;
            int warmth = (int)(HEAT_UNIT * exp2f(-age / HALF_LIFE));
            if (warmth) atomic_add(next_pair + e, warmth);
        }
    }

    // Also brings the heat up to date. The rows of a short step may be of several sequences, so they count alike.
    FN void find_misses() {
        float fade = exp2f(-rows / HALF_LIFE);
        float heat_per_use = (1 - fade) / (max(rows, 1) * (1 - exp2f(-1 / HALF_LIFE)));
        FEW(e, experts) {
            if (!a.takes(e)) continue;
            float gain = a.short_step ? uses[e] * heat_per_use : (float)next_pair[e] / HEAT_UNIT;
            tiers.heat[e] = heat[e] = heat[e] * fade + gain;
            if (!uses[e] || frame[e] >= 0) continue;
            if (stage_address(e)) {
                if (pulled_ahead) count(GUESSED);
                enlist(e, stage_address(e));
                continue;
            }
            i64 prefetched = tiers.prefetched ? tiers.prefetched[e] : 0;
            missed[count(MISSES)] = e;
            count(MISSED_PAIRS, uses[e]);
            if (arrivals->place_of(e) >= 0) count(PREDICTED);
            ram_address[e] =
                ram_frame[e] >= 0 ? tiers.ram + ram_frame[e] * tiers.bytes : prefetched_ram_address(prefetched);
            if (!ram_address[e]) best[count(READS)] = e;
        }
    }

    // Fills `owner` and `frame_heat` for one tier, and the first `wanted` entries of `coldest`.
    template <class Heat>
    FN void rank_frames(int frames, int wanted, const int* frame_of, Heat heat_of) {
        FEW(f, frames) {
            owner[f] = -1;
            frame_heat[f] = EMPTY;
        }
        sync_team();
        FEW(e, experts) {
            if (frame_of[e] >= 0 && frames) {
                owner[frame_of[e]] = e;
                frame_heat[frame_of[e]] = heat_of(e);
            }
        }
        sync_team();
        rank(coldest, frames, wanted, [&](int f) { return -frame_heat[f]; });
        sync_team();
    }

    // Finds RAM for the experts that must come from the disk. Those of a long step only pass through, or they would
    // flush the cache.
    FN void plan_reads() {
        int frames = a.short_step && !frozen ? tiers.ram_frames : 0;
        rank_frames(frames, counter[READS], ram_frame, [&](int e) {
            // Copies of what VRAM holds are evicted first. Of those, the last to go are of the frames that get lent.
            if (frame[e] >= 0) return (float)(frame[e] - experts);
            return uses[e] ? IN_USE : heat[e];
        });
        FEW(i, counter[READS]) {
            int e = best[i];
            int f = i < frames && frame_heat[coldest[i]] < IN_USE ? coldest[i] : -1;
            if (f >= 0) {
                if (owner[f] >= 0) ram_frame[owner[f]] = tiers.ram_of[owner[f]] = -1;
                ram_frame[e] = tiers.ram_of[e] = f;
                ram_address[e] = tiers.ram + f * tiers.bytes;
            } else {
                int place = count(IN_TRANSIT);  // If there is no such place, account() fails the step.
                ram_address[e] = tiers.transit + (place < tiers.transit_frames ? place : 0) * tiers.bytes;
            }
            a.reads[i] = Read{ram_address[e], e};
        }
        sync_team();
    }

    // How many of the misses, best first, cross PCIe: the split at which both lanes end soonest.
    FN int count_pulls(int misses, Cost cost, float& credit) const {
        int limit = counter[PULLABLE];
        int pulls = 0;
        if (a.has_fixed_share()) {
            credit += a.pull_share * misses;
            pulls = (int)credit;
            credit -= pulls;
            return min(pulls, limit);
        }
        auto worth_keeping = [&](int i) {
            return i < replaceable_frames() &&
                   heat[ranked_miss(i)] > max(frame_heat[coldest[i]], EMPTY_WORTH) + KEEP_LEAD;
        };
        float cpu_ns = cost.cpu * cpu_work(misses, counter[MISSED_PAIRS]);
        float pull_ns = 0;
        for (; pulls < limit; pulls++) {
            pull_ns += cost.pull * (1 - (float)early_bytes(pulls) / tiers.bytes);
            if (pull_ns >= cpu_ns && !worth_keeping(pulls)) break;
            cpu_ns -= cost.cpu * cpu_work(1, uses[ranked_miss(pulls)]);
        }
        return pulls;
    }

    // Such a victim would be left only on the disk, unless it trades places with the newcomer.
    FN bool must_swap(int e, int f) const { return owner[f] >= 0 && ram_frame[owner[f]] < 0 && ram_frame[e] >= 0; }

    FN void give_frame(int e, int f) {
        tiers.frame_of[e] = f;
        if (owner[f] >= 0) tiers.frame_of[owner[f]] = -1;
    }

    // Whether a short step's i-th best miss takes the i-th coldest frame. An expert from RAM's cache takes any that is
    // not in use, and one from the disk must be the hotter.
    FN bool takes_frame(int i) const {
        if (i >= replaceable_frames()) return false;
        int e = ranked_miss(i);
        int f = coldest[i];
        if (!must_swap(e, f)) return ram_frame[e] >= 0 ? frame_heat[f] < IN_USE : heat[e] > frame_heat[f];
        if (uses[e] > a.job_tokens) return false;  // Only a matmul can swap, and a second job would swap the two back.
        bool has_arrived = arrived_bytes(e) == tiers.bytes;  // Without the swap, it need not wait for PCIe at all.
        return has_arrived ? heat[e] > frame_heat[f] + SWAP_LEAD : frame_heat[f] < IN_USE;
    }

    // How much of the i-th best miss its pull can take from the prediction's stage. A swap takes nothing, and an expert
    // without a frame can stay in the stage only if it is whole.
    FN int early_bytes(int i) const {
        int e = ranked_miss(i);
        int arrived = arrived_bytes(e);
        if (!arrived) return 0;
        if (takes_frame(i)) return must_swap(e, coldest[i]) ? 0 : arrived;
        return arrived == tiers.bytes ? arrived : 0;
    }

    // Gives the i-th best miss to the GPU. In a long step it goes to the stage, and in a short one straight to the i-th
    // coldest frame. With nowhere to go, it is read where it lies.
    FN void pull(int i) {
        int e = ranked_miss(i);
        int jobs = ceil_div(uses[e], a.job_tokens);
        u8* source = pull_address(e);
        if (pulled_ahead + i < tiers.stage_frames) {
            staged_at[e] = pulled_ahead + i;
            count(CROSSINGS);
            // The matmuls pull an expert themselves, unless several jobs need it.
            if (jobs > 1) a.pulls[count(MOVES)] = Copy{source, stage_address(e), tiers.bytes};
            enlist(e, stage_address(e), jobs > 1 ? nullptr : source);
            return;
        }
        count(CROSSINGS, jobs);
        int early = early_bytes(i);
        count(EARLY_BYTES, early);
        if (!takes_frame(i)) {
            // An expert that has come early is computed in the stage. It is given a source all the same, since only
            // then does the matmul fence its reads of what another kernel has just written.
            enlist(e, early ? arrived_address(e) : source, early ? source : nullptr, early);
            return;
        }
        int f = coldest[i];
        bool swap = must_swap(e, f);
        give_frame(e, f);
        if (swap) {
            tiers.ram_of[owner[f]] = ram_frame[e];
            tiers.ram_of[e] = -1;
        }
        enlist(e, frame_address(f), job_source(source, swap), early);
    }

    // After a long step's matmuls, the hottest experts of the stage replace colder ones in the frames.
    FN void keep_staged() {
        int* staged = missed;  // That list is done with.
        FEW(e, experts) {
            if (frame[e] < 0 && stage_address(e)) staged[count(STAGED)] = e;
        }
        sync_team();
        int candidates = counter[STAGED];
        int wanted = min(candidates, live_frames);
        rank(best, candidates, wanted, [&](int i) { return heat[staged[i]]; });
        rank_frames(live_frames, wanted, frame, [&](int e) { return heat[e]; });
        FEW(i, wanted) {
            int e = staged[best[i]];
            int f = coldest[i];
            if (heat[e] <= frame_heat[f] || must_swap(e, f)) continue;
            give_frame(e, f);
            a.keeps[count(KEEPS)] = Copy{stage_address(e), frame_address(f), tiers.bytes};
        }
    }

    FN void share_misses(Cost cost, float& credit) {
        int misses = counter[MISSES];
        if (!a.has_cpu_lane()) {
            FEW(i, misses) enlist(missed[i], ram_address[missed[i]]);
            return;
        }
        // The best misses can be pulled, have come early, and have the most rows. Heat is below 4 * HALF_LIFE, so it
        // only breaks ties.
        rank(best, misses, misses, [&](int i) {
            int e = missed[i];
            float arrived_share = (float)arrived_bytes(e) / tiers.bytes;
            return is_pullable(e) ? rows * arrived_share + uses[e] + heat[e] / (4 * HALF_LIFE) : 0;
        });
        FEW(i, misses) {
            if (is_pullable(missed[i])) count(PULLABLE);
        }
        rank_frames(replaceable_frames(), misses, frame, [&](int e) { return uses[e] ? IN_USE : heat[e]; });
        if (team_rank() == 0) counter[PULLS] = count_pulls(misses, cost, credit);
        sync_team();
        FEW(i, misses) {
            if (i < counter[PULLS]) {
                pull(i);
            } else {
                enlist_on_cpu(ranked_miss(i));
            }
        }
        sync_team();  // Pulls come before hits in the list of jobs, so that they start first.
    }

    // Has the CPU move the hottest unpinned experts that VRAM lacks to pinned frames, from which their next miss can be
    // pulled. Returns the number of exchanges. What is read from those frames before the next program is never used.
    FN int plan_exchanges(int backlog) {
        constexpr int MAX_BACKLOG = 4;  // The next program may have to wait for this many.
        constexpr float LEAD = 0.5f;    // An expert must be this much hotter than the one whose pinned frame it takes.
        bool partly_pinned = 0 < tiers.pinned_frames && tiers.pinned_frames < tiers.ram_frames;
        if (!partly_pinned || !replaceable_frames() || !counter[CPU_JOBS]) return 0;
        int planned = 0;
        UNROLL_BY(1) for (; planned < min(MAX_EXCHANGES, MAX_BACKLOG - backlog); planned++) {
            u64 hottest = team_max(experts, (u64)0, [&](int e) {
                return ranked(frame[e] < 0 && ram_frame[e] >= tiers.pinned_frames ? heat[e] : 0, e);
            });
            u64 least_needed = team_max(experts, (u64)0, [&](int e) { return ranked(-need_of_pinning(e), e); });
            if (value_of(hottest) <= max(-value_of(least_needed), 0.f) + LEAD) break;
            if (team_rank() == 0) a.mailbox->exchanges[planned] = exchange(index_of(least_needed), index_of(hottest));
            sync_team();
        }
        return planned;
    }

    // Experts that will stay in VRAM need it least, and of those the ones whose frames are never lent.
    FN float need_of_pinning(int e) const {
        constexpr float SETTLED = 3;  // A colder expert may soon be evicted, and would then want its pinned frame back.
        if (ram_frame[e] < 0 || ram_frame[e] >= tiers.pinned_frames) return IN_USE;
        if (frame[e] >= 0) return heat[e] > SETTLED ? frame[e] - experts : heat[e] / 2;
        return uses[e] ? IN_USE : heat[e];
    }

    FN Exchange exchange(int pinned_expert, int unpinned_expert) {
        int pinned = ram_frame[pinned_expert];
        int unpinned = ram_frame[unpinned_expert];
        ram_frame[pinned_expert] = tiers.ram_of[pinned_expert] = unpinned;
        ram_frame[unpinned_expert] = tiers.ram_of[unpinned_expert] = pinned;
        return Exchange{tiers.ram + pinned * tiers.bytes, tiers.ram + unpinned * tiers.bytes, tiers.bytes};
    }

    FN void enlist_hits() {
        FEW(e, experts) {
            if (uses[e] && frame[e] >= 0) {
                count(HITS);
                enlist(e, frame_address(frame[e]));
            }
        }
    }

    // Puts each pair into the room that enlist() has reserved for its expert.
    FN void list_pairs(int pairs) {
        FEW(pair, pairs) {
            int e = a.route.ids[pair];
            if (!a.takes(e)) continue;
            (on_cpu[e] ? a.cpu : a.local).order[atomic_add(next_pair + e, 1)] = pair;
            if (on_cpu[e]) a.local.weights[pair] = with_other_device(a.local.weights[pair]);
        }
    }

    // One thread updates the totals, and stores the lengths of the lists.
    FN void account(Lanes totals) {
        int hits = counter[HITS];
        int pulled = counter[PULLS];
        int left = counter[MISSES] - pulled;
        totals.hits += hits;
        totals.pulls += pulled + counter[GUESSED];
        totals.misses += left;
        totals.hit_bytes += hits * tiers.bytes;
        totals.pull_bytes += (pulled_ahead + counter[CROSSINGS]) * tiers.bytes;
        totals.pull_bytes += arrivals->bytes - counter[EARLY_BYTES];  // No pull has used these predicted bytes.
        totals.miss_bytes += left * tiers.bytes;
        totals.disk_bytes += counter[READS] * tiers.bytes;
        totals.cpu_work = cpu_work(left, counter[CPU_PAIRS]);
        totals.pulled = pulled - (float)counter[EARLY_BYTES] / tiers.bytes;
        totals.moved = counter[MOVES];
        totals.reading = counter[READS];
        totals.posted = a.has_cpu_lane() && (left || counter[READS]);
        if (totals.posted) totals.ticket++;
        // A plan without room for transit has recorded no reads at all, so then any read is one too many.
        int transit_needed = max(counter[IN_TRANSIT], min(counter[READS], 1));
        if (transit_needed > tiers.transit_frames) totals.failed = LANES_LACK_ROOM;
        totals.started = totals.arrived = now_ns();
        totals.gpu_done = 0;
        *a.lanes = totals;
        a.local.job_count() = counter[JOBS];
        a.local.pair_count() = counter[PAIRS];
        a.moves[0] = counter[MOVES];
        a.moves[1] = counter[KEEPS];
        // With a CPU lane this lies in RAM, so it is written only if the CPU will look.
        if (totals.posted || !a.has_cpu_lane()) *a.read_count = totals.failed ? 0 : counter[READS];
    }

    // One thread updates the layer's precision.
    FN void judge_prediction(float precision) {
        constexpr float OLD_MISSES = 64;  // The average weighs as much as so many predicted misses.
        a.cost->precision = (precision * OLD_MISSES + counter[PREDICTED]) / (OLD_MISSES + arrivals->count);
    }

    // Sends the CPU its weights and inputs, and then the request. Only the rows that it needs cross PCIe.
    FN void post(int exchanges) {
        int top_k = a.route.top_k;
        FEW(pair, rows * top_k) a.cpu.weights[pair] = with_other_device(a.local.weights[pair]);
        if (a.cpu_ids) {
            FEW(pair, rows * top_k) a.cpu_ids[pair] = a.route.ids[pair];
        }
        int* needed = missed;  // That list is done with, and has room for a flag for `experts` rows at a time.
        for (int first = 0; first < rows; first += experts) {
            int n = min(experts, rows - first);
            FEW(r, n) {
                needed[r] = false;
                for (int k = 0; k < top_k; k++) needed[r] |= runs_elsewhere(a.local.weights[(first + r) * top_k + k]);
            }
            sync_team();
            int chunks = ceil_div(a.cols, 4);
            EACH(i, n * chunks) {
                int r = i / chunks;
                if (needed[r]) ((Chunk*)a.cpu_x[first + r])[i % chunks] = ((const Chunk*)a.x[first + r])[i % chunks];
            }
            sync_team();
        }
        if (team_rank() != 0) return;
        a.cpu.job_count() = counter[CPU_JOBS];
        a.cpu.pair_count() = counter[CPU_PAIRS];
        a.mailbox->program = a.program;
        a.mailbox->rows = rows;
        a.mailbox->exchange_count = exchanges;
        store_release(&a.mailbox->request, a.lanes->ticket);
    }
};

// One team does it all. It loads the layer's tables while the router's matmul may still be running.
FN void dispatch(const Dispatch& a, Team t) {
    Dispatcher d(a, t.shared);
    Cost cost = *a.cost;
    d.load_tables();
    await_inputs();
    if (warp() == warps() - 1) d.arrivals->take(a.predicted.prediction);  // The first warps choose meanwhile.
    Lanes totals = *a.lanes;
    // After a failure the CPU may still be at work on an earlier request, so nothing more is asked or moved.
    int pairs = totals.failed ? 0 : d.rows * a.route.top_k;
    if (a.short_step) {
        WARPS(row, d.rows) choose(a.route, row, a.route.logits[row]);
    }
    sync_team();
    d.take_pulled_ahead();
    d.count_uses(pairs);
    sync_team();
    d.find_misses();
    sync_team();
    if (d.counter[d.READS]) d.plan_reads();
    if (d.counter[d.MISSES]) d.share_misses(cost, totals.credit);
    if (!a.short_step && !d.frozen && d.live_frames) d.keep_staged();
    int exchanges = d.plan_exchanges(totals.backlog);
    d.enlist_hits();
    sync_team();
    d.list_pairs(pairs);
    if (team_rank() == 0) {
        d.account(totals);
        if (pairs && d.arrivals->count) d.judge_prediction(cost.precision);
    }
    if (!a.has_cpu_lane() || !(d.counter[d.CPU_JOBS] || d.counter[d.READS])) return;
    sync_team();
    d.post(exchanges);
}
