// Products for up to 8 tokens at a time, which are bound by reading the weights.
#pragma once

// Adds up the parts of a sum that several blocks shared, in a fixed order, in the block that ends last.
FN void join_splits(const Matmul& a, const Job& job, int row, int rows) {
    __shared__ int arrived;
    int* arrivals = a.arrivals + blockIdx.y * gridDim.x + blockIdx.x;
    sync_team();
    if (team_rank() == 0) __threadfence(), arrived = atomic_add(arrivals, 1), __threadfence();
    sync_team();
    if (arrived < (int)gridDim.z - 1) return;
    if (team_rank() == 0) *arrivals = 0;
    FEW(i, rows * job.count) {
        int token = job.first + i / rows;
        const float* partial = a.partial + (i64)token * gridDim.z * a.rows + row + i % rows;
        float sum = 0;
        for (int first = 0; first < gridDim.z; first += 12) {
            float part[12];
            UNROLL for (int z = 0; z < 12; z++)
                part[z] = first + z < gridDim.z ? __ldcg(partial + (first + z) * a.rows) : 0;
            UNROLL for (int z = 0; z < 12; z++)
                sum += part[z];
        }
        a.y[token][row + i % rows] = sum;
    }
}

// Rows of halves, a.gemm.staged_cols apart, and zero up to a whole step. Lane i holds the input row of token i.
template <int AT_ONCE>
FN void stage_inputs(const Matmul& a, uint4* x, int tokens, int source, int col, int cols, const float* scales) {
    int chunks = ceil_div(cols, 128) * 16, items = tokens * ceil_div(chunks, 32);
    UNROLL_BY(1) for (int first = warp(); first < items; first += AT_ONCE * warps()) {
        Inputs in[AT_ONCE];
        int at[AT_ONCE];
        UNROLL for (int j = 0; j < AT_ONCE; j++) {
            int item = first + j * warps(), piece = quotient(item, tokens), token = item - piece * tokens;
            int c = 32 * piece + lane(), from = __shfl_sync(~0u, source, token);
            at[j] = c < chunks ? token * (a.gemm.staged_cols / 8) + swizzled(c, token) : -1;
            in[j].template load<AT_ONCE == 1>(a, a.x[from], c < chunks ? col + 8 * c : a.cols);
            if constexpr (AT_ONCE == 1) {
                in[j].activate(a);
                if (scales) in[j].divide(scales[token]);
            }
        }
        UNROLL for (int j = 0; j < AT_ONCE; j++)
            if (at[j] >= 0) x[at[j]] = in[j].as_halves();
    }
}

// Whether some token's first 128 staged inputs are all tiny. A row that is tiny throughout never gets past this test.
FN bool has_tiny_sample(const Matmul& a, const uint4* x, int tokens) {
    bool tiny = false;
    UNROLL_BY(1) for (int token = warp(); token < tokens; token += warps()) {
        uint2 four = ((const uint2*)(x + token * (a.gemm.staged_cols / 8)))[lane()];
        tiny |= !warp_any((four.x | four.y) & HALF_LARGE_BITS * 0x10001);
    }
    return tiny;
}

// Gives each token its row_scale() over the columns from `first` to `end`.
FN void find_scales(const Matmul& a, float* scales, int tokens, int source, int first, int end) {
    UNROLL_BY(1) for (int token = warp(); token < tokens; token += warps()) {
        const float* row = a.x[__shfl_sync(~0u, source, token)];
        float peak = 0;
        UNROLL_BY(1) for (int col = first + 8 * lane(); col < end; col += 8 * 32) {
            Inputs in;
            in.load<true>(a, row, col);
            in.activate(a);
            peak = in.peak(peak);
        }
        float scale = row_scale(bits_to_float(warp_reduce_max(float_to_bits(peak))));
        if (lane() == 0) scales[token] = scale;
    }
}

// Each `ways` warps share the columns of one tile, a chunk at a time. A warp has two chunks on their way at once.
template <class F>
FN void gemm_small(const Matmul& a, Team t) {
    constexpr int CHUNK = 256 / F::BLOCK * F::SIZE <= 224 ? 256 : 128;
    __shared__ int outputs[8];
    __shared__ float scales[8];
    if (a.inputs_ready)
        release_next();
    else if (!a.weights_ready)
        await_inputs();
    bool waiting = a.weights_ready && !a.inputs_ready;
    Job job = job_of(a, t.y, 8);
    if (job.count > 0) {
        int ways = 1 << a.gemm.warp_bits, tiles = warps() >> a.gemm.warp_bits;
        int row = 16 * tiles * t.x, rows = min(16 * tiles, a.rows - row);
        int first = blockIdx.z * a.gemm.block_cols, end = min(first + a.gemm.block_cols, a.cols), token = lane() / 4;
        int first_col = 16 * (warp() >> a.gemm.warp_bits) < rows ? first + (warp() & ways - 1) * CHUNK : end;
        int stage_bytes = 16 * a.gemm.pitch;
        u8 *rings = t.shared + F::CODEBOOK_BYTES, *ring = rings + warp() * a.gemm.stages * stage_bytes;
        uint4* x = (uint4*)(rings + warps() * a.gemm.stages * stage_bytes);
        Tile<F> tile(a, job, tiles * t.x + (warp() >> a.gemm.warp_bits));
        auto fetch = [&](int stage, int at) {
            if (at < end) tile.template fetch<CHUNK>(ring + stage * stage_bytes, at, end - at);
            commit_copies();
        };
        fetch_codebook<F>(a, t.shared);
        pull_rows(job, row * bytes_of<F>(a.cols), rows * bytes_of<F>(a.cols));
        UNROLL_BY(1) for (int stage = 0; stage < 2; stage++)
            fetch(stage, first_col + stage * ways * CHUNK);
        if (team_rank() < 8) outputs[team_rank()] = output_row(a, job, min(team_rank(), job.count - 1));
        sync_team();
        int source = quotient(outputs[lane() % 8], a.pairs_per_row);
        if (waiting) await_inputs(), waiting = false;
        // The first pass takes the inputs as they are. Looking for each row's peak beforehand would delay every launch,
        // while an input that overflows fp16 shows in the sums at no cost. Only then is there a second, scaled pass.
        bool scaled = false;
        UNROLL_BY(1) for (;;) {
            float sum[4] = {};
            int col = first_col;
            for (int at = first, stage = 0; at < end; at += a.gemm.staged_cols) {
                if (at > first) sync_team();
                if (a.swiglu || a.silu_gain || scaled)
                    stage_inputs<1>(a, x, job.count, source, at, min(a.gemm.staged_cols, end - at),
                                    scaled ? scales : nullptr);
                else
                    stage_inputs<3>(a, x, job.count, source, at, min(a.gemm.staged_cols, end - at), nullptr);
                wait_older_copies();
                sync_team();
                UNROLL_BY(1) for (; col < min(at + a.gemm.staged_cols, end); col += ways * CHUNK, stage ^= 1) {
                    wait_older_copies();
                    sync_warp();
                    UNROLL_BY(1) for (int step = 0; step < CHUNK / 128 && 128 * step < end - col; step++) {
                        u32 w[2][16];
                        tile.unpack(w, ring + stage * stage_bytes, col, step, end - col, t.shared);
                        int mine = min(token, job.count - 1);  // the other columns of the result are not used
                        const uint4* inputs = x + (mine * a.gemm.staged_cols + col - at) / 8 + 16 * step;
                        UNROLL for (int j = 0; j < 4; j++)
                            multiply(sum, w, j, inputs[swizzled(lane() % 4 * 4 + j, mine)]);
                    }
                    sync_warp();
                    fetch(stage, col + 2 * ways * CHUNK);
                }
            }
            UNROLL for (int i = 0; i < 4; i++)
                ((float*)ring)[(lane() % 4 * 2 + i % 2) * 16 + token + i / 2 * 8] = sum[i];
            bool overflow =
                (tile.inside[0] && !is_finite(sum[0] + sum[1])) || (tile.inside[1] && !is_finite(sum[2] + sum[3]));
            bool tiny = has_tiny_sample(a, x, job.count);
            if (!team_any(overflow || tiny) || scaled) break;
            scaled = true;
            UNROLL_BY(1) for (int stage = 0; stage < 2; stage++)
                fetch(stage, first_col + stage * ways * CHUNK);
            find_scales(a, scales, job.count, source, first, end);
            sync_team();
        }
        UNROLL_BY(1) for (int two = 2 * (warp() & ways - 1); two < job.count; two += 2 * ways) {
            int own = warp() >> a.gemm.warp_bits, i = two + lane() / 16, r = lane() % 16,
                y = row_of(a, tiles * t.x + own, r);
            bool used = i < job.count && 16 * own + r < rows;
            float total = 0, mixed = used && a.mix.data ? a.mix[outputs[i]][y] : 0;
            UNROLL for (int way = 0; way < 8; way++)
                if (way < ways)
                    total += ((float*)(rings + (own * ways + way) * a.gemm.stages * stage_bytes))[16 * i + r];
            if (scaled) total *= scales[i];
            if (a.mix.data) {
                total = mixed * sigmoid(total) / 4, used &= r < 4;
                UNROLL for (int step = 4; step < 16; step *= 2)
                    total += __shfl_xor_sync(~0u, total, step);
            }
            if (!used) continue;
            if (gridDim.z > 1)
                a.partial[((i64)outputs[i] * gridDim.z + blockIdx.z) * a.rows + y] = total;
            else
                a.y[outputs[i]][y] = total;
        }
        if (gridDim.z > 1) join_splits(a, job, row, rows);
    }
    end_after_previous(a, t, waiting);
}

// The same for float weights in full precision, at any row length. A warp takes a row.
template <class F>
FN void matmul_exact(const Matmul& a, Team t) {
    Job job = job_of(a, t.y, 8);  // an expert's job may be longer
    int row = 8 * t.x, rows = min(8, a.rows - row);
    if (job.count <= 0) return;
    pull_rows(job, (i64)row * a.cols * F::SIZE, (i64)rows * a.cols * F::SIZE);
    WARPS(item, rows * job.count) {
        int r = row + item % rows, out = output_row(a, job, item / rows);
        const F* w = (const F*)job.weights + (i64)r * a.cols;
        const float* x = a.x[out / a.pairs_per_row];
        float sum =
            warp_sum(a.cols, [&](int c) { return w[c].get() * activate(a, x[c], a.swiglu ? x[a.cols + c] : 0); });
        if (lane() == 0) a.y[out][r] = sum;
    }
}
