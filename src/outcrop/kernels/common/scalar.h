// Arithmetic on single values, for both devices.
#pragma once

constexpr float HUGE_FLOAT = 3e38f;

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;

template <class T>
FN T min(T a, T b) {
    return a < b ? a : b;
}
template <class T>
FN T max(T a, T b) {
    return a > b ? a : b;
}
FN int ceil_div(int a, int b) { return (a + b - 1) / b; }
FN bool is_finite(float x) { return fabsf(x) < HUGE_FLOAT; }
FN float sigmoid(float x) { return 1.0f / (1.0f + fast_exp(-x)); }
FN float silu(float x) { return x * sigmoid(x); }
FN float softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }

// An integer that sorts as the float does.
FN u32 ordered(float x) {
    u32 bits = float_to_bits(x);
    return bits ^ (bits >> 31 ? ~0u : 1u << 31);
}
FN float unordered(u32 key) { return bits_to_float(key ^ (key >> 31 ? 1u << 31 : ~0u)); }

// Sorts by value, and then prefers the lower index.
FN u64 ranked(float x, int index) { return (u64)ordered(x) << 32 | ~(u32)index; }
FN int index_of(u64 rank) { return ~(u32)rank; }
FN float value_of(u64 rank) { return unordered(rank >> 32); }

// The float types. They are also formats, of one value per block.
struct F32 {
    static constexpr int BLOCK = 1, SIZE = 4, CODEBOOK_BYTES = 0, CODEBOOK = 0;
    float raw;
    FN float get() const { return raw; }
    FN void set(float x) { raw = x; }
};

struct F16 {
    static constexpr int BLOCK = 1, SIZE = 2, CODEBOOK_BYTES = 0, CODEBOOK = 0;
    u16 raw;
    FN float get() const { return half_to_float(raw); }
    FN void set(float x) { raw = float_to_half(min(65504.0f, max(-65504.0f, x))); }  // in this order, NaN passes
};

struct BF16 {
    static constexpr int BLOCK = 1, SIZE = 2, CODEBOOK_BYTES = 0, CODEBOOK = 0;
    u16 raw;
    FN float get() const { return bits_to_float((u32)raw << 16); }
};

template <class F>
FN i64 bytes_of(i64 values) {
    return values / F::BLOCK * F::SIZE;
}
