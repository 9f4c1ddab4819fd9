// Products for many tokens, which are bound by arithmetic.
#pragma once

// For product_wide: the activated inputs as halves, each row padded with zeros to whole steps.
FN void pack(const Product& a, Team t) {
    int chunks = ceil_div(a.cols, 128) * 16;
    if (t.x >= (a.routes.jobs && a.pairs_per_row == 1 ? a.routes.sizes[1] : *a.size)) return;
    int r = a.routes.jobs && a.pairs_per_row == 1 ? a.routes.order[t.x] : t.x;
    FEW(c, chunks) {
        Inputs in;
        in.load<true>(a, a.x[r], 8 * c);
        ((uint4*)a.packed)[(i64)r * chunks + c] = in.activated<true>(a);
    }
}

// Up to TOKENS tokens. Each warp takes its own TILES tiles, and fetches their next bytes while it multiplies. With two,
// the inputs are read from shared memory half as often, which is the limit on the fastest cards.
template <class F, int TOKENS, int TILES> FN void product_wide(const Product& a, Team t) {
    constexpr int SPAN = F::BLOCK > 128 ? F::BLOCK : 128;
    __shared__ int outputs[TOKENS], sources[TOKENS];
    Job job = job_of(a, t.y, TOKENS);
    if (job.count <= 0) return;
    int first = TILES * (t.x * warps() + warp()), steps = ceil_div(a.cols, 128), tokens = ceil_div(job.count, 8) * 8;
    bool idle = 16 * first >= a.rows;
    uint4(*x)[TOKENS][16] = (uint4(*)[TOKENS][16])(t.shared + F::BOOK_BYTES);
    auto stage = [&](int m) { return (u8*)(x + 2) + 16 * (TILES * warp() + m) * a.pitch; };
    Tile<F> tiles[2] = {{a, job, first}, {a, job, first + TILES - 1}};
    FEW(i, tokens) outputs[i] = output_row(a, job, least(i, job.count - 1)), sources[i] = outputs[i] / a.pairs_per_row;
    sync();
    auto fetch_inputs = [&](int step) {
        EACH(i, 16 * tokens)
            copy_async(x[step & 1][i / 16] + swizzled(i % 16, i / 16),
                       (uint4*)a.packed + ((i64)sources[i / 16] * steps + step) * 16 + i % 16);
    };
    auto fetch_weights = [&](int col) {
        if (!idle)
            UNROLL for (int m = 0; m < TILES; m++) tiles[m].template fetch<SPAN, false>(stage(m), col, a.cols - col);
    };
    fetch_book<F>(a, t.shared), fetch_weights(0), fetch_inputs(0);
    if (a.mix.data)
        FEW(i, 4 * job.count) prefetch(a.mix[job.first + i / 4] + row_of(a, TILES * t.x * warps(), i % 4 * 4));
    float sum[TILES][TOKENS / 8][4] = {};
    for (int step = 0; step < steps; step++) {
        finish_copies();
        sync();
        if (step + 1 < steps) fetch_inputs(step + 1);
        if (idle) continue;
        int col = 128 * step / SPAN * SPAN;
        u32 w[TILES][2][16];
        UNROLL for (int m = 0; m < TILES; m++) tiles[m].unpack(w[m], stage(m), col, step - col / 128, a.cols - col, t.shared);
        sync_warp();
        if (step + 1 < steps && 128 * (step + 1) % SPAN == 0) fetch_weights(col + SPAN);
        // Two token tiles under one test, so that their chains of mma overlap.
        UNROLL for (int n = 0; n < TOKENS / 8; n += 2)
            if (8 * n < tokens)
                UNROLL for (int j = 0; j < 4; j++)
                    UNROLL for (int i = n; i < n + 2; i++) {
                        uint4 b = x[step & 1][8 * i + lane() / 4][swizzled(lane() % 4 * 4 + j, lane() / 4)];
                        UNROLL for (int m = 0; m < TILES; m++) multiply(sum[m][i], w[m], j, b);
                    }
    }
    UNROLL for (int m = 0; m < TILES; m++) {
        int top = row_of(a, first + m, lane() / 4), bottom = row_of(a, first + m, lane() / 4 + 8);
        if (16 * (first + m) >= a.rows) break;
        if (a.mix.data) {
            UNROLL for (int n = 0; n < TOKENS / 4; n++) {  // apart from the stores, so that the loads overlap
                const float* mixed = a.mix[job.first + least(n / 2 * 8 + lane() % 4 * 2 + n % 2, job.count - 1)];
                float* both = sum[m][n / 2] + n % 2;
                both[0] = (mixed[top] * sigmoid(both[0]) + mixed[bottom] * sigmoid(both[2])) / 4;
                both[0] += __shfl_xor_sync(~0u, both[0], 16);
            }
            bottom = a.rows, top = lane() < 16 ? top : a.rows;
        }
        UNROLL for (int n = 0; n < TOKENS / 4; n++)
            if (int token = n / 2 * 8 + lane() % 4 * 2 + n % 2; token < job.count) {
                float* y = a.y[outputs[token]];
                if (top < a.rows) y[top] = sum[m][n / 2][n % 2];
                if (bottom < a.rows) y[bottom] = sum[m][n / 2][2 + n % 2];
            }
    }
}
