// Integer dot products of quantised weights with inputs quantised to int8 in groups of 32. Each output is summed in one
// order, whatever the number of tokens.
#pragma once

struct Input {  // a group, in the form that one format's codes meet
    int8_t q[32];
    float scale;
    union {            // per run of codes under one scale
        int start[2];  // takes the codes' bias out of the dot product
        float sum[2];  // for formats with an offset
    };
};

#if defined(__AVX2__) && !defined(__AVX512F__)
template <class F>
constexpr bool SIGNED = F::TOP > 128;  // a pair of unsigned products would overflow 16 bits
#else
template <class F>
constexpr bool SIGNED = false;
#endif
template <class F>
constexpr int RUNS = 1 + F::HALVES;

template <class F>
FN void set_scale(Input& in, float scale, int low, int high) {
    int sums[2] = {F::HALVES ? low : low + high, high};
    in.scale = scale;
    EACH(h, RUNS<F>) {
        if (F::OFFSET)
            in.sum[h] = scale * sums[h];
        else
            in.start[h] = -F::BIAS * sums[h];
    }
}

#ifdef __AVX2__

template <class F>
constexpr bool STRIDED = decltype(F::codes(Place{}, 0, nullptr))::STRIDED;

template <class F>
FN void quantize(Input& in, const float* x) {
    __m256 v[4];
    __m256i top = {}, q[4];  // as integers, so that a NaN wins and reaches the result
    UNROLL for (int i = 0; i < 4; i++) {
        v[i] = _mm256_loadu_ps(x + 8 * i);
        top = _mm256_max_epi32(top, (__m256i)v[i] & _mm256_set1_epi32(0x7fffffff));
    }
    top = _mm256_max_epi32(top, _mm256_permute2x128_si256(top, top, 1));
    top = _mm256_max_epi32(top, _mm256_shuffle_epi32(top, 0x4e));
    top = _mm256_max_epi32(top, _mm256_shuffle_epi32(top, 0xb1));
    float scale = max(1e-30f, ((__m256)top)[0]) / 127;
    UNROLL for (int i = 0; i < 4; i++)
        q[i] = _mm256_cvtps_epi32(v[i] * (1 / scale));
    __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
    packed = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    __m128i strides = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    if (STRIDED<F>) packed = _mm256_shuffle_epi8(packed, _mm256_set_m128i(strides, strides));
    _mm256_storeu_si256((__m256i*)in.q, packed);
    __m256i sums = _mm256_sad_epu8(packed ^ _mm256_set1_epi8(-128), _mm256_setzero_si256());
    set_scale<F>(in, scale, sums[0] + sums[1] - 2048, sums[2] + sums[3] - 2048);
}

// A group of WIDTH rows.
struct Decoded {
    Words codes[8];
    Floats scale[2], offset[2];
};

// Adds a group's products with T tokens to their sums.
template <class F, int T>
FN void multiply(const Decoded& w, const u8* const* x, int group, Floats* sum) {
    constexpr int STEPS = 8 / RUNS<F>;
    auto in = [&](int j) { return (const Input*)x[j] + group; };
    auto four = [&](int j, int k) -> const int& { return ((const int*)in(j)->q)[k]; };
    UNROLL for (int h = 0; h <= F::HALVES; h++) {
        Register dot[T];
        UNROLL for (int j = 0; j < T; j++)
            dot[j] = WIDE(set1_epi32)(F::BIAS && !SIGNED<F> ? in(j)->start[h] : 0);
#ifdef __AVX512F__
        UNROLL for (int k = h * STEPS; k < (h + 1) * STEPS; k++) UNROLL
            for (int j = 0; j < T; j++)  // the compiler would load the inputs in an instruction of their own
                asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(dot[j]) : "v"(w.codes[k]), "m"(four(j, k)));
#else
        constexpr int FIT = F::TOP <= 16 ? STEPS : F::TOP <= 32 ? 4 : F::TOP <= 64 ? 2 : 1;  // words, in 16 bits
        UNROLL for (int k = h * STEPS; k < (h + 1) * STEPS; k += FIT) {
            Register run[T] = {};
            UNROLL for (int i = k; i < k + FIT; i++) UNROLL
                for (int j = 0; j < T; j++) {
                    Register codes = (Register)w.codes[i], q = _mm256_set1_epi32(four(j, i));
                    Register pairs = SIGNED<F>
                                         ? _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(q, codes))
                                         : _mm256_maddubs_epi16(codes, q);
                    run[j] = i == k ? pairs : _mm256_add_epi16(run[j], pairs);
                    asm("" : "+x"(run[j]));  // or the compiler regroups the sums, and spills them
                }
            UNROLL for (int j = 0; j < T; j++) {
                dot[j] = _mm256_add_epi32(dot[j], _mm256_madd_epi16(run[j], _mm256_set1_epi16(1)));
                asm("" : "+x"(dot[j]));
            }
        }
#endif
        UNROLL for (int j = 0; j < T; j++) {
            sum[j] = multiply_add(to_float((Words)dot[j]), w.scale[h] * in(j)->scale, sum[j]);
            if (F::OFFSET) sum[j] = multiply_add(w.offset[h], in(j)->sum[h] - Floats{}, sum[j]);
        }
    }
}

template <class F>
constexpr int SPAN = F::BLOCK == 256 ? 8 : 4;  // groups that are interleaved at once

// Calls use(g, decoded) for up to SPAN groups from `first` on, and fetches as many bytes of the next tile.
template <class F, class Use>
FN void decode(const Tile& t, int first, Use use) {
    constexpr int BYTES = SPAN<F> * 32 / F::BLOCK * F::SIZE, PIECES = (BYTES + 15) / 16;
    constexpr int LINES = (BYTES * WIDTH + 63) / 64, EARLY = LINES * 3 / 8;  // in step with the work
    i64 at = first / SPAN<F> * BYTES;
    auto fetch = [&](int from, int lines, int step, int steps) __attribute__((always_inline)) {
        UNROLL for (int i = lines * step / steps; i < lines * (step + 1) / steps; i++)
            __builtin_prefetch(t.next + at * WIDTH + 64 * (from + i), 0, 2);
    };
    Words words[4 * PIECES];
    interleave<BYTES>(words, t.weights + at, t.row_bytes,
                      [&](int piece) __attribute__((always_inline)) { fetch(0, EARLY, piece, PIECES); });
    UNROLL for (int g = 0; g < SPAN<F>; g++) {
        if (F::BLOCK < 256 && first + g == t.cols / 32) break;
        fetch(EARLY, LINES - EARLY, g, SPAN<F>);
        Decoded w;
        auto codes = F::codes(Place{words, 0}, g, t.codebook);
        UNROLL for (int k = 0; k < 8; k++)
            w.codes[k] = codes.w[k] ^ (int)(SIGNED<F> ? 0x80 * ONES : 0);
        UNROLL for (int h = 0; h <= F::HALVES; h++)
            F::scales(Place{words, 0}, g, h, w.scale[h], w.offset[h]);
        use(g, w);
    }
}

// One token meets the codes in registers.
template <class F>
__attribute__((noinline)) void one_token(Tile t, Floats* out) {
    Floats sum = {};
    const u8* x = t.x[0];
    for (int first = 0; first < t.cols / 32; first += SPAN<F>)
        decode<F>(t, first, [&](int g, const Decoded& w) __attribute__((always_inline)) {
            multiply<F, 1>(w, &x, first + g, &sum);
        });
    *out = sum;
}

// Several share a panel of decoded groups.
template <class F>
__attribute__((noinline)) void many_tokens(Tile t, Floats* out) {
    constexpr int PANEL = 16;
    Decoded panel[PANEL];
    EACH(j, t.tokens) out[j] = Floats{};
    for (int first = 0; first < t.cols / 32; first += PANEL) {
        int groups = min(PANEL, t.cols / 32 - first);
        for (int at = 0; at < groups; at += SPAN<F>)
            decode<F>(t, first + at, [&](int g, const Decoded& w) __attribute__((always_inline)) {
                Decoded& kept = panel[at + g];
                UNROLL for (int k = 0; k < 8; k++)
                    kept.codes[k] = w.codes[k];
                UNROLL for (int h = 0; h <= F::HALVES; h++) {
                    kept.scale[h] = w.scale[h];
                    if (F::OFFSET) kept.offset[h] = w.offset[h];
                }
            });
        in_runs<WIDTH / 2>(t.tokens, [&](auto run, int token) {
            constexpr int T = decltype(run)::value;
            Floats sum[T];
            UNROLL for (int j = 0; j < T; j++)
                sum[j] = out[token + j];
            _Pragma("GCC unroll 1") for (int g = 0; g < groups; g++)
                multiply<F, T>(panel[g], t.x + token, first + g, sum);
            UNROLL for (int j = 0; j < T; j++)
                out[token + j] = sum[j];
        });
    }
}

template <class F>
void quant_tile(Tile t) {
    t.codebook += F::CODEBOOK;
    if constexpr (F::CODEBOOK_BYTES > 16) {
        static const Grid grid(t.codebook, F::CODEBOOK_BYTES, same<F, IQ3_XXS> || same<F, IQ3_S> ? 4 : 8);
        t.codebook = (const u8*)&grid;
    }
    // Lanes past the last row must have something to read.
    if (t.rows % WIDTH) t.weights = (const u8*)std::memcpy(t.scratch, t.weights, t.rows * t.row_bytes);
    for (int row = 0; row < t.rows; row += WIDTH, t.weights += WIDTH * t.row_bytes, t.next += WIDTH * t.row_bytes) {
        Floats out[TILE_TOKENS];
        t.tokens == 1 ? one_token<F>(t, out) : many_tokens<F>(t, out);
        EACH(j, t.tokens) {
            if (row + WIDTH <= t.rows)
                *(Floats*)(t.y[j] + row) = out[j];
            else
                std::memcpy(t.y[j] + row, out + j, 4 * (t.rows - row));
        }
    }
}

#else

template <class F>
FN void quantize(Input& in, const float* x) {
    float scale =
        bits_to_float(warp_max(32, float_to_bits(1e-30f), [&](int i) { return float_to_bits(fabsf(x[i])); })) / 127;
    EACH(i, 32) in.q[i] = (int8_t)lrintf(x[i] * (1 / scale));
    auto half = [&](int h) { return warp_sum(16, [&](int i) { return in.q[16 * h + i]; }); };
    set_scale<F>(in, scale, half(0), half(1));
}

template <class F>
void quant_tile(const Tile& t) {
    constexpr int RUN = 32 / RUNS<F>;
    for (int row = 0; row < t.rows; row++) {
        EACH(j, t.tokens) t.y[j][row] = 0;
        for (int g = 0; g < t.cols / 32; g++) {
            Group<F> w(t.weights + row * t.row_bytes, g, t.codebook + F::CODEBOOK);
            EACH(j, t.tokens)
                EACH(h, RUNS<F>) {
                    const Input& in = ((const Input*)t.x[j])[g];
                    int dot =
                        warp_sum(RUN, [&](int i) { return ((const u8*)&w.codes)[RUN * h + i] * in.q[RUN * h + i]; });
                    t.y[j][row] += F::OFFSET ? w.scale[h] * in.scale * dot + w.offset[h] * in.sum[h]
                                             : w.scale[h] * in.scale * (dot + in.start[h]);
                }
        }
    }
}

#endif
