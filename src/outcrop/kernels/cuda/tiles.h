// What the matmuls on tensor cores have in common. They work straight from the quantised bytes.
//
// A warp takes a tile of 16 rows of weights, and a step of 128 columns at a time. The raw bytes are staged in shared
// memory, where blocks of any size can be read cheaply. Lane (g, t), with g = lane / 4 and t = lane % 4, decodes group
// t of rows g and g + 8 into halves, in registers. The terms of a sum may come in any order, so those halves need no
// shuffle to be the operands of an mma, as long as the lane meets them with the same group of the inputs.
#pragma once

constexpr int TILE_ROWS = 16;
constexpr int STEP_COLS = 4 * GROUP;
constexpr int STEP_CHUNKS = STEP_COLS / 8;  // A step of one token's inputs, in chunks of 8 halves.

// ---- Weights

// A byte below this half's high byte makes the half 1024 + that byte, so a code needs no conversion.
constexpr u32 HALF_1024 = 0x6400;

FN u32 both_halves(u32 half) { return half * 0x10001; }

// Group g of a row, as 16 pairs of halves. `high_byte` is that of HALF_1024.
// A weight beyond the range of a half becomes infinite, which fails the request. See memory/weight_range.py.
template <class F>
FN void decode(u32 (&out)[16], const u8* row, int g, const u8* codebook, u32 high_byte) {
    if constexpr (is_quantized<F>) {
        Group<F> group(row, g, codebook);
        UNROLL for (int i = 0; i < 16; i++) {
            u32 scale = pack_half2(group.scale[i / 8], group.scale[i / 8]);
            u32 two_codes = i % 2 ? 0x4342 : 0x4140;
            if constexpr (F::HAS_SIGNS) {
                u32 magnitudes = byte_perm(group.codes.magnitudes[i / 2], high_byte, two_codes);
                u32 scaled = dequant_half2(magnitudes, both_halves(HALF_1024), scale, 0);
                // One multiplication moves two signs to bits 15 and 31.
                u32 signs = (group.codes.signs[i / 4] * (0x8001u << (15 - i % 4 * 2))) & 0x80008000;
                out[i] = scaled ^ signs;
            } else {
                u32 codes = byte_perm(group.codes.w[i / 2], high_byte, two_codes);
                u32 offset = F::HAS_OFFSET ? pack_half2(group.offset[i / 8], group.offset[i / 8]) : 0;
                out[i] = dequant_half2(codes, both_halves(HALF_1024 + F::BIAS), scale, offset);
            }
        }
    } else {
        u32 raw[8 * F::SIZE];
        load_words<8 * F::SIZE, 16>(raw, row + GROUP * F::SIZE * g);
        UNROLL for (int i = 0; i < 16; i++) {
            if constexpr (same<F, F32>) {
                out[i] = pack_half2(bits_to_float(raw[2 * i]), bits_to_float(raw[2 * i + 1]));
            } else if constexpr (same<F, F16>) {
                out[i] = raw[i];
            } else {
                out[i] = pack_half2(bf16_in(raw[i], 0), bf16_in(raw[i], 1));
            }
        }
    }
}

constexpr int MIX_ROWS = TILE_ROWS / HYPER_STREAMS;  // For a mix, a tile has the same few rows of each stream.

// The row of the matrix that is row r of a tile.
FN int row_of(const Matmul& a, int tile, int r) {
    return a.mix ? r / MIX_ROWS * stream_rows(a) + MIX_ROWS * tile + r % MIX_ROWS : TILE_ROWS * tile + r;
}

// A lane's two rows of its warp's tile. In a stage, rows are `pitch` bytes apart, and each keeps its offset from a
// multiple of 16, since copies must be aligned. A row past the matrix's end is not fetched. It gives rubbish, which is
// never stored.
template <class F>
struct Tile {
    const u8* rows[2];
    bool inside[2];
    int pitch;
    u32 high_byte;  // It is a constant, but hidden from the compiler, which would load it anew for every use.

    FN Tile(const Matmul& a, const Job& job, int tile)
        : pitch(a.gemm.pitch), high_byte((HALF_1024 >> 8) + a.gemm.pitch % 16) {
        UNROLL for (int half = 0; half < 2; half++) {
            int row = row_of(a, tile, lane() / 4 + 8 * half);
            rows[half] = job.weights + row * bytes_of<F>(a.cols);
            inside[half] = row < a.rows;
        }
    }

    FN const u8* start(int half, int col) const { return rows[half] + (u32)col / F::BLOCK * F::SIZE; }
    FN int misalignment(int half, int col) const { return (u32)(u64)start(half, col) & 15; }
    FN u8* place(u8* stage, int half) const { return stage + (lane() / 4 + 8 * half) * pitch; }

    // Starts to fetch COLS columns from `col` on, or `cols_left` if those are fewer. Four lanes share each row.
    template <int COLS>
    FN void fetch(u8* stage, int col, int cols_left) const {
        UNROLL for (int half = 0; half < 2; half++) {
            int first = 16 * (lane() % 4);
            int bytes = misalignment(half, col) - first + (u32)min(cols_left, COLS) / F::BLOCK * F::SIZE;
            const u8* from = (const u8*)((u64)start(half, col) & ~15ull) + first;
            u8* to = place(stage, half) + first;
            UNROLL for (int at = 0; at < 15 + COLS / F::BLOCK * F::SIZE; at += 4 * 16) {
                if (inside[half] && at < bytes) copy_async(to + at, from + at);
            }
        }
    }

    // One of the lane's rows, in a stage that was fetched from `col`.
    FN const u8* staged_row(u8* stage, int half, int col) const {
        return place(stage, half) + (u32)misalignment(half, col);
    }

    static FN bool has_group(int g, int cols_left) { return F::BLOCK > STEP_COLS || GROUP * g < cols_left; }

    // Decodes this lane's share of one step of such a stage. Past `cols_left` it gives zeros.
    FN void unpack(u32 (&out)[2][16], u8* stage, int col, int step, int cols_left, const u8* codebook) const {
        int g = 4 * step + lane() % 4;
        UNROLL for (int half = 0; half < 2; half++) {
            if (has_group(g, cols_left)) {
                decode<F>(out[half], staged_row(stage, half, col), g, codebook, high_byte);
            } else {
                UNROLL for (int i = 0; i < 16; i++)
                    out[half][i] = 0;
            }
        }
    }
};

// sum[16 rows x 8 tokens] += the j-th 8 weights of each lane's group, times `inputs`: the same 8 of token g.
FN void multiply_chunk(float (&sum)[4], const u32 (&w)[2][16], int j, uint4 inputs) {
    mma(sum, w[0][4 * j], w[1][4 * j], w[0][4 * j + 1], w[1][4 * j + 1], inputs.x, inputs.y);
    mma(sum, w[0][4 * j + 2], w[1][4 * j + 2], w[0][4 * j + 3], w[1][4 * j + 3], inputs.z, inputs.w);
}

// ---- Inputs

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

// The largest of the lanes' magnitudes. Floats that are not negative sort as their bits do.
FN float warp_peak(float peak) { return bits_to_float(warp_reduce_max(float_to_bits(peak))); }

// Eight inputs on their way to becoming a chunk of halves. Loading is apart from the other steps, so that a thread can
// have several loads in flight.
struct InputChunk {
    float4 x[2], up[2];

    // From column `col` on. Past the row's end they are zeros. Without MAY_ACTIVATE, `up` needs no registers.
    template <bool MAY_ACTIVATE>
    FN void load(const Matmul& a, const float* row, int col) {
        UNROLL for (int i = 0; i < 2; i++) {
            x[i] = col < a.cols ? __ldcg((const float4*)(row + col) + i) : float4{0, 0, 0, 0};
            bool has_up = MAY_ACTIVATE && col < a.cols && a.swiglu;
            up[i] = has_up ? __ldcg((const float4*)(row + a.cols + col) + i) : float4{1, 1, 1, 1};
        }
    }

    FN void activate(const Matmul& a) {
        float gain = activation_gain(a);
        if (gain == 0) return;
        UNROLL for (int i = 0; i < 2; i++)
            x[i] = activated(gain, x[i], up[i]);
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
        return {pack_half2(x[0].x, x[0].y), pack_half2(x[0].z, x[0].w), pack_half2(x[1].x, x[1].y),
                pack_half2(x[1].z, x[1].w)};
    }
};
