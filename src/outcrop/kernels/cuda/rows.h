// The commonest kernels of common/ again, for the usual sizes. A thread holds four columns and has all its loads in
// flight at once. What is older than the previous kernel is loaded before waiting for that.
#pragma once

struct alignas(16) Vec4 {
    float v[4];

    static FN Vec4 at(const float* p) { return *(const Vec4*)p; }
    FN void put(float* p) const { *(Vec4*)p = *this; }
    FN float squares() const { return v[0] * v[0] + v[1] * v[1] + (v[2] * v[2] + v[3] * v[3]); }
};

// These are so short that the next kernel may as well start to fetch its weights with them.
FN void release_then_await() { release_next(), await_previous(); }

#define FOR4(i) UNROLL for (int i = 0; i < 4; i++)

FN void norm_vec4(const Norm& a, Team t) {
    int col = 4 * team_rank(), at = t.x * a.cols + col, size = *a.size;
    bool mine = col < a.cols;
    Vec4 weight = mine && a.weight ? Vec4::at(a.weight + at) : Vec4{}, x{};
    release_then_await();
    if (t.y >= size) return;
    if (mine) x = Vec4::at(a.x[t.y] + at);
    if (mine && a.addend.data) {
        Vec4 delta = Vec4::at(a.addend[t.y] + col);
        float gain = a.inject.data ? 2 * sigmoid(a.inject[t.y][t.x] / a.streams) : a.gain;
        FOR4(i) x.v[i] += gain * delta.v[i];
        x.put(a.x[t.y] + at);
    }
    if (!a.weight) return;
    float scale = 1.0f / sqrtf(team_reduce(x.squares(), 0.0f, Add{}) / a.cols + a.eps);
    FOR4(i) x.v[i] *= scale * weight.v[i];
    if (mine) x.put(a.out[t.y] + at);
}

// A warp takes a head of 128.
FN Vec4 gated(const GatedNorm& a, Vec4 x, Vec4 gate, Vec4 weight) {
    float scale = 1.0f / sqrtf(warp_reduce(x.squares(), Add{}) / 128 + a.eps);
    FOR4(i) x.v[i] *= scale * weight.v[i] * sigmoid(gate.v[i]) * (a.silu ? gate.v[i] : 1.0f);
    return x;
}

FN void gated_norm_vec4(const GatedNorm& a, Team t) {
    int at = 4 * (t.x * team_size() + team_rank()), size = *a.size;
    Vec4 weight = Vec4::at(a.weight + 4 * lane());
    release_then_await();
    if (t.y < size) gated(a, Vec4::at(a.x[t.y] + at), Vec4::at(a.gate[t.y] + at), weight).put(a.x[t.y] + at);
}

// Four adjacent taps. A warp takes a head of 128.
struct Convolver {
    const Conv& a;
    int at;
    Vec4 taps[4], x[4];

    FN Convolver(const Conv& args, int col, int slot) : a(args), at(col) {
        FOR4(i) taps[i] = Vec4::at(a.taps + 4 * (at + i));
        if (slot >= 0)
            FOR4(j) prefetch(a.state[slot] + min(j, 2) * a.cols + at);
    }

    // `follows` says that the last call was for the token before.
    FN Vec4 operator()(int r, Row row, bool follows) {
        History history{a.x, a.state, row, 3, a.cols};
        FOR4(j) {
            const float* from = history.at(r - row.first + j - 3);
            x[j] = j < 3 && follows ? x[min(j + 1, 3)] : from ? Vec4::at(from + at) : Vec4{};
        }
        Vec4 sum{};
        FOR4(i) {
            FOR4(j) sum.v[i] = fmaf(x[j].v[i], taps[i].v[j], sum.v[i]);
            sum.v[i] = silu(sum.v[i]);
        }
        float scale = at < a.unit_cols ? 1.0f / sqrtf(warp_reduce(sum.squares(), Add{}) + 1e-6f) : 1.0f;
        FOR4(i) sum.v[i] *= scale;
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
template <int RUN>
FN void conv_vec4(const Conv& a, Team t) {
    int first = RUN * t.y, end = min(first + RUN, *a.batch.size);
    Row row = a.batch.rows[first];
    Convolver convolve(a, 4 * (t.x * team_size() + team_rank()), first < end ? row.state_in : -1);
    release_then_await();
    for (int r = first; r < end; r++) {
        if (r > first) row = a.batch.rows[r];
        convolve(r, row, r > max(first, row.first)).put(a.out[r] + convolve.at);
        convolve.save(r, row);
    }
}

// The last team of row 0 only keeps the lanes' time.
FN void combine_vec4(const Combine& a, Team t) {
    int at = 4 * (t.x * team_size() + team_rank()), size = *a.size;
    release_then_await();
    if (t.x == t.width - 1 && t.y == 0 && team_rank() == 0 && a.mailbox) time_lanes(a);
    if (t.y >= size || t.x == t.width - 1) return;
    bool mine = at < a.cols, wait = false;
    at = mine ? at : 0;
    Vec4 sum = a.shared.data ? Vec4::at(a.shared[t.y] + at) : Vec4{};
    float gate = a.shared.data ? a.shared_gate[t.y][0] : 0;
    for (int first = 0; first < a.top_k; first += 10) {
        Vec4 y[10];
        float weights[10];
        UNROLL for (int k = 0; k < 10; k++) {
            int pair = t.y * a.top_k + min(first + k, a.top_k - 1);
            y[k] = Vec4::at(a.y[pair] + at), weights[k] = a.weights[pair];
        }
        if (!first)
            FOR4(i) sum.v[i] *= sigmoid(gate);
        UNROLL for (int k = 0; k < 10; k++) {
            wait |= weights[k] < 0;
            if (first + k < a.top_k && !(weights[k] < 0))
                FOR4(i) sum.v[i] = fmaf(weights[k], y[k].v[i], sum.v[i]);
        }
    }
    if (wait) {
        if (team_rank() == 0) await_cpu(&a.mailbox->reply, *a.lanes, a.timeout_ns);
        sync_team();
        float4 rest = __ldcv((const float4*)(a.cpu_out[t.y] + at));
        FOR4(i) sum.v[i] += ((float*)&rest)[i];
    }
    if (mine) sum.put(a.out[t.y] + at);
}
