// Matmuls for up to 8 tokens at a time, on tensor cores. They are bound by reading the weights.
//
// The columns are cut into slices of one or two steps. 2^warp_bits warps share a tile, and take its slices in turn.
// Each warp has a ring of two stages, so two of its slices are on their way at once. The block stages the inputs as
// halves, staged_cols at a time. With few tiles, blocks along z also share the columns.
//
// Shared memory holds the codebook, each warp's ring, and the inputs. At the end a warp's sums replace its ring.
#pragma once

// Where chunk c of a token's staged inputs lies in its row, such that a warp's reads meet no bank twice.
FN int swizzled(int c, int token) { return (c & ~15) | (((c & 3) << 2 | ((c >> 2) & 3)) ^ (token & 1) << 2); }

// A job's inputs in shared memory: a row of staged_cols halves for each token. The whole block calls each method.
struct StagedInputs {
    const Matmul& a;
    uint4* chunks;
    int tokens;
    int own_source;  // Lane i holds the row of x of token i.
    float* scales;   // Per token, in shared memory. Only find_scales() makes them valid.

    FN uint4* row(int token) const { return chunks + token * (a.gemm.staged_cols / 8); }
    FN const float* source(int token) const { return a.x[__shfl_sync(~0u, own_source, token)]; }

    // Stages `cols` columns from `col` on, with zeros up to a whole step. A warp takes 32 chunks of one token at a
    // time. Inputs that are PLAIN need neither an activation nor a scale, which leaves registers for more loads in
    // flight.
    template <bool PLAIN>
    FN void fill(int col, int cols, bool scaled) const {
        constexpr int IN_FLIGHT = PLAIN ? 3 : 1;
        int row_chunks = ceil_div(cols, STEP_COLS) * STEP_CHUNKS;
        int items = tokens * ceil_div(row_chunks, 32);
        UNROLL_BY(1) for (int first = warp(); first < items; first += IN_FLIGHT * warps()) {
            InputChunk in[IN_FLIGHT];
            int places[IN_FLIGHT];
            UNROLL for (int j = 0; j < IN_FLIGHT; j++) {
                int item = first + j * warps();
                int piece = quotient(item, tokens);
                int token = item - piece * tokens;
                int c = 32 * piece + lane();
                const float* from = source(token);
                places[j] = c < row_chunks ? token * (a.gemm.staged_cols / 8) + swizzled(c, token) : -1;
                in[j].template load<!PLAIN>(a, from, c < row_chunks ? col + 8 * c : a.cols);
                if constexpr (!PLAIN) {
                    in[j].activate(a);
                    if (scaled) in[j].divide(scales[token]);
                }
            }
            UNROLL for (int j = 0; j < IN_FLIGHT; j++) {
                if (places[j] >= 0) chunks[places[j]] = in[j].as_halves();
            }
        }
    }

    // Whether the first staged step of one of this warp's tokens is all tiny. A row that is tiny throughout never gets
    // past this test.
    FN bool has_tiny_sample() const {
        bool tiny = false;
        UNROLL_BY(1) for (int token = warp(); token < tokens; token += warps()) {
            uint2 four = ((const uint2*)row(token))[lane()];
            tiny |= !warp_any((four.x | four.y) & both_halves(HALF_LARGE_BITS));
        }
        return tiny;
    }

    // Gives each token its row_scale() over the columns from `first` to `end`.
    FN void find_scales(int first, int end) const {
        UNROLL_BY(1) for (int token = warp(); token < tokens; token += warps()) {
            const float* from = source(token);
            float peak = 0;
            UNROLL_BY(1) for (int col = first + 8 * lane(); col < end; col += 8 * 32) {
                InputChunk in;
                in.load<true>(a, from, col);
                in.activate(a);
                peak = in.peak(peak);
            }
            float scale = row_scale(warp_peak(peak));
            if (lane() == 0) scales[token] = scale;
        }
    }
};

// One warp's share of a block's work.
template <class F>
struct SmallGemmWarp {
    // A slice is two steps, unless that would make the stages too large.
    static constexpr int SLICE_COLS = 256 / F::BLOCK * F::SIZE <= 224 ? 2 * STEP_COLS : STEP_COLS;

    const Matmul& a;
    int ways;                // The number of warps that share a tile.
    int first_tile;          // Of the block.
    int own_tile;            // Within the block.
    int first_row, rows;     // Of the block.
    int first_col, end_col;  // Of the block.
    int own_col;  // Where this warp's first slice begins. It is end_col if its tile is past the matrix's end.
    int stage_bytes;
    u8 *codebook, *rings;
    Tile<F> tile;

    FN SmallGemmWarp(const Matmul& args, Team t, const Job& job)
        : a(args),
          ways(1 << a.gemm.warp_bits),
          first_tile((warps() >> a.gemm.warp_bits) * t.x),
          own_tile(warp() >> a.gemm.warp_bits),
          first_row(TILE_ROWS * first_tile),
          rows(min(TILE_ROWS * (warps() >> a.gemm.warp_bits), a.rows - first_row)),
          first_col(blockIdx.z * a.gemm.block_cols),
          end_col(min(first_col + a.gemm.block_cols, a.cols)),
          own_col(TILE_ROWS * own_tile < rows ? first_col + own_way() * SLICE_COLS : end_col),
          stage_bytes(TILE_ROWS * a.gemm.pitch),
          codebook(t.shared),
          rings(t.shared + F::CODEBOOK_BYTES),
          tile(a, job, first_tile + own_tile) {}

    FN int own_way() const { return warp() & (ways - 1); }
    FN u8* ring_of(int some_warp) const { return rings + some_warp * a.gemm.stages * stage_bytes; }
    FN u8* stage_at(int stage) const { return ring_of(warp()) + stage * stage_bytes; }
    FN uint4* room_for_inputs() const { return (uint4*)ring_of(warps()); }

    // It commits a group of copies even past the end, so that wait_older_copies() always means the same.
    FN void fetch(int stage, int col) const {
        if (col < end_col) tile.template fetch<SLICE_COLS>(stage_at(stage), col, end_col - col);
        commit_copies();
    }

    FN void fetch_first_slices() const {
        UNROLL_BY(1) for (int stage = 0; stage < 2; stage++)
            fetch(stage, own_col + stage * ways * SLICE_COLS);
    }

    // Adds the slice at `col` to the sums. The staged inputs begin at column `staged_col`.
    FN void multiply_slice(float (&sum)[4], int stage, int col, const StagedInputs& inputs, int staged_col) const {
        UNROLL_BY(1) for (int step = 0; step < SLICE_COLS / STEP_COLS && STEP_COLS * step < end_col - col; step++) {
            u32 w[2][16];
            tile.unpack(w, stage_at(stage), col, step, end_col - col, codebook);
            int token = min(lane() / 4, inputs.tokens - 1);  // The results past the last token are not used.
            const uint4* x = inputs.chunks + (token * a.gemm.staged_cols + col - staged_col) / 8 + STEP_CHUNKS * step;
            UNROLL for (int j = 0; j < 4; j++)
                multiply_chunk(sum, w, j, x[swizzled(lane() % 4 * 4 + j, token)]);
        }
    }

    // One pass over the block's columns, after fetch_first_slices(). It leaves the warp's sums in its ring, as
    // [token, row of the tile], and returns whether this lane's are all finite.
    FN bool multiply(const StagedInputs& inputs, bool scaled) const {
        float sum[4] = {};
        int col = own_col;
        int stage = 0;
        for (int staged_col = first_col; staged_col < end_col; staged_col += a.gemm.staged_cols) {
            if (staged_col > first_col) sync_team();  // Every warp is done with the last inputs.
            int cols = min(a.gemm.staged_cols, end_col - staged_col);
            if (a.activates() || scaled) {
                inputs.fill<false>(staged_col, cols, scaled);
            } else {
                inputs.fill<true>(staged_col, cols, false);
            }
            wait_older_copies();  // These include the thread's part of the codebook.
            sync_team();
            UNROLL_BY(1) for (; col < min(staged_col + a.gemm.staged_cols, end_col); col += ways * SLICE_COLS) {
                wait_older_copies();
                sync_warp();
                multiply_slice(sum, stage, col, inputs, staged_col);
                sync_warp();
                fetch(stage, col + 2 * ways * SLICE_COLS);
                stage ^= 1;
            }
        }
        float* sums = (float*)ring_of(warp());
        UNROLL for (int i = 0; i < 4; i++)
            sums[(lane() % 4 * 2 + i % 2) * TILE_ROWS + lane() / 4 + i / 2 * 8] = sum[i];
        return (!tile.inside[0] || is_finite(sum[0] + sum[1])) && (!tile.inside[1] || is_finite(sum[2] + sum[3]));
    }

    // Adds up the sums of the warps that share the tile, and stores them. A warp takes two tokens at a time.
    FN void store(const StagedInputs& inputs, bool scaled, const int* outputs) const {
        constexpr int MAX_WAYS = 8;
        int tokens = inputs.tokens;
        UNROLL_BY(1) for (int first = 2 * own_way(); first < tokens; first += 2 * ways) {
            int token = first + lane() / TILE_ROWS;
            int r = lane() % TILE_ROWS;
            int row = row_of(a, first_tile + own_tile, r);
            bool used = token < tokens && TILE_ROWS * own_tile + r < rows;
            float total = 0;
            float normed = used && a.mix ? a.mix[outputs[token]][row] : 0;
            UNROLL for (int way = 0; way < MAX_WAYS; way++) {
                if (way < ways) total += ((float*)ring_of(own_tile * ways + way))[TILE_ROWS * token + r];
            }
            if (scaled) total *= inputs.scales[token];
            if (a.mix) {
                total = mix_term(normed, total);
                UNROLL for (int step = MIX_ROWS; step < TILE_ROWS; step *= 2)
                    total += __shfl_xor_sync(~0u, total, step);
                used &= r < MIX_ROWS;  // The first stream's rows have the numbers of the mix's columns.
            }
            if (!used) continue;
            if (gridDim.z > 1) {
                a.partial[((i64)outputs[token] * gridDim.z + blockIdx.z) * a.rows + row] = total;
            } else {
                a.y[outputs[token]][row] = total;
            }
        }
    }
};

// Of the blocks that share some rows' columns, the one that ends last adds up their partial results. Only a matmul
// without routes is split.
FN void sum_splits_if_last(const Matmul& a, const Job& job, int first_row, int rows) {
    __shared__ int arrived_before;
    int* arrivals = a.arrivals + blockIdx.y * gridDim.x + blockIdx.x;
    sync_team();
    if (team_rank() == 0) {
        __threadfence();  // This block's results are visible before it is counted.
        arrived_before = atomic_add(arrivals, 1);
        __threadfence();  // The other blocks' results are read only after that.
    }
    sync_team();
    if (arrived_before < (int)gridDim.z - 1) return;
    if (team_rank() == 0) *arrivals = 0;
    FEW(i, rows * job.count) {
        int token = job.first + i / rows;
        int row = first_row + i % rows;
        a.y[token][row] = sum_partials(a.partial + (i64)token * gridDim.z * a.rows + row, gridDim.z, a.rows);
    }
}

template <class F>
FN void gemm_small(const Matmul& a, Team t) {
    __shared__ int outputs[SMALL_JOB];
    __shared__ float scales[SMALL_JOB];
    bool must_wait = start_matmul(a);
    Job job = job_of(a, t.y, SMALL_JOB);
    if (job.count <= 0) return end_matmul(a, t, must_wait);

    SmallGemmWarp<F> work(a, t, job);
    fetch_codebook<F>(a, work.codebook);
    pull_rows(job, work.first_row * bytes_of<F>(a.cols), work.rows * bytes_of<F>(a.cols));
    work.fetch_first_slices();
    if (team_rank() < SMALL_JOB) outputs[team_rank()] = output_row(a, job, min(team_rank(), job.count - 1));
    sync_team();
    StagedInputs inputs{a, work.room_for_inputs(), job.count, quotient(outputs[lane() % SMALL_JOB], a.pairs_per_row),
                        scales};
    if (must_wait) await_inputs();

    // The first pass takes the inputs as they are. Looking for each row's peak beforehand would delay every launch,
    // while an input that overflows fp16 shows in the sums at no cost. Only then, or if a row looks too small for fp16,
    // is there a second pass, with scales.
    bool scaled = false;
    UNROLL_BY(1) for (;;) {
        bool finite = work.multiply(inputs, scaled);
        bool tiny = inputs.has_tiny_sample();
        if (!team_any(!finite || tiny) || scaled) break;
        scaled = true;
        work.fetch_first_slices();
        inputs.find_scales(work.first_col, work.end_col);
        sync_team();
    }
    work.store(inputs, scaled, outputs);
    if (gridDim.z > 1) sum_splits_if_last(a, job, work.first_row, work.rows);
    end_matmul(a, t, false);
}
