// The commonest kernels of common/ again, for the usual sizes and aligned rows. A thread holds four columns, and has
// all its loads in flight at once. Whatever is older than the previous kernel is loaded before waiting for that kernel.
#pragma once

struct alignas(16) Vec4 {
    float v[4];

    static FN Vec4 at(const float* p) { return *(const Vec4*)p; }
    FN void put(float* p) const { *(Vec4*)p = *this; }
    FN float squares() const { return v[0] * v[0] + v[1] * v[1] + (v[2] * v[2] + v[3] * v[3]); }
};

#define FOR4(i) UNROLL for (int i = 0; i < 4; i++)

constexpr int WARP_COLS = 4 * 32;  // A head of this size is one warp's work.

// These kernels are so short that the next one may as well start to fetch its weights along with them.
FN void release_then_await() {
    release_next();
    await_previous();
}

// The first of a thread's four columns, where the blocks along x share a row.
FN int own_four(Team t) { return 4 * (t.x * team_size() + team_rank()); }

// A block takes stream x of row y. A thread holds PIECES times four columns.
template <int PIECES>
FN void norm_vec4(const Norm& a, Team t) {
    auto col = [&](int piece) { return 4 * (piece * team_size() + team_rank()); };
    int first = t.x * a.cols;
    int size = *a.size;
    Vec4 weight[PIECES] = {};
    UNROLL for (int p = 0; p < PIECES; p++) {
        if (col(p) < a.cols && a.weight) weight[p] = Vec4::at(a.weight + first + col(p));
    }
    release_then_await();
    if (t.y >= size) return;
    Vec4 x[PIECES] = {};
    float squares = 0;
    UNROLL for (int p = 0; p < PIECES; p++) {
        if (col(p) >= a.cols) continue;
        x[p] = Vec4::at(a.x[t.y] + first + col(p));
        if (a.addend) {
            Vec4 addend = Vec4::at(a.addend[t.y] + col(p));
            float gain = addend_gain(a, t.y, t.x);
            FOR4(i) x[p].v[i] += gain * addend.v[i];
            x[p].put(a.x[t.y] + first + col(p));
        }
        squares += x[p].squares();
    }
    if (!a.weight) return;
    float scale = rms_scale(team_reduce(squares, 0.0f, Add{}), a.cols, a.eps);
    UNROLL for (int p = 0; p < PIECES; p++) {
        FOR4(i) x[p].v[i] *= scale * weight[p].v[i];
        if (col(p) < a.cols) x[p].put(a.out[t.y] + first + col(p));
    }
}

// A block takes row y. A thread holds the same four columns of every stream.
FN void read_streams_vec4(const ReadStreams& a, Team t) {
    int col = 4 * team_rank();
    bool inside = col < a.cols;
    int size = *a.size;
    Vec4 weight = inside ? Vec4::at(a.weight + col) : Vec4{};
    release_then_await();
    if (t.y >= size) return;
    if (a.mixes) prefetch(a.mixes[t.y]);
    Vec4 x[HYPER_STREAMS];
    STREAMS(s) x[s] = inside ? Vec4::at(a.x[t.y] + s * a.cols + col) : Vec4{};
    float squares = 0;
    STREAMS(s) squares += x[s].squares();
    Mixes mixes{a, t.y, rms_scale(team_reduce(squares, 0.0f, Add{}), HYPER_STREAMS * a.cols, a.norm_eps)};
    float lane_share = mixes.share(lane() % HYPER_STREAMS);
    Vec4 sum{};
    STREAMS(s) {
        float share = from_lane(lane_share, s);
        FOR4(i) sum.v[i] += share * x[s].v[i];
    }
    float scale = rms_scale(team_reduce(sum.squares(), 0.0f, Add{}), a.cols, a.norm_eps);
    FOR4(i) sum.v[i] *= scale * weight.v[i];
    if (inside) sum.put(a.out[t.y] + col);
    mixes.prepare_for_writing();
}

// The gated norm of the head that a warp holds.
FN Vec4 warp_gated_norm(const GatedNorm& a, Vec4 x, Vec4 gate, Vec4 weight) {
    float scale = rms_scale(warp_reduce(x.squares(), Add{}), WARP_COLS, a.eps);
    FOR4(i) x.v[i] *= gated_weight(a, scale * weight.v[i], gate.v[i]);
    return x;
}

FN void gated_norm_vec4(const GatedNorm& a, Team t) {
    int col = own_four(t);
    int size = *a.size;
    Vec4 weight = Vec4::at(a.weight + 4 * lane());
    release_then_await();
    if (t.y >= size) return;
    warp_gated_norm(a, Vec4::at(a.x[t.y] + col), Vec4::at(a.gate[t.y] + col), weight).put(a.x[t.y] + col);
}

// One thread's four columns of a convolution with four adjacent taps. Its warp holds one head.
struct Convolver {
    static constexpr int HISTORY = 3;
    const Conv& a;
    int col;
    Vec4 taps[4];  // [column]
    Vec4 x[4];     // The inputs of the latest token and the three before it, oldest first.

    // It reads only weights and state, so it may come before the wait for the previous kernel.
    FN Convolver(const Conv& args, int first_col, int state_slot) : a(args), col(first_col) {
        FOR4(i) taps[i] = Vec4::at(a.taps + 4 * (col + i));
        if (state_slot >= 0) {
            FOR4(j) prefetch(a.state[state_slot] + min(j, HISTORY - 1) * a.cols + col);
        }
    }

    // The result for row r. `follows` says that the last call was for the token before, whose inputs are still here.
    FN Vec4 operator()(int r, Row row, bool follows) {
        History history{a.x, a.state, row, HISTORY, a.cols};
        FOR4(j) {
            const float* from = history.at(r - row.first + j - HISTORY);
            if (j < HISTORY && follows) {
                x[j] = x[min(j + 1, HISTORY)];
            } else {
                x[j] = from ? Vec4::at(from + col) : Vec4{};
            }
        }
        Vec4 sum{};
        FOR4(i) {
            FOR4(j) sum.v[i] = fmaf(x[j].v[i], taps[i].v[j], sum.v[i]);
            sum.v[i] = silu(sum.v[i]);
        }
        float scale = col < a.unit_cols ? l2_scale(warp_reduce(sum.squares(), Add{})) : 1.0f;
        FOR4(i) sum.v[i] *= scale;
        return sum;
    }

    // Does what History::save() does, for the row of the last call.
    FN void save(int r, Row row) const {
        UNROLL for (int j = 0; j < HISTORY; j++) {
            float* state = a.state[row.state_out] + j * a.cols + col;
            if (r == row.first + row.count - 1) x[j + 1].put(state);
            if (row.mark) x[j + 1].put(state + row.mark);
        }
    }
};

// A block goes through RUN rows, which may belong to several sequences.
template <int RUN>
FN void conv_vec4(const Conv& a, Team t) {
    int first = RUN * t.y;
    int end = min(first + RUN, *a.batch.size);
    Row row = a.batch.rows[first];
    Convolver convolve(a, own_four(t), first < end ? row.state_in : -1);
    release_then_await();
    for (int r = first; r < end; r++) {
        if (r > first) row = a.batch.rows[r];
        bool follows = r > max(first, row.first);
        convolve(r, row, follows).put(a.out[r] + convolve.col);
        convolve.save(r, row);
    }
}

// The grid has one more block along x than the columns need. That of row 0 keeps the lanes' time, so that no sum has
// to wait for the CPU unless it needs it.
FN void combine_vec4(const Combine& a, Team t) {
    constexpr int IN_FLIGHT = 10;  // Flash-Next has this many experts per token.
    int col = own_four(t);
    int size = *a.size;
    release_then_await();
    bool spare_block = t.x == t.width - 1;
    if (spare_block && t.y == 0 && team_rank() == 0 && a.mailbox) time_lanes(a);
    if (t.y >= size || spare_block) return;
    bool inside = col < a.cols;
    if (!inside) col = 0;  // The thread stays for the barrier below.
    bool needs_cpu = false;
    Vec4 sum = a.shared ? Vec4::at(a.shared[t.y] + col) : Vec4{};
    float gate = a.shared_gate ? a.shared_gate[t.y][0] : 0;
    for (int first = 0; first < a.top_k; first += IN_FLIGHT) {
        Vec4 y[IN_FLIGHT];
        float weights[IN_FLIGHT];
        UNROLL for (int k = 0; k < IN_FLIGHT; k++) {
            int pair = t.y * a.top_k + min(first + k, a.top_k - 1);
            y[k] = Vec4::at(a.y[pair] + col);
            weights[k] = a.weights[pair];
        }
        // The shared expert is gated only now, so that its loads overlap with those above.
        if (first == 0 && a.shared_gate) {
            FOR4(i) sum.v[i] *= sigmoid(gate);
        }
        UNROLL for (int k = 0; k < IN_FLIGHT; k++) {
            needs_cpu |= runs_elsewhere(weights[k]);
            if (first + k < a.top_k && !runs_elsewhere(weights[k])) {
                FOR4(i) sum.v[i] = fmaf(weights[k], y[k].v[i], sum.v[i]);
            }
        }
    }
    if (needs_cpu) {
        if (team_rank() == 0) await_cpu(&a.mailbox->reply, *a.lanes, a.timeout_ns);
        sync_team();
        float4 from_cpu = __ldcv((const float4*)(a.cpu_out[t.y] + col));
        FOR4(i) sum.v[i] += ((float*)&from_cpu)[i];
    }
    if (inside) sum.put(a.out[t.y] + col);
}
