// The top k of a row of router logits, and the softmax over them.
#pragma once

FN void choose(const Route& a, int row, const float* logits) {
    float *weights = a.weights + row * a.top_k, top = 0, sum = 0;
    u64 last = ~0ull;
    EACH(k, a.top_k) {
        last =
            warp_max(a.experts, (u64)0, [&](int e) { return ranked(logits[e], e) < last ? ranked(logits[e], e) : 0; });
        if (k == 0) top = value_of(last);
        a.ids[row * a.top_k + k] = index_of(last), sum += weights[k] = fast_exp(value_of(last) - top);
    }
    EACH(k, a.top_k) weights[k] = max(1e-30f, weights[k] / sum);  // never 0, since the sign will mark the device
}
