// Top-k and top-p without sorting. Each function returns a threshold, as ordered() gives it: the values that are kept
// are those at or above it. The whole team must call them.
#pragma once

// Keeps the fewest of the largest values whose weights reach `target`, by a binary search on the threshold's bits.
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

// Keeps the k largest, and any that tie with the last of them.
FN u32 top_threshold(const float* values, int n, int k) {
    return threshold(values, n, k, [](float) { return 1; });
}

constexpr int BINS = 1024;

// Shared memory for binned_threshold().
struct Histogram {
    int edge;    // The bin that holds the k-th largest value.
    int above;   // The number of values in the bins before it.
    int listed;  // The number of the edge's values that have been listed so far.
    int padding;
    int bins[BINS];  // The highest values come first.
};
static_assert(sizeof(Histogram) == INDEX_PICKS_BYTES);

// The same as top_threshold(), but faster for many values that are not negative. A histogram finds the bin in which
// the threshold lies, and only that bin's values are compared with each other.
FN u32 binned_threshold(const float* values, int n, int k, Histogram& histogram) {
    constexpr int MAX_COMPARED = 256;  // With more in the bin, the binary search is quicker.
    int* bins = histogram.bins;
    float scale = (BINS - 1) / team_max(n, 1e-30f, [&](int i) { return values[i]; });
    auto bin = [&](float x) { return x * scale < BINS ? BINS - 1 - (int)(x * scale) : 0; };
    EACH(i, sizeof histogram / sizeof(int)) ((int*)&histogram)[i] = 0;
    sync_team();
    EACH(i, n) atomic_add(bins + bin(values[i]), 1);
    sync_team();

    // Each thread searches a run of bins for the edge.
    int share = ceil_div(BINS, team_size());
    int first = team_rank() * share;
    int end = min(first + share, BINS);
    u64 mine = 0;
    for (int i = first; i < end; i++) mine += bins[i];
    u64 total;
    int before = team_scan(mine, total);
    for (int i = first; i < end; i++) {
        if (before < k && before + bins[i] >= k) {
            histogram.edge = i;
            histogram.above = before;
        }
        before += bins[i];
    }
    sync_team();
    int count = bins[histogram.edge];
    if (count > MAX_COMPARED) return top_threshold(values, n, k);
    sync_team();

    u32* near = (u32*)bins;  // The counts are no longer needed.
    EACH(i, n) {
        if (bin(values[i]) == histogram.edge) near[atomic_add(&histogram.listed, 1)] = ordered(values[i]);
    }
    sync_team();
    return team_max(count, 0u, [&](int i) {
        int kept = histogram.above;
        for (int j = 0; j < count; j++) kept += near[j] >= near[i] ? 1 : 0;
        return kept >= k ? near[i] : 0;
    });
}
