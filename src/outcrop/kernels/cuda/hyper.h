// A whole hyper-connection for up to 4 tokens in two kernels, if it has 4 streams and BF16 weights.
//
// The first applies each stream's norm to its share of the low-rank sums, so nothing has to wait for the norm. All its
// blocks read x, so it is the second that adds the last block's output to x.
#pragma once

FN Vec4 widened(u64 raw) {
    u32 low = raw, high = raw >> 32;
    return {bf16_in(low, 0), bf16_in(low, 1), bf16_in(high, 0), bf16_in(high, 1)};
}

// Sums N values over WIDTH lanes at the price of about one each. Each WIDTH / N lanes get one sum, in order.
template <int WIDTH, int N>
FN float sum_each(const float (&v)[N]) {
    if constexpr (N == 1) {
        return warp_reduce<WIDTH>(v[0], Add{});
    } else {
        float half[N / 2];
        bool upper = lane() & WIDTH / 2;
        UNROLL for (int i = 0; i < N / 2; i++)
            half[i] = (upper ? v[N / 2 + i] : v[i]) + __shfl_xor_sync(~0u, upper ? v[i] : v[N / 2 + i], WIDTH / 2);
        return sum_each<WIDTH / 2>(half);
    }
}

// A block takes some rows of stream y, and a thread twice four columns of them.
template <int N>
FN void hyper_down(const Hyper& a, Team t) {
    __shared__ float found[16][N][16];  // per warp and token: the rows' sums, then the squares'
    const Norm& norm = a.norm;
    int cols = norm.cols, first = HYPER_DOWN_ROWS * t.x, rows = min(HYPER_DOWN_ROWS, a.down_rows - first),
        size = *norm.size;
    fetch_runs(t.shared, 2 * cols, a.down + 2 * cols * (4 * first + t.y), 8 * cols, rows, 2 * cols, false);
    Vec4 weights[2], x[N][2], delta[N][2] = {};
    auto col = [&](int half) { return 4 * team_rank() + half * cols / 2; };
    UNROLL for (int half = 0; half < 2; half++)
        weights[half] = Vec4::at(norm.weight + t.y * cols + col(half));
    await_inputs();
    float gains[N] = {}, sums[N][16] = {};
    UNROLL for (int n = 0; n < N; n++) {
        int token = n < size ? n : 0;
        UNROLL for (int half = 0; half < 2; half++) {
            x[n][half] = Vec4::at(norm.x[token] + t.y * cols + col(half));
            if (norm.addend.data) delta[n][half] = Vec4::at(norm.addend[token] + col(half));
        }
        if (norm.addend.data) gains[n] = norm.inject[token][t.y];
    }
    finish_runs();
    UNROLL for (int n = 0; n < N; n++) {
        gains[n] = 2 * sigmoid(gains[n] / 4);
        UNROLL for (int half = 0; half < 2; half++) {
            FOR4(i) x[n][half].v[i] += gains[n] * delta[n][half].v[i];
            sums[n][HYPER_DOWN_ROWS] += x[n][half].squares();
            FOR4(i) x[n][half].v[i] *= weights[half].v[i];
        }
    }
    UNROLL for (int r = 0; r < HYPER_DOWN_ROWS; r++) UNROLL
        for (int half = 0; half < 2; half++) {
            Vec4 w = widened(*(const u64*)(t.shared + 2 * (r * cols + col(half))));
            UNROLL for (int n = 0; n < N; n++)
                FOR4(i) sums[n][r] = fmaf(w.v[i], x[n][half].v[i], sums[n][r]);
        }
    UNROLL for (int n = 0; n < N; n++) {
        float sum = sum_each<32>(sums[n]);
        if (lane() % 2 == 0) found[warp()][n][lane() / 2] = sum;
        if (team_rank() == 0 && t.x == 0 && n < size) norm.out[n][t.y * cols + a.down_rows + 1] = gains[n];
    }
    sync_team();
    WARPS(n, size) {
        float sum = 0;
        UNROLL for (int pair = 0; pair < 8; pair++)
            if (int w = 2 * pair + lane() / 16; w < warps()) sum += found[w][n][lane() % 16];
        sum += __shfl_xor_sync(~0u, sum, 16);
        float scale = 1.0f / sqrtf(__shfl_sync(~0u, sum, HYPER_DOWN_ROWS) / cols + norm.eps),
              *out = norm.out[n] + t.y * cols;
        if (lane() < rows) out[first + lane()] = sum * scale;
        if (lane() == 0 && t.x == 0) out[a.down_rows] = scale;
    }
}

// 16 lanes take one column of the output in all four streams. In the end each has one token and stream of it.
template <int N>
FN void hyper_up(const Hyper& a, Team t) {
    constexpr int SAME = 4 / N;  // lanes that end with the same sum
    const Norm& norm = a.norm;
    int cols = norm.cols, first = HYPER_UP_COLS * t.x, bytes = 2 * a.rank, size = *norm.size;
    int own = min(team_rank() / 16, cols - 1 - first), stream = lane() / SAME % 4, token = lane() % 16 / SAME / 4;
    int run = min(HYPER_UP_COLS, cols - first) * bytes, col = first + own;
    fetch_runs(t.shared, run, a.up + first * bytes, cols * bytes, 4, run, false);
    bool mine = token < size && own == team_rank() / 16 && lane() % SAME == 0;
    token = token < size ? token : 0;
    float *x = norm.x[token] + stream * cols + col, *low = (float*)(t.shared + 4 * run);
    float value = __ldcg(x), delta = norm.addend.data ? __ldcg(norm.addend[token] + col) : 0;
    float weight = norm.weight[stream * cols + col];
    await_inputs();
    float scale = norm.out[token][stream * cols + a.down_rows], gain = norm.out[token][stream * cols + a.down_rows + 1];
    FEW(r, t.x ? a.rank : a.down_rows) {
        float sums[N] = {};
        UNROLL for (int n = 0; n < N; n++)
            FOR4(s) sums[n] += norm.out[n < size ? n : 0][s * cols + r];
        UNROLL for (int n = 0; n < N; n++) {
            if (r < a.rank)
                low[n * a.rank + r] = fast_silu(sums[n] / 4);
            else if (n < size)
                norm.inject[n][r - a.rank] = sums[n];
        }
    }
    finish_runs();
    float sums[4 * N] = {};
    UNROLL_BY(5) for (int i = lane() % 16 * 4; i < a.rank; i += 64) {
        Vec4 in[N];
        UNROLL for (int n = 0; n < N; n++)
            in[n] = Vec4::at(low + n * a.rank + i);
        FOR4(s) {
            Vec4 w = widened(*(const u64*)(t.shared + s * run + own * bytes + 2 * i));
            UNROLL for (int n = 0; n < N; n++)
                FOR4(j) sums[4 * n + s] = fmaf(w.v[j], in[n].v[j], sums[4 * n + s]);
        }
    }
    value += gain * delta;
    float term = __fdividef(value * scale * weight / 4, 1 + fast_exp(-sum_each<16>(sums)));
    UNROLL for (int step = SAME; step < 4 * SAME; step *= 2)
        term += __shfl_xor_sync(~0u, term, step);
    if (mine && norm.addend.data) *x = value;
    if (mine && stream == 0) a.out[token][col] = term;
}
