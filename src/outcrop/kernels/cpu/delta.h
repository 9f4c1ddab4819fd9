// Like delta(), whose teams it shares, for heads that are a multiple of WIDTH wide. WIDTH rows of the state stay in the
// first cache for all of a step's tokens.
#pragma once

FN void delta_vectors(const Delta& a, Team t) {
    Row seq = a.batch.sequences[t.y];
    if (!seq.count) return;
    int n = a.key_dim, area = n * a.value_dim;
    float *betas = (float*)t.shared, *decays = betas + seq.count, scale = 1.0f / sqrtf(n);
    EACH(i, seq.count)
        betas[i] = sigmoid(a.beta[seq.first + i][t.x]),
        decays[i] = expf(log_decay(a, t.x, a.alpha[seq.first + i][t.x]));
    for (int c = 0; c < a.value_dim; c += WIDTH) {
        float* state = a.state[seq.state_out] + t.x * area + c * n;
        if (seq.state_in < 0) std::memset(state, 0, 4 * WIDTH * n);
        const float* old = seq.state_in < 0 ? state : a.state[seq.state_in] + t.x * area + c * n;
        for (int r = seq.first; r < seq.first + seq.count; r++, old = state) {
            const float *q = a.qkv[r] + t.x % a.key_heads * n, *k = q + a.key_heads * n;
            const float* v = a.qkv[r] + 2 * a.key_heads * n + t.x * a.value_dim + c;
            float decay = decays[r - seq.first];
            if (r == seq.first)
                for (int i = WIDTH * n; i < 2 * WIDTH * n; i += 16)
                    __builtin_prefetch(old + i), __builtin_prefetch(state + i);
            Floats known[WIDTH] = {};
            for (int i = 0; i < n; i += WIDTH) UNROLL
                for (int j = 0; j < WIDTH; j++)
                    known[j] = multiply_add(*(const Floats*)(old + j * n + i), *(const Floats*)(k + i), known[j]);
            Floats out[WIDTH] = {}, change = betas[r - seq.first] * (*(const Floats*)v - decay * totals(known));
            for (int i = 0; i < n; i += WIDTH) UNROLL
                for (int j = 0; j < WIDTH; j++) {
                    Floats kept = *(const Floats*)(old + j * n + i) * decay;
                    kept = *(Floats*)(state + j * n + i) =
                        multiply_add(change[j] - Floats{}, *(const Floats*)(k + i), kept);
                    out[j] = multiply_add(kept, *(const Floats*)(q + i), out[j]);
                }
            *(Floats*)(a.out[r] + t.x * a.value_dim + c) = totals(out) * scale;
            if (i64 mark = a.batch.rows[r].mark) std::memcpy(state + mark, state, 4 * WIDTH * n);
        }
    }
}
