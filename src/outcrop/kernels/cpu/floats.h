// A tile of a matmul, and how it is multiplied if its weights are floats. dots.h does so for quantised weights.
#pragma once

// Up to CPU_TILE_ROWS rows of one matrix, and up to CPU_TILE_TOKENS tokens.
struct Tile {
    const u8* weights;
    const u8* next;  // As many bytes as the tile has are prefetched from here meanwhile.
    const u8* codebook;
    i64 row_bytes;
    int rows, cols, tokens;
    const u8* const* x;  // Per token: its packed inputs.
    float* const* y;     // Per token: where the result of the tile's first row goes.
    u8* scratch;         // It has room for a whole tile of weights.
};

// It takes R rows and T tokens at a time, with their sums in registers. Each sum has one order, whatever R and T are.
template <class F>
void float_tile(const Tile& t) {
    constexpr int MAX_TOKENS = WIDTH == 16 ? 4 : 2;  // AVX-512 has twice as many registers.
    constexpr int MIN_PREFETCH_LEAD = 4096;          // In weights.
    in_runs<MAX_TOKENS>(t.tokens, [&](auto tokens, int token) {
        in_runs<4>(t.rows, [&](auto rows, int row) {
            constexpr int R = decltype(rows)::value;
            constexpr int T = decltype(tokens)::value;
            const F* w = (const F*)t.weights + (i64)row * t.cols;
            auto x = [&](int j) { return (const F32*)t.x[token + j]; };
            Floats sum[T][R] = {};
            int vector_cols = t.cols / WIDTH * WIDTH;
            for (int c = 0; c < vector_cols; c += WIDTH) {
                UNROLL for (int r = 0; r < R; r++) {
                    prefetch_to_l2(w + (i64)r * t.cols + c + max(R * t.cols, MIN_PREFETCH_LEAD));
                    Floats weights = load_floats(w + (i64)r * t.cols + c);
                    UNROLL for (int j = 0; j < T; j++)
                        sum[j][r] = multiply_add(weights, load_floats(x(j) + c), sum[j][r]);
                }
            }
            if constexpr (R * T == WIDTH) {
                Floats all = totals(sum[0]);
                UNROLL for (int j = 0; j < T; j++)
                    std::memcpy(t.y[token + j] + row, (float*)&all + j * R, 4 * R);
            } else {
                UNROLL for (int r = 0; r < R; r++) {
                    UNROLL for (int j = 0; j < T; j++)
                        t.y[token + j][row + r] = total(sum[j][r]);
                }
            }
            for (int c = vector_cols; c < t.cols; c++) {
                for (int r = 0; r < R; r++) {
                    for (int j = 0; j < T; j++) t.y[token + j][row + r] += w[(i64)r * t.cols + c].get() * x(j)[c].raw;
                }
            }
        });
    });
}
