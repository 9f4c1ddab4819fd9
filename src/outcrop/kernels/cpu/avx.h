// The operations of common/codes.h on WIDTH rows at once, with a row in each lane, so that no sum ever crosses lanes.
//
// interleave() first transposes a span of those rows, word by word. The decoders of common/formats.h then run on a
// Place in that span instead of a pointer, and every read gives them a vector.
#pragma once

#ifdef __AVX512F__
#define INTRINSIC(name) _mm512_##name
using Register = __m512i;
FN Register repeat_16_bytes(const u8* p) { return _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)p)); }
FN Floats half_to_float(Words x) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((Register)x)); }
#else
#define INTRINSIC(name) _mm256_##name
using Register = __m256i;
FN Register repeat_16_bytes(const u8* p) { return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)p)); }
FN Floats half_to_float(Words x) {
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128((Register)x), _mm256_extracti128_si256((Register)x, 1)));
}
#endif

using UnsignedWords = u32 __attribute__((vector_size(4 * WIDTH)));

struct WordsPair {
    Words a, b;
};

FN WordsPair joined(Words low, Words high) { return {low, high}; }
FN Words shift_right(Words x, int n) { return (Words)((UnsignedWords)x >> n); }  // Zeros come in from the top.
FN Floats to_float(Words x) { return __builtin_convertvector(x, Floats); }
FN Floats bits_to_float(Words x) { return (Floats)x; }

// The bits of `mask` come from a, and the others from b.
FN Words merge(int mask, Words a, Words b) {
#ifdef __AVX512F__
    return (Words)_mm512_ternarylogic_epi32((Register)a, (Register)b, _mm512_set1_epi32(mask), 0xe4);
#else
    return (a & mask) | (b & ~mask);
#endif
}

// Byte i of each word becomes the byte of that word that byte i of `which` names, or 0 if that is 0x80.
FN Words pick_bytes(Words x, u32 which) {
    Words places;
    UNROLL for (int i = 0; i < WIDTH; i++)
        places[i] = which + i % 4 * 4 * ONES;
    return (Words)INTRINSIC(shuffle_epi8)((Register)x, (Register)places);
}

// The low nibble of each byte, looked up in a table of 16 bytes.
FN Words lookup_nibbles(const u8* table, Words x) {
#ifdef __AVX512F__
    return (Words)_mm512_permutexvar_epi8((Register)x, repeat_16_bytes(table));
#else
    return (Words)_mm256_shuffle_epi8(repeat_16_bytes(table), (Register)(x & 0x0f0f0f0f));
#endif
}

// Transposes the first BYTES of WIDTH rows, so that out[j] has word j of each. It goes in pieces of 16 bytes, and calls
// meanwhile(i) before the i-th. Each 128-bit part of a register transposes four rows.
template <int BYTES, class Meanwhile>
FN void interleave(Words* out, const u8* p, i64 row_bytes, Meanwhile meanwhile) {
    const u8* first_rows[WIDTH / 4];
    i64 skips[4] = {0, row_bytes, 2 * row_bytes, 3 * row_bytes};
    UNROLL for (int part = 0; part < WIDTH / 4; part++)
        first_rows[part] = p + 4 * part * row_bytes;
    UNROLL for (int at = 0; at < BYTES; at += 16) {
        meanwhile(at / 16);
        Register r[4];
        UNROLL for (int i = 0; i < 4; i++) {
            auto piece = [&](int part) {
                // Without this, the compiler works out every address in advance, and keeps them on the stack.
                asm volatile("" : "+r"(first_rows[part]));
                return _mm_loadu_si128((const __m128i*)(first_rows[part] + skips[i] + at));
            };
#ifdef __AVX512F__
            r[i] = _mm512_castsi256_si512(_mm256_set_m128i(piece(1), piece(0)));
            r[i] = _mm512_inserti32x4(_mm512_inserti32x4(r[i], piece(2), 2), piece(3), 3);
#else
            r[i] = _mm256_set_m128i(piece(1), piece(0));
#endif
        }
        Register low01 = INTRINSIC(unpacklo_epi32)(r[0], r[1]);
        Register low23 = INTRINSIC(unpacklo_epi32)(r[2], r[3]);
        Register high01 = INTRINSIC(unpackhi_epi32)(r[0], r[1]);
        Register high23 = INTRINSIC(unpackhi_epi32)(r[2], r[3]);
        out[at / 4] = (Words)INTRINSIC(unpacklo_epi64)(low01, low23);
        out[at / 4 + 1] = (Words)INTRINSIC(unpackhi_epi64)(low01, low23);
        out[at / 4 + 2] = (Words)INTRINSIC(unpacklo_epi64)(high01, high23);
        out[at / 4 + 3] = (Words)INTRINSIC(unpackhi_epi64)(high01, high23);
    }
}

// The same byte of each interleaved row. `at` must fold to a constant, so that the branches on it disappear.
struct Place {
    const Words* words;
    int at;

    FN Place operator+(int n) const { return {words, at + n}; }

    FN Words operator[](int i) const {
        Words word = words[(at + i) / 4];
        int byte = (at + i) % 4;
        return byte == 0 ? word & 255 : byte == 3 ? shift_right(word, 24) : pick_bytes(word, 0x80808000 + byte);
    }
};

template <int ALIGN = 2>
FN Words word_at(Place p) {
    Words low = p.words[p.at / 4];
    if (p.at % 4 == 0) return low;
#ifdef __AVX512F__
    if (p.at % 4 == 2) return (Words)_mm512_shrdi_epi32((Register)low, (Register)p.words[p.at / 4 + 1], 16);
#endif
    return shift_right(low, p.at % 4 * 8) | p.words[p.at / 4 + 1] << (32 - p.at % 4 * 8);
}

// T is u8 or u16.
template <class T>
FN Words read_at(Place p, int offset) {
    return sizeof(T) == 1 ? p[offset] : shift_right(p.words[(p.at + offset) / 4], (p.at + offset) % 4 * 8) & 0xffff;
}

template <int N, int ALIGN>
FN void load_words(Words* out, Place p) {
    UNROLL for (int i = 0; i < N; i++)
        out[i] = word_at(p + 4 * i);
}

// A group's codes in each row. If STRIDED, word j of each half has that half's codes j, j + 4, j + 8 and j + 12, which
// some formats can give more cheaply.
template <bool STRIDED_>
struct RowCodes {
    static constexpr bool STRIDED = STRIDED_;
    Words w[8];
};
using PlainCodes = RowCodes<false>;
using StridedCodes = RowCodes<true>;

// Returns codes whose word i is `word`.
// clang-format off
#define RETURN_CODES(Type, word) \
    Type made;                   \
    UNROLL for (int i = 0; i < 8; i++) made.w[i] = word; \
    return made
// clang-format on

FN PlainCodes operator|(PlainCodes a, PlainCodes b) { RETURN_CODES(PlainCodes, a.w[i] | b.w[i]); }
FN PlainCodes operator<<(PlainCodes a, int n) { RETURN_CODES(PlainCodes, a.w[i] << n); }
FN PlainCodes flip_top(PlainCodes a) { RETURN_CODES(PlainCodes, a.w[i] ^ (int)(0x80 * ONES)); }

FN PlainCodes field(PlainCodes a, int shift, u32 mask) {
    RETURN_CODES(PlainCodes, shift_right(a.w[i], shift) & (int)(mask * ONES));
}

template <int ALIGN>
FN PlainCodes load(Place p) {
    RETURN_CODES(PlainCodes, word_at(p + 4 * i));
}

template <int ALIGN>
FN PlainCodes nibbles(Place p) {
    RETURN_CODES(PlainCodes, shift_right(word_at(p + i % 4 * 4), i / 4 * 4) & 0x0f0f0f0f);
}

FN StridedCodes crumbs(Place p) {
    RETURN_CODES(StridedCodes, shift_right(word_at(p + i / 4 * 4), i % 4 * 2) & 0x03030303);
}

template <int ALIGN>
FN PlainCodes lookup(Place p, const u8* table) {
    RETURN_CODES(PlainCodes, lookup_nibbles(table, shift_right(word_at(p + i % 4 * 4), i / 4 * 4)));
}

FN PlainCodes bits(Words mask) {
    // Each byte keeps only its own bit, and a minimum with 1 then moves that to the bottom.
    auto own_bit = [&](int i) {
        return (Register)(pick_bytes(mask, i / 2 * ONES) & (int)(0x08040201u << (i % 2 * 4)));
    };
    RETURN_CODES(PlainCodes, (Words)INTRINSIC(min_epu8)(own_bit(i), INTRINSIC(set1_epi8)(1)));
}
