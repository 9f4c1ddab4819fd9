// Top-k and top-p without sorting.
#pragma once

// A threshold, as ordered() gives it, that keeps the fewest of the largest values whose weights reach `target`.
// Weights are integers, so that the order of the values has no effect.
template <class Weigh> FN u32 threshold(const float* values, int n, u64 target, Weigh weigh) {
    u32 found = 0;
    for (int bit = 31; bit >= 0; bit--) {
        u32 trial = found | 1u << bit;
        u64 kept = team_sum(n, [&](int i) -> u64 { return ordered(values[i]) >= trial ? weigh(values[i]) : 0; });
        if (kept >= target) found = trial;
        if (kept == target) break;
    }
    return found;
}

FN u32 top_threshold(const float* values, int n, int k) { return threshold(values, n, k, [](float) { return 1; }); }
