// A row's best experts by its router's logits, and their weights, by one warp with the row in its registers.
#pragma once

// A lane holds experts lane, lane + 32 and so on, N in all, as keys that sort like their logits. A key's lowest bits
// say which of the N it is, so logits that differ only there count as tied, and the lane's first wins. An absent expert
// has the key 0. In each round the warp takes the best of the lanes' best keys, and that lane moves on to its next.
template <int N>
FN void choose_among(const Route& a, int row, const float* logits) {
    constexpr u32 MIN_KEY = 64;  // It keeps even a NaN above an absent expert.
    u32 keys[N];
    auto rank_by = [&](auto score) {
        UNROLL for (int j = 0; j < N; j++) {
            int expert = 32 * j + lane();
            keys[j] = expert < a.experts ? max(ordered(score(expert)), MIN_KEY) / N * N + N - 1 - j : 0;
        }
    };
    if (a.bias) {
        rank_by([&](int expert) { return sigmoid(logits[expert]) + a.bias[expert]; });
    } else {
        rank_by([&](int expert) { return logits[expert]; });
    }
    // The lane's highest key below `limit`. The differences wrap around, so those of lower keys are the highest.
    auto best_below = [&](u32 limit) {
        u32 found[2] = {};  // Two chains of comparisons overlap.
        UNROLL for (int j = 0; j < N; j++)
            found[j % 2] = max(found[j % 2], keys[j] - limit);
        return max(found[0], found[1]) + limit;
    };
    u32 mine = best_below(0);
    int ids[2] = {};  // Lane k holds choices k and k + 32.
    UNROLL_BY(1) for (int k = 0; k < a.top_k; k++) {
        u32 best = warp_reduce_max(mine);
        u32 next = best_below(mine);
        int winner = 31 - warp_reduce_max(mine == best ? 31 - lane() : 0);
        if (lane() == winner) mine = next < mine ? next : 0;
        UNROLL for (int j = 0; j < 2; j++) {
            if (32 * j + lane() == k) ids[j] = 32 * (N - 1 - best % N) + winner;
        }
    }
    float top = logits[__shfl_sync(~0u, ids[0], 0)];
    float weights[2];
    UNROLL for (int j = 0; j < 2; j++)
        weights[j] = 32 * j + lane() < a.top_k ? raw_weight(a, logits[ids[j]], top) : 0;
    float sum = warp_reduce(weights[0] + weights[1], Add{});
    UNROLL for (int j = 0; j < 2; j++) {
        int k = 32 * j + lane();
        if (k < a.top_k) {
            a.ids[row * a.top_k + k] = ids[j];
            a.weights[row * a.top_k + k] = final_weight(a, weights[j], sum);
        }
    }
}

// For up to 1,024 experts and 64 choices.
FN void choose(const Route& a, int row, const float* logits) {
    if (a.experts <= 16 * 32) {
        choose_among<16>(a, row, logits);
    } else {
        choose_among<32>(a, row, logits);
    }
}
