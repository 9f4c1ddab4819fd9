// Products for one token at a time, on the ordinary cores.
//
// A block takes a run of whole rows, which is one run of bytes, and fetches all of it before it needs its inputs. A
// thread keeps one group of the inputs in registers and takes that group of every few rows, so all that depends on a
// group's place in its block is worked out once.
#pragma once

// `count` runs of bytes, each a step on from the last.
FN void fetch_runs(u8* to, int to_step, const u8* from, i64 from_step, int count, int bytes, bool just_written) {
#ifdef BULK_COPIES
    if (team_rank()) return;
    Bulk::expect(count * bytes, just_written);
    UNROLL_BY(1) for (; count--; to += to_step, from += from_step)
        Bulk::copy(to, from, bytes);
#else
    UNROLL_BY(1) for (; count--; to += to_step, from += from_step)
        EACH(i, bytes / 16) copy_async(to + 16 * i, from + 16 * i);
#endif
}

FN void finish_runs() {
#ifdef BULK_COPIES
    if (team_rank() == 0) Bulk::finish();
#endif
    wait_copies();
    sync_team();
}

FN float4 active_inputs(const Matmul& a, const float* x, int i) {
    float4 v = __ldcg((const float4*)x + i);
    if (!a.swiglu && !a.silu_gain) return v;
    float4 up = a.swiglu ? __ldcg((const float4*)(x + a.cols) + i) : float4{1, 1, 1, 1};
    float gain = a.swiglu ? 1 : a.silu_gain;
    return {fast_silu(gain * v.x) * up.x, fast_silu(gain * v.y) * up.y, fast_silu(gain * v.z) * up.z,
            fast_silu(gain * v.w) * up.w};
}

// For quantised weights, inputs are rounded to int8 with a scale per group, as on the CPU.
template <class F, bool FLOATS = F::BLOCK == 1>
struct Operand {
    u32 w[8];
    int sums[2] = {};
    float scale;

    FN Operand(const Matmul& a, const float* x, int g, u8* staged) {
        float* scales = (float*)(staged + a.cols);
        UNROLL_BY(1) for (int first = team_rank(); first - lane() < a.cols / 4; first += 4 * team_size()) {
            float4 v[4];
            UNROLL for (int j = 0; j < 4; j++)
                v[j] = first + j * team_size() < a.cols / 4 ? active_inputs(a, x, first + j * team_size()) : float4{};
            UNROLL for (int j = 0; j < 4; j++) {
                int i = first + j * team_size();
                if (i - lane() >= a.cols / 4) break;
                auto size = [](float x) { return float_to_bits(x) & 0x7fffffff; };  // as integers, so that a NaN wins
                u32 largest = max(max(size(v[j].x), size(v[j].y)), max(size(v[j].z), size(v[j].w)));
                float top = max(1e-30f, bits_to_float(warp_reduce<8>(largest, Max{}))), inverse = __fdividef(127, top);
                auto rounded = [&](float x) { return float_to_bits(fmaf(x, inverse, 3 << 22)); };  // in the low bits
                auto two = [&](float low, float high) { return byte_perm(rounded(low), rounded(high), 0x40); };
                if (i >= a.cols / 4) continue;
                ((u32*)staged)[i] = byte_perm(two(v[j].x, v[j].y), two(v[j].z, v[j].w), 0x5410);
                if (i % 8 == 0) scales[i / 8] = top * (1.0f / 127);
            }
        }
        finish_runs();
        load_words<8, 16>(w, staged + 32 * g), scale = scales[g];
        UNROLL for (int i = 0; i < 8; i++)
            sums[i / 4 * F::HALVES] = dp4a(ONES, w[i], sums[i / 4 * F::HALVES]);
    }

    FN float times(const u8* row, int g, int, const u8* codebook) const {
        Group<F> group(row, g, codebook);
        constexpr bool SIGNS = F::BIAS == 64;  // then codes are magnitudes, and negative ones are taken off twice
        int dots[2] = {}, negative[2] = {};
        UNROLL for (int i = 0; i < 8; i++) {
            int h = i / 4 * F::HALVES;
            u32 codes = SIGNS ? group.codes.sizes[i] : group.codes.w[i];
            dots[h] = dp4a(codes, w[i], dots[h]);
            if constexpr (SIGNS) {  // one product moves four signs to the tops of four bytes
                u32 four = group.codes.signs[i / 2] & (i % 2 ? 0xf0 : 15);
                u32 minus = spread_sign_bits(four * (i % 2 ? 0x01020408 : 0x10204080));
                negative[h] = dp4a(codes & minus, w[i], negative[h]);
            }
        }
        float sum = 0;
        UNROLL for (int h = 0; h <= F::HALVES; h++) {
            sum = fmaf(group.scale[h], dots[h] - (SIGNS ? 2 * negative[h] : F::BIAS * sums[h]), sum);
            if (F::OFFSET) sum = fmaf(group.offset[h], sums[h], sum);
        }
        return sum * scale;
    }
};

// For float weights a group is every so many runs of 16 bytes, so that a warp's reads are adjacent.
template <class F>
struct Operand<F, true> {
    static constexpr int RUNS = 2 * F::SIZE, FOURS = 8 / RUNS;  // in a group; float4s of inputs for a run
    float4 x[8];

    FN Operand(const Matmul& a, const float* inputs, int g, u8* staged) {
        auto at = [&](int i) { return (i / FOURS * (a.cols / 32) + g) * FOURS + i % FOURS; };
        bool active = a.swiglu || a.silu_gain;
        if (active)
            FEW(i, a.cols / 4) ((float4*)staged)[i] = active_inputs(a, inputs, i);
        else if (a.inputs_ready) UNROLL
            for (int i = 0; i < 8; i++) x[i] = __ldcg((const float4*)inputs + at(i));
        else UNROLL
            for (int i = 0; i < 8; i++) x[i] = ((const float4*)inputs)[at(i)];  // L1 is safe after the wait
        finish_runs();
        if (active) UNROLL
            for (int i = 0; i < 8; i++) x[i] = ((const float4*)staged)[at(i)];
    }

    FN float times(const u8* row, int g, int groups, const u8*) const {
        float sums[2] = {};
        UNROLL for (int run = 0; run < RUNS; run++) {
            u32 w[4];
            load_words<4, 16>(w, row + 16 * (run * groups + g));
            UNROLL for (int i = 0; i < 4 * FOURS; i++) {
                u32 word = w[i / FOURS];
                float weight = same<F, F16>    ? half_to_float(word >> i % 2 * 16)
                               : same<F, BF16> ? bf16_in(word, i % 2)
                                               : bits_to_float(word);
                sums[i % 2] = fmaf(weight, ((const float*)x)[4 * FOURS * run + i], sums[i % 2]);
            }
        }
        return sums[0] + sums[1];
    }
};

// Sums each row's parts, in 2^a.gemv.lane_bits lanes. For a mix, neighbouring lanes have the same row of the four
// streams.
FN void store_sums(const Matmul& a, const float* parts, int out, int first, int rows) {
    int groups = (u32)a.cols / 32, lanes = 1 << a.gemv.lane_bits, bits = a.gemv.lane_bits + (a.mix.data ? 2 : 0);
    UNROLL_BY(1) for (int i = team_rank(); i - lane() < rows << bits; i += team_size()) {
        int stream = (i & (1 << bits) - 1) >> a.gemv.lane_bits, r = min(i >> bits, rows - 1);
        float sum = 0, mixed = a.mix.data ? __ldcg(a.mix[out] + stream * (a.rows / 4) + first + r) : 0;
        const float* own = parts + (stream * a.gemv.block_rows + r) * (groups | 1);
        UNROLL_BY(5) for (int j = i & lanes - 1; j < groups; j += lanes)
            sum += own[j];
        UNROLL_BY(1) for (int step = 1; step < 1 << bits; step *= 2) {
            if (step == lanes) sum = __fdividef(mixed / 4, 1 + fast_exp(-sum));
            sum += __shfl_xor_sync(~0u, sum, step);
        }
        if (i == r << bits) a.y[out][first + r] = sum;
    }
}

// A block takes a.gemv.block_rows rows, or for a mix the same a.gemv.block_rows rows of each of 4 streams.
template <class F>
FN void gemv(const Matmul& a, Team t) {
    __shared__ int outputs[8];
    if (a.inputs_ready)
        release_next();
    else if (!a.weights_ready)
        await_inputs();
    bool waiting = a.weights_ready && !a.inputs_ready;
    Job job = a.routes.jobs ? job_of(a, t.y, 1) : Job{(u8*)a.weights, nullptr, 0, 1};
    if (job.count > 0) {
        int streams = a.mix.data ? 4 : 1, stride = a.mix.data ? a.rows / 4 : a.rows, bytes = bytes_of<F>((u32)a.cols);
        int first = t.x * a.gemv.block_rows, rows = min(a.gemv.block_rows, stride - first),
            run = rows * bytes + 15 & ~15;
        u8 *weights = t.shared + F::CODEBOOK_BYTES, *inputs = weights + streams * a.gemv.block_rows * bytes + 16;
        i64 start = (i64)first * bytes;
        pull_rows(job, start, run);
        fetch_runs(weights, a.gemv.block_rows * bytes, job.weights + start, (i64)stride * bytes, streams, run,
                   job.source);
        fetch_codebook<F>(a, t.shared);
        if (team_rank() < job.count) outputs[team_rank()] = output_row(a, job, team_rank());
        int groups = (u32)a.cols / 32, at_once = quotient(team_size(), groups);
        int own = quotient(team_rank(), groups), g = team_rank() - own * groups;
        float* parts = (float*)(inputs + a.gemv.input_bytes);
        sync_team();
        if (waiting) await_inputs(), waiting = false;
        UNROLL_BY(1) for (int token = 0; token < job.count; token++) {
            Operand<F> x(a, a.x[quotient(outputs[token], a.pairs_per_row)], g, inputs);
            if (own < at_once) UNROLL_BY(2)
                for (int r = own; r < (streams - 1) * a.gemv.block_rows + rows; r += at_once)
                    parts[r * (groups | 1) + g] = x.times(weights + r * bytes, g, groups, t.shared);
            sync_team();
            store_sums(a, parts, outputs[token], first, rows);
        }
    }
    end_after_previous(a, t, waiting);
}
