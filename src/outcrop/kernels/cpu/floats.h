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

// Both kernels below keep a vector of sums for each output, and add its lanes at the end. So each output is summed in
// one order, whichever of them runs. This adds the columns that fill no vector.
template <class F>
FN void add_last_columns(const Tile& t) {
    for (int c = t.cols / WIDTH * WIDTH; c < t.cols; c++) {
        for (int r = 0; r < t.rows; r++) {
            float weight = ((const F*)t.weights)[(i64)r * t.cols + c].get();
            for (int j = 0; j < t.tokens; j++) t.y[j][r] += weight * ((const float*)t.x[j])[c];
        }
    }
}

// It takes R rows and T tokens at a time, with their sums in registers, and reads the weights where they lie.
template <class F>
void few_float_tokens(const Tile& t) {
    constexpr int MAX_TOKENS = WIDTH == 16 ? 4 : 2;  // AVX-512 has twice as many registers.
    constexpr int MIN_PREFETCH_LEAD = 4096;          // In weights.
    in_runs<MAX_TOKENS>(t.tokens, [&](auto tokens, int token) {
        in_runs<4>(t.rows, [&](auto rows, int row) {
            constexpr int R = decltype(rows)::value;
            constexpr int T = decltype(tokens)::value;
            const F* w = (const F*)t.weights + (i64)row * t.cols;
            auto x = [&](int j) { return (const F32*)t.x[token + j]; };
            Floats sum[T][R] = {};
            for (int c = 0; c + WIDTH <= t.cols; c += WIDTH) {
                UNROLL for (int r = 0; r < R; r++) {
                    prefetch_to_l2(w + (i64)r * t.cols + c + max(R * t.cols, MIN_PREFETCH_LEAD));
                    Floats weights = load_floats(w + (i64)r * t.cols + c);
                    UNROLL for (int j = 0; j < T; j++)
                        sum[j][r] = multiply_add(weights, load_floats(x(j) + c), sum[j][r]);
                }
            }
            UNROLL for (int r = 0; r < R; r++) {
                UNROLL for (int j = 0; j < T; j++)
                    t.y[token + j][row + r] = total(sum[j][r]);
            }
        });
    });
}

// For a whole tile. A panel of its columns is widened once, and stays in the first cache while all tokens meet it.
template <class F>
void many_float_tokens(const Tile& t) {
    constexpr int R = 4;
    constexpr int MAX_TOKENS = WIDTH == 16 ? 6 : 3;  // Their sums and inputs fill the registers.
    constexpr int PANEL_VECTORS = 320 / WIDTH;
    alignas(64) Floats panel[CPU_TILE_ROWS / R][PANEL_VECTORS][R];
    alignas(64) Floats sums[CPU_TILE_TOKENS][CPU_TILE_ROWS];
    for (int first = 0; first + WIDTH <= t.cols; first += PANEL_VECTORS * WIDTH) {
        int vectors = min(PANEL_VECTORS, (t.cols - first) / WIDTH);
        for (int r = 0; r < CPU_TILE_ROWS; r++) {
            const F* w = (const F*)t.weights + (i64)r * t.cols + first;
            for (int v = 0; v < vectors; v++) {
                prefetch_to_l2(w + WIDTH * (PANEL_VECTORS + v));
                panel[r / R][v][r % R] = load_floats(w + WIDTH * v);
            }
        }
        in_runs<MAX_TOKENS>(t.tokens, [&](auto tokens, int token) {
            constexpr int T = decltype(tokens)::value;
            NO_UNROLL for (int row = 0; row < CPU_TILE_ROWS; row += R) {
                Floats sum[T][R];
                UNROLL for (int i = 0; i < T * R; i++)
                    sum[i / R][i % R] = first ? sums[token + i / R][row + i % R] : Floats{};
                // A panel's piece of a token is too short for the CPU to foresee, so each pass prefetches a later one.
                const float* later = (const float*)t.x[min(token + T + row / R, t.tokens - 1)] + first;
                NO_UNROLL for (int v = 0; v < vectors; v++) {
                    Floats x[T];
                    if (WIDTH == 8) __builtin_prefetch(later + WIDTH * v);
                    UNROLL for (int j = 0; j < T; j++)
                        x[j] = load_floats((const F32*)t.x[token + j] + first + WIDTH * v);
                    UNROLL for (int r = 0; r < R; r++) {
                        Floats weights = panel[row / R][v][r];
                        asm("" : "+v"(weights));  // Otherwise each multiplication would load them again.
                        UNROLL for (int j = 0; j < T; j++)
                            sum[j][r] = multiply_add(weights, x[j], sum[j][r]);
                    }
                }
                UNROLL for (int i = 0; i < T * R; i++)
                    sums[token + i / R][row + i % R] = sum[i / R][i % R];
            }
        });
    }
    for (int j = 0; j < t.tokens; j++) {
        for (int row = 0; row < CPU_TILE_ROWS; row += WIDTH) *(Floats*)(t.y[j] + row) = totals(sums[j] + row);
    }
}

template <class F>
void float_tile(const Tile& t) {
    constexpr int MIN_PANEL_TOKENS = 8;
    if (t.tokens >= MIN_PANEL_TOKENS && t.rows == CPU_TILE_ROWS && t.cols >= WIDTH) {
        many_float_tokens<F>(t);
    } else {
        few_float_tokens<F>(t);
    }
    add_last_columns<F>(t);
}
