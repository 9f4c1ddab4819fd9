// Arithmetic on single values, for both devices.
#pragma once

constexpr float HUGE_FLOAT = 3e38f;  // It stands in for infinity, since the difference of two of these is a number.
constexpr float HALF_OVERFLOW = 65520.0f;  // The smallest number that rounds to an infinite half.
constexpr u16 HALF_NAN = 0x7e00;
constexpr u32 SIGN_BIT = 1u << 31;

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;

// If either value is NaN, these return the second.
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

// What an RMS norm multiplies n values by.
FN float rms_scale(float sum_of_squares, int n, float eps) { return 1.0f / sqrtf(sum_of_squares / n + eps); }

// What gives a vector length 1.
FN float l2_scale(float sum_of_squares) { return 1.0f / sqrtf(sum_of_squares + 1e-6f); }

// An integer that sorts as the float does, and the way back.
FN u32 ordered(float x) {
    u32 bits = float_to_bits(x);
    return bits ^ (bits >> 31 ? ~0u : SIGN_BIT);
}
FN float unordered(u32 key) { return bits_to_float(key ^ (key >> 31 ? SIGN_BIT : ~0u)); }

// A key that sorts by value, and among equal values puts the lowest index highest. Its maximum is an argmax.
FN u64 ranked_key(u32 key, int index) { return (u64)key << 32 | ~(u32)index; }
FN u64 ranked(float x, int index) { return ranked_key(ordered(x), index); }
FN int index_of(u64 rank) { return ~(u32)rank; }
FN float value_of(u64 rank) { return unordered(rank >> 32); }

// The float types. They also serve as formats (see formats.h), with one value in a block.
template <int SIZE_>
struct FloatFormat {
    static constexpr int BLOCK = 1, SIZE = SIZE_, CODEBOOK = 0, CODEBOOK_BYTES = 0;
};

struct F32 : FloatFormat<4> {
    float raw;
    FN float get() const { return raw; }
    FN void set(float x) { raw = x; }
};

struct F16 : FloatFormat<2> {
    u16 raw;
    FN float get() const { return half_to_float(raw); }
    // A number that is too large becomes NaN, which fails its request. Clipping it would give a wrong answer without a
    // sign, and so could an infinite key, whose score the softmax might take for a weight of zero.
    FN void set(float x) { raw = fabsf(x) < HALF_OVERFLOW ? float_to_half(x) : HALF_NAN; }
};

struct BF16 : FloatFormat<2> {
    u16 raw;
    FN float get() const { return bits_to_float((u32)raw << 16); }
};

template <class F>
constexpr bool is_quantized = F::BLOCK > 1;

template <class F>
FN i64 bytes_of(i64 values) {
    return values / F::BLOCK * F::SIZE;
}
