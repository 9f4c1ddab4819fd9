// Matmuls for several tokens without tensor cores: dp4a for quantised weights, and fp32 for the others.
//
// A block of 8 warps takes 64 rows through its columns, a chunk of 8 *slices* at a time. It stages the chunk's raw
// weights and its inputs in shared memory. A warp takes whole slices. Each lane decodes that slice of two rows into
// registers, and multiplies them by one token after another, which all lanes read from the same address. So the
// decoding is shared by up to 32 tokens, and reading the inputs meets no bank conflicts. The warps' sums meet at the
// end.
#pragma once

constexpr int SIMT_WARPS = 8;
constexpr int SIMT_ROWS = 64;
constexpr int LANE_ROWS = SIMT_ROWS / 32;
constexpr int CHUNK_SLICES = SIMT_WARPS;

// ---- Inputs

// One group of a token's inputs for quantised weights, rounded to int8.
struct alignas(16) ByteInputs {
    u32 codes[GROUP / 4];
    float scale;
    float sum;           // Of the rounded inputs. The weights' offsets are multiplied by it.
    float half_sums[2];  // The same for each half of the group.
};

// Each lane rounds 8 inputs from column `col` on, so four neighbours make a group. The whole warp must call this.
// A lane past the row's end stores nothing.
FN void round_inputs(const Matmul& a, const float* row, int col, ByteInputs* group) {
    InputChunk in;
    in.load<true>(a, row, col);
    in.activate(a);
    float peak = shared_peak<4>(max(peak_bits(in.x[0]), peak_bits(in.x[1])));
    float scale = peak * (1.0f / 127);
    float inverse = 127 / peak;
    u32 low = as_bytes(in.x[0], inverse);
    u32 high = as_bytes(in.x[1], inverse);
    int half_sum = warp_reduce<2>(dp4a(ONES, low, dp4a(ONES, high, 0)), Add{});
    int sum = half_sum + from_lane(half_sum, lane() ^ 2);
    if (col >= a.cols) return;
    int quarter = lane() % 4;
    ((u64*)group->codes)[quarter] = joined(low, high);
    if (quarter % 2) group->half_sums[quarter / 2] = scale * half_sum;
    if (quarter == 0) {
        group->scale = scale;
        group->sum = scale * sum;
    }
}

// Rounds one row of x, once for all the blocks of a matmul with long jobs.
FN void pack_simt_inputs(const Matmul& a, Team t) {
    int row = row_to_pack(a, t);
    if (row < 0) return;
    ByteInputs* groups = (ByteInputs*)a.packed + (i64)row * (a.cols / GROUP);
    // A warp stays in the loop while its first lane has work, since all its lanes take part in the shuffles.
    UNROLL_BY(1) for (int i = team_rank(); 8 * (i - lane()) < a.cols; i += team_size())
        round_inputs(a, a.x[row], 8 * i, groups + i / 4);
}

// ---- Weights

// A slice of one row, decoded. For quantised weights it is a group, as signed bytes.
template <class F, bool QUANTIZED = is_quantized<F>>
struct WeightSlice {
    static constexpr int COLS = GROUP;
    using Inputs = ByteInputs;
    u32 codes[8];
    float scale[2], offset[2];

    FN void decode(const u8* chunk, int slice, const u8* codebook) {
        Group<F> group(chunk, slice, codebook);
        UNROLL for (int i = 0; i < 8; i++)
            codes[i] = F::BIAS ? (group.codes.w[i] + (128 - F::BIAS) * ONES) ^ 128 * ONES : group.codes.w[i];
        UNROLL for (int h = 0; h < 2; h++) {
            scale[h] = group.scale[h];
            offset[h] = group.offset[h];
        }
    }

    FN float add_dot(const Inputs& x, float sum) const {
        int dots[2] = {};
        UNROLL for (int i = 0; i < 8; i++) {
            int h = i * F::GROUP_SCALES / 8;
            dots[h] = dp4a_signed(codes[i], x.codes[i], dots[h]);
        }
        float dot = scale[0] * dots[0];
        if (F::GROUP_SCALES == 2) dot = fmaf(scale[1], dots[1], dot);
        sum = fmaf(dot, x.scale, sum);
        if (!F::HAS_OFFSET) return sum;
        if (F::GROUP_SCALES == 1) return fmaf(offset[0], x.sum, sum);
        return fmaf(offset[0], x.half_sums[0], fmaf(offset[1], x.half_sums[1], sum));
    }

    // Brings the chunk of the inputs that starts at `col`. `sources` has each token's row of x. A small job's block
    // rounds them itself, which costs less than another launch.
    template <int JOB_TOKENS>
    static FN void stage_inputs(const Matmul& a, const int* sources, int tokens, int col, Inputs* staged) {
        if constexpr (JOB_TOKENS == SMALL_JOB) {
            static_assert(SMALL_JOB == SIMT_WARPS, "each warp rounds one token");
            if (warp() >= tokens) return;
            round_inputs(a, a.x[sources[warp()]], col + 8 * lane(), staged + CHUNK_SLICES * warp() + lane() / 4);
        } else {
            constexpr int IN_FLIGHT = 4;
            int pieces = min(CHUNK_SLICES, (a.cols - col) / GROUP) * sizeof(Inputs) / sizeof(Chunk);
            if (lane() >= pieces) return;
            const Inputs* packed = (const Inputs*)a.packed + col / GROUP;
            UNROLL_BY(1) for (int first = warp(); first < tokens; first += IN_FLIGHT * SIMT_WARPS) {
                Chunk held[IN_FLIGHT];
                UNROLL for (int j = 0; j < IN_FLIGHT; j++) {
                    i64 source = sources[min(first + SIMT_WARPS * j, tokens - 1)];
                    held[j] = ((const Chunk*)(packed + source * (a.cols / GROUP)))[lane()];
                }
                UNROLL for (int j = 0; j < IN_FLIGHT; j++)
                    ((Chunk*)(staged + CHUNK_SLICES * (first + SIMT_WARPS * j)))[lane()] = held[j];
            }
        }
    }
};

// For float weights it is 8 columns, and the inputs stay floats.
template <class F>
struct WeightSlice<F, false> {
    static constexpr int COLS = 8;
    struct alignas(16) Inputs {
        float x[COLS];
    };
    float weights[COLS];

    FN void decode(const u8* chunk, int slice, const u8*) {
        constexpr int WORDS = COLS * F::SIZE / 4;
        u32 raw[WORDS];
        load_words<WORDS, 16>(raw, chunk + 4 * WORDS * slice);
        UNROLL for (int i = 0; i < COLS; i++) {
            u32 word = raw[i * WORDS / COLS];
            if constexpr (same<F, F16>) {
                weights[i] = half_to_float(word >> (i % 2 * 16));
            } else {
                weights[i] = same<F, BF16> ? bf16_in(word, i % 2) : bits_to_float(word);
            }
        }
    }

    FN float add_dot(const Inputs& in, float sum) const {
        UNROLL for (int i = 0; i < COLS; i++)
            sum = fmaf(weights[i], in.x[i], sum);
        return sum;
    }

    template <int JOB_TOKENS>
    static FN void stage_inputs(const Matmul& a, const int* sources, int tokens, int col, Inputs* staged) {
        constexpr int FOURS = CHUNK_SLICES * COLS / 4;
        int four = col / 4 + team_rank() % FOURS;
        if (4 * four >= a.cols) return;
        UNROLL_BY(2) for (int i = team_rank(); i < FOURS * tokens; i += 32 * SIMT_WARPS)
            ((float4*)staged)[i] = load_activated(a, a.x[sources[i / FOURS]], four);
    }
};

// The row of the matrix that is row r of block x. For a mix, a block has the same rows of each stream. Past the
// matrix's end the last row is repeated, and its results are never stored.
FN int simt_row(const Matmul& a, int x, int r) {
    int share = SIMT_ROWS / parts_of(a);
    return r / share * part_rows(a) + min(share * x + r % share, part_rows(a) - 1);
}

// One chunk of a block's rows in shared memory, `pitch` bytes apart. Rows are read in aligned pieces of 16 bytes.
//
// Each lane reads other rows, so the pitch is an odd number of the units in which the decoder reads. Those are pieces
// if the format keeps every row aligned. Otherwise they are words, and each row is shifted to start in the same word.
template <class F>
struct StagedRows {
    static constexpr int COLS = CHUNK_SLICES * WeightSlice<F>::COLS;
    static constexpr bool ALIGNED = !is_quantized<F> || F::SIZE % 16 == 0;
    static constexpr int MARGIN = ALIGNED ? 0 : 12;  // Room for the words of a row's first piece that come before it.
    static constexpr int ROW_THREADS = 8;            // So many threads fetch one row.
    static constexpr int PASS_ROWS = 32 * SIMT_WARPS / ROW_THREADS;
    static constexpr int PASSES = SIMT_ROWS / PASS_ROWS;
    static constexpr int MAX_BYTES = COLS / F::BLOCK * F::SIZE + (ALIGNED ? 0 : 15);
    static constexpr int PIECES = (MAX_BYTES - 1) / (16 * ROW_THREADS) + 1;  // Of one row, for each thread.

    u8* stage;
    int pitch;
    const u8* fetched[PASSES];    // The starts of the rows that this thread helps to fetch.
    u32 own_low_bits[LANE_ROWS];  // Of the addresses of the rows that it decodes.

    FN StagedRows(const Matmul& a, const Job& job, int x, u8* shared) : stage(shared), pitch(a.gemm.pitch) {
        auto start = [&](int r) { return job.weights + simt_row(a, x, r) * bytes_of<F>(a.cols); };
        UNROLL for (int pass = 0; pass < PASSES; pass++)
            fetched[pass] = start(PASS_ROWS * pass + team_rank() / ROW_THREADS);
        UNROLL for (int i = 0; i < LANE_ROWS; i++)
            own_low_bits[i] = (u64)start(32 * i + lane());
    }

    static FN u32 offset_of(u32 col) { return col / F::BLOCK * F::SIZE; }

    // The chunk starts at `col`, and is cut short at `end_col`.
    FN void fetch(int col, int end_col) const {
        int bytes = offset_of(min(end_col - col, COLS));
        int own = 16 * (team_rank() % ROW_THREADS);
        auto skipped = [&](int pass) { return ALIGNED ? 0 : (int)((u64)(fetched[pass] + offset_of(col)) % 16); };
        auto is_needed = [&](int pass, int i) { return own + 16 * ROW_THREADS * i < skipped(pass) + bytes; };
        Chunk held[PASSES][PIECES];
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            const Chunk* from = (const Chunk*)(fetched[pass] + offset_of(col) - skipped(pass) + own);
            UNROLL for (int i = 0; i < PIECES; i++)
                held[pass][i] = is_needed(pass, i) ? from[ROW_THREADS * i] : Chunk{};
        }
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            u8* row = stage + (PASS_ROWS * pass + team_rank() / ROW_THREADS) * pitch;
            UNROLL for (int i = 0; i < PIECES; i++) {
                if (!is_needed(pass, i)) continue;
                u8* to = row + MARGIN - skipped(pass) / 4 * 4 + own + 16 * ROW_THREADS * i;
                if constexpr (ALIGNED) {
                    *(Chunk*)to = held[pass][i];
                } else {
                    FOR4(word) ((u32*)to)[word] = held[pass][i].w[word];
                }
            }
        }
    }

    // The lane's i-th row, of the chunk that was fetched from `col`.
    FN const u8* own_row(int i, int col) const {
        return stage + (32 * i + lane()) * pitch + MARGIN + (ALIGNED ? 0 : (own_low_bits[i] + offset_of(col)) % 4);
    }
};

// ---- The matmul

// How a block's warps share a job. They form one crew, or two if the job has more tokens than a warp's registers hold.
// Each crew takes some of the tokens, and its members take turns at the slices.
template <int WARP_TOKENS>
struct Crews {
    static constexpr int RUN = WARP_TOKENS == SMALL_JOB ? 2 : 4;  // Tokens whose chains of work overlap.
    int job_tokens, count, members, tokens_each;

    FN Crews(int tokens) : job_tokens(tokens) {
        count = WARP_TOKENS > SMALL_JOB && tokens > WARP_TOKENS ? 2 : 1;
        members = SIMT_WARPS / count;
        tokens_each = ceil_div(tokens, RUN * count) * RUN;
    }

    FN int first_token(int crew) const { return crew * tokens_each; }
    FN int tokens_of(int crew) const { return min(tokens_each, job_tokens - first_token(crew)); }
};

constexpr int RESULT_TOKENS = 8;  // The sums of this many tokens of each warp pass through shared memory at once.
using WarpResults = float[RESULT_TOKENS][SIMT_ROWS];

// Adds up the results of a crew's members for one token, and stores them in row `out` of y. A warp does that.
FN void store_simt_results(const Matmul& a, int x, const WarpResults* members, int count, int token, int out) {
    auto total = [&](int r) {
        float sum = 0;
        UNROLL for (int member = 0; member < SIMT_WARPS; member++)
            sum += member < count ? members[member][token][r] : 0;
        return sum;
    };
    if (a.mix) {
        constexpr int SHARE = SIMT_ROWS / HYPER_STREAMS;
        int col = SHARE * x + lane();
        if (lane() >= SHARE || col >= stream_rows(a)) return;
        float mix = 0;
        UNROLL_BY(1) for (int stream = 0; stream < HYPER_STREAMS; stream++)
            mix += mix_term(a.mix[out][stream * stream_rows(a) + col], total(SHARE * stream + lane()));
        a.y[out][col] = mix;
        return;
    }
    float* target = gridDim.z > 1 ? a.partial + ((i64)out * gridDim.z + blockIdx.z) * a.rows : a.y[out];
    UNROLL_BY(1) for (int r = lane(); r < min(SIMT_ROWS, a.rows - SIMT_ROWS * x); r += 32)
        target[SIMT_ROWS * x + r] = total(r);
}

// A job has up to JOB_TOKENS tokens: 8 or 64. Shared memory holds the codebook, a chunk of the inputs and one of the
// weights. In the end the warps' results take the place of those two.
template <class F, int JOB_TOKENS>
FN void simt_gemm(const Matmul& a, Team t) {
    using Weights = WeightSlice<F>;
    using Inputs = typename Weights::Inputs;
    constexpr int WARP_TOKENS = JOB_TOKENS == SMALL_JOB ? SMALL_JOB : JOB_TOKENS / 2;
    __shared__ int outputs[JOB_TOKENS];  // Each token's row of y.
    __shared__ int sources[JOB_TOKENS];  // Its row of x.
    Job job = job_of(a, JOB_TOKENS == SMALL_JOB ? t.y : interleaved_job(a, t.y), JOB_TOKENS);
    if (job.count <= 0) return;
    int first_row = SIMT_ROWS * t.x;
    int block_rows = min(SIMT_ROWS, a.rows - first_row);
    pull_rows(job, first_row * bytes_of<F>(a.cols), block_rows * bytes_of<F>(a.cols));

    u8* codebook = t.shared;
    Inputs* inputs = (Inputs*)(codebook + F::CODEBOOK_BYTES);
    StagedRows<F> rows(a, job, t.x, (u8*)(inputs + JOB_TOKENS * CHUNK_SLICES));
    fetch_codebook<F>(a, codebook);
    FEW(i, job.count) {
        outputs[i] = output_row(a, job, i);
        sources[i] = outputs[i] / a.pairs_per_row;
    }
    wait_copies();

    Crews<WARP_TOKENS> crews(job.count);
    int crew = warp() / crews.members;
    int own_tokens = crews.tokens_of(crew);
    int first_col = blockIdx.z * a.gemm.block_cols;
    int end_col = min(first_col + a.gemm.block_cols, a.cols);
    float sums[WARP_TOKENS][LANE_ROWS] = {};
    UNROLL_BY(1) for (int col = first_col; col < end_col; col += rows.COLS) {
        sync_team();  // Every warp is done with the last chunk.
        rows.fetch(col, end_col);
        Weights::template stage_inputs<JOB_TOKENS>(a, sources, job.count, col, inputs);
        sync_team();
        int slices = min(CHUNK_SLICES, (end_col - col) / Weights::COLS);
        UNROLL_BY(1) for (int slice = warp() % crews.members; slice < slices; slice += crews.members) {
            Weights weights[LANE_ROWS];
            UNROLL for (int i = 0; i < LANE_ROWS; i++)
                weights[i].decode(rows.own_row(i, col), slice, codebook);
            // A run may go past the job's last token. Those results are never stored.
            const Inputs* own_inputs = inputs + CHUNK_SLICES * crews.first_token(crew) + slice;
            UNROLL for (int token = 0; token < WARP_TOKENS; token++) {
                if (token % crews.RUN == 0 && token >= own_tokens) break;
                Inputs x = own_inputs[CHUNK_SLICES * token];
                UNROLL for (int i = 0; i < LANE_ROWS; i++)
                    sums[token][i] = weights[i].add_dot(x, sums[token][i]);
            }
        }
    }

    static_assert(RESULT_TOKENS == SIMT_WARPS, "each warp finishes one token of each crew at a time");
    WarpResults* results = (WarpResults*)inputs;
    UNROLL_BY(1) for (int first = 0; first < crews.tokens_each; first += RESULT_TOKENS) {
        sync_team();
        // Registers cannot be indexed, so this goes through all the tokens to find those of this turn.
        UNROLL for (int token = 0; token < WARP_TOKENS; token++) {
            if (token / RESULT_TOKENS * RESULT_TOKENS != first) continue;
            UNROLL for (int i = 0; i < LANE_ROWS; i++)
                results[warp()][token % RESULT_TOKENS][32 * i + lane()] = sums[token][i];
        }
        sync_team();
        UNROLL_BY(1) for (int other = 0; other < crews.count; other++) {
            if (first + warp() >= crews.tokens_of(other)) continue;
            int out = outputs[crews.first_token(other) + first + warp()];
            store_simt_results(a, t.x, results + other * crews.members, crews.members, warp(), out);
        }
    }
    if (gridDim.z > 1) sum_splits_if_last(a, job, first_row, block_rows);
}
