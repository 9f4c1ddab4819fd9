// What all matmuls on the GPU have in common: their jobs, their inputs, the mix, and overlap with other kernels.
//
// gemv.h takes one token at a time, gemv_stream.h up to 4, gemm_small.h up to 8, and gemm.h many. matmul_exact.h takes
// what they cannot. In each, the grid's x counts runs of the matrix's rows, y counts jobs, and z, if it is used, splits
// the columns.
#pragma once

constexpr int SMALL_JOB = 8;  // The most tokens in a job of any kernel but gemm.

// a / b, for numbers from 0 to a million. It is several times quicker than an integer division.
FN int quotient(int a, int b) { return __fdividef(a + 0.5f, b); }

// One of the two BF16 values in a word.
FN float bf16_in(u32 pair, int which) { return bits_to_float(which ? pair & 0xffff0000 : pair << 16); }

// ---- Overlap. In a short step a matmul starts while the previous kernel still runs, and fetches its weights.

// Returns whether the block has yet to call await_inputs() before it reads x.
FN bool start_matmul(const Matmul& a) {
    if (a.inputs_ready) {
        release_next();
    } else if (!a.weights_ready) {
        await_inputs();
    }
    return a.weights_ready && !a.inputs_ready;
}

// A kernel must not end before the one that it follows, or the next would not wait for that one. If no block has had
// to wait, the first does.
FN void end_matmul(const Matmul& a, Team t, bool must_wait) {
    if (must_wait || (a.inputs_ready && t.x + t.y + blockIdx.z == 0)) await_previous();
}

// ---- Jobs

// Job y, with its addresses moved on to this matrix. A matmul without routes has a job for each `job_tokens`
// rows of x. A job that does not exist has a count of 0 or less. The whole block must call this.
//
// These loads may come before await_previous(), so they go to L2: L1 may still hold an earlier layer's values. L2
// serves the loads of one line in turn, so only a few threads of the block ask.
FN Job job_of(const Matmul& a, int y, int job_tokens) {
    // These are the words of a Job, and then the number of jobs or rows.
    enum { WEIGHTS, SOURCE, FIRST_AND_COUNT, EARLY, EARLY_BYTES, TOTAL };
    __shared__ u64 words[TOTAL + 1];
    if (team_rank() < TOTAL && a.routed()) words[team_rank()] = __ldcg((const u64*)(a.routes.jobs + y) + team_rank());
    if (team_rank() == team_size() - 1) words[TOTAL] = __ldcg(a.routed() ? &a.routes.job_count() : a.size);
    sync_team();
    if (!a.routed()) {
        int first = y * job_tokens;
        return {(u8*)a.weights, nullptr, first, min(job_tokens, (int)words[TOTAL] - first)};
    }
    if (y >= (int)words[TOTAL]) return {};
    const u8* source = words[SOURCE] ? (const u8*)words[SOURCE] + a.weights : nullptr;
    u8* weights = (u8*)words[WEIGHTS] + a.weights;
    int first = words[FIRST_AND_COUNT];
    int count = words[FIRST_AND_COUNT] >> 32;
    const u8* early = (const u8*)(words[EARLY] + a.weights);
    i64 early_bytes = (i64)words[EARLY_BYTES] - a.weights;  // It is negative if they end before this matrix.
    return {weights, source, first, count, early, early_bytes};
}

// The row of y for a job's i-th token. Divided by a.pairs_per_row, it is that token's row of x.
FN int output_row(const Matmul& a, const Job& job, int i) {
    return a.routed() ? __ldcg(a.routes.order + job.first + i) : job.first + i;
}

// If the job's expert is a pull, the block first copies its own rows to their place in VRAM: from RAM, unless they have
// come early. So hits and pulls overlap within one kernel, with no second stream.
FN void pull_rows(const Job& job, i64 first_byte, i64 bytes) {
    if (!job.source) return;
    if (job.swaps()) {
        copy_bytes<true>(job.weights + first_byte, job.swap_source() + first_byte, bytes, 0, 1);
    } else {
        bool came_early = first_byte + bytes <= job.early_bytes;
        if (came_early) __threadfence();  // L1 may still hold what lay there for an earlier layer.
        copy_bytes(job.weights + first_byte, (came_early ? job.early : job.source) + first_byte, bytes, 0, 1);
    }
    __threadfence();
    sync_team();
}

// ---- Fetching into shared memory

template <class F>
FN void fetch_codebook(const Matmul& a, u8* shared) {
    FEW(i, F::CODEBOOK_BYTES / 16) copy_async(shared + 16 * i, a.codebooks + F::CODEBOOK + 16 * i);
}

// Starts to fetch `count` runs of bytes, each a step on from the last. `just_written` says that this block has stored
// those bytes itself. `round` counts the block's earlier calls, whose runs must have been waited for.
FN void fetch_runs(u8* to, int to_step, const u8* from, i64 from_step, int count, int bytes, bool just_written,
                   int round = 0) {
#ifdef BULK_COPIES
    if (team_rank() != 0) return;
    Bulk::expect(count * bytes, just_written, round);
#endif
    UNROLL_BY(1) for (; count--; to += to_step, from += from_step) {
#ifdef BULK_COPIES
        Bulk::copy(to, from, bytes);
#else
        EACH(i, bytes / 16) copy_async(to + 16 * i, from + 16 * i);
#endif
    }
}

// Waits for the latest round's runs and for every other copy of the block. It is also a barrier.
FN void wait_runs(int round = 0) {
#ifdef BULK_COPIES
    if (team_rank() == 0) Bulk::wait(round);
#endif
    wait_copies();
    sync_team();
}

// ---- The activation

FN float fast_silu(float x) { return __fdividef(x, 1 + fast_exp(-x)); }

// Both activations are silu(gain * x) * up. Without SwiGLU, `up` is 1.
FN float activation_gain(const Matmul& a) { return a.swiglu ? 1 : a.silu_gain; }

FN float4 activated(float gain, float4 x, float4 up) {
    return {fast_silu(gain * x.x) * up.x, fast_silu(gain * x.y) * up.y, fast_silu(gain * x.z) * up.z,
            fast_silu(gain * x.w) * up.w};
}

// ---- Rounding inputs to int8

// Adding this rounds a float to an integer, which is then in its lowest bits.
constexpr float ROUNDER = 0x1.8p23f;

// The largest magnitude, as an integer, so that a NaN wins and reaches the result.
FN u32 peak_bits(float4 x) {
    auto magnitude = [](float value) { return float_to_bits(value) & ~SIGN_BIT; };
    return max(max(magnitude(x.x), magnitude(x.y)), max(magnitude(x.z), magnitude(x.w)));
}

// The largest of those in LANES neighbouring lanes. It is never 0.
template <int LANES>
FN float shared_peak(u32 bits) {
    return max(1e-30f, bits_to_float(warp_reduce<LANES>(bits, Max{})));
}

// Four inputs times `inverse`, as signed bytes.
FN u32 as_bytes(float4 x, float inverse) {
    auto rounded = [&](float value) { return float_to_bits(fmaf(value, inverse, ROUNDER)); };
    auto two_bytes = [&](float low, float high) { return byte_perm(rounded(low), rounded(high), 0x40); };
    return byte_perm(two_bytes(x.x, x.y), two_bytes(x.z, x.w), 0x5410);
}

// ---- The mix of a hyper-connection (see common/hyper_connection.h)
//
// If a.mix is set, the matrix is a hyper-connection's `up`. Its rows are HYPER_STREAMS equal parts, one for each
// stream, and its results are gates that are never stored. A block takes the same rows of every part, so that it can
// weigh a.mix by their gates and store the mean over the streams. Any other matrix is one part.

FN int parts_of(const Matmul& a) { return a.mix ? HYPER_STREAMS : 1; }
FN int stream_rows(const Matmul& a) { return a.rows / HYPER_STREAMS; }
FN int part_rows(const Matmul& a) { return a.mix ? stream_rows(a) : a.rows; }

// What one stream adds to the mix.
FN float mix_term(float normed, float gate) { return __fdividef(normed / HYPER_STREAMS, 1 + fast_exp(-gate)); }

// ---- Split columns

// The sum of `count` partial results that lie `stride` floats apart. They are added in order, so that the sum does not
// depend on which block ended first.
FN float sum_partials(const float* partial, u32 count, int stride) {
    constexpr int IN_FLIGHT = 12;
    float sum = 0;
    for (int first = 0; first < count; first += IN_FLIGHT) {
        float parts[IN_FLIGHT];
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            parts[i] = first + i < count ? __ldcg(partial + (first + i) * stride) : 0;
        }
        UNROLL for (int i = 0; i < IN_FLIGHT; i++)
            sum += parts[i];
    }
    return sum;
}
