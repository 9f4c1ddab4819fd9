// The vocabulary of cuda/team.h for a team of one thread, whose loops the compiler vectorises.
#pragma once

#define UNROLL _Pragma("GCC unroll 32")
#define UNROLL_BY(n)
#define NO_UNROLL _Pragma("GCC unroll 1")
#define EACH(i, n) for (int i = 0, i##_end = (n); i < i##_end; i++)
#define FEW EACH
#define WARPS EACH
#define LANES EACH

FN int team_rank() { return 0; }
FN int team_size() { return 1; }
FN int warp() { return 0; }
FN int warps() { return 1; }
FN int lane() { return 0; }
FN int lanes() { return 1; }
FN void await_inputs() {}
FN void release_next() {}
FN void sync_team() {}
FN void sync_warp() {}

// Only counters of one team are added to, so nothing needs to be atomic.
FN int atomic_add(int* counter, int n) {
    int before = *counter;
    *counter = before + n;
    return before;
}

// ---- Reductions

FN u64 team_scan(u64 mine, u64& total) {
    total = mine;
    return 0;
}

template <class Term>
FN auto warp_sum(int n, Term term) {
    decltype(term(0) + 0) sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < n; i++) sum += term(i);
    return sum;
}

template <class T, class Term>
FN T warp_max(int n, T top, Term term) {
    for (int i = 0; i < n; i++) {
        T x = term(i);
        top = x > top ? x : top;
    }
    return top;
}

#define team_sum warp_sum
#define team_max warp_max

// ---- Time, and flags that another thread reads or changes

FN u64 now_ns() { return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count(); }
FN void store_release(u32* flag, u32 value) { __atomic_store_n(flag, value, __ATOMIC_RELEASE); }
FN u32 load_acquire(const u32* flag) { return __atomic_load_n(flag, __ATOMIC_ACQUIRE); }
FN void fence_system() {}
template <class T>
FN T load_volatile(const T* p) {
    return *(const volatile T*)p;
}
template <class T>
FN void store_volatile(T* p, T value) {
    *(volatile T*)p = value;
}

// ---- Bits and loads

FN u32 float_to_bits(float x) { return __builtin_bit_cast(u32, x); }
FN float bits_to_float(u32 x) { return __builtin_bit_cast(float, x); }
FN int popcount(u32 x) { return __builtin_popcount(x); }
FN float fast_divide(float a, float b) { return a / b; }

// It is within 3e-7 of expf, and has no call, so that loops over it vectorise. With x = n ln 2 + r, it is 2^n times a
// series in r.
FN float fast_exp(float x) {
    constexpr float LOWEST = -87.0f, HIGHEST = 88.0f;  // Between these, the result is a normal float.
    constexpr float LOG2_E = 1.44269504f;
    constexpr float LN2_HIGH = 0.693359375f, LN2_EXCESS = 2.12194440e-4f;  // The first times n is exact.
    constexpr float ROUNDER = 0x1.8p23f;  // Adding it rounds a float to an integer, which is then in its lowest bits.
    float clamped = x < LOWEST ? LOWEST : x > HIGHEST ? HIGHEST : x;
    float shifted = clamped * LOG2_E + ROUNDER;
    float n = shifted - ROUNDER;
    float r = clamped - n * LN2_HIGH + n * LN2_EXCESS;
    float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return x < LOWEST ? 0.0f : series * bits_to_float((float_to_bits(shifted) + 127) << 23);
}

#ifdef __F16C__
FN float half_to_float(u16 h) { return _cvtsh_ss(h); }
FN u16 float_to_half(float x) { return _cvtss_sh(x, 0); }
#else
// A float has 13 more bits of mantissa than a half, and the bias of its exponent is greater by 112.
FN float half_to_float(u16 h) {
    bool finite = (h & 0x7c00) != 0x7c00;
    float magnitude =
        finite ? bits_to_float((h & 0x7fff) << 13) * 0x1p112f : bits_to_float(0x7f800000 | (h & 0x3ff) << 13);
    return h >> 15 ? -magnitude : magnitude;
}

// It rounds to the nearest, and ties to even. The result must be finite.
FN u16 float_to_half(float x) {
    constexpr u32 SMALLEST_NORMAL = 113 << 23;
    u32 magnitude = float_to_bits(x) & 0x7fffffff;
    u32 sign = (float_to_bits(x) >> 16) & 0x8000;
    // The last bit of 0.5 is worth as much as that of a subnormal half, so this addition does the rounding.
    if (magnitude < SMALLEST_NORMAL) return sign | (float_to_bits(bits_to_float(magnitude) + 0.5f) & 0x7ff);
    u32 odd = (magnitude >> 13) & 1;
    return sign | (magnitude - (112 << 23) + 0xfff + odd) >> 13;
}
#endif

template <int N, int ALIGN>
FN void load_words(u32* out, const u8* p) {
    std::memcpy(out, p, 4 * N);
}

// Nibble i of `which` names the one of the eight bytes of `low` and `high` that becomes byte i of the result.
FN u32 byte_perm(u32 low, u32 high, u32 which) {
    u64 both = low | (u64)high << 32;
    u32 picked = 0;
    UNROLL for (int i = 0; i < 4; i++)
        picked |= (u32)((both >> 8 * ((which >> 4 * i) & 7)) & 255) << 8 * i;
    return picked;
}
