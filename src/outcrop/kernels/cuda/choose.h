// The top k of a row of router logits, and the softmax over them, by one warp with the row in its registers.
#pragma once

// A key's last bits say which of the lane's experts it is. Logits that differ only there are tied, and the first wins.
template <int N>
FN void choose_among(const Route& a, int row, const float* logits) {
    u32 keys[N];
    UNROLL for (int j = 0; j < N; j++)
        keys[j] = 32 * j + lane() < a.experts ? max(ordered(logits[32 * j + lane()]), 64u) / N * N + N - 1 - j : 0;
    auto below = [&](u32 limit) {  // the differences wrap around, so those of lower keys are the highest
        u32 found[2] = {};
        UNROLL for (int j = 0; j < N; j++)
            found[j % 2] = max(found[j % 2], keys[j] - limit);
        return max(found[0], found[1]) + limit;
    };
    u32 mine = below(0);
    int ids[2] = {};  // lane k holds choices k and k + 32
    UNROLL_BY(1) for (int k = 0; k < a.top_k; k++) {
        u32 best = warp_reduce_max(mine), next = below(mine);
        int winner = 31 - warp_reduce_max(mine == best ? 31 - lane() : 0);
        if (lane() == winner) mine = next < mine ? next : 0;
        UNROLL for (int j = 0; j < 2; j++)
            if (32 * j + lane() == k) ids[j] = 32 * (N - 1 - best % N) + winner;
    }
    float weights[2], top = logits[__shfl_sync(~0u, ids[0], 0)];
    UNROLL for (int j = 0; j < 2; j++)
        weights[j] = 32 * j + lane() < a.top_k ? fast_exp(logits[ids[j]] - top) : 0;
    float sum = warp_reduce(weights[0] + weights[1], Add{});
    UNROLL for (int j = 0; j < 2; j++)
        if (int k = 32 * j + lane(); k < a.top_k)  // a weight is never 0, since its sign will mark the device
            a.ids[row * a.top_k + k] = ids[j], a.weights[row * a.top_k + k] = max(1e-30f, weights[j] / sum);
}

FN void choose(const Route& a, int row, const float* logits) {
    a.experts <= 512 ? choose_among<16>(a, row, logits) : choose_among<32>(a, row, logits);
}
