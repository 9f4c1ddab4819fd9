// The operations of common/codes.h on WIDTH rows at once, a row to each lane, so that no sum ever crosses lanes.
#pragma once

#ifdef __AVX512F__
#define WIDE(name) _mm512_##name
using Register = __m512i;
FN Register each_quarter(const u8* p) { return _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)p)); }
FN Floats half_to_float(Words x) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((Register)x)); }
#else
#define WIDE(name) _mm256_##name
using Register = __m256i;
FN Register each_quarter(const u8* p) { return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)p)); }
FN Floats half_to_float(Words x) {
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128((Register)x), _mm256_extracti128_si256((Register)x, 1)));
}
#endif

using Unsigned = u32 __attribute__((vector_size(4 * WIDTH)));

struct Pair {
    Words a, b;
};

FN Pair joined(Words low, Words high) { return {low, high}; }
FN Words down(Words x, int n) { return (Words)((Unsigned)x >> n); }
FN Floats to_float(Words x) { return __builtin_convertvector(x, Floats); }
FN Floats bits_to_float(Words x) { return (Floats)x; }

// The bits of `mask` from a, and the others from b.
FN Words merge(int mask, Words a, Words b) {
#ifdef __AVX512F__
    return (Words)_mm512_ternarylogic_epi32((Register)a, (Register)b, _mm512_set1_epi32(mask), 0xe4);
#else
    return (a & mask) | (b & ~mask);
#endif
}

// Byte i of each word becomes the one that byte i of `which` names, or 0 for 0x80.
FN Words pick(Words x, u32 which) {
    Words at;
    UNROLL for (int i = 0; i < WIDTH; i++)
        at[i] = which + i % 4 * 4 * ONES;
    return (Words)WIDE(shuffle_epi8)((Register)x, (Register)at);
}

// The low half of each byte, looked up in a table of 16.
FN Words look_up(const u8* table, Words x) {
#ifdef __AVX512F__
    return (Words)_mm512_permutexvar_epi8((Register)x, each_quarter(table));
#else
    return (Words)_mm256_shuffle_epi8(each_quarter(table), (Register)(x & 0x0f0f0f0f));
#endif
}

// Transposes the first BYTES of WIDTH rows: out[j] is word j of each. Calls meanwhile(i) for each 16 bytes.
template <int BYTES, class Meanwhile>
FN void interleave(Words* out, const u8* p, i64 row_bytes, Meanwhile meanwhile) {
    const u8* rows[WIDTH / 4];
    i64 skips[4] = {0, row_bytes, 2 * row_bytes, 3 * row_bytes};
    UNROLL for (int i = 0; i < WIDTH / 4; i++)
        rows[i] = p + 4 * i * row_bytes;
    UNROLL for (int at = 0; at < BYTES; at += 16) {
        meanwhile(at / 16);
        Register r[4];
        UNROLL for (int i = 0; i < 4; i++) {
            auto row = [&](int quarter) {
                asm volatile("" : "+r"(rows[quarter]));  // or the compiler keeps every address, on the stack
                return _mm_loadu_si128((const __m128i*)(rows[quarter] + skips[i] + at));
            };
#ifdef __AVX512F__
            r[i] = _mm512_castsi256_si512(_mm256_set_m128i(row(1), row(0)));
            r[i] = _mm512_inserti32x4(_mm512_inserti32x4(r[i], row(2), 2), row(3), 3);
#else
            r[i] = _mm256_set_m128i(row(1), row(0));
#endif
        }
        Register a = WIDE(unpacklo_epi32)(r[0], r[1]), b = WIDE(unpacklo_epi32)(r[2], r[3]);
        Register c = WIDE(unpackhi_epi32)(r[0], r[1]), d = WIDE(unpackhi_epi32)(r[2], r[3]);
        out[at / 4] = (Words)WIDE(unpacklo_epi64)(a, b), out[at / 4 + 1] = (Words)WIDE(unpackhi_epi64)(a, b);
        out[at / 4 + 2] = (Words)WIDE(unpacklo_epi64)(c, d), out[at / 4 + 3] = (Words)WIDE(unpackhi_epi64)(c, d);
    }
}

// What formats.h takes for a pointer: the same byte of each interleaved row. `at` must fold to a constant.
struct Place {
    const Words* words;
    int at;
    FN Place operator+(int n) const { return {words, at + n}; }
    FN Words operator[](int i) const {
        Words word = words[(at + i) / 4];
        int byte = (at + i) % 4;
        return byte == 0 ? word & 255 : byte == 3 ? down(word, 24) : pick(word, 0x80808000 + byte);
    }
};

template <int ALIGN = 2>
FN Words word_at(Place p) {
    Words low = p.words[p.at / 4];
    if (p.at % 4 == 0) return low;
#ifdef __AVX512F__
    if (p.at % 4 == 2) return (Words)_mm512_shrdi_epi32((Register)low, (Register)p.words[p.at / 4 + 1], 16);
#endif
    return down(low, p.at % 4 * 8) | p.words[p.at / 4 + 1] << (32 - p.at % 4 * 8);
}

template <class T>
FN Words read_at(Place p, int offset) {
    return sizeof(T) == 1 ? p[offset] : down(p.words[(p.at + offset) / 4], (p.at + offset) % 4 * 8) & 0xffff;
}

template <int N, int ALIGN>
FN void load_words(Words* out, Place p) {
    UNROLL for (int i = 0; i < N; i++)
        out[i] = word_at(p + 4 * i);
}

// A group's codes in each row. If STRIDED, word j of a half has its codes j, j + 4, j + 8 and j + 12.
template <bool STRIDED_>
struct Columns {
    static constexpr bool STRIDED = STRIDED_;
    Words w[8];
};
using Plain = Columns<false>;

#define COLUMNS(STRIDED, word)                           \
    Columns<STRIDED> made;                               \
    UNROLL for (int i = 0; i < 8; i++) made.w[i] = word; \
    return made

FN Plain operator|(Plain a, Plain b) { COLUMNS(false, a.w[i] | b.w[i]); }
FN Plain operator<<(Plain a, int n) { COLUMNS(false, a.w[i] << n); }
FN Plain flip_top(Plain a) { COLUMNS(false, a.w[i] ^ (int)(0x80 * ONES)); }
FN Plain field(Plain a, int shift, u32 mask) { COLUMNS(false, down(a.w[i], shift) & (int)(mask * ONES)); }
template <int ALIGN>
FN Plain load(Place p) {
    COLUMNS(false, word_at(p + 4 * i));
}
template <int ALIGN>
FN Plain nibbles(Place p) {
    COLUMNS(false, down(word_at(p + i % 4 * 4), i / 4 * 4) & 0x0f0f0f0f);
}
FN Columns<true> crumbs(Place p) { COLUMNS(true, down(word_at(p + i / 4 * 4), i % 4 * 2) & 0x03030303); }

template <int ALIGN>
FN Plain lookup(Place p, const u8* table) {
    COLUMNS(false, look_up(table, down(word_at(p + i % 4 * 4), i / 4 * 4)));
}

FN Plain bits(Words mask) {
    auto own_bit = [&](int i) { return (Register)(pick(mask, i / 2 * ONES) & (int)(0x08040201u << i % 2 * 4)); };
    COLUMNS(false, (Words)WIDE(min_epu8)(own_bit(i), WIDE(set1_epi8)(1)));
}
