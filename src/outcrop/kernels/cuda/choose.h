// The top k of a row of router logits, and the softmax over them, by one warp with the row in its registers.
#pragma once

template <int N> FN void choose_among(const Route& a, int row, const float* logits) {
    u32 keys[N];
    UNROLL for (int j = 0; j < N; j++) keys[j] = 32 * j + lane() < a.experts ? most(ordered(logits[32 * j + lane()]), 1u) : 0;
    float top = 0, sum = 0, weights[2];  // lane k holds choices k and k + 32
    int ids[2];
    UNROLL_BY(1) for (int k = 0; k < a.top_k; k++) {
        u32 best = 0, first = 0;  // the complement of the lowest index that has it
        UNROLL for (int j = 0; j < N; j++) best = most(best, keys[j]);
        best = highest_of_lanes(best);
        UNROLL for (int j = 0; j < N; j++) first = most(first, keys[j] == best ? ~(u32)(32 * j + lane()) : 0);
        int id = ~highest_of_lanes(first);
        UNROLL for (int j = 0; j < N; j++) keys[j] = 32 * j + lane() == id ? 0 : keys[j];
        if (k == 0) top = unordered(best);
        float weight = fast_exp(unordered(best) - top);
        sum += weight;
        UNROLL for (int j = 0; j < 2; j++)
            if (32 * j + lane() == k) ids[j] = id, weights[j] = weight;
    }
    UNROLL for (int j = 0; j < 2; j++)
        if (int k = 32 * j + lane(); k < a.top_k)  // a weight is never 0, since its sign will mark the device
            a.ids[row * a.top_k + k] = ids[j], a.weights[row * a.top_k + k] = most(1e-30f, weights[j] / sum);
}

FN void choose(const Route& a, int row, const float* logits) {
    a.experts <= 512 ? choose_among<16>(a, row, logits) : choose_among<32>(a, row, logits);
}
