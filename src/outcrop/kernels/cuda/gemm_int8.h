// gemm in int8, which GeForce cards multiply four times as fast as fp16 with fp32 sums.
//
// The weights stay exact: their codes go to the tensor cores, and each group's integer sum is then multiplied by that
// group's scale. Inputs are rounded to int8, with a scale for each step. Q8_0 does not come here, since that rounding
// would cost more accuracy than its weights do.
#pragma once

// ---- Inputs

// One step of one token. The scale is repeated, so that ldmatrix can hand each lane those of its two tokens.
struct ByteStep {
    u32 codes[STEP_COLS / 4];
    u16 sums[8];    // The sum of each 16 codes, as a half, which holds it exactly.
    u16 scales[8];  // As BF16.
};

// Sixteen neighbouring lanes take a step. Zeros fill the last one.
FN void pack_int8_inputs(const Matmul& a, Team t) {
    constexpr float ROUND_UP = 1 + 0x3p-9f;  // With this, no code exceeds 127 when its scale is cut to BF16.
    int steps = ceil_div(a.cols, STEP_COLS);
    int row = row_to_pack(a, t);
    if (row < 0) return;
    // A warp stays in the loop while its first lane has work, since all its lanes take part in the shuffles.
    UNROLL_BY(1) for (int c = team_rank(); c - lane() < steps * STEP_CHUNKS; c += team_size()) {
        InputChunk in;
        in.load<true>(a, a.x[row], 8 * c);
        in.activate(a);
        float peak = shared_peak<STEP_CHUNKS>(max(peak_bits(in.x[0]), peak_bits(in.x[1])));
        u32 scale = float_to_bits(peak * (ROUND_UP / 127)) >> 16;
        float inverse = 1 / bf16_in(scale, 0);
        u32 low = as_bytes(in.x[0], inverse);
        u32 high = as_bytes(in.x[1], inverse);
        int sum = warp_reduce<2>(dp4a(ONES, low, dp4a(ONES, high, 0)), Add{});
        if (c >= steps * STEP_CHUNKS) continue;
        ByteStep& out = ((ByteStep*)a.packed)[(i64)row * steps + c / STEP_CHUNKS];
        int own = c % STEP_CHUNKS;
        ((u64*)out.codes)[own] = joined(low, high);
        if (own % 2) {
            out.scales[own / 2] = scale;
        } else {
            out.sums[own / 2] = float_to_half(sum);
        }
    }
}

// ---- Weights

// Among four neighbouring lanes, lane t's word i trades places with lane i's word t.
FN void transpose_words(u32 (&w)[4]) {
    UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
        bool upper = lane() & bit;
        UNROLL for (int i = 0; i < 4; i++) {
            if (i & bit) continue;
            u32 traded = __shfl_xor_sync(~0u, upper ? w[i] : w[i + bit], bit);
            w[i] = upper ? traded : w[i];
            w[i + bit] = upper ? w[i + bit] : traded;
        }
    }
}

// The largest power of two by which a format's codes can be multiplied, and still be signed bytes.
template <class F>
constexpr int code_gain(int gain = 1) {
    bool can_double = 2 * gain * F::BIAS <= 128 && 2 * gain * (F::TOP - F::BIAS) <= 127;
    return can_double ? code_gain<F>(2 * gain) : gain;
}

// A warp's tile for one step. Each lane decodes one group of its two rows, as for fp16. But an mma sums over four
// lanes, so here they then trade until each has a quarter of every group.
//
// An mma's sums start from the bits of ROUNDER, so that they can be read as floats with no conversion. `excess` takes
// that out again. It rounds in the last places of the integer sums, which code_gain() keeps far below their size.
template <class F>
struct ByteWeights {
    static constexpr int GAIN = code_gain<F>();
    u32 codes[2][2][4];                  // [row, half of a group, group]
    float scale[2][F::GROUP_SCALES][4];  // Likewise.
    int start[4];
    float excess[2];
    u32 offsets[2];  // Those of the two halves of the lane's own group, as fp16.

    FN ByteWeights(const Tile<F>& tile, u8* stage, int col, int step, int cols_left, const u8* codebook) {
        // The shuffle hides that these are constant. The compiler would otherwise set them anew for every mma.
        FOR4(i) start[i] = from_lane(float_to_bits(ROUNDER), i);
        int g = 4 * step + lane() % 4;
        UNROLL for (int row = 0; row < 2; row++) {
            // A group past the end is decoded from the first one's bytes, and meets inputs that are zeros.
            Group<F> group(tile.staged_row(stage, row, col), tile.has_group(g, cols_left) ? g : 0, codebook);
            UNROLL for (int i = 0; i < 8; i++) {
                codes[row][i / 4][i % 4] = (group.codes.w[i] * GAIN + (128 - F::BIAS * GAIN) * ONES) ^ 128 * ONES;
            }
            offsets[row] = pack_half2(group.offset[0], group.offset[1]);
            transpose_words(codes[row][0]);
            transpose_words(codes[row][1]);
            excess[row] = 0;
            UNROLL for (int i = 0; i < 4 * F::GROUP_SCALES; i++) {
                float shared = __shfl_sync(~0u, group.scale[i / 4] / GAIN, lane() / 4 * 4 + i % 4);
                scale[row][i / 4][i % 4] = shared;
                excess[row] = fmaf(shared, -ROUNDER, excess[row]);
            }
        }
    }

    // dots[16 rows x 8 tokens] += group g of the weights times the two halves of that group of the inputs.
    FN void add_group(float (&dots)[4], int g, u32 low, u32 high) const {
        UNROLL for (int h = 0; h < F::GROUP_SCALES; h++) {
            int sums[4] = {start[0], start[1], start[2], start[3]};
            if constexpr (F::GROUP_SCALES == 1) {
                mma_bytes(sums, codes[0][0][g], codes[1][0][g], codes[0][1][g], codes[1][1][g], low, high);
            } else {
                mma_bytes(sums, codes[0][h][g], codes[1][h][g], h ? high : low);
            }
            FOR4(i) dots[i] = fmaf(bits_to_float(sums[i]), scale[i / 2][h][g], dots[i]);
        }
    }
};

// A token's eight chunks of codes trade places by its low bits, so that ldmatrix meets no bank conflicts.
template <int TOKENS>
struct BytePanel {
    static constexpr int CHUNKS = sizeof(ByteStep) / 16;
    static constexpr bool STAGGERS = true;
    uint4 codes[TOKENS][8];
    uint4 rest[2][TOKENS];  // The sums, and the scales.

    template <class F>
    using Weights = ByteWeights<F>;

    static FN float scale_of_row(const Matmul&, int) { return 1; }

    FN uint4* at(u32 token, u32 chunk) {
        return chunk < 8 ? codes[token] + (chunk ^ token) % 8 : rest[chunk - 8] + token;
    }

    // Two runs of 8 tokens stand under one test, so that their chains of work overlap.
    template <class F>
    FN void multiply(GemmSums<TOKENS>& sum, const Weights<F>& w, int tokens) {
        UNROLL for (int first = 0; first < TOKENS / 8; first += 2) {
            if (8 * first >= tokens) break;
            uint4 inputs[2][2];  // [run, pair of groups]
            FOR4(i) inputs[i % 2][i / 2] = ldmatrix(at(lane() % 8, i / 2 * 4 + lane() / 8) + 8 * 8 * (first + i % 2));
            // Lanes name the sums of both runs, and then their scales.
            const uint4* rest_row = rest[lane() / 16] + 8 * first + lane() % 16;
            uint4 scales = ldmatrix<true>(rest_row);
            uint4 sums = F::HAS_OFFSET ? ldmatrix(rest_row) : uint4{};
            UNROLL for (int run = first; run < first + 2; run++) {
                float dots[4] = {w.excess[0], w.excess[0], w.excess[1], w.excess[1]};
                UNROLL for (int pair = 0; pair < 2; pair++) {
                    uint4 both = inputs[run % 2][pair];
                    w.add_group(dots, 2 * pair, both.x, both.y);
                    w.add_group(dots, 2 * pair + 1, both.z, both.w);
                }
                if (F::HAS_OFFSET) mma_k8(dots, w.offsets[0], w.offsets[1], run % 2 ? sums.y : sums.x);
                float (&own)[4] = sum[run / 8][run % 8];
                FOR4(i) own[i] = fmaf(dots[i], bf16_in(run % 2 ? scales.w : scales.z, i % 2), own[i]);
            }
        }
    }
};

template <class F, int TOKENS>
FN void gemm_int8(const Matmul& a, Team t) {
    gemm<F, TOKENS, BytePanel<TOKENS>>(a, t);
}
