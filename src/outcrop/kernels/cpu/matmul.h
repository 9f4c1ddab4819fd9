// Matrix products as two steps for the pool: pack the inputs, then share out tiles of weights.
#pragma once

template <class F>
FN u8* packed_row(const Matmul& a, int row) {
    return (u8*)a.packed + (i64)row * ceil_div(a.cols, 32) * (F::BLOCK > 1 ? sizeof(Input) : 128);
}

// Experts' inputs are packed once per token if they share them, and otherwise in the order of the routes.
FN bool packed_by_route(const Matmul& a) { return a.routes.jobs && a.pairs_per_row == 1; }

template <class F>
FN void pack_inputs(const Matmul& a, Team t) {
    int groups = ceil_div(a.cols, 32);
    i64 work = (i64)(packed_by_route(a) ? a.routes.sizes[1] : *a.size) * groups, end = work * (t.x + 1) / t.width;
    for (i64 item = work * t.x / t.width; item < end; item += groups - item % groups) {
        int i = item / groups, first = item % groups, n = min<i64>(32 * (end - item), a.cols - 32 * first);
        const float* x = a.x[packed_by_route(a) ? a.routes.order[i] : i] + 32 * first;
        float* __restrict values = F::BLOCK > 1 ? (float*)t.shared : (float*)packed_row<F>(a, i) + 32 * first;
        if (a.swiglu)
            EACH(c, n) values[c] = silu(x[c]) * x[a.cols + c];
        else if (a.silu_gain)
            EACH(c, n) values[c] = silu(x[c] * a.silu_gain);
        else if (F::BLOCK == 1)
            std::memcpy(values, x, 4 * n);
        if (a.swiglu || a.silu_gain) x = values;
        if constexpr (F::BLOCK > 1)
            EACH(g, n / 32) quantize<F>(((Input*)packed_row<F>(a, i))[first + g], x + 32 * g);
    }
}

// A tile's last row is needed as soon as its first, so fetching must run further ahead than one tile. On Zen 4, 4 KiB
// more is worth up to a quarter, and 8 KiB no more.
constexpr int LEAD = 4096;

template <class F>
FN void matmul(const Matmul& a, Team t) {
    int jobs = a.routes.jobs ? a.routes.sizes[0] : ceil_div(*a.size, TILE_TOKENS), tiles = ceil_div(a.rows, TILE_ROWS);
    i64 row_bytes = bytes_of<F>(a.cols), work = jobs * tiles;
    auto job_of = [&](int item) {
        int j = item / tiles;
        return a.routes.jobs ? a.routes.jobs[j]
                             : Job{nullptr, nullptr, j * TILE_TOKENS, min(TILE_TOKENS, *a.size - j * TILE_TOKENS)};
    };
    auto weights_of = [&](int item) {
        return (const u8*)((i64)job_of(item).weights + a.weights) + item % tiles * TILE_ROWS * row_bytes;
    };
    for (int item = work * t.x / t.width, end = work * (t.x + 1) / t.width; item < end; item++) {
        int row = item % tiles * TILE_ROWS;
        const u8* ahead = item + 1 < (t.last ? end : work) ? weights_of(item + 1) + LEAD : weights_of(item);
        Job job = job_of(item);
        for (int first = job.first; first < job.first + job.count; first += TILE_TOKENS) {
            const u8* x[TILE_TOKENS];
            float* y[TILE_TOKENS];
            int tokens = min(TILE_TOKENS, job.first + job.count - first);
            EACH(i, tokens) {
                int pair = a.routes.jobs ? a.routes.order[first + i] : first + i;
                x[i] = packed_row<F>(a, a.pairs_per_row > 1 ? pair / a.pairs_per_row : first + i);
                y[i] = a.y[pair] + row;
            }
            int rows = min(TILE_ROWS, a.rows - row);
            Tile tile{weights_of(item), ahead, a.codebooks, row_bytes, rows, a.cols, tokens, x, y, t.shared};
            if constexpr (F::BLOCK > 1)
                quant_tile<F>(tile);
            else
                float_tile<F>(tile);
        }
    }
}
