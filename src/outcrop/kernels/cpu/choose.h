// A row's best experts by its router's logits, and their weights.
#pragma once

template <class Score>
FN void choose_by(const Route& a, int* ids, Score score) {
    u64 last = ~0ull;
    EACH(k, a.top_k) {
        // Each choice is the best that ranks below the one before.
        last = warp_max(a.experts, (u64)0, [&](int e) { return ranked(score(e), e) < last ? ranked(score(e), e) : 0; });
        ids[k] = index_of(last);
    }
}

FN void choose(const Route& a, int row, const float* logits) {
    int* ids = a.ids + row * a.top_k;
    float* weights = a.weights + row * a.top_k;
    if (a.bias) {
        choose_by(a, ids, [&](int e) { return sigmoid(logits[e]) + a.bias[e]; });
    } else {
        choose_by(a, ids, [&](int e) { return logits[e]; });
    }
    float sum = 0;
    EACH(k, a.top_k) {
        weights[k] = raw_weight(a, logits[ids[k]], logits[ids[0]]);
        sum += weights[k];
    }
    EACH(k, a.top_k) weights[k] = final_weight(a, weights[k], sum);
}
