// One token from one row of logits. Nothing depends on the order in which threads find the candidates, so one seed
// always gives the same token.
#pragma once

// The row is cut into runs of this many logits, and each run's maximum is noted. Most runs are never read again.
constexpr int LOGIT_RUN = 256;

// Gumbel noise: the token with the highest logit / temperature + noise is a draw from the softmax.
FN float noise(u64 key, int token) {
    u64 z = key + (token + 1) * 0x9e3779b97f4a7c15ull;  // This is SplitMix64.
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ z >> 27) * 0x94d049bb133111ebull;
    z ^= z >> 31;
    float uniform = min((z >> 16) * 0x1p-48f + 0x1p-49f, 1 - 0x1p-24f);  // It is never 0 or 1.
    return -logf(-log1pf(-uniform));
}

// The mask is applied at each read. In a masked copy of the row, each of a GPU's loads would wait for a store.
struct MaskedRow {
    const float* values;
    const u32* mask;  // It has a bit for each token that is allowed. If it is null, all are.

    FN float operator[](int token) const {
        constexpr u32 MINUS_INFINITY = 0xff800000;
        float value = values[token];
        u32 allowed = mask ? mask[token >> 5] : ~0u;
        return (allowed >> (token & 31)) & 1 ? value : bits_to_float(MINUS_INFINITY);
    }
};

struct Logits {
    MaskedRow values;
    int n;
    const float* peaks;  // The maximum of each run.
    float top;           // The maximum of all.
};

// The tokens that may survive the cuts, in no order.
struct Candidates {
    float* values;
    int* ids;
    int* count;  // It is in shared memory, and starts at 0.
};

FN void find_peaks(MaskedRow row, int n, float* peaks) {
    WARPS(run, ceil_div(n, LOGIT_RUN)) {
        u32 peak = warp_max(LOGIT_RUN, 0u, [&](int j) { return ordered(row[min(run * LOGIT_RUN + j, n - 1)]); });
        if (lane() == 0) peaks[run] = unordered(peak);
    }
    sync_team();
}

FN void gather_candidates(Logits logits, u32 cut, Candidates found) {
    WARPS(run, ceil_div(logits.n, LOGIT_RUN)) {
        if (ordered(logits.peaks[run]) < cut) continue;
        LANES(j, min(LOGIT_RUN, logits.n - run * LOGIT_RUN)) {
            int token = run * LOGIT_RUN + j;
            if (ordered(logits.values[token]) < cut) continue;
            int at = atomic_add(found.count, 1);
            found.values[at] = logits.values[token];
            found.ids[at] = token;
        }
    }
    sync_team();
}

// Applies top-k, top-p and min-p, in that order, and then the temperature.
FN int draw(Sampler s, Logits logits, Candidates found) {
    constexpr float UNIT =
        0x1p40f;  // The top token's mass. Masses are integers, whose sums do not depend on their order.
    int n = logits.n;
    float top = logits.top;
    int runs = ceil_div(n, LOGIT_RUN);
    auto mass = [&](float x) { return (u64)(fast_exp(x - top) * UNIT); };
    u32 min_p_cut = ordered(top + max(logf(s.min_p), -HUGE_FLOAT));

    // A first cut, which is cheap and never too high, keeps the candidates few.
    u32 cut = ordered(-HUGE_FLOAT);
    u64 total = 0;
    bool uses_top_k = s.top_k > 0 && s.top_k < n;
    if (uses_top_k) {
        // At least k logits reach the k-th highest peak.
        if (s.top_k <= runs) cut = max(cut, top_threshold(logits.peaks, runs, s.top_k));
    } else if (s.top_p < 1) {
        // All the tokens below this cut together have less than 1 - top_p of the mass.
        total = team_sum(n, [&](int i) { return mass(logits.values[i]); });
        cut = max(min_p_cut, ordered(top + min(logf((1 - s.top_p) * (total * (1 / UNIT)) / n), 0.0f)));
    } else {
        cut = min_p_cut;
    }
    gather_candidates(logits, cut, found);

    int count = *found.count;
    const float* values = found.values;
    if (uses_top_k) {
        cut = top_threshold(values, count, s.top_k);
        total = team_sum(count, [&](int i) { return ordered(values[i]) >= cut ? mass(values[i]) : 0; });
    }
    if (s.top_p < 1) cut = max(cut, threshold(values, count, (u64)(total * (double)s.top_p) + 1, mass));
    cut = min(max(cut, min_p_cut), ordered(top));  // The top token always survives.
    return index_of(team_max(count, (u64)0, [&](int i) -> u64 {
        if (ordered(values[i]) < cut) return 0;
        return ranked((values[i] - top) / s.temperature + noise(s.key, found.ids[i]), found.ids[i]);
    }));
}

// The first token that has the highest logit of its run.
FN int best_of_run(Logits logits, int run) {
    int first = run * LOGIT_RUN;
    auto rank = [&](int j) { return ranked(logits.values[first + j], first + j); };
    return index_of(team_max(min(LOGIT_RUN, logits.n - first), (u64)0, rank));
}

// The softmax at one token, without the runs that are too far below the top to matter.
FN float probability(Logits logits, int token) {
    constexpr float NEGLIGIBLE_GAP = 12;
    float mass = 0;
    WARPS(run, ceil_div(logits.n, LOGIT_RUN)) {
        if (logits.peaks[run] > logits.top - NEGLIGIBLE_GAP) {
            LANES(j, min(LOGIT_RUN, logits.n - run * LOGIT_RUN)) {
                mass += fast_exp(logits.values[run * LOGIT_RUN + j] - logits.top);
            }
        }
    }
    return fast_exp(logits.values[token] - logits.top) / team_sum(team_size(), [&](int) { return mass; });
}

// Team y takes one row. The logits are adjusted in place, and put back at the end.
// Shared memory holds the count of candidates, and then a peak for each run.
FN void sample(const Sample& a, Team t) {
    if (t.y >= *a.size) return;
    int n = a.vocabulary;
    int runs = ceil_div(n, LOGIT_RUN);
    int* candidate_count = (int*)t.shared;
    float* peaks = (float*)t.shared + 1;
    Sampler s = a.samplers[t.y];
    const Adjustment* adjustments = a.adjustments + (i64)t.y * n;
    float* logits = a.logits[t.y];

    // The scratch row has three parts of n words, and then the mask.
    float* unadjusted = a.scratch[t.y];
    Candidates candidates{unadjusted + n, (int*)unadjusted + 2 * n, candidate_count};
    MaskedRow masked{logits, nullptr};
    if (s.masked) {
        u32* mask = (u32*)unadjusted + 3 * n;  // The masks are in RAM, so each word is fetched only once.
        EACH(i, ceil_div(n, 32)) mask[i] = a.masks[t.y * ceil_div(n, 32) + i];
        masked.mask = mask;
    }
    EACH(i, s.adjusted) {
        Adjustment change = adjustments[i];
        unadjusted[i] = logits[change.token];
        float x = unadjusted[i] + change.bias;
        logits[change.token] = (x > 0 ? x / change.repeat : x * change.repeat) - change.penalty;
    }
    if (team_rank() == 0) *candidate_count = 0;
    sync_team();

    // The second call is for speed: its loop is compiled without a mask.
    if (s.masked) {
        find_peaks(masked, n, peaks);
    } else {
        find_peaks({logits, nullptr}, n, peaks);
    }
    u64 best_run = team_max(runs, (u64)0, [&](int run) { return ranked(peaks[run], run); });
    Logits row{masked, n, peaks, value_of(best_run)};
    int token = -1;
    if (is_finite(row.top)) token = s.temperature > 0 ? draw(s, row, candidates) : best_of_run(row, index_of(best_run));
    float chance = a.chances && token >= 0 ? probability(row, token) : 0;
    sync_team();

    EACH(i, s.adjusted) logits[adjustments[i].token] = unadjusted[i];
    if (team_rank() == 0) {
        a.tokens[t.y] = token;
        if (a.chances) a.chances[t.y] = chance;
    }
}
