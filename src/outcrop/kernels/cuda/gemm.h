// Matmuls for many tokens, on tensor cores. They are bound by arithmetic.
//
// One kernel first packs x, once for all the blocks of gemm. Each warp of gemm takes a tile of its own through all the
// tokens of the block's job, a step at a time. If blocks along z share the columns, sum_splits follows.
//
// gemm_fp16.h and gemm_int8.h each have a way to pack, and a Panel, which is one step of a job's packed inputs in
// shared memory:
//
//   CHUNKS                  the chunks of 16 bytes that one step of one token takes
//   STAGGERS                whether half of the warps should decode while the others multiply
//   at(token, chunk)        where one of those lies
//   Weights<F>              a warp's decoded weights for one step
//   multiply(sum, w, n)     adds their products with the first n tokens
//   scale_of_row(a, row)    what the sums of that row of x must be multiplied by
#pragma once

// The row of x that this block packs, or -1. If x has a row per pair, only this device's pairs are packed.
FN int row_to_pack(const Matmul& a, Team t) {
    if (a.has_input_per_pair()) return t.x < a.routes.pair_count() ? a.routes.order[t.x] : -1;
    return t.x < *a.size ? t.x : -1;
}

constexpr int SLAB = 64;  // Tokens in one wgmma, and in one round of storing results.

// A lane's sums: for each slab and each 8 tokens of it, the four results of an mma.
template <int TOKENS>
using GemmSums = float[TOKENS / SLAB][8][4];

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
template <class F, int TOKENS, class Panel>
FN void gemm(const Matmul& a, const Team& t) {
    constexpr int STAGE_COLS = F::BLOCK > STEP_COLS ? F::BLOCK : STEP_COLS;
    __shared__ int outputs[TOKENS];  // Each token's row of y.
    __shared__ u32 sources[TOKENS];  // The first chunk of its packed row.
    __shared__ float scales[TOKENS];
    Job job = job_of(a, interleaved_job(a, t.y), TOKENS);
    if (job.count <= 0) return;
    int block_rows = TILE_ROWS * warps();
    int first_row = block_rows * t.x;
    pull_rows(job, first_row * bytes_of<F>(a.cols), min(block_rows, a.rows - first_row) * bytes_of<F>(a.cols));

    int row_chunks = ceil_div(a.cols, STEP_COLS) * Panel::CHUNKS;
    int first_col = blockIdx.z * a.gemm.block_cols;
    int end_col = min(first_col + a.gemm.block_cols, a.cols);
    Panel* panels = (Panel*)(t.shared + -shared_offset(t.shared) % 1024);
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
    auto fetch_inputs = [&](u32 col) {
        int chunk = team_rank() % STEP_CHUNKS;
        const uint4* from = (const uint4*)a.packed + col / STEP_COLS * Panel::CHUNKS + chunk;
        if (col < end_col && chunk < Panel::CHUNKS) {
            UNROLL_BY(2) for (u32 token = team_rank() / STEP_CHUNKS; token < job.count; token += 2 * warps()) {
                copy_async(panels[col / STEP_COLS % 2].at(token, chunk), from + sources[token]);
            }
        }
        commit_copies();
    };
    fetch_inputs(first_col);
    FEW(i, job.count) scales[i] = Panel::scale_of_row(a, sources[i] / row_chunks);
    if (a.mix) {
        FEW(i, HYPER_STREAMS * job.count) {
            prefetch(a.mix[job.first + i / HYPER_STREAMS] + row_of(a, t.x * warps(), i % HYPER_STREAMS * MIX_ROWS));
        }
    }
    wait_copies();
    sync_team();

    // After this the step's inputs have come, and every warp is done with the other panel.
    auto meet = [] {
        wait_copies();
        fence_async_proxy();
        if constexpr (Panel::STAGGERS) {
            sync_team_from_anywhere();
        } else {
            sync_team();
        }
    };
    // Warps w and w + 4 share their cores. If one meets the block before it decodes and the other after, then each
    // decodes while the other keeps the tensor cores busy.
    bool meets_first = Panel::STAGGERS && warp() / 4 % 2;

    GemmSums<TOKENS> sum = {};
    for (u32 col = first_col; col < end_col; col += STEP_COLS) {
        u32 stage_col = col / STAGE_COLS * STAGE_COLS;
        u32 next_col = col + STEP_COLS;
        int step = (col - stage_col) / STEP_COLS;
        if (meets_first) meet();
        typename Panel::template Weights<F> w(tile, stage, stage_col, step, end_col - stage_col, codebook);
        if (meets_first) {
            sync_warp();
        } else {
            meet();
        }
        // The warp is done with its stage, if this step is the last in it.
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
