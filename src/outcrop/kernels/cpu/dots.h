// Integer dot products of quantised weights with inputs that are rounded to int8, with a scale for each group.
//
// With AVX2 or AVX-512, each lane of a vector has a row of its own (see avx.h), and four inputs at a time are broadcast
// to all of them. Each output is summed in one order, whatever the number of tokens.
#pragma once

// A group of inputs, in the form that one format's codes meet.
struct InputGroup {
    int8_t q[GROUP];
    float scale;
    // There is one of these for each scale of the weights' group.
    union {
        int start[2];  // The dot product starts from this, which takes the codes' bias out of it.
        float sum[2];  // For a format with an offset: the sum of the inputs.
    };
};
static_assert(sizeof(InputGroup) == CPU_INPUT_GROUP_BYTES);

constexpr float MIN_PEAK = 1e-30f;  // A group of zeros still needs a scale that can be inverted.

// These replace a format's BIAS and TOP. If it has signs, the vector decoders add only its largest magnitude to its
// codes, since more small codes than large ones can be summed in 16 bits.
template <class F>
constexpr int CODE_BIAS = F::HAS_SIGNS && WIDTH >= 8 ? F::TOP - SIGN_BIAS : F::BIAS;
template <class F>
constexpr int TOP_CODE = F::TOP - F::BIAS + CODE_BIAS<F>;

// `low` and `high` are the sums of the two halves of q.
template <class F>
FN void set_scale(InputGroup& in, float scale, int low, int high) {
    int sums[2] = {F::GROUP_SCALES == 2 ? low : low + high, high};
    in.scale = scale;
    EACH(h, F::GROUP_SCALES) {
        if (F::HAS_OFFSET) {
            in.sum[h] = scale * sums[h];
        } else {
            in.start[h] = -CODE_BIAS<F> * sums[h];
        }
    }
}

#ifdef __AVX2__

#if defined(__AVX512F__) || defined(__AVXVNNI__)
constexpr bool HAS_VNNI = true;
#else
constexpr bool HAS_VNNI = false;
#endif

template <class F>
constexpr int SCALE_WORDS = 8 / F::GROUP_SCALES;  // The words of codes under one scale.

// Without VNNI, products are first added up in 16 bits. Each such sum takes two adjacent products from each of
// SHORT_WORDS words, and its inputs are a *run*. quantize() raises a group's scale if a run could overflow its sum.
// The lengths are the longest with which normally distributed inputs seldom need that.
template <class F>
constexpr int SHORT_WORDS = TOP_CODE<F> <= 32    ? SCALE_WORDS<F>
                            : TOP_CODE<F> <= 86  ? 4
                            : TOP_CODE<F> <= 128 ? 2
                                                 : 1;

// Q8_0's weights are as precise as the inputs, so a raised scale would add a large share to its error. It avoids
// overflow by moving each code's sign to the input, which takes one more instruction.
template <class F>
constexpr bool SIGNED_CODES = !HAS_VNNI && same<F, Q8_0>;

// A run's inputs of one sign may add up to this much before they are rounded. Rounding raises each by at most a half.
template <class F>
constexpr int MAX_RUN_SUM = 32767 / TOP_CODE<F> - SHORT_WORDS<F>;

template <class F>
constexpr bool MAY_OVERFLOW = !HAS_VNNI && !SIGNED_CODES<F> && 2 * SHORT_WORDS<F> * 127 * TOP_CODE<F> > 32767;

// Adds up each run of a group's 32 inputs, which come as four vectors of two words each. The largest sum is the
// largest lane of the result.
template <int WORDS>
FN __m256 run_sums(__m256 v0, __m256 v1, __m256 v2, __m256 v3) {
    auto over_two_vectors = [](__m256 a, __m256 b) INLINE {
        auto within = [](__m256 x) INLINE {
            x += _mm256_permute_ps(x, 0xb1);                      // adjacent inputs
            if (WORDS > 1) x += _mm256_permute2f128_ps(x, x, 1);  // the vector's two words
            return x;
        };
        return WORDS > 2 ? within(a + b) : _mm256_max_ps(within(a), within(b));
    };
    if (WORDS == 8) return over_two_vectors(v0 + v2, v1 + v3);
    return _mm256_max_ps(over_two_vectors(v0, v1), over_two_vectors(v2, v3));
}

// A group's peak is the magnitude that is rounded to 127. No run overflows if it is at least every lane of the result.
template <class F>
FN __m256 peak_for_sums(const __m256* v) {
    auto of_sign = [&](float sign) INLINE {
        auto part = [&](int i) INLINE { return _mm256_max_ps(sign * v[i], __m256{}); };
        return run_sums<SHORT_WORDS<F>>(part(0), part(1), part(2), part(3));
    };
    return _mm256_max_ps(of_sign(1), of_sign(-1)) * (127.0f / MAX_RUN_SUM<F>);
}

// If a format's decoder gives its codes in another order, the inputs are packed in that order too.
template <class F>
constexpr bool STRIDED = decltype(F::codes(Place{}, 0, nullptr))::STRIDED;

template <class F>
FN void quantize(InputGroup& in, const float* x) {
    __m256 v[4];
    __m256i peak = {};  // Magnitudes are compared as integers, so that a NaN wins and reaches the result.
    UNROLL for (int i = 0; i < 4; i++) {
        v[i] = _mm256_loadu_ps(x + 8 * i);
        peak = _mm256_max_epi32(peak, (__m256i)v[i] & _mm256_set1_epi32(~SIGN_BIT));
    }
    if constexpr (MAY_OVERFLOW<F>) {
        static_assert(!STRIDED<F>);
        peak = _mm256_max_epi32(peak, (__m256i)peak_for_sums<F>(v));
    }
    peak = _mm256_max_epi32(peak, _mm256_permute2x128_si256(peak, peak, 1));
    peak = _mm256_max_epi32(peak, _mm256_shuffle_epi32(peak, 0x4e));
    peak = _mm256_max_epi32(peak, _mm256_shuffle_epi32(peak, 0xb1));
    float scale = max(MIN_PEAK, ((__m256)peak)[0]) / 127;
    __m256i q[4];
    UNROLL for (int i = 0; i < 4; i++)
        q[i] = _mm256_cvtps_epi32(v[i] * (1 / scale));
    // Packing works within each half of a register, so the words must be put back in order afterwards.
    __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
    packed = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    __m128i strides = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    if (STRIDED<F>) packed = _mm256_shuffle_epi8(packed, _mm256_set_m128i(strides, strides));
    _mm256_storeu_si256((__m256i*)in.q, packed);
    // Only unsigned bytes can be summed, eight at a time, so each is raised by 128 first.
    constexpr int RAISED = 16 * 128;
    __m256i sums = _mm256_sad_epu8(packed ^ _mm256_set1_epi8(-128), _mm256_setzero_si256());
    set_scale<F>(in, scale, sums[0] + sums[1] - RAISED, sums[2] + sums[3] - RAISED);
}

// One group of each of WIDTH rows.
struct Decoded {
    Words codes[8];
    Floats scale[2], offset[2];
};

// In each 16 bits, the sum of two products of a code and an input.
template <class F>
FN __m256i pair_products(__m256i codes, __m256i q) {
    if (SIGNED_CODES<F>) return _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(q, codes));
    return _mm256_maddubs_epi16(codes, q);
}

// Adds one group's products with T tokens to their sums, for V vectors of rows. sum[j * V + v] is for token j and w[v].
template <class F, int T, int V>
FN void multiply(const Decoded* w, const u8* const* x, int group, Floats* sum) {
    constexpr int WORDS = SCALE_WORDS<F>;
    auto in = [&](int j) { return (const InputGroup*)x[j] + group; };
    auto four_inputs = [&](int j, int k) -> const int& { return ((const int*)in(j)->q)[k]; };
    UNROLL for (int h = 0; h < F::GROUP_SCALES; h++) {
        constexpr bool BIASED = F::BIAS != 0 && !SIGNED_CODES<F>;
        Register dot[T * V];
        UNROLL for (int i = 0; i < T * V; i++)
            dot[i] = INTRINSIC(set1_epi32)(BIASED ? in(i / V)->start[h] : 0);
#ifdef __AVX512F__
        UNROLL for (int k = h * WORDS; k < (h + 1) * WORDS; k++) {
            // From the intrinsic, the compiler would make a load of the inputs in an instruction of its own.
            UNROLL for (int i = 0; i < T * V; i++) {
                asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(dot[i]) : "v"(w[i % V].codes[k]), "m"(four_inputs(i / V, k)));
            }
        }
#elif defined(__AVXVNNI__)
        UNROLL for (int k = h * WORDS; k < (h + 1) * WORDS; k++) {
            UNROLL for (int i = 0; i < T * V; i++) {
                Register q = _mm256_set1_epi32(four_inputs(i / V, k));
                dot[i] = _mm256_dpbusd_avx_epi32(dot[i], (Register)w[i % V].codes[k], q);
            }
        }
#else
        // The empty asm statements stop the compiler from regrouping the sums, which would make it spill them. Clang
        // loads memory again after each, so whatever is used twice is first put in a variable.
        constexpr int RUN = SHORT_WORDS<F>;
        Register shorts[T * V];
        UNROLL for (int k = h * WORDS; k < (h + 1) * WORDS; k++) {
            Register codes[V];
            UNROLL for (int v = 0; v < V; v++)
                codes[v] = (Register)w[v].codes[k];
            UNROLL for (int j = 0; j < T; j++) {
                Register q = _mm256_set1_epi32(four_inputs(j, k));
                UNROLL for (int v = 0; v < V; v++) {
                    int i = j * V + v;
                    Register pairs = pair_products<F>(codes[v], q);
                    shorts[i] = k % RUN == 0 ? pairs : _mm256_add_epi16(shorts[i], pairs);
                    asm volatile("" : "+x"(shorts[i]));
                    if (k % RUN < RUN - 1) continue;
                    dot[i] = _mm256_add_epi32(dot[i], _mm256_madd_epi16(shorts[i], _mm256_set1_epi16(1)));
                    asm volatile("" : "+x"(dot[i]));
                }
            }
        }
#endif
        UNROLL for (int i = 0; i < T * V; i++) {
            const Decoded& rows = w[i % V];
            sum[i] = multiply_add(to_float((Words)dot[i]), rows.scale[h] * in(i / V)->scale, sum[i]);
            if (F::HAS_OFFSET) sum[i] = multiply_add(rows.offset[h], broadcast(in(i / V)->sum[h]), sum[i]);
        }
    }
}

template <class F>
constexpr int SPAN_GROUPS = F::BLOCK == 256 ? 8 : 4;  // The groups that are interleaved at once.

// Calls use(g, decoded) for each group of the span that begins at group `first`. Meanwhile it prefetches as many bytes
// of the next tile, spread evenly over the work: some while it interleaves, and the rest group by group.
template <class F, class Use>
FN void decode_span(const Tile& t, int first, Use use) {
    constexpr int GROUPS = SPAN_GROUPS<F>;
    constexpr int BYTES = GROUPS * GROUP / F::BLOCK * F::SIZE;
    constexpr int PIECES = (BYTES + 15) / 16;
    constexpr int LINES = (BYTES * WIDTH + 63) / 64;
    constexpr int EARLY_LINES = LINES * 3 / 8;
    i64 at = first / GROUPS * BYTES;
    auto prefetch_part = [&](int first_line, int lines, int part, int parts) INLINE {
        UNROLL for (int i = lines * part / parts; i < lines * (part + 1) / parts; i++) {
            prefetch_to_l2(t.next + at * WIDTH + 64 * (first_line + i));
        }
    };
    Words words[4 * PIECES];
    interleave<BYTES>(words, t.weights + at, t.row_bytes,
                      [&](int piece) INLINE { prefetch_part(0, EARLY_LINES, piece, PIECES); });
    UNROLL for (int g = 0; g < GROUPS; g++) {
        if (F::BLOCK < 256 && first + g == t.cols / GROUP) break;
        prefetch_part(EARLY_LINES, LINES - EARLY_LINES, g, GROUPS);
        Decoded w;
        auto codes = F::codes(Place{words, 0}, g, t.codebook);
        UNROLL for (int k = 0; k < 8; k++)
            w.codes[k] = codes.w[k] ^ (int)(SIGNED_CODES<F> ? 0x80 * ONES : 0);
        UNROLL for (int h = 0; h < F::GROUP_SCALES; h++)
            F::scales(Place{words, 0}, g, h, w.scale[h], w.offset[h]);
        use(g, w);
    }
}

// One token meets the codes while they are in registers.
template <class F>
__attribute__((noinline)) void one_token(Tile t, Floats* out) {
    Floats sum = {};
    const u8* x = t.x[0];
    for (int first = 0; first < t.cols / GROUP; first += SPAN_GROUPS<F>) {
        decode_span<F>(t, first, [&](int g, const Decoded& w) INLINE { multiply<F, 1, 1>(&w, &x, first + g, &sum); });
    }
    *out = sum;
}

constexpr int TILE_VECTORS = CPU_TILE_ROWS / WIDTH;

// The tile without its first rows.
FN Tile from_row(Tile t, int row) {
    t.weights += row * t.row_bytes;
    t.next += row * t.row_bytes;
    return t;
}

// Decodes `groups` groups from `first` on, for WIDTH rows. Group g goes to panel[g * TILE_VECTORS].
template <class F>
FN void fill_panel(const Tile& t, int first, int groups, Decoded* panel) {
    for (int at = 0; at < groups; at += SPAN_GROUPS<F>) {
        decode_span<F>(t, first + at, [&](int g, const Decoded& w) INLINE {
            // Only the fields that this format uses are copied.
            Decoded& kept = panel[(at + g) * TILE_VECTORS];
            UNROLL for (int k = 0; k < 8; k++)
                kept.codes[k] = w.codes[k];
            UNROLL for (int h = 0; h < F::GROUP_SCALES; h++) {
                kept.scale[h] = w.scale[h];
                if (F::HAS_OFFSET) kept.offset[h] = w.offset[h];
            }
        });
    }
}

// Several tokens share a panel of decoded groups, which stays in the first cache. All of the tile's rows share each
// load of a token's inputs, since those loads would otherwise set the pace.
template <class F>
__attribute__((noinline)) void many_tokens(Tile t, Floats* out) {
    constexpr int PANEL_GROUPS = 16;
    constexpr int V = TILE_VECTORS;
    Decoded panel[PANEL_GROUPS][V];
    EACH(i, t.tokens * V) out[i] = Floats{};
    for (int first = 0; first < t.cols / GROUP; first += PANEL_GROUPS) {
        int groups = min(PANEL_GROUPS, t.cols / GROUP - first);
        NO_UNROLL for (int v = 0; v < V; v++)
            fill_panel<F>(from_row(t, v * WIDTH), first, groups, &panel[0][v]);
        in_runs<WIDTH / 2>(t.tokens, [&](auto run, int token) {
            constexpr int T = decltype(run)::value;
            const u8* x[T];
            UNROLL for (int j = 0; j < T; j++)
                x[j] = t.x[token + j];
            Floats sum[T * V];
            UNROLL for (int i = 0; i < T * V; i++)
                sum[i] = out[token * V + i];
            NO_UNROLL for (int g = 0; g < groups; g++)
                multiply<F, T, V>(panel[g], x, first + g, sum);
            UNROLL for (int i = 0; i < T * V; i++)
                out[token * V + i] = sum[i];
        });
    }
}

template <class F>
void quant_tile(Tile t) {
    t.codebook += F::CODEBOOK;
    if constexpr (F::CODEBOOK_BYTES > 16) {
        constexpr int ENTRY_CODES = same<F, IQ3_XXS> || same<F, IQ3_S> ? 4 : 8;
        static const Grid grid(t.codebook, F::CODEBOOK_BYTES, ENTRY_CODES, CODE_BIAS<F>);
        t.codebook = (const u8*)&grid;
    }
    // The lanes past the last row must have something to read.
    if (t.rows < CPU_TILE_ROWS) t.weights = (const u8*)std::memcpy(t.scratch, t.weights, t.rows * t.row_bytes);
    Floats out[CPU_TILE_TOKENS][TILE_VECTORS];
    if (t.tokens > 1) {
        many_tokens<F>(t, out[0]);
    } else {
        EACH(v, TILE_VECTORS) one_token<F>(from_row(t, v * WIDTH), &out[0][v]);
    }
    // A token's results are one cache line, which is stored in one go.
    EACH(j, t.tokens) {
        UNROLL for (int row = 0; row < CPU_TILE_ROWS; row += WIDTH) {
            if (row + WIDTH <= t.rows) {
                *(Floats*)(t.y[j] + row) = out[j][row / WIDTH];
            } else if (row < t.rows) {
                std::memcpy(t.y[j] + row, &out[j][row / WIDTH], 4 * (t.rows - row));
            }
        }
    }
}

#else  // Without AVX2, it takes one row and one group at a time.

template <class F>
FN void quantize(InputGroup& in, const float* x) {
    // Magnitudes are compared as integers, so that a NaN wins and reaches the result.
    u32 peak = warp_max(GROUP, float_to_bits(MIN_PEAK), [&](int i) { return float_to_bits(fabsf(x[i])); });
    float scale = bits_to_float(peak) / 127;
    EACH(i, GROUP) in.q[i] = (int8_t)lrintf(x[i] * (1 / scale));
    auto half_sum = [&](int h) { return warp_sum(16, [&](int i) { return in.q[16 * h + i]; }); };
    set_scale<F>(in, scale, half_sum(0), half_sum(1));
}

template <class F>
void quant_tile(const Tile& t) {
    constexpr int RUN = GROUP / F::GROUP_SCALES;  // The codes under one scale.
    for (int row = 0; row < t.rows; row++) {
        EACH(j, t.tokens) t.y[j][row] = 0;
        for (int g = 0; g < t.cols / GROUP; g++) {
            Group<F> w(t.weights + row * t.row_bytes, g, t.codebook + F::CODEBOOK);
            const u8* codes = (const u8*)&w.codes;
            EACH(j, t.tokens) {
                EACH(h, F::GROUP_SCALES) {
                    const InputGroup& in = ((const InputGroup*)t.x[j])[g];
                    int dot = warp_sum(RUN, [&](int i) { return codes[RUN * h + i] * in.q[RUN * h + i]; });
                    t.y[j][row] += F::HAS_OFFSET ? w.scale[h] * in.scale * dot + w.offset[h] * in.sum[h]
                                                 : w.scale[h] * in.scale * (dot + in.start[h]);
                }
            }
        }
    }
}

#endif
