// Matmuls for many tokens, on tensor cores. They are bound by arithmetic.
//
// pack_inputs first turns x into halves, once for all the blocks of gemm. Each warp of gemm takes a tile of its own
// through all the tokens of the block's job, a step at a time. If blocks along z share the columns, sum_splits follows.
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

FN int packed_row_chunks(const Matmul& a) { return ceil_div(a.cols, STEP_COLS) * STEP_CHUNKS; }

// A block takes one row of x. If x has a row per pair, only this device's pairs are packed.
FN void pack_inputs(const Matmul& a, Team t) {
    __shared__ float warp_peaks[32];
    int chunks = packed_row_chunks(a);
    if (t.x >= (a.has_input_per_pair() ? a.routes.pair_count() : *a.size)) return;
    int row = a.has_input_per_pair() ? a.routes.order[t.x] : t.x;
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

constexpr int SLAB = 64;  // Tokens in one wgmma, and in one round of storing results.

// A lane's sums: for each slab and each 8 tokens of it, the four results of an mma.
template <int TOKENS>
using GemmSums = float[TOKENS / SLAB][8][4];

// One step of a job's inputs in shared memory. Each half of the step has a row of 128 bytes per token, whose chunks
// trade places by the token's low bits. Only such a layout can be both written and read without bank conflicts, and it
// is the one that wgmma expects.
template <int TOKENS>
struct alignas(1024) Panel {
    uint4 chunks[2][TOKENS][8];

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

    FN void multiply(GemmSums<TOKENS>& sum, u32 (&w)[2][16], int tokens) {
        if (TOKENS > SLAB && tokens > SLAB) {
            multiply_slabs<TOKENS / SLAB>(sum, w);
        } else {
            multiply_slabs<1>(sum, w);
        }
    }
#else
    // Two runs of 8 tokens stand under one test, so that their chains of mma overlap.
    FN void multiply(GemmSums<TOKENS>& sum, u32 (&w)[2][16], int tokens) {
        UNROLL for (int first = 0; first < TOKENS / 8; first += 2) {
            if (8 * first >= tokens) continue;
            UNROLL for (int j = 0; j < 4; j++) {
                UNROLL for (int run = first; run < first + 2; run++) {
                    uint4 inputs = ldmatrix(at(lane() % 8, 4 * j + lane() / 8) + 8 * 8 * run);
                    multiply_chunk(sum[run / 8][run % 8], w, j, inputs);
                }
            }
        }
    }
#endif
};

// A slab's results pass through shared memory, so that they are written in whole lines.
struct SlabResults {
    const float* sums;  // [token, row of the block]
    const int* outputs;
    const float* scales;
    int tokens;

    static FN int pitch() { return TILE_ROWS * warps() + 4; }  // The padding spreads tokens over the banks.
    FN Vec4 at(int token, int row) const { return Vec4::at(sums + token * pitch() + row); }

    // A thread takes one tile of one token at a time.
    FN void store_mix(const Matmul& a, Team t) const {
        static_assert(MIX_ROWS == 4);
        int tile = team_rank() % warps();
        int col = MIX_ROWS * (t.x * warps() + tile);
        if (HYPER_STREAMS * col >= a.rows) return;
        UNROLL_BY(2) for (int token = team_rank() / warps(); token < tokens; token += 32) {
            float scale = scales[token];
            Vec4 mix{};
            UNROLL for (int stream = 0; stream < HYPER_STREAMS; stream++) {
                Vec4 gate = at(token, TILE_ROWS * tile + MIX_ROWS * stream);
                Vec4 normed = Vec4::at(a.mix[outputs[token]] + stream * stream_rows(a) + col);
                FOR4(i) mix.v[i] += mix_term(normed.v[i], gate.v[i] * scale);
            }
            mix.put(a.y[outputs[token]] + col);
        }
    }

    // A thread takes four rows of one token at a time, so the block takes 8 tokens.
    FN void store(const Matmul& a, Team t) const {
        int block_rows = TILE_ROWS * warps();
        int own = 4 * team_rank() % block_rows;
        int row = t.x * block_rows + own;
        bool as_vector = row + 4 <= a.rows && ((u64)a.y.data | 4 * a.y.stride) % 16 == 0;
        UNROLL_BY(2) for (int token = 4 * team_rank() / block_rows; token < tokens; token += 8) {
            Vec4 sum = at(token, own);
            FOR4(i) sum.v[i] *= scales[token];
            if (as_vector) {
                sum.put(a.y[outputs[token]] + row);
            } else {
                FOR4(i) {
                    if (row + i < a.rows) a.y[outputs[token]][row + i] = sum.v[i];
                }
            }
        }
    }
};

// Pulls are at the front of the list of jobs, and hits at the back. Blocks take from the two ends in turn, so that PCIe
// and the tensor cores are busy at the same time.
FN int interleaved_job(const Matmul& a, int y) {
    int jobs = a.routed() ? a.routes.job_count() : 0;
    if (y >= jobs) return y;
    return y % 2 ? jobs - 1 - y / 2 : y / 2;
}

// A job has up to TOKENS tokens. Shared memory holds two panels, the codebook, and a stage of weights for each warp.
// While one step is multiplied, the next one's inputs and weights are on their way.
template <class F, int TOKENS>
FN void gemm(const Matmul& a, Team t) {
    constexpr int STAGE_COLS = F::BLOCK > STEP_COLS ? F::BLOCK : STEP_COLS;
    __shared__ int outputs[TOKENS];  // Each token's row of y.
    __shared__ u32 sources[TOKENS];  // The first chunk of its packed row.
    __shared__ float scales[TOKENS];
    Job job = job_of(a, interleaved_job(a, t.y), TOKENS);
    if (job.count <= 0) return;
    int block_rows = TILE_ROWS * warps();
    int first_row = block_rows * t.x;
    pull_rows(job, first_row * bytes_of<F>(a.cols), min(block_rows, a.rows - first_row) * bytes_of<F>(a.cols));

    int row_chunks = packed_row_chunks(a);
    int first_col = blockIdx.z * a.gemm.block_cols;
    int end_col = min(first_col + a.gemm.block_cols, a.cols);
    Panel<TOKENS>* panels = (Panel<TOKENS>*)(t.shared + -shared_offset(t.shared) % 1024);
    u8* codebook = (u8*)(panels + 2);
    u8* stage = codebook + F::CODEBOOK_BYTES + TILE_ROWS * warp() * a.gemm.pitch;
    Tile<F> tile(a, job, t.x * warps() + warp());
    fetch_codebook<F>(a, codebook);
    tile.template fetch<STAGE_COLS>(stage, first_col, end_col - first_col);
    FEW(i, job.count) {
        int out = output_row(a, job, i);
        outputs[i] = out * gridDim.z + blockIdx.z;  // If the columns are split, y has a row for each split.
        sources[i] = out / a.pairs_per_row * row_chunks;
    }
    sync_team();

    // Whatever a panel holds past the job's last token is multiplied too, but those results are never stored.
    auto fetch_inputs = [&](int col) {
        int chunk = team_rank() % STEP_CHUNKS;
        const uint4* from = (const uint4*)a.packed + col / 8 + chunk;
        if (col < end_col) {
            UNROLL_BY(2) for (u32 token = team_rank() / STEP_CHUNKS; token < job.count; token += 2 * warps()) {
                copy_async(panels[col / STEP_COLS % 2].at(token, chunk), from + sources[token]);
            }
        }
        commit_copies();
    };
    fetch_inputs(first_col);
    FEW(i, job.count) scales[i] = a.input_scales[sources[i] / row_chunks];
    if (a.mix) {
        FEW(i, HYPER_STREAMS * job.count) {
            prefetch(a.mix[job.first + i / HYPER_STREAMS] + row_of(a, t.x * warps(), i % HYPER_STREAMS * MIX_ROWS));
        }
    }
    wait_copies();
    sync_team();

    GemmSums<TOKENS> sum = {};
    for (u32 col = first_col; col < end_col; col += STEP_COLS) {
        u32 stage_col = col / STAGE_COLS * STAGE_COLS;
        u32 next_col = col + STEP_COLS;
        u32 w[2][16];
        tile.unpack(w, stage, stage_col, (col - stage_col) / STEP_COLS, end_col - stage_col, codebook);
        wait_copies();  // This step's inputs have come.
        fence_async_proxy();
        sync_team();  // Every warp is done with the other panel, and with its stage if this step is the last in it.
        if (next_col < end_col && next_col == stage_col + STAGE_COLS) {
            tile.template fetch<STAGE_COLS>(stage, next_col, end_col - col - STEP_COLS);
        }
        commit_copies();
        fetch_inputs(next_col);
        panels[col / STEP_COLS % 2].multiply(sum, w, job.count);
        wait_older_copies();  // The next step's weights have come.
        sync_warp();
    }
    sync_team();

    float* sums = (float*)panels;
    int pitch = SlabResults::pitch();
    int own = lane() % 4 * 2 * pitch + TILE_ROWS * warp() + lane() / 4;
    UNROLL for (int slab = 0; slab < TOKENS / SLAB; slab++) {
        int first = SLAB * slab;
        if (first >= job.count) break;
        if (slab > 0) sync_team();
        UNROLL for (int i = 0; i < 32; i++)
            sums[own + (i / 4 * 8 + i % 2) * pitch + i / 2 % 2 * 8] = sum[slab][i / 4][i % 4];
        sync_team();
        SlabResults results{sums, outputs + first, scales + first, min(job.count - first, SLAB)};
        if (a.mix) {
            results.store_mix(a, t);
        } else {
            results.store(a, t);
        }
    }
}

// Here x holds gemm's partial results: a.gemm.splits rows for each row of y.
FN void sum_splits(const Matmul& a, Team t) {
    if (t.y >= *a.size) return;
    FEW(row, a.rows) a.y[t.y][row] = sum_partials(a.x[t.y * a.gemm.splits] + row, a.gemm.splits, a.x.stride);
}
