// Vectors of floats as wide as the instruction set has them, and products with unquantised weights.
#pragma once

#if defined(__AVX512F__)
constexpr int WIDTH = 16;
#elif defined(__AVX2__)
constexpr int WIDTH = 8;
#else
constexpr int WIDTH = 4;
#endif

using Floats = float __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
using Words = int __attribute__((vector_size(4 * WIDTH)));

FN Floats load_floats(const F32* p) { return *(const Floats*)p; }

#if defined(__AVX512F__)
FN Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FN Floats load_floats(const signed char* p) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p)));
}
FN Floats load_floats(const F16* p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p)); }
FN Floats load_floats(const BF16* p) {
    return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p)), 16);
}
#elif defined(__AVX2__)
FN Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FN Floats load_floats(const signed char* p) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p)));
}
FN Floats load_floats(const F16* p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p)); }
FN Floats load_floats(const BF16* p) {
    return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p)), 16);
}
#else
FN Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
FN Floats load_floats(const signed char* p) { return __builtin_convertvector(Words{p[0], p[1], p[2], p[3]}, Floats); }
template <class T>
FN Floats load_floats(const T* p) {
    return Floats{p[0].get(), p[1].get(), p[2].get(), p[3].get()};
}
#endif

template <class Vector>
FN float total(Vector v) {
    constexpr int N = sizeof v / 4;
    float part[N];
    std::memcpy(part, &v, sizeof v);
    UNROLL for (int half = N / 2; half; half /= 2) UNROLL
        for (int i = 0; i < half; i++) part[i] += part[i + half];
    return part[0];
}

// The sum of each of WIDTH vectors, in a lane of its own. The order of each sum is that of total().
template <int N = WIDTH>
FN Floats totals(Floats* v) {
    if constexpr (N == 1) {
        return v[0];
    } else {
        Words even, odd;
        UNROLL for (int i = 0; i < WIDTH; i++)
            even[i] = i & N / 2 ? WIDTH + i - N / 2 : i, odd[i] = even[i] + N / 2;
        UNROLL for (int i = 0; i < N / 2; i++)
            v[i] = __builtin_shuffle(v[i], v[i + N / 2], even) + __builtin_shuffle(v[i], v[i + N / 2], odd);
        return totals<N / 2>(v);
    }
}

template <class T>
FN void widen(float* out, const T* in, int n) {
    int i = 0;
    for (; i + WIDTH <= n; i += WIDTH) *(Floats*)(out + i) = load_floats(in + i);
    for (; i < n; i++) out[i] = in[i].get();
}

// Calls step(integral_constant<n>, first) to cover `count` items, at most MOST at a time.
template <int MOST, class Step>
FN void in_runs(int count, Step step, int first = 0) {
    for (; first + MOST <= count; first += MOST) step(std::integral_constant<int, MOST>{}, first);
    if constexpr (MOST > 1) in_runs<MOST / 2>(count, step, first);
}

constexpr int TILE_ROWS = 16, TILE_TOKENS = 128;  // that many packed inputs stay in a core's L2 cache

// A few rows of one matrix against a run of packed inputs.
struct Tile {
    const u8 *weights, *next, *codebook;  // as many bytes are fetched from `next` meanwhile
    i64 row_bytes;
    int rows, cols, tokens;
    const u8* const* x;  // per token
    float* const* y;
    u8* scratch;  // room for a whole tile of weights
};

template <class F>
void float_tile(const Tile& t) {
    in_runs<WIDTH == 16 ? 4 : 2>(t.tokens, [&](auto tokens, int token) {
        in_runs<4>(t.rows, [&](auto rows, int row) {
            constexpr int R = decltype(rows)::value, T = decltype(tokens)::value;
            const F* w = (const F*)t.weights + (i64)row * t.cols;
            auto x = [&](int j) { return (const F32*)t.x[token + j]; };
            Floats sum[T][R] = {};
            int whole = t.cols / WIDTH * WIDTH;
            for (int c = 0; c < whole; c += WIDTH)
                UNROLL
                for (int r = 0; r < R; r++) {
                    __builtin_prefetch(w + (i64)r * t.cols + c + max(R * t.cols, 4096), 0, 2);
                    Floats weights = load_floats(w + (i64)r * t.cols + c);
                    UNROLL for (int j = 0; j < T; j++)
                        sum[j][r] = multiply_add(weights, load_floats(x(j) + c), sum[j][r]);
                }
            if constexpr (R * T == WIDTH) {
                Floats all = totals(sum[0]);
                UNROLL for (int j = 0; j < T; j++)
                    std::memcpy(t.y[token + j] + row, (float*)&all + j * R, 4 * R);
            } else {
                UNROLL for (int r = 0; r < R; r++)
                    UNROLL
                    for (int j = 0; j < T; j++) t.y[token + j][row + r] = total(sum[j][r]);
            }
            for (int c = whole; c < t.cols; c++)
                for (int r = 0; r < R; r++)
                    for (int j = 0; j < T; j++) t.y[token + j][row + r] += w[(i64)r * t.cols + c].get() * x(j)[c].raw;
        });
    });
}
