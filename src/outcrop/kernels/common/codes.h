// The operations that the decoders of formats.h are written in, for the GPU and for a CPU without AVX2.
//
// They work on the 32 codes of a group at once, as bytes in eight words. cpu/avx.h has the same operations for many
// rows at once. ALIGN is what an address is known to be a multiple of.
#pragma once

constexpr u32 ONES = 0x01010101;  // A byte times this is that byte four times.
constexpr int SIGN_BIAS = 64;     // What with_signs() adds to each code, so that none is negative.

struct Codes {
    u32 w[8];
    // Only with_signs() fills these. They let a GPU kernel apply the signs in a cheaper way of its own.
    u32 magnitudes[8];
    u32 signs[4];  // The low byte of each has the signs of 8 codes.
};

// Word i is make(i).
template <class Make>
FN Codes make_codes(Make make) {
    Codes codes;
    UNROLL for (int i = 0; i < 8; i++)
        codes.w[i] = make(i);
    return codes;
}

FN Codes operator|(Codes a, Codes b) {
    return make_codes([&](int i) { return a.w[i] | b.w[i]; });
}

FN Codes operator<<(Codes a, int n) {
    return make_codes([&](int i) { return a.w[i] << n; });
}

// Adds 128 to each signed byte.
FN Codes flip_top(Codes a) {
    return make_codes([&](int i) { return a.w[i] ^ (0x80 * ONES); });
}

// (byte >> shift) & mask, for each byte.
FN Codes field(Codes a, int shift, u32 mask) {
    return make_codes([&](int i) { return (a.w[i] >> shift) & (mask * ONES); });
}

// 32 bytes as they are.
template <int ALIGN>
FN Codes load(const u8* p) {
    Codes codes;
    load_words<8, ALIGN>(codes.w, p);
    return codes;
}

// The low nibbles of 16 bytes, and then their high nibbles.
template <int ALIGN>
FN Codes nibbles(const u8* p) {
    u32 w[4];
    load_words<4, ALIGN>(w, p);
    return make_codes([&](int i) { return (w[i % 4] >> (i / 4 * 4)) & (15 * ONES); });
}

// Code j is bit j of the mask.
FN Codes bits(u32 mask) {
    constexpr u32 SPREAD = 1 | 1 << 7 | 1 << 14 | 1 << 21;  // Multiplying by it moves bit k of a nibble to bit 8k.
    return make_codes([&](int i) { return (((mask >> 4 * i) & 15) * SPREAD) & ONES; });
}

// Code j is bits 2j and 2j + 1 of 8 bytes.
FN Codes crumbs(const u8* p) {
    constexpr u32 IDENTITY = 0x03020100;  // As a table for byte_perm, it widens four nibbles below 4 to bytes.
    u32 w[2];
    load_words<2, 2>(w, p);
    return make_codes([&](int i) {
        // The even codes and the odd ones are widened apart, and then interleaved.
        u32 even = w[i / 4] & 0x33333333;
        u32 odd = (w[i / 4] >> 2) & 0x33333333;
        u32 shift = i / 2 % 2 * 16;
        return byte_perm(byte_perm(IDENTITY, 0, even >> shift), byte_perm(IDENTITY, 0, odd >> shift),
                         i % 2 ? 0x7362 : 0x5140);
    });
}

// nibbles(p), each looked up in a table of 16 bytes.
template <int ALIGN>
FN Codes lookup(const u8* p, const u8* table) {
    u32 w[4], t[4];
    load_words<4, ALIGN>(w, p);
    load_words<4, 16>(t, table);
    Codes codes;
    UNROLL for (int i = 0; i < 4; i++) {
        // byte_perm picks among 8 bytes. So a nibble's low three bits look in both halves of the table, and its top bit
        // then chooses between the two results.
        u32 low = w[i] & 0x77777777;
        u32 high = 0x32103210 | (w[i] & 0x88888888) >> 1;
        u32 found[2];
        UNROLL for (int j = 0; j < 2; j++) {
            u32 within = low >> 16 * j;
            found[j] = byte_perm(byte_perm(t[0], t[1], within), byte_perm(t[2], t[3], within), high >> 16 * j);
        }
        codes.w[i] = byte_perm(found[0], found[1], 0x6420);
        codes.w[i + 4] = byte_perm(found[0], found[1], 0x7531);
    }
    return codes;
}

// Four entries of a codebook that has 8 codes in each.
FN Codes grid8(const u8* codebook, u32 a, u32 b, u32 c, u32 d) {
    const u64* entries = (const u64*)codebook;
    u64 found[4] = {entries[a], entries[b], entries[c], entries[d]};
    return make_codes([&](int i) { return (u32)(found[i / 2] >> (i % 2 * 32)); });
}

// Eight entries of a codebook that has 4 codes in each. Bit i of `high` is the ninth bit of index i.
FN Codes grid4(const u8* codebook, const u8* index, u32 high) {
    u32 w[2];
    load_words<2, 2>(w, index);
    Codes ninth = bits(high);
    return make_codes([&](int i) {
        u32 two_offsets = byte_perm(w[i / 4], ninth.w[i / 4], i % 4 < 2 ? 0x5140 : 0x7362) * 4;
        return *(const u32*)(codebook + (i % 2 ? two_offsets >> 16 : two_offsets & 0xffff));
    });
}

// SIGN_BIAS plus each magnitude, or minus it where its bit of `signs` is set.
FN Codes with_signs(Codes magnitudes, u32 signs) {
    Codes minus = bits(signs);
    Codes codes = make_codes([&](int i) {
        // This is a two's complement within seven bits, so nothing carries from one byte into the next.
        return ((magnitudes.w[i] | SIGN_BIAS * ONES) ^ (minus.w[i] * 127)) + minus.w[i];
    });
    UNROLL for (int i = 0; i < 8; i++) {
        codes.magnitudes[i] = magnitudes.w[i];
        codes.signs[i / 2] = byte_perm(signs, 0, 0x4440 + i / 2);
    }
    return codes;
}

// The same from four runs of 7 signs, which begin at bit FIRST and are STEP bits apart. A run's eighth sign is the one
// that makes its number of minus signs even.
template <int FIRST, int STEP>
FN Codes with_even_signs(Codes magnitudes, u64 packed) {
    u32 signs = 0;
    u32 runs[4];
    UNROLL for (int i = 0; i < 4; i++) {
        u32 run = (packed >> (FIRST + i * STEP)) & 127;
        runs[i] = run + 128 * popcount(run);
        signs |= (runs[i] & 255) << 8 * i;
    }
    Codes codes = with_signs(magnitudes, signs);
    UNROLL for (int i = 0; i < 4; i++)
        codes.signs[i] = runs[i];
    return codes;
}
