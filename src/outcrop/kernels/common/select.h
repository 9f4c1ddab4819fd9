// Top-k and top-p without sorting.
#pragma once

// A threshold, as ordered() gives it, that keeps the fewest of the largest values whose weights reach `target`.
// Weights are integers, so that the order of the values has no effect.
template <class Weigh>
FN u32 threshold(const float* values, int n, u64 target, Weigh weigh) {
    u32 found = 0;
    for (int bit = 31; bit >= 0; bit--) {
        u32 trial = found | 1u << bit;
        u64 kept = team_sum(n, [&](int i) -> u64 { return ordered(values[i]) >= trial ? weigh(values[i]) : 0; });
        if (kept >= target) found = trial;
        if (kept == target) break;
    }
    return found;
}

FN u32 top_threshold(const float* values, int n, int k) {
    return threshold(values, n, k, [](float) { return 1; });
}

constexpr int BINS = 1024;

// The same for many values that are not negative. A histogram finds the few near the cut. `room` holds BINS + 4 ints.
FN u32 binned_threshold(const float* values, int n, int k, int* room) {
    int *bins = room + 4, &edge = room[0], &above = room[1], &listed = room[2];
    float scale = (BINS - 1) / team_max(n, 1e-30f, [&](int i) { return values[i]; });
    auto bin = [&](float x) { return x * scale < BINS ? BINS - 1 - (int)(x * scale) : 0; };  // the highest come first
    EACH(i, BINS + 4) room[i] = 0;
    sync_team();
    EACH(i, n) atomic_add(bins + bin(values[i]), 1);
    sync_team();
    int share = ceil_div(BINS, team_size()), first = team_rank() * share, end = min(first + share, BINS);
    u64 mine = 0, total;
    for (int i = first; i < end; i++) mine += bins[i];
    for (int i = first, before = team_scan(mine, total); i < end; before += bins[i++])
        if (before < k && before + bins[i] >= k) edge = i, above = before;
    sync_team();
    int count = bins[edge];
    if (count > 256) return top_threshold(values, n, k);
    sync_team();
    u32* near = (u32*)bins;
    EACH(i, n)
        if (bin(values[i]) == edge) near[atomic_add(&listed, 1)] = ordered(values[i]);
    sync_team();
    return team_max(count, 0u, [&](int i) {
        int kept = above;
        for (int j = 0; j < count; j++) kept += near[j] >= near[i];
        return kept >= k ? near[i] : 0;
    });
}
