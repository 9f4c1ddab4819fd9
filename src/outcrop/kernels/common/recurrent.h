// Kernels with state that cannot be rewound. Each reads slot state_in and writes slot state_out, so that a failed
// step loses nothing. A row's mark takes a checkpoint on the way.
#pragma once

// The inputs of the last `length` tokens, oldest first.
struct History {
    View x, state;
    Row row;
    int length, cols;

    // Null before the start of the sequence. `index` counts from the sequence's first row in this step.
    FN const float* at(int index) const {
        if (index >= 0) return x[row.first + index];
        return row.state_in < 0 ? nullptr : state[row.state_in] + (length + index) * cols;
    }

    FN void save(int index, int first_col, int n) const {
        auto store = [&](float* out) {
            for (int j = 0; j < length; j++) {
                const float* old = at(index + 1 - length + j);
                EACH(i, n) out[j * cols + first_col + i] = old ? old[first_col + i] : 0;
            }
        };
        if (index == row.count - 1) store(state[row.state_out]);
        if (row.mark) store(state[row.state_out] + row.mark);
    }
};

FN void conv(const Conv& a, Team t) {
    if (t.y >= *a.batch.size) return;
    History history{a.x, a.state, a.batch.rows[t.y], (a.width - 1) * a.dilation, a.cols};
    int index = t.y - history.row.first, at = t.x * a.head_cols, n = min(a.head_cols, a.cols - at);
    float *sum = (float*)t.shared, *out = a.out[t.y] + at;
    EACH(i, n) sum[i] = 0;
    UNROLL_BY(4) for (int j = 0; j < a.width; j++)
        if (const float* x = history.at(index - (a.width - 1 - j) * a.dilation))
            EACH(i, n) sum[i] += x[at + i] * a.taps[(at + i) * a.width + j];
    EACH(i, n) sum[i] = silu(sum[i]);
    float scale = at < a.unit_cols ? 1.0f / sqrtf(team_sum(n, [&](int i) { return sum[i] * sum[i]; }) + 1e-6f) : 1.0f;
    if (a.accumulate)
        EACH(i, n) out[i] += sum[i];
    else
        EACH(i, n) out[i] = sum[i] * scale;
    history.save(index, at, n);
}

// Team x takes one stream.
FN void mtp_inputs(const MtpInputs& a, Team t) {
    if (t.y >= *a.batch.size) return;
    History history{a.x, a.state, a.batch.rows[t.y], 1, t.width * a.cols};
    const float *embedded = a.embedded[t.y], *before = history.at(t.y - history.row.first - 1);
    int at = t.x * a.cols;
    float *out = a.out[t.y] + 2 * at, scale = inverse_rms(embedded, a.cols, a.eps);
    EACH(i, a.cols) out[i] = embedded[i] * scale * a.embedding_norm[i];
    if (before) scale = inverse_rms(before + at, a.cols, a.eps);
    EACH(i, a.cols) out[a.cols + i] = before ? before[at + i] * scale * a.norm[at + i] : 0;
}

FN void save_last_row(const SaveLastRow& a, Team t) {
    if (t.y >= *a.batch.size) return;
    History history{a.x, a.state, a.batch.rows[t.y], 1, a.cols};
    int share = ceil_div(a.cols, t.width);
    history.save(t.y - history.row.first, t.x * share, min(share, a.cols - t.x * share));
}

FN float log_decay(const Delta& a, int head, float alpha) { return a.rate[head] * softplus(alpha + a.bias[head]); }

// The gated delta rule for value head x of sequence y. cuda/delta.h has a faster one for the usual sizes.
FN void delta(const Delta& a, Team t) {
    Row seq = a.batch.sequences[t.y];
    if (!seq.count) return;
    int n = a.key_dim, area = n * a.value_dim;
    float *state = a.state[seq.state_out] + t.x * area, scale = 1.0f / sqrtf(n);
    if (seq.state_in < 0)
        EACH(i, area) state[i] = 0;
    else
        EACH(i, area) state[i] = a.state[seq.state_in][t.x * area + i];
    sync_team();
    for (int r = seq.first; r < seq.first + seq.count; r++) {
        const float *q = a.qkv[r] + t.x % a.key_heads * n, *k = q + a.key_heads * n;
        const float* v = a.qkv[r] + 2 * a.key_heads * n + t.x * a.value_dim;
        float beta = sigmoid(a.beta[r][t.x]), decay = expf(log_decay(a, t.x, a.alpha[r][t.x]));
        i64 mark = a.batch.rows[r].mark;
        WARPS(c, a.value_dim) {
            float* s = state + c * n;
            float change = beta * (v[c] - decay * warp_sum(n, [&](int i) { return s[i] * k[i]; }));
            float out = warp_sum(n, [&](int i) { return (s[i] = s[i] * decay + change * k[i]) * q[i]; });
            if (lane() == 0) a.out[r][t.x * a.value_dim + c] = out * scale;
            if (mark)
                LANES(i, n) s[mark + i] = s[i];
        }
    }
}
