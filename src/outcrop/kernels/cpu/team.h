// The vocabulary of cuda/team.h for a team of one thread, whose loops the compiler vectorises.
#pragma once

#define UNROLL _Pragma("GCC unroll 32")
#define UNROLL_BY(n)
#define EACH(i, n) for (int i = 0, i##_end = (n); i < i##_end; i++)
#define FEW EACH
#define WARPS EACH
#define LANES EACH

FN int team_rank() { return 0; }
FN int team_size() { return 1; }
FN int warp() { return 0; }
FN int lane() { return 0; }
FN int lanes() { return 1; }
FN void await_inputs() {}
FN void sync_team() {}
FN void sync_warp() {}
FN int atomic_add(int* counter, int n) { return (*counter += n) - n; }
FN u64 team_scan(u64 mine, u64& total) { return total = mine, 0; }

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

FN u64 now_ns() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }
FN void store_release(u32* flag, u32 value) { __atomic_store_n(flag, value, __ATOMIC_RELEASE); }
FN u32 load_acquire(const u32* flag) { return __atomic_load_n(flag, __ATOMIC_ACQUIRE); }
FN void fence_system() {}
template <class T>
FN T load_volatile(const T* p) {
    return *(const volatile T*)p;
}

FN u32 float_to_bits(float x) { return __builtin_bit_cast(u32, x); }
FN float bits_to_float(u32 x) { return __builtin_bit_cast(float, x); }
FN int popcount(u32 x) { return __builtin_popcount(x); }

// Within 3e-7 of expf, and without a call, so that loops over it vectorise.
FN float fast_exp(float x) {
    float clamped = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x, shifted = clamped * 1.44269504f + 0x1.8p23f;
    float n = shifted - 0x1.8p23f, r = clamped - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return x < -87.0f ? 0.0f : series * bits_to_float((float_to_bits(shifted) + 127) << 23);
}

#ifdef __F16C__
FN float half_to_float(u16 h) { return _cvtsh_ss(h); }
FN u16 float_to_half(float x) { return _cvtss_sh(x, 0); }
#else
FN float half_to_float(u16 h) {
    float size = (h & 0x7c00) == 0x7c00 ? bits_to_float(0x7f800000 | (h & 0x3ff) << 13)
                                        : bits_to_float((h & 0x7fff) << 13) * 0x1p112f;
    return h >> 15 ? -size : size;
}
FN u16 float_to_half(float x) {  // of a value within range, or NaN
    u32 size = float_to_bits(x) & 0x7fffffff, sign = float_to_bits(x) >> 16 & 0x8000;
    if (x != x) return 0x7e00;
    if (size < 0x38800000) return sign | (float_to_bits(bits_to_float(size) + 0.5f) & 0x7ff);
    return sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
}
#endif

template <int N, int ALIGN>
FN void load_words(u32* out, const u8* p) {
    std::memcpy(out, p, 4 * N);
}

// Byte i of the result is byte (nibble i of `which`) of the eight in low and high.
FN u32 byte_perm(u32 low, u32 high, u32 which) {
    u64 both = low | (u64)high << 32;
    u32 picked = 0;
    UNROLL for (int i = 0; i < 4; i++)
        picked |= (u32)(both >> 8 * (which >> 4 * i & 7) & 255) << 8 * i;
    return picked;
}
