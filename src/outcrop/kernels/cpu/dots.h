// Integer dot products of quantised weights with inputs quantised to int8 in groups of 32.
#pragma once

struct Unit {  // 128 inputs. The floats are indexed 4h + g, like Ints
    int8_t q[4][32];
    float scale[8], half_sum[8], group_sum[8];
};

#ifdef __AVX2__

FN void quantize(Unit& unit, const float* x) {
    UNROLL for (int g = 0; g < 4; g++) {
        __m256 v[4];
        __m256i top = {};  // as integers, so that a NaN wins and reaches the result
        UNROLL for (int i = 0; i < 4; i++) {
            v[i] = _mm256_loadu_ps(x + 32 * g + 8 * i);
            top = _mm256_max_epi32(top, (__m256i)v[i] & _mm256_set1_epi32(0x7fffffff));
        }
        top = _mm256_max_epi32(top, _mm256_permute2x128_si256(top, top, 1));
        top = _mm256_max_epi32(top, _mm256_shuffle_epi32(top, 0x4e));
        top = _mm256_max_epi32(top, _mm256_shuffle_epi32(top, 0xb1));
        float scale = most(1e-30f, ((__m256)top)[0]) / 127;
        __m256i q[4];
        UNROLL for (int i = 0; i < 4; i++) q[i] = _mm256_cvtps_epi32(v[i] * (1 / scale));
        __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
        packed = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        _mm256_storeu_si256((__m256i*)unit.q[g], packed);
        __m256i sums = _mm256_sad_epu8(packed ^ every_byte(0x80), _mm256_setzero_si256());
        int low = sums[0] + sums[1] - 2048, high = sums[2] + sums[3] - 2048;
        unit.scale[g] = unit.scale[4 + g] = scale, unit.group_sum[g] = scale * (low + high);
        unit.half_sum[g] = scale * low, unit.half_sum[4 + g] = scale * high;
    }
}

#ifdef __AVX512VNNI__
template <class F> constexpr bool SIGNED = false;
#else
template <class F> constexpr bool SIGNED = F::TOP > 128;  // a pair of unsigned products would overflow 16 bits
#endif
template <class F> constexpr bool SHIFTED = F::OFFSET || (F::BIAS && !SIGNED<F>);

// Sums of adjacent pairs of products, in 16 bits.
template <class F> FN __m256i pairs(__m256i w, __m256i x) {
    return SIGNED<F> ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)) : _mm256_maddubs_epi16(w, x);
}

// Four groups of one row: value = scale * code + shift.
template <class F> struct Unpacked {
    __m256i codes[4];
    __m256 scale, shift = {};

    FN Unpacked(const u8* p, int first, const u8* book, int groups) {
        UNROLL for (int g = 0; g < 4; g++) codes[g] = F::codes(p, first + g, book).v ^ every_byte(SIGNED<F> ? 0x80 : 0);
        const Ints g = {0, 1, 2, 3, 0, 1, 2, 3}, h = {0, 0, 0, 0, 1, 1, 1, 1};
        F::scales(p, g + first, h, scale, shift);
        if constexpr (F::BIAS && !SIGNED<F>) shift = scale * -(float)F::BIAS;
        if (groups < 4)
            scale = _mm256_and_ps(scale, (__m256)(g < groups)), shift = _mm256_and_ps(shift, (__m256)(g < groups));
    }
};

// Calls use(unit, at, first, groups) along a row. `first` is a constant, so that the decoders' offsets fold.
template <class F, class Use> FN void each_unit(int cols, Use use) {
    if constexpr (F::BLOCK == 256) {
        for (int b = 0; b < cols / 256; b++) use(2 * b, b * F::SIZE, 0, 4), use(2 * b + 1, b * F::SIZE, 4, 4);
    } else {
        for (int u = 0; u < cols / 128; u++) use(u, u * bytes_of<F>(128), 0, 4);
        if (cols % 128) use(cols / 128, cols / 128 * bytes_of<F>(128), 0, cols % 128 / 32);
    }
}

// Few tokens: each unit of weights is unpacked in registers and meets them all.
template <class F, int T> void dot_rows(const Tile& t, int token) {
    const u8 *book = t.book + F::BOOK, *x = t.x + token * t.x_bytes;
    for (int row = 0; row < t.rows; row++) {
        const u8* p = t.weights + row * t.row_bytes;
        __m256 sum[T] = {}, shift[T] = {};
        each_unit<F>(t.cols, [&](int u, i64 at, int first, int groups) __attribute__((always_inline)) {
            UNROLL for (int line = 0; line < F::SIZE * 128 / F::BLOCK; line += 64)
                __builtin_prefetch(p + at + first * F::SIZE / 8 + line + 2048, 0, 2);
            Unpacked<F> w(p + at, first, book, groups);
            UNROLL for (int j = 0; j < T; j++) {
                const Unit& unit = ((const Unit*)(x + j * t.x_bytes))[u];
                __m256i d[4];
                UNROLL for (int g = 0; g < 4; g++) {
                    __m256i q = _mm256_loadu_si256((const __m256i*)unit.q[g]);
#ifdef __AVX512VNNI__
                    d[g] = _mm256_dpbusd_epi32(_mm256_setzero_si256(), w.codes[g], q);
#else
                    d[g] = _mm256_madd_epi16(pairs<F>(w.codes[g], q), _mm256_set1_epi16(1));
#endif
                }
                // Adds neighbours, by packing to 16 bits while sums of `terms` products fit there.
                auto fold = [](__m256i a, __m256i b, int terms) {
                    return F::TOP * 127 * terms < 32768
                               ? _mm256_madd_epi16(_mm256_packs_epi32(a, b), _mm256_set1_epi16(1))
                               : _mm256_hadd_epi32(a, b);
                };
                __m256 halves = _mm256_cvtepi32_ps(fold(fold(d[0], d[1], 4), fold(d[2], d[3], 4), 8));
                sum[j] = _mm256_fmadd_ps(halves, w.scale * _mm256_loadu_ps(unit.scale), sum[j]);
                if constexpr (SHIFTED<F>) shift[j] = _mm256_fmadd_ps(w.shift, _mm256_loadu_ps(unit.half_sum), shift[j]);
            }
        });
        UNROLL for (int j = 0; j < T; j++) t.y[token + j][row] = total(sum[j] + shift[j]);
    }
}

// Many tokens: WIDTH rows are unpacked once into a panel, a row to each lane, so that no sum crosses lanes.
struct Panel {
    int codes[4][8][WIDTH];
    float scale[8][WIDTH], shift[8][WIDTH];
};

// Word j of vector i goes to out[j][i].
template <class Get> FN void transpose(void* out, Get get) {
    __m256 a[8], b[8];
    UNROLL for (int i = 0; i < 8; i += 2)
        a[i] = _mm256_unpacklo_ps(get(i), get(i + 1)), a[i + 1] = _mm256_unpackhi_ps(get(i), get(i + 1));
    UNROLL for (int i = 0; i < 8; i += 2) {
        int from = i / 4 * 4 + i / 2 % 2;
        b[i] = _mm256_shuffle_ps(a[from], a[from + 2], 0x44), b[i + 1] = _mm256_shuffle_ps(a[from], a[from + 2], 0xee);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        _mm256_storeu_ps((float*)out + i * WIDTH, _mm256_permute2f128_ps(b[i], b[i + 4], 0x20));
        _mm256_storeu_ps((float*)out + (i + 4) * WIDTH, _mm256_permute2f128_ps(b[i], b[i + 4], 0x31));
    }
}

template <class F> void fill_panels(const Tile& t, int row) {
    for (int lane = 0; lane < WIDTH; lane += 8)
        each_unit<F>(t.cols, [&](int u, i64 at, int first, int groups) __attribute__((always_inline)) {
            __m256 held[8][6];
            for (int i = 0; i < 8; i++) {
                const u8* p = t.weights + least(row + lane + i, t.rows - 1) * t.row_bytes + at;
                __builtin_prefetch(p + first * F::SIZE / 8 + WIDTH * t.row_bytes, 0, 2);
                Unpacked<F> w(p, first, t.book + F::BOOK, groups);
                UNROLL for (int g = 0; g < 4; g++) held[i][g] = (__m256)w.codes[g];
                held[i][4] = w.scale, held[i][5] = w.shift;
            }
            Panel& panel = ((Panel*)t.scratch)[u];
            for (int g = 0; g < 4; g++) transpose(panel.codes[g][0] + lane, [&](int i) { return held[i][g]; });
            transpose(panel.scale[0] + lane, [&](int i) { return held[i][4]; });
            if constexpr (SHIFTED<F>) transpose(panel.shift[0] + lane, [&](int i) { return held[i][5]; });
        });
}

template <class F, int T> void dot_panels(const Tile& t, int row, int token) {
    constexpr int STEPS = F::HALVES ? 4 : 8;  // words under one scale
    Floats sum[T] = {};
    for (int u = 0; u < ceil_div(t.cols, 128); u++) {
        const Panel& panel = ((const Panel*)t.scratch)[u];
        auto unit = [&](int j) { return (const Unit*)(t.x + (token + j) * t.x_bytes) + u; };
        _Pragma("GCC unroll 1") for (int g = 0; g < 4; g++) UNROLL for (int h = 0; h < 8 / STEPS; h++) {
            Words dot[T] = {};
#ifdef __AVX512VNNI__
            UNROLL for (int k = h * STEPS; k < (h + 1) * STEPS; k++)
                UNROLL for (int j = 0; j < T; j++)
                    dot[j] = (Words)_mm512_dpbusd_epi32((__m512i)dot[j], _mm512_load_si512(panel.codes[g][k]),
                                                        _mm512_set1_epi32(((const int*)unit(j)->q[g])[k]));
#else
            constexpr int RUN = F::TOP <= 16   ? STEPS
                                : F::TOP <= 32 ? 4
                                : F::TOP <= 64 ? 2
                                               : 1;  // words that fit in 16 bits
            UNROLL for (int k = h * STEPS; k < (h + 1) * STEPS; k += RUN) {
                __m256i run[T] = {};
                UNROLL for (int i = k; i < k + RUN; i++)
                    UNROLL for (int j = 0; j < T; j++) {
                        __m256i x = _mm256_set1_epi32(((const int*)unit(j)->q[g])[i]);
                        run[j] =
                            _mm256_add_epi16(run[j], pairs<F>(_mm256_load_si256((const __m256i*)panel.codes[g][i]), x));
                        asm("" : "+x"(run[j]));  // or the compiler regroups the sums, and spills them
                    }
                UNROLL for (int j = 0; j < T; j++) {
                    dot[j] += (Words)_mm256_madd_epi16(run[j], _mm256_set1_epi16(1));
                    asm("" : "+x"(dot[j]));
                }
            }
#endif
            Floats scale = *(const Floats*)panel.scale[4 * h + g], shift = *(const Floats*)panel.shift[4 * h + g];
            UNROLL for (int j = 0; j < T; j++) {
                sum[j] = fused(__builtin_convertvector(dot[j], Floats), scale * unit(j)->scale[g], sum[j]);
                if constexpr (SHIFTED<F>)
                    sum[j] += shift * (F::HALVES ? unit(j)->half_sum[4 * h + g] : unit(j)->group_sum[g]);
            }
        }
    }
    UNROLL for (int j = 0; j < T; j++) {
        Floats out = sum[j];
        if (row + WIDTH <= t.rows) *(Floats*)(t.y[token + j] + row) = out;
        else std::memcpy(t.y[token + j] + row, &out, 4 * (t.rows - row));
    }
}

template <class F> void quant_tile(const Tile& t) {
    if (!t.scratch || t.tokens < 6) return in_runs<4>(t.tokens, [&](auto T, int token) { dot_rows<F, T>(t, token); });
    for (int row = 0; row < t.rows; row += WIDTH) {
        fill_panels<F>(t, row);
        in_runs<WIDTH / 2>(t.tokens, [&](auto T, int token) { dot_panels<F, T>(t, row, token); });
    }
}

#else

FN void quantize(Unit& unit, const float* x) {
    for (int g = 0; g < 4; g++, x += 32) {
        float scale = unit.scale[g] =
            bits_float(warp_max(32, float_bits(1e-30f), [&](int i) { return float_bits(fabsf(x[i])); })) / 127;
        EACH(i, 32) unit.q[g][i] = (int8_t)lrintf(x[i] * (1 / scale));
        EACH(h, 2) unit.half_sum[4 * h + g] = scale * warp_sum(16, [&](int i) { return unit.q[g][16 * h + i]; });
    }
}

template <class F> void quant_tile(const Tile& t) {
    for (int row = 0; row < t.rows; row++) {
        EACH(j, t.tokens) t.y[j][row] = 0;
        for (int g = 0; g < t.cols / 32; g++) {
            Group<F> w(t.weights + row * t.row_bytes, g, t.book + F::BOOK);
            EACH(j, t.tokens)
                EACH(h, 2) {
                    const Unit& unit = ((const Unit*)(t.x + j * t.x_bytes))[g / 4];
                    int dot = warp_sum(16, [&](int i) {
                        return (((const u8*)&w.codes)[16 * h + i] - F::BIAS) * unit.q[g % 4][16 * h + i];
                    });
                    t.y[j][row] += w.scale[h] * unit.scale[g % 4] * dot + w.offset[h] * unit.half_sum[4 * h + g % 4];
                }
        }
    }
}

#endif
