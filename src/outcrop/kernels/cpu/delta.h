// The gated delta rule (see common/recurrent.h), for heads whose sizes are multiples of WIDTH.
#pragma once

// Team x takes one value head of sequence y. It takes the state of WIDTH values at a time through all of the step's
// tokens, so that this part stays in the first cache. Scratch memory holds each token's beta, and then each one's
// decay.
FN void delta_vectors(const Delta& a, Team t) {
    Row seq = a.batch.sequences[t.y];
    if (!seq.count) return;
    int n = a.key_dim;
    int area = n * a.value_dim;
    float* betas = (float*)t.shared;
    float* decays = betas + seq.count;
    float scale = 1.0f / sqrtf(n);
    EACH(i, seq.count) {
        betas[i] = sigmoid(a.beta[seq.first + i][t.x]);
        decays[i] = a.per_channel ? 1 : expf(log_decay(a, t.x, a.alpha[seq.first + i][t.x]));
    }
    for (int value = 0; value < a.value_dim; value += WIDTH) {
        float* state = a.state[seq.state_out] + t.x * area + value * n;
        if (seq.state_in < 0) std::memset(state, 0, 4 * WIDTH * n);
        // The first token reads state_in as it goes, so the state needs no copy.
        const float* old = seq.state_in < 0 ? state : a.state[seq.state_in] + t.x * area + value * n;
        for (int r = seq.first; r < seq.first + seq.count; r++) {
            const float* q = a.qkv[r] + a.key_head(t.x) * n;
            const float* k = q + a.key_heads * n;
            const float* v = a.qkv[r] + 2 * a.key_heads * n + t.x * a.value_dim + value;
            float decay = decays[r - seq.first];
            if (r == seq.first) {
                // The next WIDTH values' state is fetched meanwhile, a cache line at a time.
                for (int i = WIDTH * n; i < 2 * WIDTH * n; i += 16) {
                    __builtin_prefetch(old + i);
                    __builtin_prefetch(state + i);
                }
            }
            if (a.per_channel) {
                for (int i = 0; i < n; i += WIDTH) {
                    Floats factors = *(const Floats*)(a.alpha[r] + t.x * n + i);
                    UNROLL for (int j = 0; j < WIDTH; j++) {
                        *(Floats*)(state + j * n + i) = *(const Floats*)(old + j * n + i) * factors;
                    }
                }
                old = state;
            }
            Floats recalled[WIDTH] = {};
            for (int i = 0; i < n; i += WIDTH) {
                UNROLL for (int j = 0; j < WIDTH; j++) {
                    recalled[j] = multiply_add(*(const Floats*)(old + j * n + i), *(const Floats*)(k + i), recalled[j]);
                }
            }
            Floats out[WIDTH] = {};
            Floats change = betas[r - seq.first] * (*(const Floats*)v - decay * totals(recalled));
            for (int i = 0; i < n; i += WIDTH) {
                UNROLL for (int j = 0; j < WIDTH; j++) {
                    Floats decayed = *(const Floats*)(old + j * n + i) * decay;
                    Floats updated = multiply_add(broadcast(change[j]), *(const Floats*)(k + i), decayed);
                    *(Floats*)(state + j * n + i) = updated;
                    out[j] = multiply_add(updated, *(const Floats*)(q + i), out[j]);
                }
            }
            *(Floats*)(a.out[r] + t.x * a.value_dim + value) = totals(out) * scale;
            if (i64 mark = a.batch.rows[r].mark) std::memcpy(state + mark, state, 4 * WIDTH * n);
            old = state;
        }
    }
}
