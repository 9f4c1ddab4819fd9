// The operations of common/words.h on one AVX2 register, and the lanes in which formats.h computes eight scales.
#pragma once

struct Codes {
    __m256i v;
};

FN __m256i every_byte(int x) { return _mm256_set1_epi8((char)x); }
FN __m256i both_halves(const u8* p) { return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)p)); }

FN Codes operator|(Codes a, Codes b) { return {a.v | b.v}; }
FN Codes operator<<(Codes a, int n) { return {_mm256_slli_epi16(a.v, n)}; }
FN Codes flip_top(Codes a) { return {a.v ^ every_byte(0x80)}; }
FN Codes field(Codes a, int shift, u32 mask) {
    return {(shift ? _mm256_srli_epi16(a.v, shift) : a.v) & every_byte(mask)};
}
template <int ALIGN> FN Codes load(const u8* p) { return {_mm256_loadu_si256((const __m256i*)p)}; }

template <int ALIGN> FN Codes nibbles(const u8* p) {
    return {_mm256_srlv_epi32(both_halves(p), _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4)) & every_byte(15)};
}

template <int ALIGN> FN Codes lookup(const u8* p, const u8* table) {
    return {_mm256_shuffle_epi8(both_halves(table), nibbles<1>(p).v)};
}

// Byte j is all ones if bit j % 8 of it was set.
FN __m256i own_bit(__m256i v) {
    __m256i bit = _mm256_set1_epi64x(0x8040201008040201);
    return _mm256_cmpeq_epi8(v & bit, bit);
}

constexpr i64 EVERY = 0x0101010101010101;

FN __m256i spread(u32 mask) {
#ifdef __AVX512BW__
    return _mm256_movm_epi8(mask);
#else
    return own_bit(_mm256_shuffle_epi8(_mm256_set1_epi32(mask), _mm256_setr_epi64x(0, EVERY, 2 * EVERY, 3 * EVERY)));
#endif
}

FN Codes bits(u32 mask) { return {spread(mask) & every_byte(1)}; }

FN Codes crumbs(const u8* p) {
    __m256i bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)p)),
            pairs = bytes | _mm256_slli_epi32(bytes, 12);
    return {(pairs | _mm256_slli_epi32(pairs, 6)) & every_byte(3)};
}

FN Codes grid8(const u8* book, u32 a, u32 b, u32 c, u32 d) {
    auto entry = [&](u32 i) { return _mm256_castpd_si256(_mm256_broadcast_sd((const double*)book + i)); };
    return {_mm256_blend_epi32(_mm256_blend_epi32(entry(a), entry(b), 0x0c),
                               _mm256_blend_epi32(entry(c), entry(d), 0xc0), 0xf0)};
}

FN Codes grid4(const u8* book, const u8* index, u32 high) {
    __m256i at = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)index));
    if (!__builtin_constant_p(high) || high)
        at |= _mm256_sllv_epi32(_mm256_set1_epi32(high), _mm256_setr_epi32(8, 7, 6, 5, 4, 3, 2, 1)) &
              _mm256_set1_epi32(256);
    return {_mm256_i32gather_epi32((const int*)book, at, 4)};
}

FN Codes signed_by(Codes size, __m256i minus) {
    return {_mm256_sub_epi8((size.v | every_byte(64)) ^ (minus & every_byte(127)), minus)};
}

FN Codes with_signs(Codes size, u32 signs) {
#ifdef __AVX512BW__
    return {_mm256_mask_sub_epi8(size.v | every_byte(64), signs, every_byte(64), size.v)};
#else
    return signed_by(size, spread(signs));
#endif
}

template <int FIRST, int STEP> FN Codes with_even_signs(Codes size, u64 packed) {
    __m256i runs = _mm256_srlv_epi64(_mm256_set1_epi64x(packed),
                                     _mm256_setr_epi64x(FIRST, FIRST + STEP, FIRST + 2 * STEP, FIRST + 3 * STEP));
    // The eighth bit is a stray one. Flipping it where the byte's count is odd makes the count even, whatever it was.
    __m256i odd = _mm256_setr_epi64x(0x8000008000808000, 0x0080800080000080, 0x8000008000808000, 0x0080800080000080);
    runs ^= _mm256_shuffle_epi8(odd, (runs ^ _mm256_srli_epi16(runs, 4)) & every_byte(15));
    return signed_by(size, own_bit(_mm256_shuffle_epi8(runs, _mm256_setr_epi64x(0, 8 * EVERY, 0, 8 * EVERY))));
}

// Lane 4h + g is half h of group g, for four groups.
using Ints = int __attribute__((vector_size(32)));

FN __m256 real(Ints x) { return _mm256_cvtepi32_ps((__m256i)x); }
FN __m256 bits_float(Ints x) { return (__m256)x; }
FN Ints byte_near(const u8* p, Ints i) {
    return (Ints)_mm256_shuffle_epi8(both_halves(p), (__m256i)(i | (int)0x80808000));
}

template <class T> FN Ints read_far(const u8* p, Ints offset) {
    auto at = [&](int lane) {
        T x;
        std::memcpy(&x, p + offset[lane], sizeof x);
        return (u64)x << 16 * lane;
    };
    return (Ints)_mm256_cvtepu16_epi32(_mm_set1_epi64x(at(0) | at(1) | at(2) | at(3)));
}

FN __m256 half_float(Ints x) {
    __m128i low = _mm256_castsi256_si128((__m256i)x);  // both halves of a group share what read_far found
    return _mm256_cvtph_ps(_mm_packus_epi32(low, low));
}
