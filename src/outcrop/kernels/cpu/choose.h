// The top k of a row of router logits, and the softmax over them.
#pragma once

FN void choose(const Route& a, int row, const float* logits) {
    float* weights = a.weights + row * a.top_k;
    float top = 0;
    float sum = 0;
    u64 last = ~0ull;
    EACH(k, a.top_k) {
        // Each choice is the best that ranks below the one before.
        last =
            warp_max(a.experts, (u64)0, [&](int e) { return ranked(logits[e], e) < last ? ranked(logits[e], e) : 0; });
        if (k == 0) top = value_of(last);
        a.ids[row * a.top_k + k] = index_of(last);
        weights[k] = fast_exp(value_of(last) - top);
        sum += weights[k];
    }
    EACH(k, a.top_k) weights[k] = max(MIN_ROUTER_WEIGHT, weights[k] / sum);
}
