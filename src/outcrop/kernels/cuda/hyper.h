// A whole hyper-connection (see common/hyper_connection.h) in two kernels, for up to N = 4 tokens and BF16 weights.
// All arithmetic is in fp32.
//
// A norm only multiplies a stream by one number. So hyper_down multiplies each stream by `down` as it is, and scales
// those sums afterwards, and nothing has to wait for the norm. All its blocks read x, so none of them may change it:
// it is hyper_up that adds the pending output of the last block to x.
#pragma once

// What hyper_down leaves for hyper_up, for one token and stream. It lies in the norm's `out`, which has no other use.
struct StreamSums {
    const Hyper& a;
    float* at;

    FN StreamSums(const Hyper& args, int token, int stream) : a(args), at(a.norm.out[token] + stream * a.norm.cols) {}

    FN float& term(int row) const { return at[row]; }  // This stream's term of a row of normed . down^T.
    FN float& norm_scale() const { return at[a.down_rows]; }
    FN float& addend_gain() const { return at[a.down_rows + 1]; }
};

FN Vec4 load_bf16x4(const u8* p) {
    u64 raw = *(const u64*)p;
    u32 low = raw;
    u32 high = raw >> 32;
    return {bf16_in(low, 0), bf16_in(low, 1), bf16_in(high, 0), bf16_in(high, 1)};
}

// A block takes stream y's columns of some rows of `down`. A thread takes four columns in each half of the stream.
template <int N>
FN void hyper_down(const Hyper& a, Team t) {
    // A token has a sum for each row, and then the sum of its squares. sum_each() needs a power of two.
    constexpr int SUMS = 16, SQUARES = HYPER_DOWN_ROWS, MAX_WARPS = 16;
    __shared__ float warp_sums[MAX_WARPS][N][SUMS];
    const Norm& norm = a.norm;
    int stream = t.y;
    int cols = norm.cols;
    int first_row = HYPER_DOWN_ROWS * t.x;
    int rows = min(HYPER_DOWN_ROWS, a.down_rows - first_row);
    int size = *norm.size;
    int run_bytes = BF16::SIZE * cols;
    fetch_runs(t.shared, run_bytes, a.down + run_bytes * (HYPER_STREAMS * first_row + stream),
               HYPER_STREAMS * run_bytes, rows, run_bytes, false);
    auto col = [&](int half) { return 4 * team_rank() + half * cols / 2; };
    Vec4 weights[2];
    UNROLL for (int half = 0; half < 2; half++)
        weights[half] = Vec4::at(norm.weight + stream * cols + col(half));
    await_inputs();

    Vec4 x[N][2];
    Vec4 addend[N][2] = {};
    float gains[N] = {};
    UNROLL for (int n = 0; n < N; n++) {
        int token = n < size ? n : 0;
        UNROLL for (int half = 0; half < 2; half++) {
            x[n][half] = Vec4::at(norm.x[token] + stream * cols + col(half));
            if (norm.addend) addend[n][half] = Vec4::at(norm.addend[token] + col(half));
        }
        if (norm.addend) gains[n] = norm.inject[token][stream];
    }
    wait_runs();

    float sums[N][SUMS] = {};
    UNROLL for (int n = 0; n < N; n++) {
        gains[n] = inject_gain(gains[n], HYPER_STREAMS);
        UNROLL for (int half = 0; half < 2; half++) {
            FOR4(i) x[n][half].v[i] += gains[n] * addend[n][half].v[i];
            sums[n][SQUARES] += x[n][half].squares();
            FOR4(i) x[n][half].v[i] *= weights[half].v[i];
        }
    }
    // Rows past the matrix's end give rubbish, which is never stored.
    UNROLL for (int r = 0; r < HYPER_DOWN_ROWS; r++) {
        UNROLL for (int half = 0; half < 2; half++) {
            Vec4 w = load_bf16x4(t.shared + BF16::SIZE * (r * cols + col(half)));
            UNROLL for (int n = 0; n < N; n++) {
                FOR4(i) sums[n][r] = fmaf(w.v[i], x[n][half].v[i], sums[n][r]);
            }
        }
    }
    UNROLL for (int n = 0; n < N; n++) {
        float sum = sum_each<32>(sums[n]);
        if (lane() % 2 == 0) warp_sums[warp()][n][lane() / 2] = sum;
        if (team_rank() == 0 && t.x == 0 && n < size) StreamSums(a, n, stream).addend_gain() = gains[n];
    }
    sync_team();

    // A warp finishes a token. Its two halves add up the sums of the even warps and of the odd ones.
    WARPS(n, size) {
        float sum = 0;
        UNROLL for (int pair = 0; pair < MAX_WARPS / 2; pair++) {
            int other = 2 * pair + lane() / SUMS;
            if (other < warps()) sum += warp_sums[other][n][lane() % SUMS];
        }
        sum += __shfl_xor_sync(~0u, sum, SUMS);
        float scale = rms_scale(__shfl_sync(~0u, sum, SQUARES), cols, norm.eps);
        StreamSums out(a, n, stream);
        if (lane() < rows) out.term(first_row + lane()) = sum * scale;
        if (lane() == 0 && t.x == 0) out.norm_scale() = scale;
    }
}

// Adds up the streams' terms. Every block keeps the activated low-rank values, as [N, rank], and the first also stores
// the results past the rank, which are the next `inject`.
template <int N>
FN void sum_low_rank(const Hyper& a, Team t, int size, float* low) {
    FEW(r, t.x == 0 ? a.down_rows : a.rank) {
        float sums[N] = {};
        UNROLL for (int n = 0; n < N; n++) {
            UNROLL for (int s = 0; s < HYPER_STREAMS; s++)
                sums[n] += StreamSums(a, n < size ? n : 0, s).term(r);
        }
        UNROLL for (int n = 0; n < N; n++) {
            if (r < a.rank) {
                low[n * a.rank + r] = fast_silu(sums[n] / HYPER_STREAMS);
            } else if (n < size) {
                a.norm.inject[n][r - a.rank] = sums[n];
            }
        }
    }
}

// A block takes some columns of the output. 16 lanes share one column's rows of `up`, one in each stream, and then each
// lane is left with the gate of one token and stream. Shared memory holds those rows, stream by stream, and then `low`.
template <int N>
FN void hyper_up(const Hyper& a, Team t) {
    constexpr int COLUMN_LANES = 16;
    constexpr int TWINS = COLUMN_LANES / (HYPER_STREAMS * N);  // Lanes that are left with the same gate.
    const Norm& norm = a.norm;
    int cols = norm.cols;
    int first_col = HYPER_UP_COLS * t.x;
    int row_bytes = BF16::SIZE * a.rank;
    int size = *norm.size;
    int own = min(team_rank() / COLUMN_LANES, cols - 1 - first_col);  // Spare threads repeat the last column.
    int stream = lane() / TWINS % HYPER_STREAMS;
    int token = lane() % COLUMN_LANES / TWINS / HYPER_STREAMS;
    int run_bytes = min(HYPER_UP_COLS, cols - first_col) * row_bytes;
    int col = first_col + own;
    fetch_runs(t.shared, run_bytes, a.up + first_col * row_bytes, cols * row_bytes, HYPER_STREAMS, run_bytes, false);
    bool stores = token < size && own == team_rank() / COLUMN_LANES && lane() % TWINS == 0;
    if (token >= size) token = 0;
    float* x = norm.x[token] + stream * cols + col;
    float* low = (float*)(t.shared + HYPER_STREAMS * run_bytes);
    // hyper_down has waited for these, and does not change them.
    float value = __ldcg(x);
    float addend = norm.addend ? __ldcg(norm.addend[token] + col) : 0;
    float weight = norm.weight[stream * cols + col];
    await_inputs();

    StreamSums from_down(a, token, stream);
    float scale = from_down.norm_scale();
    float gain = from_down.addend_gain();
    sum_low_rank<N>(a, t, size, low);
    wait_runs();

    float gates[N * HYPER_STREAMS] = {};
    UNROLL_BY(5) for (int i = lane() % COLUMN_LANES * 4; i < a.rank; i += 4 * COLUMN_LANES) {
        Vec4 in[N];
        UNROLL for (int n = 0; n < N; n++)
            in[n] = Vec4::at(low + n * a.rank + i);
        UNROLL for (int s = 0; s < HYPER_STREAMS; s++) {
            Vec4 w = load_bf16x4(t.shared + s * run_bytes + own * row_bytes + BF16::SIZE * i);
            UNROLL for (int n = 0; n < N; n++) {
                float& gate = gates[HYPER_STREAMS * n + s];
                FOR4(j) gate = fmaf(w.v[j], in[n].v[j], gate);
            }
        }
    }
    value += gain * addend;
    float normed = value * scale * weight;
    float mix = mix_term(normed, sum_each<COLUMN_LANES>(gates));
    UNROLL for (int step = TWINS; step < HYPER_STREAMS * TWINS; step *= 2)
        mix += __shfl_xor_sync(~0u, mix, step);
    if (stores && norm.addend) *x = value;
    if (stores && stream == 0) a.out[token][col] = mix;
}
