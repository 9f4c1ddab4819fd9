// 32 codes of one byte in eight 32-bit words: how the GPU, and a CPU without AVX2, hold a group.
#pragma once

constexpr u32 ONES = 0x01010101;

struct Codes {
    u32 w[8];
    u32 sizes[8], signs[4];  // from with_signs: the same before its signs, and those of each 8 codes in a low byte
};

template <class Make>
FN Codes make_codes(Make make) {
    Codes c;
    UNROLL for (int i = 0; i < 8; i++)
        c.w[i] = make(i);
    return c;
}

FN Codes operator|(Codes a, Codes b) {
    return make_codes([&](int i) { return a.w[i] | b.w[i]; });
}
FN Codes operator<<(Codes a, int n) {
    return make_codes([&](int i) { return a.w[i] << n; });
}
FN Codes flip_top(Codes a) {
    return make_codes([&](int i) { return a.w[i] ^ 0x80 * ONES; });
}
FN Codes field(Codes a, int shift, u32 mask) {
    return make_codes([&](int i) { return a.w[i] >> shift & mask * ONES; });
}

template <int ALIGN>
FN Codes load(const u8* p) {
    Codes c;
    load_words<8, ALIGN>(c.w, p);
    return c;
}

// 16 bytes: their low halves, then their high halves.
template <int ALIGN>
FN Codes nibbles(const u8* p) {
    u32 w[4];
    load_words<4, ALIGN>(w, p);
    return make_codes([&](int i) { return w[i % 4] >> i / 4 * 4 & 15 * ONES; });
}

// Code j is bit j.
FN Codes bits(u32 mask) {
    return make_codes([&](int i) { return (mask >> 4 * i & 15) * 0x204081 & ONES; });
}

// Code j is bits 2j and 2j + 1 of 8 bytes.
FN Codes crumbs(const u8* p) {
    u32 w[2];
    load_words<2, 2>(w, p);
    return make_codes([&](int i) {  // a byte's even and odd codes, each in the low bits of a byte, and then in turns
        u32 even = w[i / 4] & 0x33333333, odd = w[i / 4] >> 2 & 0x33333333, shift = i / 2 % 2 * 16;
        return byte_perm(byte_perm(0x03020100, 0, even >> shift), byte_perm(0x03020100, 0, odd >> shift),
                         i % 2 ? 0x7362 : 0x5140);
    });
}

// nibbles(p), each looked up in a table of 16.
template <int ALIGN>
FN Codes lookup(const u8* p, const u8* table) {
    u32 w[4], t[4];
    load_words<4, ALIGN>(w, p);
    load_words<4, 16>(t, table);
    Codes c;
    UNROLL for (int i = 0; i < 4; i++) {
        u32 low = w[i] & 0x77777777, high = 0x32103210 | (w[i] & 0x88888888) >> 1, found[2];
        UNROLL for (int j = 0; j < 2; j++)
            found[j] =
                byte_perm(byte_perm(t[0], t[1], low >> 16 * j), byte_perm(t[2], t[3], low >> 16 * j), high >> 16 * j);
        c.w[i] = byte_perm(found[0], found[1], 0x6420);
        c.w[i + 4] = byte_perm(found[0], found[1], 0x7531);
    }
    return c;
}

// Four codebook entries of 8 codes.
FN Codes grid8(const u8* codebook, u32 a, u32 b, u32 c, u32 d) {
    const u64* entries = (const u64*)codebook;
    u64 found[4] = {entries[a], entries[b], entries[c], entries[d]};
    return make_codes([&](int i) { return (u32)(found[i / 2] >> i % 2 * 32); });
}

// Eight entries of 4 codes. Bit i of `high` is the ninth bit of index i.
FN Codes grid4(const u8* codebook, const u8* index, u32 high) {
    u32 w[2];
    load_words<2, 2>(w, index);
    Codes ninth = bits(high);
    return make_codes([&](int i) {
        u32 two = byte_perm(w[i / 4], ninth.w[i / 4], i % 4 < 2 ? 0x5140 : 0x7362) * 4;
        return *(const u32*)(codebook + (i % 2 ? two >> 16 : two & 0xffff));
    });
}

// 64 plus each magnitude, or minus it where its bit is set.
FN Codes with_signs(Codes size, u32 signs) {
    Codes minus = bits(signs);
    Codes c = make_codes([&](int i) { return ((size.w[i] | 64 * ONES) ^ minus.w[i] * 127) + minus.w[i]; });
    UNROLL for (int i = 0; i < 8; i++)
        c.sizes[i] = size.w[i], c.signs[i / 2] = byte_perm(signs, 0, 0x4440 + i / 2);
    return c;
}

// Likewise, from four runs of 7 bits. Each eighth sign makes its run's count even.
template <int FIRST, int STEP>
FN Codes with_even_signs(Codes size, u64 packed) {
    u32 signs = 0, runs[4];
    UNROLL for (int i = 0; i < 4; i++) {
        u32 run = packed >> (FIRST + i * STEP) & 127;
        runs[i] = run + 128 * popcount(run), signs |= (runs[i] & 255) << 8 * i;
    }
    Codes c = with_signs(size, signs);
    UNROLL for (int i = 0; i < 4; i++)
        c.signs[i] = runs[i];
    return c;
}
