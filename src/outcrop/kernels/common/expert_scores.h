// DeepSeek V4's router, as a step before the usual one. An expert's score is sqrt(softplus(its logit)). The logits are
// replaced by those for which the usual router's softmax gives the same choice and the same weights: the logarithm of
// the score for a chosen expert, and the lowest number for the others.
#pragma once

// A team takes row y. Shared memory holds the scores, and then the listed experts.
FN void score_experts(const ScoreExperts& a, Team t) {
    if (t.y >= *a.size) return;
    float* logits = a.logits[t.y];
    float* scores = (float*)t.shared;
    int* chosen = (int*)(scores + a.experts);
    EACH(e, a.experts) scores[e] = max(MIN_ROUTER_WEIGHT, sqrtf(softplus(logits[e])));
    if (a.listed) {
        EACH(k, a.top_k) chosen[k] = a.listed[t.y * a.top_k + k];
    } else {
        u64 last = ~0ull;
        for (int k = 0; k < a.top_k; k++) {
            // Each choice is the best that ranks below the one before.
            last = team_max(a.experts, (u64)0, [&](int e) {
                u64 rank = ranked(scores[e] + a.bias[e], e);
                return rank < last ? rank : 0;
            });
            if (team_rank() == 0) chosen[k] = index_of(last);
        }
    }
    sync_team();
    // A damaged list fails its request, through logits that are not numbers.
    bool is_sound = true;
    for (int k = 0; k < a.top_k; k++) is_sound &= (u32)chosen[k] < (u32)a.experts;
    EACH(e, a.experts) {
        int times = 0;  // The list of a pruned model may name an expert twice.
        for (int k = 0; k < a.top_k; k++) times += chosen[k] == e ? 1 : 0;
        logits[e] = !is_sound ? half_to_float(HALF_NAN) : times ? logf(times * scores[e]) : -HUGE_FLOAT;
    }
}
