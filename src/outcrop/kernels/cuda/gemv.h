// Matmuls for one token at a time, on the ordinary cores.
//
// A block takes a run of whole rows, which is one run of bytes, and fetches it before it needs its inputs. A thread
// keeps one group of the inputs in registers and takes that group of every few rows, so all that depends on a group's
// place in its block is worked out once. The threads' results meet in shared memory, where they are summed.
//
// Preparing the inputs takes as long as several rows. So for a large matrix that gemv_stream.h does not take, there are
// only as many blocks as run at once. Each multiplies one round of its rows while the next arrives.
#pragma once

// Inputs 4i to 4i + 3 of a row, after the activation.
FN float4 load_activated(const Matmul& a, const float* row, int i) {
    float4 x = __ldcg((const float4*)row + i);
    if (!a.activates()) return x;
    float4 up = a.swiglu ? __ldcg((const float4*)(row + a.cols) + i) : float4{1, 1, 1, 1};
    return activated(activation_gain(a), x, up);
}

// Rounds N rows of inputs to int8, with a scale for each group, as on the CPU. In `staged`, each gets input_bytes: its
// codes, and then its scales. The whole block must call this.
template <int N>
FN void stage_in_int8(const Matmul& a, const float* const (&rows)[N], u8* staged) {
    constexpr int IN_FLIGHT = 4;
    int fours = a.cols / 4;
    // A warp stays in these loops while its first lane has work, since all its lanes take part in the shuffles.
    UNROLL_BY(1) for (int first = team_rank(); first - lane() < fours; first += IN_FLIGHT / N * team_size()) {
        float4 x[IN_FLIGHT];
        UNROLL for (int j = 0; j < IN_FLIGHT; j++) {
            int i = first + j / N * team_size();
            x[j] = i < fours ? load_activated(a, rows[j % N], i) : float4{};
        }
        UNROLL for (int j = 0; j < IN_FLIGHT; j++) {
            int i = first + j / N * team_size();
            if (i - lane() >= fours) break;
            float peak = shared_peak<8>(peak_bits(x[j]));  // Eight lanes hold one group.
            float inverse = __fdividef(127, peak);
            if (i >= fours) continue;
            u8* codes = staged + j % N * a.gemv.input_bytes;
            ((u32*)codes)[i] = as_bytes(x[j], inverse);
            if (i % 8 == 0) ((float*)(codes + a.cols))[i / 8] = peak * (1.0f / 127);
        }
    }
}

// One thread's group of a token's inputs. The whole block must call load() together, with `staged` as its scratch
// memory. That also waits for the weights, once its own loads are under way.
//
// For quantised weights the inputs are in int8.
template <class F, bool QUANTIZED = is_quantized<F>>
struct InputGroup {
    u32 w[8];
    int sums[2] = {};  // The sum of the inputs under each of the weights' scales.
    float scale;

    // Which of the weights' scales word i meets.
    static FN int scale_of(int i) { return i * F::GROUP_SCALES / 8; }

    FN void load(const Matmul& a, const float* row, int g, u8* staged) {
        stage_in_int8<1>(a, {row}, staged);
        wait_runs();
        take(a, staged, g);
    }

    // Takes group g of a row that stage_in_int8() has left at `codes`.
    FN void take(const Matmul& a, const u8* codes, int g) {
        load_words<8, 16>(w, codes + GROUP * g);
        scale = ((const float*)(codes + a.cols))[g];
        UNROLL for (int i = 0; i < 8; i++)
            sums[scale_of(i)] = dp4a(ONES, w[i], sums[scale_of(i)]);
    }

    // The dot product with group g of a row of weights.
    FN float dot(const u8* row, int g, int, const u8* codebook) const { return dot(Group<F>(row, g, codebook)); }

    // Where codes have signs, it takes all the magnitudes, and then subtracts the negative ones twice.
    FN float dot(const Group<F>& group) const {
        int dots[2] = {};
        int negative[2] = {};
        UNROLL for (int i = 0; i < 8; i++) {
            int h = scale_of(i);
            u32 codes = F::HAS_SIGNS ? group.codes.magnitudes[i] : group.codes.w[i];
            dots[h] = dp4a(codes, w[i], dots[h]);
            if constexpr (F::HAS_SIGNS) {
                // One multiplication moves four signs to the tops of four bytes.
                u32 signs = group.codes.signs[i / 2] & (i % 2 ? 0xf0 : 0x0f);
                u32 minus = spread_sign_bits(signs * (i % 2 ? 0x01020408 : 0x10204080));
                negative[h] = dp4a(codes & minus, w[i], negative[h]);
            }
        }
        float sum = 0;
        UNROLL for (int h = 0; h < F::GROUP_SCALES; h++) {
            sum = fmaf(group.scale[h], dots[h] - (F::HAS_SIGNS ? 2 * negative[h] : F::BIAS * sums[h]), sum);
            if (F::HAS_OFFSET) sum = fmaf(group.offset[h], sums[h], sum);
        }
        return sum * scale;
    }
};

// For float weights the inputs stay floats. A group is then not adjacent columns, but every `groups`-th run of 16 bytes
// of the row, so that a warp's reads are adjacent.
template <class F>
struct InputGroup<F, false> {
    static constexpr int RUNS = GROUP * F::SIZE / 16;
    static constexpr int FOURS_PER_RUN = 8 / RUNS;
    float4 x[8];

    FN void load(const Matmul& a, const float* row, int g, u8* staged) {
        auto place = [&](int i) {
            return (i / FOURS_PER_RUN * (a.cols / GROUP) + g) * FOURS_PER_RUN + i % FOURS_PER_RUN;
        };
        bool activates = a.activates();
        if (activates) {
            // Several threads hold each group, so the block works the activation out once for all of them.
            FEW(i, a.cols / 4) ((float4*)staged)[i] = load_activated(a, row, i);
        } else if (a.inputs_ready) {
            UNROLL for (int i = 0; i < 8; i++)
                x[i] = __ldcg((const float4*)row + place(i));
        } else {
            // The block has waited for the previous kernel, so L1 is safe.
            UNROLL for (int i = 0; i < 8; i++)
                x[i] = ((const float4*)row)[place(i)];
        }
        wait_runs();
        if (activates) {
            UNROLL for (int i = 0; i < 8; i++)
                x[i] = ((const float4*)staged)[place(i)];
        }
    }

    static FN float weight_in(const u32 (&run)[4], int i) {
        u32 word = run[i / FOURS_PER_RUN];
        if constexpr (same<F, F16>) return half_to_float(word >> (i % 2 * 16));
        return same<F, BF16> ? bf16_in(word, i % 2) : bits_to_float(word);
    }

    FN float dot(const u8* row, int g, int groups, const u8*) const {
        float sums[2] = {};  // Two chains of additions overlap.
        UNROLL for (int run = 0; run < RUNS; run++) {
            u32 w[4];
            load_words<4, 16>(w, row + 16 * (run * groups + g));
            UNROLL for (int i = 0; i < 4 * FOURS_PER_RUN; i++) {
                sums[i % 2] = fmaf(weight_in(w, i), ((const float*)x)[4 * FOURS_PER_RUN * run + i], sums[i % 2]);
            }
        }
        return sums[0] + sums[1];
    }
};

// Floats between the dot products of two rows. An odd number spreads the rows over the banks.
FN int dots_pitch(int groups) { return groups | 1; }

// Sums each row's dot products, in 2^lane_bits neighbouring lanes, and stores the sums in row `out` of y. For a mix,
// the same row of the other streams is in the next lanes, so the same shuffles go on to sum over the streams.
FN void store_sums(const Matmul& a, const float* dots, int out, int first_row, int rows) {
    constexpr int STREAM_BITS = 2;
    static_assert(1 << STREAM_BITS == HYPER_STREAMS);
    int groups = (u32)a.cols / GROUP;
    int row_lanes = 1 << a.gemv.lane_bits;
    int result_bits = a.gemv.lane_bits + (a.mix ? STREAM_BITS : 0);  // 2^result_bits lanes make one result.
    UNROLL_BY(1) for (int i = team_rank(); i - lane() < rows << result_bits; i += team_size()) {
        int stream = (i & ((1 << result_bits) - 1)) >> a.gemv.lane_bits;
        int r = min(i >> result_bits, rows - 1);
        float sum = 0;
        float normed = a.mix ? __ldcg(a.mix[out] + stream * stream_rows(a) + first_row + r) : 0;
        const float* own = dots + (stream * a.gemv.round_rows + r) * dots_pitch(groups);
        UNROLL_BY(5) for (int g = i & (row_lanes - 1); g < groups; g += row_lanes)
            sum += own[g];
        UNROLL_BY(1) for (int step = 1; step < 1 << result_bits; step *= 2) {
            if (step == row_lanes) sum = mix_term(normed, sum);  // Only a mix gets this far.
            sum += __shfl_xor_sync(~0u, sum, step);
        }
        if (i == r << result_bits) a.y[out][first_row + r] = sum;
    }
}

// A block takes block_rows rows of each part of the matrix, and its job's tokens one after another. In rounds, a job
// has only one token. Shared memory holds the codebook, the rows of one round or of two, 16 spare bytes, the staged
// inputs, and the dot products.
template <class F, bool IN_ROUNDS>
FN void multiply_rows(const Matmul& a, const Team& t) {
    __shared__ int outputs[SMALL_JOB];
    bool must_wait = start_matmul(a);
    Job job = a.routed() ? job_of(a, t.y, 1) : Job{(u8*)a.weights, nullptr, 0, 1};
    if (job.count > 0) {
        int parts = parts_of(a);
        int part_size = part_rows(a);
        int row_bytes = bytes_of<F>((u32)a.cols);
        const int& round_rows = a.gemv.round_rows;
        const int& block_rows = IN_ROUNDS ? a.gemv.block_rows : round_rows;
        int first_row = t.x * block_rows;
        int end_row = min(first_row + block_rows, part_size);
        int stage_bytes = parts * round_rows * row_bytes;
        u8* codebook = t.shared;
        u8* stages = codebook + F::CODEBOOK_BYTES;
        u8* staged = stages + (IN_ROUNDS ? 2 : 1) * stage_bytes + 16;
        auto bytes_in = [&](int rows) { return (rows * row_bytes + 15) & ~15; };
        auto stage = [&](int round) { return stages + round % 2 * stage_bytes; };
        auto fetch = [&](int row, int round) {
            fetch_runs(stage(round), round_rows * row_bytes, job.weights + (i64)row * row_bytes,
                       (i64)part_size * row_bytes, parts, bytes_in(min(round_rows, end_row - row)), job.source, round);
        };

        pull_rows(job, (i64)first_row * row_bytes, bytes_in(end_row - first_row));
        fetch(first_row, 0);
        fetch_codebook<F>(a, codebook);
        if (team_rank() < job.count) outputs[team_rank()] = output_row(a, job, team_rank());

        // The block takes `rows_at_once` rows at a time, with a thread for each group. Any other threads stand by.
        int groups = (u32)a.cols / GROUP;
        int rows_at_once = quotient(team_size(), groups);
        int own_row = quotient(team_rank(), groups);
        int g = team_rank() - own_row * groups;
        float* dots = (float*)(staged + a.gemv.input_bytes);
        sync_team();
        if (must_wait) {
            await_inputs();
            must_wait = false;
        }
        UNROLL_BY(1) for (int token = 0; token < job.count; token++) {
            InputGroup<F> x;
            x.load(a, a.x[quotient(outputs[token], a.pairs_per_row)], g, staged);
            UNROLL_BY(1) for (int round = 0;; round++) {
                int row = first_row + round * round_rows;
                int rows = min(round_rows, end_row - row);
                bool is_last = !IN_ROUNDS || row + rows == end_row;
                if (!is_last) fetch(row + rows, round + 1);
                const u8* weights = stage(round);
                if (own_row < rows_at_once) {
                    UNROLL_BY(2) for (int r = own_row; r < (parts - 1) * round_rows + rows; r += rows_at_once) {
                        dots[r * dots_pitch(groups) + g] = x.dot(weights + r * row_bytes, g, groups, codebook);
                    }
                }
                sync_team();
                store_sums(a, dots, outputs[token], row, rows);
                if (is_last) break;
                wait_runs(round + 1);
            }
        }
    }
    end_matmul(a, t, must_wait);
}

// With one round it needs fewer registers, so that the next kernel can start beside it.
template <class F>
FN void gemv(const Matmul& a, Team t) {
    multiply_rows<F, false>(a, t);
}

template <class F>
FN void gemv_rounds(const Matmul& a, Team t) {
    multiply_rows<F, true>(a, t);
}
