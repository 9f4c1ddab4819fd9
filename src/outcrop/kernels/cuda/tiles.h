// What the products on tensor cores have in common. They work straight from the quantised bytes.
//
// A warp takes 16 rows of weights and 128 columns at a step. The raw bytes are staged in shared memory, where blocks
// of any size can be read cheaply. Lane (g, t) decodes group t of rows g and g + 8 into halves, in registers. A sum's
// terms may come in any order, so those need no shuffle to be an mma's operands, given the same group of the inputs.
#pragma once

FN float bf16_in(u32 pair, int which) { return bits_to_float(which ? pair & 0xffff0000 : pair << 16); }

// `high` is the high byte of 1024, which makes a half of 1024 + code.
template <class F>
FN void decode(u32 (&out)[16], const u8* row, int g, const u8* codebook, u32 high) {
    if constexpr (F::BLOCK > 1) {
        Group<F> group(row, g, codebook);
        UNROLL for (int i = 0; i < 16; i++) {
            u32 scale = pack_half2(group.scale[i / 8], group.scale[i / 8]), which = i % 2 ? 0x4342 : 0x4140;
            if constexpr (F::BIAS == 64) {  // magnitudes and signs. One product moves two signs to bits 15 and 31
                u32 size = dequant_half2(byte_perm(group.codes.sizes[i / 2], high, which), 0x64006400, scale, 0);
                out[i] = size ^ (group.codes.signs[i / 4] * (0x8001u << (15 - i % 4 * 2)) & 0x80008000);
            } else {
                u32 two = byte_perm(group.codes.w[i / 2], high, which);
                u32 offset = F::OFFSET ? pack_half2(group.offset[i / 8], group.offset[i / 8]) : 0;
                out[i] = dequant_half2(two, (0x6400 + F::BIAS) * 0x10001, scale, offset);
            }
        }
    } else {
        u32 raw[8 * F::SIZE];
        load_words<8 * F::SIZE, 16>(raw, row + 32 * F::SIZE * g);
        UNROLL for (int i = 0; i < 16; i++) {
            if constexpr (F::SIZE == 4)
                out[i] = pack_half2(bits_to_float(raw[2 * i]), bits_to_float(raw[2 * i + 1]));
            else if constexpr (same<F, F16>)
                out[i] = raw[i];
            else
                out[i] = pack_half2(bf16_in(raw[i], 0), bf16_in(raw[i], 1));
        }
    }
}

// The matrix row behind row r of a tile. For a mix, a tile has the same 4 rows of each of 4 streams.
FN int row_of(const Matmul& a, int tile, int r) {
    return a.mix.data ? r / 4 * (a.rows / 4) + 4 * tile + r % 4 : 16 * tile + r;
}

// A lane's two rows of a warp's tile. Staged, they are `pitch` bytes apart and keep their offsets from a multiple of
// 16. A row past the matrix's end is not fetched, and gives rubbish that is never stored.
template <class F>
struct Tile {
    const u8* rows[2];
    bool inside[2];
    int pitch;
    u32 high;  // 0x64, hidden from the compiler, which would load a constant anew for every use

    FN Tile(const Matmul& a, const Job& job, int tile) : pitch(a.gemm.pitch), high(0x64 + a.gemm.pitch % 16) {
        UNROLL for (int half = 0; half < 2; half++) {
            int row = row_of(a, tile, lane() / 4 + 8 * half);
            rows[half] = job.weights + row * bytes_of<F>(a.cols), inside[half] = row < a.rows;
        }
    }

    FN const u8* start(int half, int col) const { return rows[half] + (u32)col / F::BLOCK * F::SIZE; }
    FN u8* place(u8* stage, int half) const { return stage + (lane() / 4 + 8 * half) * pitch; }

    // Up to COLS columns.
    template <int COLS>
    FN void fetch(u8* stage, int col, int cols) const {
        UNROLL for (int half = 0; half < 2; half++) {
            int skip = (u32)(u64)start(half, col) & 15, first = 16 * (lane() % 4);
            int bytes = skip - first + (u32)min(cols, COLS) / F::BLOCK * F::SIZE;
            const u8* from = (const u8*)((u64)start(half, col) & ~15ull) + first;
            u8* to = place(stage, half) + first;
            UNROLL for (int at = 0; at < 15 + COLS / F::BLOCK * F::SIZE; at += 64)
                if (inside[half] && at < bytes) copy_async(to + at, from + at);
        }
    }

    // This lane's share of the step that is `step` on from column `col`; zeros past `cols` more columns.
    FN void unpack(u32 (&out)[2][16], u8* stage, int col, int step, int cols, const u8* codebook) const {
        int g = 4 * step + lane() % 4;
        UNROLL for (int half = 0; half < 2; half++) {
            const u8* row = place(stage, half) + ((u32)(u64)start(half, col) & 15);
            if (F::BLOCK > 128 || 32 * g < cols)
                decode<F>(out[half], row, g, codebook, high);
            else UNROLL
                for (int i = 0; i < 16; i++) out[half][i] = 0;
        }
    }
};

// Where the c-th run of 8 inputs lies in a token's staged row, such that a warp's reads meet no bank twice.
FN int swizzled(int c, int token) { return (c & ~15) | ((c & 3) << 2 | (c >> 2 & 3)) ^ (token & 1) << 2; }

// By the j-th 8 inputs of a lane's group.
FN void multiply(float (&sum)[4], const u32 (&w)[2][16], int j, uint4 b) {
    mma(sum, w[0][4 * j], w[1][4 * j], w[0][4 * j + 1], w[1][4 * j + 1], b.x, b.y);
    mma(sum, w[0][4 * j + 2], w[1][4 * j + 2], w[0][4 * j + 3], w[1][4 * j + 3], b.z, b.w);
}

// Loads that can come before await_previous() go to L2: L1 may still hold an earlier layer's values. L2 serves those
// of one line in turn, so only one warp of a block asks.
FN Job job_of(const Matmul& a, int y, int tile) {
    __shared__ u64 words[4];  // the job, and how many jobs or rows there are
    if (team_rank() < 3 && a.routes.jobs) words[team_rank()] = __ldcg((const u64*)(a.routes.jobs + y) + team_rank());
    if (team_rank() == team_size() - 1) words[3] = __ldcg(a.routes.jobs ? a.routes.sizes : a.size);
    sync_team();
    if (!a.routes.jobs) return {(u8*)a.weights, nullptr, y * tile, min(tile, (int)words[3] - y * tile)};
    if (y >= (int)words[3]) return {};
    const u8* source = words[1] ? (const u8*)words[1] + a.weights : nullptr;
    return {(u8*)words[0] + a.weights, source, (int)words[2], (int)(words[2] >> 32)};
}

FN int output_row(const Matmul& a, const Job& job, int i) {
    return a.routes.jobs ? __ldcg(a.routes.order + job.first + i) : job.first + i;
}

FN float fast_silu(float x) { return __fdividef(x, 1 + fast_exp(-x)); }

// For numbers below a million that are not negative.
FN int quotient(int a, int b) { return __fdividef(a + 0.5f, b); }

// A half with none of these bits is below 2^-13. A row of only such values would lose digits as subnormals.
constexpr u32 HALF_LARGE_BITS = 0x7800;
constexpr u32 HALF_INFINITY = 0x7c00;

// The power of two by which a row of inputs is divided before it is rounded to fp16, given its largest magnitude. The
// row's results are multiplied by it again. It is 1 for a row that fp16 holds well, and otherwise it brings the largest
// value between 2^14 and 2^15. It depends on no other row, so a token's results do not depend on its neighbours.
FN float row_scale(float peak) {
    u32 half = float_to_half(peak);
    bool in_range = (half & HALF_LARGE_BITS) && half < HALF_INFINITY;
    if (in_range || peak == 0) return 1;
    int exponent = float_to_bits(peak) >> 23;
    return bits_to_float(max(exponent - 14, 1) << 23);
}

// Eight inputs from column c. Loading is apart from the rest, so that several loads can be in flight.
struct Inputs {
    float4 x[2], up[2];

    template <bool ACTIVE>
    FN void load(const Matmul& a, const float* row, int c) {
        UNROLL for (int i = 0; i < 2; i++) {
            x[i] = c < a.cols ? __ldcg((const float4*)(row + c) + i) : float4{0, 0, 0, 0};
            bool gated = ACTIVE && c < a.cols && a.swiglu;
            up[i] = gated ? __ldcg((const float4*)(row + a.cols + c) + i) : float4{1, 1, 1, 1};
        }
    }

    FN void activate(const Matmul& a) {
        float *v = (float*)x, gain = a.swiglu ? 1 : a.silu_gain;
        if (!gain) return;
        UNROLL for (int i = 0; i < 8; i++)
            v[i] = fast_silu(gain * v[i]) * ((float*)up)[i];
    }

    // The largest magnitude among these and `so_far`.
    FN float peak(float so_far) const {
        UNROLL for (int i = 0; i < 8; i++)
            so_far = fmaxf(so_far, fabsf(((const float*)x)[i]));
        return so_far;
    }

    FN void divide(float power_of_two) {
        float inverse = bits_to_float(2 * float_to_bits(1.0f) - float_to_bits(power_of_two));
        UNROLL for (int i = 0; i < 8; i++)
            ((float*)x)[i] *= inverse;
    }

    FN uint4 as_halves() const {
        return {pack_half2_unclipped(x[0].x, x[0].y), pack_half2_unclipped(x[0].z, x[0].w),
                pack_half2_unclipped(x[1].x, x[1].y), pack_half2_unclipped(x[1].z, x[1].w)};
    }
};

template <class F>
FN void fetch_codebook(const Matmul& a, u8* shared) {
    FEW(i, F::CODEBOOK_BYTES / 16) copy_async(shared + 16 * i, a.codebooks + F::CODEBOOK + 16 * i);
}

// A pulled expert crosses PCIe inside the kernel that uses it, so hits and pulls overlap with no second stream.
FN void pull_rows(const Job& job, i64 first_byte, i64 bytes) {
    if (!job.source) return;
    if ((u64)job.source & 1)
        copy_bytes<true>(job.weights + first_byte, job.source - 1 + first_byte, bytes, 0, 1);
    else
        copy_bytes(job.weights + first_byte, job.source + first_byte, bytes, 0, 1);
    __threadfence();
    sync_team();
}

// A kernel must not end before the one it follows, or the next would not wait for that one.
FN void end_after_previous(const Matmul& a, Team t, bool waiting) {
    if (waiting || (a.inputs_ready && t.x + t.y + blockIdx.z == 0)) await_previous();
}
