// The commonest kernels of common/ again, for the usual sizes. A thread holds four columns and has all its loads in
// flight at once. What is older than the previous kernel is loaded before waiting for that.
#pragma once

struct alignas(16) Four {
    float v[4];

    static FN Four at(const float* p) { return *(const Four*)p; }
    FN void put(float* p) const { *(Four*)p = *this; }
    FN float squares() const { return v[0] * v[0] + v[1] * v[1] + (v[2] * v[2] + v[3] * v[3]); }
};

// These are so short that the next kernel may as well start to fetch its weights with them.
FN void begin_together() { release_next(), await_previous(); }

#define FOUR(i) UNROLL for (int i = 0; i < 4; i++)

FN void norm_fours(const Norm& a, Team t) {
    int col = 4 * member(), at = t.x * a.cols + col, size = *a.size;
    bool mine = col < a.cols;
    Four weight = mine && a.weight ? Four::at(a.weight + at) : Four{}, x{};
    begin_together();
    if (t.y >= size) return;
    if (mine) x = Four::at(a.x[t.y] + at);
    if (mine && a.delta.data) {
        Four delta = Four::at(a.delta[t.y] + col);
        float gain = a.inject.data ? 2 * sigmoid(a.inject[t.y][t.x] / a.streams) : a.gain;
        FOUR(i) x.v[i] += gain * delta.v[i];
        x.put(a.x[t.y] + at);
    }
    if (!a.weight) return;
    float scale = 1.0f / sqrtf(across_team(x.squares(), 0.0f, Add{}) / a.cols + a.eps);
    FOUR(i) x.v[i] *= scale * weight.v[i];
    if (mine) x.put(a.out[t.y] + at);
}

// A warp takes a head of 128.
FN Four gated(const GatedNorm& a, Four x, Four gate, Four weight) {
    float scale = 1.0f / sqrtf(across_lanes(x.squares(), Add{}) / 128 + a.eps);
    FOUR(i) x.v[i] *= scale * weight.v[i] * sigmoid(gate.v[i]) * (a.silu ? gate.v[i] : 1.0f);
    return x;
}

FN void gated_norm_fours(const GatedNorm& a, Team t) {
    int at = 4 * (t.x * members() + member()), size = *a.size;
    Four weight = Four::at(a.weight + 4 * lane());
    begin_together();
    if (t.y < size) gated(a, Four::at(a.x[t.y] + at), Four::at(a.gate[t.y] + at), weight).put(a.x[t.y] + at);
}

// Four adjacent taps. A warp takes a head of 128.
struct Convolver {
    const Conv& a;
    int at;
    Four taps[4], x[4];

    FN Convolver(const Conv& args, int col, int slot) : a(args), at(col) {
        FOUR(i) taps[i] = Four::at(a.taps + 4 * (at + i));
        if (slot >= 0) FOUR(j) prefetch(a.state[slot] + least(j, 2) * a.cols + at);
    }

    // `follows` says that the last call was for the token before.
    FN Four operator()(int r, Row row, bool follows) {
        History history{a.x, a.state, row, 3, a.cols};
        FOUR(j) {
            const float* from = history.at(r - row.first + j - 3);
            x[j] = j < 3 && follows ? x[least(j + 1, 3)] : from ? Four::at(from + at) : Four{};
        }
        Four sum{};
        FOUR(i) {
            FOUR(j) sum.v[i] = fmaf(x[j].v[i], taps[i].v[j], sum.v[i]);
            sum.v[i] = silu(sum.v[i]);
        }
        float scale = at < a.unit_cols ? 1.0f / sqrtf(across_lanes(sum.squares(), Add{}) + 1e-6f) : 1.0f;
        FOUR(i) sum.v[i] *= scale;
        return sum;
    }

    FN void save(int r, Row row) const {
        UNROLL for (int j = 0; j < 3; j++) {
            float* state = a.state[row.state_out] + j * a.cols + at;
            if (r == row.first + row.count - 1) x[j + 1].put(state);
            if (row.mark) x[j + 1].put(state + row.mark);
        }
    }
};

// A warp goes through RUN rows.
template <int RUN> FN void conv_fours(const Conv& a, Team t) {
    int first = RUN * t.y, end = least(first + RUN, *a.batch.size);
    Row row = a.batch.rows[first];
    Convolver convolve(a, 4 * (t.x * members() + member()), first < end ? row.state_in : -1);
    begin_together();
    for (int r = first; r < end; r++) {
        if (r > first) row = a.batch.rows[r];
        convolve(r, row, r > most(first, row.first)).put(a.out[r] + convolve.at);
        convolve.save(r, row);
    }
}

// The last team of row 0 only keeps the lanes' time.
FN void combine_fours(const Combine& a, Team t) {
    int at = 4 * (t.x * members() + member()), size = *a.size;
    begin_together();
    if (t.x == t.width - 1 && t.y == 0 && member() == 0 && a.mailbox) time_lanes(a);
    if (t.y >= size || t.x == t.width - 1) return;
    bool mine = at < a.cols, wait = false;
    at = mine ? at : 0;
    Four sum = a.shared.data ? Four::at(a.shared[t.y] + at) : Four{};
    float gate = a.shared.data ? a.shared_gate[t.y][0] : 0;
    for (int first = 0; first < a.top_k; first += 10) {
        Four y[10];
        float weights[10];
        UNROLL for (int k = 0; k < 10; k++) {
            int pair = t.y * a.top_k + least(first + k, a.top_k - 1);
            y[k] = Four::at(a.y[pair] + at), weights[k] = a.weights[pair];
        }
        if (!first)
            FOUR(i) sum.v[i] *= sigmoid(gate);
        UNROLL for (int k = 0; k < 10; k++) {
            wait |= weights[k] < 0;
            if (first + k < a.top_k && !(weights[k] < 0))
                FOUR(i) sum.v[i] = fmaf(weights[k], y[k].v[i], sum.v[i]);
        }
    }
    if (wait) {
        if (member() == 0) await_cpu(&a.mailbox->reply, *a.lanes, a.patience);
        sync();
        float4 rest = __ldcv((const float4*)(a.cpu_out[t.y] + at));
        FOUR(i) sum.v[i] += ((float*)&rest)[i];
    }
    if (mine) sum.put(a.out[t.y] + at);
}
