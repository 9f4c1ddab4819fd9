// Kernels with state that cannot be rewound. Each reads slot state_in and writes slot state_out, so that a failed
// step loses nothing. A row's mark takes a checkpoint on the way.
#pragma once

// The rows of x of one sequence, reaching back `length` tokens before the step. The state holds those, oldest first.
// An index counts from the sequence's first row in this step, so it is negative for a row in the state.
struct History {
    View x, state;
    Row row;
    int length, cols;

    // It is null before the start of the sequence.
    FN const float* at(int index) const {
        if (index >= 0) return x[row.first + index];
        return row.state_in < 0 ? nullptr : state[row.state_in] + (length + index) * cols;
    }

    // Stores n columns of the history that ends with `row`, if that is the sequence's last row or has a mark.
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

// Team x takes one head of row y.
FN void conv(const Conv& a, Team t) {
    if (t.y >= *a.batch.size) return;
    History history{a.x, a.state, a.batch.rows[t.y], (a.width - 1) * a.dilation, a.cols};
    int index = t.y - history.row.first;
    int first = t.x * a.head_cols;
    int n = min(a.head_cols, a.cols - first);
    float* sum = (float*)t.shared;
    float* out = a.out[t.y] + first;
    EACH(i, n) sum[i] = 0;
    UNROLL_BY(4) for (int tap = 0; tap < a.width; tap++) {
        const float* x = history.at(index - (a.width - 1 - tap) * a.dilation);
        if (x) {
            EACH(i, n) sum[i] += x[first + i] * a.taps[(first + i) * a.width + tap];
        }
    }
    EACH(i, n) sum[i] = silu(sum[i]);
    float scale = first < a.unit_cols ? l2_scale(team_sum(n, [&](int i) { return sum[i] * sum[i]; })) : 1.0f;
    if (a.accumulate) {
        EACH(i, n) out[i] += sum[i];
    } else {
        EACH(i, n) out[i] = sum[i] * scale;
    }
    history.save(index, first, n);
}

// Team x takes one stream of row y. A sequence's first token has no row before it, and gets zeros.
FN void mtp_inputs(const MtpInputs& a, Team t) {
    if (t.y >= *a.batch.size) return;
    History history{a.x, a.state, a.batch.rows[t.y], 1, t.width * a.cols};
    const float* embedded = a.embedded[t.y];
    const float* before = history.at(t.y - history.row.first - 1);
    int first = t.x * a.cols;
    float* out = a.out[t.y] + 2 * first;
    float scale = inverse_rms(embedded, a.cols, a.eps);
    EACH(i, a.cols) out[i] = embedded[i] * scale * a.embedding_norm[i];
    if (before) scale = inverse_rms(before + first, a.cols, a.eps);
    EACH(i, a.cols) out[a.cols + i] = before ? before[first + i] * scale * a.norm[first + i] : 0;
}

// Team x takes a slice of the columns of row y.
FN void save_last_row(const SaveLastRow& a, Team t) {
    if (t.y >= *a.batch.size) return;
    History history{a.x, a.state, a.batch.rows[t.y], 1, a.cols};
    int share = ceil_div(a.cols, t.width);
    history.save(t.y - history.row.first, t.x * share, min(share, a.cols - t.x * share));
}

// The gated delta rule. A value head's state S is [value, key], and each token does this:
//
//   S *= exp(log_decay(alpha))
//   S += sigmoid(beta) * (v - S k) k^T
//   out = S q / sqrt(key_dim)
//
// Value head h shares the queries and keys of one key head. Each value's row of S depends on no other.
// With a decay per channel, the first line multiplies each key's column of S by a factor of its own.

FN float log_decay(const Delta& a, int head, float alpha) { return a.rate[head] * softplus(alpha + a.bias[head]); }

// Team x takes a slice of the columns of row y.
FN void channel_decays(const ChannelDecays& a, Team t) {
    if (t.y >= *a.size) return;
    int share = ceil_div(a.cols, t.width);
    int first = t.x * share;
    float* x = a.x[t.y] + first;
    EACH(i, min(share, a.cols - first)) {
        float rate = a.rate[(first + i) / a.head_cols];
        x[i] = expf(a.lowest * sigmoid(-rate * (x[i] + a.bias[first + i])));
    }
}

// The plain form, for any size. Team x takes one value head of sequence y, and a warp one value at a time.
// cuda/delta.h, cuda/delta_chunks.h and cpu/delta.h are faster for the usual sizes.
FN void delta(const Delta& a, Team t) {
    Row seq = a.batch.sequences[t.y];
    if (!seq.count) return;
    int n = a.key_dim;
    int area = n * a.value_dim;
    float* state = a.state[seq.state_out] + t.x * area;
    float scale = 1.0f / sqrtf(n);
    if (seq.state_in < 0) {
        EACH(i, area) state[i] = 0;
    } else {
        EACH(i, area) state[i] = a.state[seq.state_in][t.x * area + i];
    }
    sync_team();
    for (int r = seq.first; r < seq.first + seq.count; r++) {
        const float* q = a.qkv[r] + a.key_head(t.x) * n;
        const float* k = q + a.key_heads * n;
        const float* v = a.qkv[r] + 2 * a.key_heads * n + t.x * a.value_dim;
        float beta = sigmoid(a.beta[r][t.x]);
        float decay = a.per_channel ? 1 : expf(log_decay(a, t.x, a.alpha[r][t.x]));
        i64 mark = a.batch.rows[r].mark;
        WARPS(value, a.value_dim) {
            float* s = state + value * n;
            if (a.per_channel) {
                LANES(i, n) s[i] *= a.alpha[r][t.x * n + i];
            }
            float change = beta * (v[value] - decay * warp_sum(n, [&](int i) { return s[i] * k[i]; }));
            float out = warp_sum(n, [&](int i) {
                s[i] = s[i] * decay + change * k[i];
                return s[i] * q[i];
            });
            if (lane() == 0) a.out[r][t.x * a.value_dim + value] = out * scale;
            if (mark) {
                LANES(i, n) s[mark + i] = s[i];
            }
        }
    }
}
