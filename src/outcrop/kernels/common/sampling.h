// One token from one row of logits. Nothing depends on the order of the candidates, so a seed always gives the same.
#pragma once

constexpr int LOGIT_RUN = 256;

// Gumbel noise: the best of logit / temperature + noise is a draw from the softmax.
FN float noise(u64 key, int token) {
    u64 z = key + (token + 1) * 0x9e3779b97f4a7c15ull;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ z >> 27) * 0x94d049bb133111ebull;
    float uniform = min(((z ^ z >> 31) >> 16) * 0x1p-48f + 0x1p-49f, 1 - 0x1p-24f);
    return -logf(-log1pf(-uniform));
}

// `peaks` holds the maximum of each run of logits, so that runs below the cut are never read again.
FN int draw(Sampler s, const float* logits, int n, const float* peaks, float top, float* values, int* ids, int* found) {
    int runs = ceil_div(n, LOGIT_RUN);
    auto mass = [&](float x) { return (u64)(fast_exp(x - top) * 0x1p40f); };
    u32 likely = ordered(top + max(logf(s.min_p), -HUGE_FLOAT)), cut = ordered(-HUGE_FLOAT);
    u64 total = 0;
    bool top_k = s.top_k > 0 && s.top_k < n;
    if (top_k) {
        if (s.top_k <= runs) cut = max(cut, top_threshold(peaks, runs, s.top_k));
    } else if (s.top_p < 1) {  // all the tokens below this cut together have less than 1 - top_p
        total = team_sum(n, [&](int i) { return mass(logits[i]); });
        cut = max(likely, ordered(top + min(logf((1 - s.top_p) * (total * 0x1p-40f) / n), 0.0f)));
    } else {
        cut = likely;
    }
    WARPS(run, runs)
        if (ordered(peaks[run]) >= cut)
            LANES(j, min(LOGIT_RUN, n - run * LOGIT_RUN)) {
                int i = run * LOGIT_RUN + j;
                if (ordered(logits[i]) < cut) continue;
                int at = atomic_add(found, 1);
                values[at] = logits[i], ids[at] = i;
            }
    sync_team();
    int count = *found;
    if (top_k) {
        cut = top_threshold(values, count, s.top_k);
        total = team_sum(count, [&](int i) { return ordered(values[i]) >= cut ? mass(values[i]) : 0; });
    }
    if (s.top_p < 1) cut = max(cut, threshold(values, count, (u64)(total * (double)s.top_p) + 1, mass));
    cut = min(max(cut, likely), ordered(top));
    return index_of(team_max(count, (u64)0, [&](int i) {
        return ordered(values[i]) >= cut ? ranked((values[i] - top) / s.temperature + noise(s.key, ids[i]), ids[i]) : 0;
    }));
}

// Leaves out the runs that are too far below the top to matter.
FN float probability(const float* logits, int n, const float* peaks, float top, int token) {
    float mass = 0;
    WARPS(run, ceil_div(n, LOGIT_RUN))
        if (peaks[run] > top - 12)
            LANES(j, min(LOGIT_RUN, n - run * LOGIT_RUN)) mass += fast_exp(logits[run * LOGIT_RUN + j] - top);
    return fast_exp(logits[token] - top) / team_sum(team_size(), [&](int) { return mass; });
}

// The logits are adjusted in place and then put back.
FN void sample(const Sample& a, Team t) {
    if (t.y >= *a.size) return;
    int n = a.vocabulary, runs = ceil_div(n, LOGIT_RUN), *found = (int*)t.shared;
    Sampler s = a.samplers[t.y];
    const Adjustment* adjustments = a.adjustments + (i64)t.y * n;
    float *logits = a.logits[t.y], *raw = a.scratch[t.y], *peaks = (float*)t.shared + 1;
    if (s.masked) {
        u32* mask = (u32*)raw + n;  // nearer than RAM
        EACH(i, ceil_div(n, 32)) mask[i] = a.masks[t.y * ceil_div(n, 32) + i];
        sync_team();
        EACH(i, n) raw[3 * n + i] = mask[i / 32] >> i % 32 & 1 ? logits[i] : bits_to_float(0xff800000);
        logits = raw + 3 * n;
        sync_team();
    }
    EACH(i, s.adjusted) {
        Adjustment change = adjustments[i];
        float x = (raw[i] = logits[change.token]) + change.bias;
        logits[change.token] = (x > 0 ? x / change.repeat : x * change.repeat) - change.penalty;
    }
    if (team_rank() == 0) *found = 0;
    sync_team();
    WARPS(run, runs) {
        u32 peak = warp_max(LOGIT_RUN, 0u, [&](int j) { return ordered(logits[min(run * LOGIT_RUN + j, n - 1)]); });
        if (lane() == 0) peaks[run] = unordered(peak);
    }
    sync_team();
    u64 best = team_max(runs, (u64)0, [&](int run) { return ranked(peaks[run], run); });
    int first = index_of(best) * LOGIT_RUN, token = -1;
    if (fabsf(value_of(best)) < HUGE_FLOAT)
        token = s.temperature > 0 ? draw(s, logits, n, peaks, value_of(best), raw + n, (int*)raw + 2 * n, found)
                                  : index_of(team_max(min(LOGIT_RUN, n - first), (u64)0,
                                                      [&](int j) { return ranked(logits[first + j], first + j); }));
    float chance = a.chances && token >= 0 ? probability(logits, n, peaks, value_of(best), token) : 0;
    sync_team();
    EACH(i, s.adjusted) logits[adjustments[i].token] = raw[i];
    if (team_rank() == 0) a.tokens[t.y] = token;
    if (team_rank() == 0 && a.chances) a.chances[t.y] = chance;
}
