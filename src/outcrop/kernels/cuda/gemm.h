// Products for many tokens, which are bound by arithmetic.
#pragma once

// For gemm: the activated inputs as halves, each row padded with zeros to whole steps. Within a step, word
// 4 i + t is pair i of group t, so each 16 bytes are a row of one of an mma's matrices.
FN void pack_inputs(const Matmul& a, Team t) {
    int chunks = ceil_div(a.cols, 128) * 16;
    if (t.x >= (a.routes.jobs && a.pairs_per_row == 1 ? a.routes.sizes[1] : *a.size)) return;
    int r = a.routes.jobs && a.pairs_per_row == 1 ? a.routes.order[t.x] : t.x;
    auto load = [&](int c) {
        Inputs in;
        UNROLL for (int group = 0; group < 4; group++) {
            int col = c / 16 * 128 + 32 * group + c % 16 * 2;
            ((float2*)in.x)[group] = col < a.cols ? *(const float2*)(a.x[r] + col) : float2{0, 0};
            ((float2*)in.up)[group] = col < a.cols && a.swiglu ? *(const float2*)(a.x[r] + a.cols + col) : float2{1, 1};
        }
        in.activate(a);
        return in;
    };
    // Nearly every row needs no scale, so the first pass stores it as it is and only notes its peak.
    uint4* out = (uint4*)a.packed + (i64)r * chunks;
    float peak = 0;
    FEW(c, chunks) {
        Inputs in = load(c);
        out[c] = in.as_halves();
        peak = in.peak(peak);
    }
    __shared__ u32 warp_peaks[32];  // Floats that are not negative sort as their bits do.
    u32 warp_peak = warp_reduce_max(float_to_bits(peak));
    if (lane() == 0) warp_peaks[warp()] = warp_peak;
    sync_team();
    float scale = row_scale(bits_to_float(warp_reduce_max(lane() < warps() ? warp_peaks[lane()] : 0)));
    if (team_rank() == 0) a.input_scales[r] = scale;
    if (scale == 1) return;
    FEW(c, chunks) {
        Inputs in = load(c);
        in.divide(scale);
        out[c] = in.as_halves();
    }
}

// One step of a job's inputs in shared memory: for each half of it a row of 128 bytes per token, whose 16-byte chunks
// trade places by the token's low bits. Only such a layout can be both written and read without conflicts.
template <int TOKENS>
struct alignas(1024) Panel {
    uint4 chunks[2][TOKENS][8];

    FN uint4* at(u32 token, u32 chunk) { return chunks[chunk / 8][token] + (chunk ^ token) % 8; }

#ifdef WARP_GROUPS
    template <int SLABS>
    FN void multiply_slabs(float (&sum)[TOKENS / 64][8][4], u32 (&w)[2][16]) {
        UNROLL for (int i = 0; i < 32; i++)
            pin(w[i / 16][i % 16]);
        wgmma_fence();
        UNROLL for (int i = 0; i < 16; i += 2) UNROLL
            for (int n = 0; n < SLABS; n++)
                wgmma(sum[n], w[0][i], w[1][i], w[0][i + 1], w[1][i + 1],
                      shared_offset(this) / 16 + 8 * (i / 8 * TOKENS + 64 * n) + i % 8);
        wgmma_wait();
        UNROLL for (int i = 0; i < 32 * SLABS; i++)
            pin(sum[i / 32][i / 4 % 8][i % 4]);
    }

    FN void multiply(float (&sum)[TOKENS / 64][8][4], u32 (&w)[2][16], int tokens) {
        TOKENS > 64 && tokens > 64 ? multiply_slabs<TOKENS / 64>(sum, w) : multiply_slabs<1>(sum, w);
    }
#else
    // Two token tiles under one test, so that their chains of mma overlap.
    FN void multiply(float (&sum)[TOKENS / 64][8][4], u32 (&w)[2][16], int tokens) {
        UNROLL for (int n = 0; n < TOKENS / 8; n += 2)
            if (8 * n < tokens) UNROLL
                for (int j = 0; j < 4; j++) UNROLL
                    for (int i = n; i < n + 2; i++)
                        outcrop::multiply(sum[i / 8][i % 8], w, j,
                                          ldmatrix(at(lane() % 8, 4 * j + lane() / 8) + 64 * i));
    }
#endif
};

// Results pass through shared memory, [token, row of the block], so that they are written in whole lines.
FN void store_results(const Matmul& a, Team t, const float* results, const int* outputs, const float* scales,
                      int tokens) {
    int rows = 16 * warps(), pitch = rows + 4;
    if (a.mix.data) {
        int tile = team_rank() % warps(), col = 4 * (t.x * warps() + tile);
        if (4 * col >= a.rows) return;
        UNROLL_BY(2) for (int token = team_rank() / warps(); token < tokens; token += 32) {
            float scale = scales[token];
            Vec4 sum{};
            FOR4(stream) {
                Vec4 gate = Vec4::at(results + token * pitch + 16 * tile + 4 * stream);
                Vec4 mixed = Vec4::at(a.mix[outputs[token]] + stream * (a.rows / 4) + col);
                FOR4(i) sum.v[i] += __fdividef(mixed.v[i] / 4, 1 + fast_exp(-gate.v[i] * scale));
            }
            sum.put(a.y[outputs[token]] + col);
        }
        return;
    }
    int own = 4 * team_rank() % rows, row = t.x * rows + own;
    bool whole = row + 4 <= a.rows && ((u64)a.y.data | 4 * a.y.stride) % 16 == 0;
    UNROLL_BY(2) for (int token = 4 * team_rank() / rows; token < tokens; token += 8) {
        Vec4 sum = Vec4::at(results + token * pitch + own);
        FOR4(i) sum.v[i] *= scales[token];
        if (whole)
            sum.put(a.y[outputs[token]] + row);
        else
            FOR4(i)
                if (row + i < a.rows) a.y[outputs[token]][row + i] = sum.v[i];
    }
}

// Up to TOKENS tokens. Each warp takes its own tile, and fetches its next bytes while it multiplies. If the grid's z
// splits the columns, `sum_splits` must follow.
template <class F, int TOKENS>
FN void gemm(const Matmul& a, Team t) {
    constexpr int SPAN = F::BLOCK > 128 ? F::BLOCK : 128;
    __shared__ int outputs[TOKENS];
    __shared__ u32 sources[TOKENS];
    __shared__ float scales[TOKENS];
    int jobs = a.routes.jobs ? a.routes.sizes[0] : 0;  // pulls are at the front, and hits take turns with them
    Job job = job_of(a, t.y >= jobs ? t.y : t.y % 2 ? jobs - 1 - t.y / 2 : t.y / 2, TOKENS);
    if (job.count <= 0) return;
    int row = 16 * warps() * t.x;
    pull_rows(job, row * bytes_of<F>(a.cols), min(16 * warps(), a.rows - row) * bytes_of<F>(a.cols));
    int steps = ceil_div(a.cols, 128), first = blockIdx.z * a.gemm.block_cols,
        end = min(first + a.gemm.block_cols, a.cols);
    Panel<TOKENS>* panels = (Panel<TOKENS>*)(t.shared + -shared_offset(t.shared) % 1024);
    u8 *codebook = (u8*)(panels + 2), *stage = codebook + F::CODEBOOK_BYTES + 16 * warp() * a.gemm.pitch;
    Tile<F> tile(a, job, t.x * warps() + warp());
    fetch_codebook<F>(a, codebook), tile.template fetch<SPAN>(stage, first, end - first);
    FEW(i, job.count) {
        int out = output_row(a, job, i);
        outputs[i] = out * gridDim.z + blockIdx.z, sources[i] = out / a.pairs_per_row * steps * 16;
    }
    sync_team();
    // What lies past the job's last token is multiplied too, but its results are never stored.
    auto fetch_inputs = [&](int col) {
        const uint4* from = (const uint4*)a.packed + col / 8 + team_rank() % 16;
        if (col < end) UNROLL_BY(2)
            for (u32 token = team_rank() / 16; token < job.count; token += 2 * warps())
                copy_async(panels[col / 128 % 2].at(token, team_rank() % 16), from + sources[token]);
        commit_copies();
    };
    fetch_inputs(first);
    FEW(i, job.count) scales[i] = a.input_scales[sources[i] / (steps * 16)];
    if (a.mix.data)
        FEW(i, 4 * job.count) prefetch(a.mix[job.first + i / 4] + row_of(a, t.x * warps(), i % 4 * 4));
    wait_copies();
    sync_team();
    float sum[TOKENS / 64][8][4] = {};
    for (u32 col = first; col < end; col += 128) {
        u32 w[2][16], start = col / SPAN * SPAN;
        tile.unpack(w, stage, start, (col - start) / 128, end - start, codebook);
        wait_copies();  // this step's inputs
        fence_async_proxy();
        sync_team();
        if (col + 128 < end && col + 128 == start + SPAN) tile.template fetch<SPAN>(stage, col + 128, end - col - 128);
        commit_copies();
        fetch_inputs(col + 128);
        panels[col / 128 % 2].multiply(sum, w, job.count);
        wait_older_copies();  // the next step's weights
        sync_warp();
    }
    sync_team();
    float* results = (float*)panels;
    int pitch = 16 * warps() + 4, own = lane() % 4 * 2 * pitch + 16 * warp() + lane() / 4;
    UNROLL for (int slab = 0; slab < TOKENS / 64; slab++) {
        if (64 * slab >= job.count) break;
        if (slab) sync_team();
        UNROLL for (int i = 0; i < 32; i++)
            results[own + (i / 4 * 8 + i % 2) * pitch + i / 2 % 2 * 8] = sum[slab][i / 4][i % 4];
        sync_team();
        store_results(a, t, results, outputs + 64 * slab, scales + 64 * slab, min(job.count - 64 * slab, 64));
    }
}

// x has a.gemm.splits rows for each of y.
FN void sum_splits(const Matmul& a, Team t) {
    if (t.y >= *a.size) return;
    FEW(r, a.rows) {
        float sum = 0;
        UNROLL_BY(4) for (int z = 0; z < a.gemm.splits; z++)
            sum += a.x[t.y * a.gemm.splits + z][r];
        a.y[t.y][r] = sum;
    }
}
