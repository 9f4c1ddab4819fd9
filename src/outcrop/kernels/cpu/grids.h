// The rest of avx.h: the codebooks of the IQ formats. They have so few distinct magnitudes that a magnitude's rank and
// its sign fit in a nibble, and one lookup turns that into the code.
#pragma once

// A codebook as ranks. The decoders are given this for their `codebook`.
struct alignas(64) Grid {
    u32 entries[2048];  // for gathers: byte j has ranks j and 4 + j
    u8 planes[2048];    // for permutes: two bytes for each entry, all first ones and then all second ones
    u8 sizes[16], codes[16], plane_codes[2][16];

    Grid(const u8* codebook, int bytes, int length) : entries{}, sizes{} {
        u8 rank[256] = {};
        int count = bytes / length, levels = 0;
        EACH(i, bytes) rank[codebook[i]] = 1;
        EACH(size, 256)
            if (rank[size]) sizes[rank[size] = levels++] = size;
        EACH(i, bytes) entries[i / length] |= rank[codebook[i]] << (i % 4 * 8 + i % length / 4 * 4);
        EACH(i, min(2 * count, 2048)) {
            auto at = [&](int j) { return rank[codebook[i * length / 2 + j]]; };
            planes[i % 2 * min(count, 1024) + i / 2] =
                length == 4 ? at(0) | at(1) << 5 : at(0) | at(2) << 2 | at(1) << 4 | at(3) << 6;
        }
        EACH(n, 16) {  // in a plane, a rank of 2 bits has a stray third one on the side away from its sign
            auto code = [&](bool minus, int level) { return 64 + (minus ? -1 : 1) * sizes[level]; };
            codes[n] = code(n & 8, n & 7);
            plane_codes[0][n] = code(n & 8, length == 4 ? n & 7 : n >> 1 & 3);
            plane_codes[1][n] = code(n & 1, length == 4 ? n >> 1 : n >> 1 & 3);
        }
    }
};

// ---- Gathers

struct Entries {  // of 8 ranks each
    const Grid* grid;
    Words w[4];
};

FN Words gather_entries(const u8* codebook, Words index) {
#ifdef __AVX512F__
    return (Words)_mm512_i32gather_epi32((Register)index, ((const Grid*)codebook)->entries, 4);
#else
    return (Words)_mm256_i32gather_epi32((const int*)((const Grid*)codebook)->entries, (Register)index, 4);
#endif
}

FN Entries grid8(const u8* codebook, Words a, Words b, Words c, Words d) {
    auto find = [&](Words index) { return gather_entries(codebook, index); };
    return {(const Grid*)codebook, {find(a), find(b), find(c), find(d)}};
}

FN Plain operator|(Entries a, Plain b) { COLUMNS(false, look_up(a.grid->sizes, down(a.w[i / 2], i % 2 * 4)) | b.w[i]); }

#ifndef __AVX512F__

template <class High>
FN Entries grid4(const u8* codebook, Place low, High high) {
    auto find = [&](int i) { return gather_entries(codebook, low[i] | (high << (8 - i) & 256)); };
    Entries found{(const Grid*)codebook};
    UNROLL for (int i = 0; i < 4; i++)
        found.w[i] = find(2 * i) | find(2 * i + 1) << 4;
    return found;
}

FN Plain with_signs(Entries sizes, Words signs) {
    // Each nibble keeps its own bit of the signs, and adding 7 carries that to its top.
    auto minus = [&](int i) { return (pick(signs, i * ONES) & (int)0x88442211) + 0x77777777 & (int)0x88888888; };
    COLUMNS(false, look_up(sizes.grid->codes, down(sizes.w[i / 2] | minus(i / 2), i % 2 * 4)));
}

// ---- Permutes, which find 64 entries at once and are several times as fast

#else

template <int N>
FN Words find_bytes(const u8* plane, Words low, Words high) {
    if constexpr (N == 128) {
        return (Words)_mm512_permutex2var_epi8(_mm512_load_si512(plane), (Register)low, _mm512_load_si512(plane + 64));
    } else {
        __mmask64 upper = _mm512_movepi8_mask((Register)(N == 256 ? low : high << (N == 512 ? 7 : 6)));
        return (Words)_mm512_mask_blend_epi8(upper, (Register)find_bytes<N / 2>(plane, low, high),
                                             (Register)find_bytes<N / 2>(plane + N / 2, low, high));
    }
}

// Both bytes of four of N entries in each row, by the low and high bytes of their indices.
template <int N>
FN Pair find_entries(const u8* codebook, Words low, Words high) {
    const u8* planes = ((const Grid*)codebook)->planes;
    return {find_bytes<N>(planes, low, high), find_bytes<N>(planes + N, low, high)};
}

// Swaps the odd bytes of a with the even ones of b.
FN Pair crossed(Pair p) { return {merge(0x00ff00ff, p.a, p.b << 8), merge(0x00ff00ff, down(p.a, 8), p.b)}; }

// Per half, byte i of `a` has ranks 4i and 4i + 1 in its 3 lowest and 3 highest bits, and that of `b` the next two.
struct Ranks {
    const Grid* grid;
    Pair half[2];
};

template <int N>
FN Ranks eights(const u8* codebook, Pair index) {  // of entries 0, 2, 1 and 3
    auto [a, b] = crossed(find_entries<N>(codebook, index.a, index.b));
    return {(const Grid*)codebook, {{a + a, down(a, 1)}, {b + b, down(b, 1)}}};
}

FN Ranks grid8(const u8* codebook, Place low, int) {
    return eights<256>(codebook, {pick(word_at(low), 0x03010200), Words{}});
}
FN Ranks grid8(const u8* codebook, const Words* w) { return eights<512>(codebook, crossed({w[0], w[1]})); }
FN Ranks grid8(const u8* codebook, Place low, Words high) {
    high |= high << 14;
    return eights<1024>(codebook, {pick(word_at(low), 0x03010200), merge(0x00ff00ff, high, high << 4)});
}

template <int N>
FN Ranks fours(const u8* codebook, Place low, Words high) {
    auto half = [&](int h) { return find_entries<N>(codebook, word_at(low + 4 * h), down(high, 4 * h)); };
    return {(const Grid*)codebook, {half(0), half(1)}};
}

FN Ranks grid4(const u8* codebook, Place low, int) { return fours<256>(codebook, low, Words{}); }
FN Ranks grid4(const u8* codebook, Place low, Words high) {
    high |= high << 14;
    return fours<512>(codebook, low, high | high << 7);
}

FN Columns<true> with_signs(Ranks ranks, Words signs) {
    Words both[4];  // with two signs between each two ranks
    UNROLL for (int h = 0; h < 2; h++) {
        Words own = pick(signs, 0x80018000 + h * 0x20002), spread = own << 3 | own << 7;
        both[2 * h] = merge(0x18181818, spread, ranks.half[h].a);
        both[2 * h + 1] = merge(0x18181818, down(spread, 2), ranks.half[h].b);
    }
    COLUMNS(true, look_up(ranks.grid->plane_codes[i % 2], down(both[i / 2], i % 2 * 4)));
}

#endif

// ---- Runs of 7 signs

// The top bit of each byte is a stray one. Flipping it where the byte's count is odd makes the count even.
FN Words made_even(Words runs) {
    static constexpr u8 ODD[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return runs ^ look_up(ODD, runs ^ down(runs, 4));
}

template <int FIRST, int STEP, class Sizes>
FN auto with_even_signs(Sizes sizes, Words packed) {
    static_assert(FIRST == 0 && STEP == 7);
    packed = merge(0xffff, packed, packed << 2);
    return with_signs(sizes, made_even(merge(0x00ff00ff, packed, packed + packed)));
}

template <int FIRST, int STEP, class Sizes>
FN auto with_even_signs(Sizes sizes, Pair packed) {
    static_assert(FIRST == 9 && STEP == 16);
    return with_signs(sizes, made_even(down(pick(packed.a, 0x80800301) | pick(packed.b, 0x03018080), 1)));
}
