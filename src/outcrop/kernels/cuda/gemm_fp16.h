// gemm in fp16: weights are decoded to halves, and inputs are rounded to halves.
#pragma once

// Chunk c of a packed row. Within a step, word 4i + t is pair i of group t, so that each chunk is a row of one of an
// mma's matrices. Zeros fill the last step.
FN InputChunk load_for_packing(const Matmul& a, const float* row, int c) {
    InputChunk in;
    UNROLL for (int group = 0; group < 4; group++) {
        int col = c / STEP_CHUNKS * STEP_COLS + GROUP * group + c % STEP_CHUNKS * 2;
        ((float2*)in.x)[group] = col < a.cols ? *(const float2*)(row + col) : float2{0, 0};
        ((float2*)in.up)[group] = col < a.cols && a.swiglu ? *(const float2*)(row + a.cols + col) : float2{1, 1};
    }
    in.activate(a);
    return in;
}

FN void pack_fp16_inputs(const Matmul& a, Team t) {
    __shared__ float warp_peaks[32];
    int chunks = ceil_div(a.cols, STEP_COLS) * STEP_CHUNKS;
    int row = row_to_pack(a, t);
    if (row < 0) return;
    uint4* out = (uint4*)a.packed + (i64)row * chunks;

    // Nearly every row needs no scale, so the first pass stores it as it is and only notes its peak.
    float peak = 0;
    FEW(c, chunks) {
        InputChunk in = load_for_packing(a, a.x[row], c);
        out[c] = in.as_halves();
        peak = in.peak(peak);
    }
    peak = warp_peak(peak);
    if (lane() == 0) warp_peaks[warp()] = peak;
    sync_team();
    float scale = row_scale(warp_peak(lane() < warps() ? warp_peaks[lane()] : 0));
    if (team_rank() == 0) a.input_scales[row] = scale;
    if (scale == 1) return;
    FEW(c, chunks) {
        InputChunk in = load_for_packing(a, a.x[row], c);
        in.divide(scale);
        out[c] = in.as_halves();
    }
}

// One step of a job's inputs in shared memory. Each half of the step has a row of 128 bytes per token, whose chunks
// trade places by the token's low bits. Only such a layout can be both written and read without bank conflicts, and it
// is the one that wgmma expects.
template <int TOKENS>
struct alignas(1024) HalfPanel {
    static constexpr int CHUNKS = STEP_CHUNKS;
    static constexpr bool STAGGERS = false;
    uint4 chunks[2][TOKENS][8];

    template <class F>
    struct Weights {
        u32 halves[2][16];

        FN Weights(const Tile<F>& tile, u8* stage, int col, int step, int cols_left, const u8* codebook) {
            tile.unpack(halves, stage, col, step, cols_left, codebook);
        }
    };

    static FN float scale_of_row(const Matmul& a, int row) { return a.input_scales[row]; }

    FN uint4* at(u32 token, u32 chunk) { return chunks[chunk / 8][token] + (chunk ^ token) % 8; }

#ifdef WARP_GROUPS
    template <int SLABS>
    FN void multiply_slabs(GemmSums<TOKENS>& sum, u32 (&w)[2][16]) {
        UNROLL for (int i = 0; i < 32; i++)
            pin(w[i / 16][i % 16]);
        wgmma_fence();
        UNROLL for (int i = 0; i < 16; i += 2) {
            UNROLL for (int slab = 0; slab < SLABS; slab++) {
                u32 first_chunk = shared_offset(this) / 16 + 8 * (i / 8 * TOKENS + SLAB * slab) + i % 8;
                wgmma(sum[slab], w[0][i], w[1][i], w[0][i + 1], w[1][i + 1], first_chunk);
            }
        }
        wgmma_wait();
        UNROLL for (int i = 0; i < 32 * SLABS; i++)
            pin(sum[i / 32][i / 4 % 8][i % 4]);
    }

    template <class F>
    FN void multiply(GemmSums<TOKENS>& sum, Weights<F>& w, int tokens) {
        if (TOKENS > SLAB && tokens > SLAB) {
            multiply_slabs<TOKENS / SLAB>(sum, w.halves);
        } else {
            multiply_slabs<1>(sum, w.halves);
        }
    }
#else
    // Two runs of 8 tokens stand under one test, so that their chains of mma overlap.
    template <class F>
    FN void multiply(GemmSums<TOKENS>& sum, Weights<F>& w, int tokens) {
        UNROLL for (int first = 0; first < TOKENS / 8; first += 2) {
            if (8 * first >= tokens) continue;
            UNROLL for (int j = 0; j < 4; j++) {
                UNROLL for (int run = first; run < first + 2; run++) {
                    uint4 inputs = ldmatrix(at(lane() % 8, 4 * j + lane() / 8) + 8 * 8 * run);
                    multiply_chunk(sum[run / 8][run % 8], w.halves, j, inputs);
                }
            }
        }
    }
#endif
};

template <class F, int TOKENS>
FN void gemm_fp16(const Matmul& a, Team t) {
    gemm<F, TOKENS, HalfPanel<TOKENS>>(a, t);
}
