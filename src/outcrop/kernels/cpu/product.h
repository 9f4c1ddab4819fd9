// Matrix products as two steps for the pool: pack the inputs, then share out tiles of weights.
#pragma once

template <bool QUANTIZED> FN i64 packed_bytes(int cols) {
    return ceil_div(cols, 128) * (QUANTIZED ? sizeof(Unit) : 512);
}

// For experts the inputs are packed in the order of the routes, so that each job's are adjacent.
template <bool QUANTIZED> FN void pack(const Product& a, Team t) {
    int count = a.routes.jobs ? a.routes.sizes[1] : *a.size;
    for (int i = (i64)count * t.x / t.width; i < (i64)count * (t.x + 1) / t.width; i++) {
        const float* x = a.x[a.routes.jobs ? a.routes.order[i] / a.pairs_per_row : i];
        u8* packed = (u8*)a.packed + i * packed_bytes<QUANTIZED>(a.cols);
        float* __restrict values = QUANTIZED ? (float*)t.shared : (float*)packed;
        if (a.swiglu)
            EACH(c, a.cols) values[c] = silu(x[c]) * x[a.cols + c];
        else if (a.silu)
            EACH(c, a.cols) values[c] = silu(x[c] * a.silu);
        else std::memcpy(values, x, 4 * a.cols);
        std::memset(values + a.cols, 0, 4 * (-a.cols & 127));
        if (QUANTIZED)
            EACH(u, ceil_div(a.cols, 128)) quantize(((Unit*)packed)[u], values + 128 * u);
    }
}

constexpr int TILE_ROWS = 16, TILE_TOKENS = 128;  // that many packed inputs stay in a core's L2 cache

template <class F> FN void product(const Product& a, Team t) {
    constexpr bool QUANTIZED = F::BLOCK > 1;
    int jobs = a.routes.jobs ? a.routes.sizes[0] : ceil_div(*a.size, TILE_TOKENS), tiles = ceil_div(a.rows, TILE_ROWS);
    i64 row_bytes = bytes_of<F>(a.cols), x_bytes = packed_bytes<QUANTIZED>(a.cols), work = (i64)jobs * tiles;
    for (i64 item = work * t.x / t.width; item < work * (t.x + 1) / t.width; item++) {
        int j = item / tiles, row = item % tiles * TILE_ROWS;
        Job job = a.routes.jobs ? a.routes.jobs[j]
                                : Job{nullptr, nullptr, j * TILE_TOKENS, least(TILE_TOKENS, *a.size - j * TILE_TOKENS)};
        for (int first = job.first; first < job.first + job.count; first += TILE_TOKENS) {
            float* y[TILE_TOKENS];
            int tokens = least(TILE_TOKENS, job.first + job.count - first);
            EACH(i, tokens) y[i] = a.y[a.routes.jobs ? a.routes.order[first + i] : first + i] + row;
            Tile tile{(const u8*)((i64)job.weights + a.weights) + row * row_bytes,
                      (const u8*)a.packed + first * x_bytes,
                      a.book,
                      row_bytes,
                      x_bytes,
                      least(TILE_ROWS, a.rows - row),
                      a.cols,
                      tokens,
                      y,
                      a.panels ? t.shared : nullptr};
            if constexpr (QUANTIZED) quant_tile<F>(tile);
            else float_tile<F>(tile);
        }
    }
}
