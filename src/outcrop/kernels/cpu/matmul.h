// A matmul is two launches for the pool: pack_inputs prepares x, and then matmul shares out tiles of weights.
#pragma once

// A packed row is InputGroups for quantised weights, and floats for the others. If x has a row per pair, the packed
// rows are in the order of the routes, and only this device's pairs are there.
template <class F>
FN u8* packed_row(const Matmul& a, int row) {
    return (u8*)a.packed +
           (i64)row * ceil_div(a.cols, GROUP) * (is_quantized<F> ? sizeof(InputGroup) : GROUP * sizeof(float));
}

// The groups of all rows are numbered through, and each team takes an equal run of them, a piece of one row at a time.
template <class F>
FN void pack_inputs(const Matmul& a, Team t) {
    int groups = ceil_div(a.cols, GROUP);
    i64 work = (i64)(a.has_input_per_pair() ? a.routes.pair_count() : *a.size) * groups;
    i64 end = work * (t.x + 1) / t.width;
    for (i64 item = work * t.x / t.width; item < end; item += groups - item % groups) {
        int row = item / groups;
        int first = item % groups;
        int n = min<i64>(GROUP * (end - item), a.cols - GROUP * first);
        const float* x = a.x[a.has_input_per_pair() ? a.routes.order[row] : row] + GROUP * first;
        float* __restrict values = is_quantized<F> ? (float*)t.shared : (float*)packed_row<F>(a, row) + GROUP * first;
        if (a.swiglu) {
            EACH(c, n) values[c] = silu(x[c]) * x[a.cols + c];
        } else if (a.silu_gain) {
            EACH(c, n) values[c] = silu(x[c] * a.silu_gain);
        } else if (!is_quantized<F>) {
            std::memcpy(values, x, 4 * n);
        }
        if (a.activates()) x = values;
        if constexpr (is_quantized<F>) {
            EACH(g, n / GROUP) quantize<F>(((InputGroup*)packed_row<F>(a, row))[first + g], x + GROUP * g);
        }
    }
}

// A tile's last row is needed as soon as its first, so prefetching must run further ahead than one tile. On Zen 4, 4
// KiB more is worth up to a quarter of the speed, and 8 KiB is worth no more than that.
constexpr int PREFETCH_LEAD = 4096;

// The tiles of all jobs are numbered through, and each team takes an equal run of them.
template <class F>
FN void matmul(const Matmul& a, Team t) {
    int jobs = a.routed() ? a.routes.job_count() : ceil_div(*a.size, CPU_TILE_TOKENS);
    int tiles = ceil_div(a.rows, CPU_TILE_ROWS);
    i64 row_bytes = bytes_of<F>(a.cols);
    i64 work = jobs * tiles;
    auto job_of = [&](int item) {
        int j = item / tiles;
        if (a.routed()) return a.routes.jobs[j];
        return Job{nullptr, nullptr, j * CPU_TILE_TOKENS, min(CPU_TILE_TOKENS, *a.size - j * CPU_TILE_TOKENS)};
    };
    auto weights_of = [&](int item) {
        return (const u8*)((i64)job_of(item).weights + a.weights) + item % tiles * CPU_TILE_ROWS * row_bytes;
    };
    int first_item = work * t.x / t.width;
    int end = work * (t.x + 1) / t.width;
    for (int item = first_item; item < end; item++) {
        int row = item % tiles * CPU_TILE_ROWS;
        bool runs_next = item + 1 < (t.last ? end : work);
        const u8* ahead = runs_next ? weights_of(item + 1) + PREFETCH_LEAD : weights_of(item);
        Job job = job_of(item);
        for (int first = job.first; first < job.first + job.count; first += CPU_TILE_TOKENS) {
            const u8* x[CPU_TILE_TOKENS];
            float* y[CPU_TILE_TOKENS];
            int tokens = min(CPU_TILE_TOKENS, job.first + job.count - first);
            EACH(i, tokens) {
                int pair = a.routed() ? a.routes.order[first + i] : first + i;
                x[i] = packed_row<F>(a, a.pairs_per_row > 1 ? pair / a.pairs_per_row : first + i);
                y[i] = a.y[pair] + row;
                prefetch_to_l2(y[i]);  // Each token's results are in another line, and the stores would wait for it.
            }
            int rows = min(CPU_TILE_ROWS, a.rows - row);
            Tile tile{weights_of(item), ahead, a.codebooks, row_bytes, rows, a.cols, tokens, x, y, t.shared};
            if constexpr (is_quantized<F>) {
                quant_tile<F>(tile);
            } else {
                float_tile<F>(tile);
            }
        }
    }
}
