// Vectors of WIDTH floats or ints, as wide as the instruction set has them.
#pragma once

#if defined(__AVX512F__)
constexpr int WIDTH = 16;
#elif defined(__AVX2__)
constexpr int WIDTH = 8;
#else
constexpr int WIDTH = 4;
#endif

// It is a typedef, since Clang ignores the alignment of a `using`.
typedef float Floats __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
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

FN Floats broadcast(float x) { return x - Floats{}; }
FN void prefetch_to_l2(const void* p) { __builtin_prefetch(p, 0, 2); }

// The sum of a vector's lanes.
FN float total(Floats v) {
    float part[WIDTH];
    std::memcpy(part, &v, sizeof v);
    UNROLL for (int half = WIDTH / 2; half; half /= 2) {
        UNROLL for (int i = 0; i < half; i++)
            part[i] += part[i + half];
    }
    return part[0];
}

// Lane i of the result is lane which[i] of `a` followed by `b`. Once it is inlined, `which` must be a constant.
FN Floats shuffle(Floats a, Floats b, Words which) {
#ifdef __clang__
    Floats picked;
    UNROLL for (int i = 0; i < WIDTH; i++)
        picked[i] = which[i] < WIDTH ? a[which[i]] : b[which[i] - WIDTH];
    return picked;
#else
    return __builtin_shuffle(a, b, which);
#endif
}

// Lane i of the result is total(v[i]), with the same order of additions, for WIDTH vectors. It overwrites them.
// Each level folds two vectors into one, so it takes far fewer shuffles than WIDTH calls of total().
template <int N = WIDTH>
FN Floats totals(Floats* v) {
    if constexpr (N == 1) {
        return v[0];
    } else {
        Words low, high;
        UNROLL for (int i = 0; i < WIDTH; i++) {
            low[i] = i & (N / 2) ? WIDTH + i - N / 2 : i;
            high[i] = low[i] + N / 2;
        }
        UNROLL for (int i = 0; i < N / 2; i++) {
            v[i] = shuffle(v[i], v[i + N / 2], low) + shuffle(v[i], v[i + N / 2], high);
        }
        return totals<N / 2>(v);
    }
}

// Converts n values to floats.
template <class T>
FN void widen(float* out, const T* in, int n) {
    int i = 0;
    for (; i + WIDTH <= n; i += WIDTH) *(Floats*)(out + i) = load_floats(in + i);
    for (; i < n; i++) out[i] = in[i].get();
}

// Covers `count` items by calls of step(length, first). The length is MAX_RUN, or half that and so on for the rest.
// It is a std::integral_constant, so that `step` can keep that many sums in registers.
template <int MAX_RUN, class Step>
FN void in_runs(int count, Step step, int first = 0) {
    for (; first + MAX_RUN <= count; first += MAX_RUN) step(std::integral_constant<int, MAX_RUN>{}, first);
    if constexpr (MAX_RUN > 1) in_runs<MAX_RUN / 2>(count, step, first);
}
