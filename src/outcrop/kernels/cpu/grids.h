// The rest of avx.h: the codebooks of the IQ formats.
//
// An entry has so few distinct magnitudes that it packs into two bytes. AVX-512 then finds 64 entries at once by
// permuting bytes, which is several times as fast as a gather. Each magnitude and its sign form a nibble, and one more
// lookup turns that into the code.
#pragma once

struct Pair {
    Words a, b;
};

FN Pair joined(Words low, Words high) { return {low, high}; }

// Swaps the odd bytes of a with the even ones of b.
FN Pair crossed(Pair p) { return {merge(0x00ff00ff, p.a, p.b << 8), merge(0x00ff00ff, down(p.a, 8), p.b)}; }

// Two nibbles share a byte as: a magnitude in 3 bits, its sign, the other's sign, and its magnitude.
struct alignas(64) Grid {
    u8 codes[2][16], gap[32];
    u8 entries[4096 + 2];  // for permutes, all first bytes and then all second ones; for gathers, in pairs

    Grid(const u8* book, int bytes, int length) {
        u8 rank[256] = {}, sizes[8] = {};
        int count = bytes / length, levels = 0;
        EACH(i, bytes) rank[book[i]] = 1;
        EACH(size, 256)
            if (rank[size]) sizes[rank[size] = levels++] = size;
        EACH(n, 16) {  // a magnitude of 2 bits has a stray third one on the side away from its sign
            codes[0][n] = 64 + (n & 8 ? -1 : 1) * sizes[length == 4 ? n & 7 : n >> 1 & 3];
            codes[1][n] = 64 + (n & 1 ? -1 : 1) * sizes[length == 4 ? n >> 1 : n >> 1 & 3];
        }
        EACH(i, 2 * count) {
            auto at = [&](int j) { return rank[book[i * length / 2 + j]]; };
            entries[WIDTH == 16 && count <= 1024 ? i % 2 * count + i / 2 : i] =
                length == 4 ? at(0) | at(1) << 5 : at(0) | at(2) << 2 | at(1) << 4 | at(3) << 6;
        }
    }
};

#ifdef __AVX512F__
template <int N> FN Words find_bytes(const u8* table, Words low, Words high) {
    if constexpr (N == 128) {
        return (Words)_mm512_permutex2var_epi8(_mm512_load_si512(table), (Register)low, _mm512_load_si512(table + 64));
    } else {
        __mmask64 upper = _mm512_movepi8_mask((Register)(N == 256 ? low : high << (N == 512 ? 7 : 6)));
        return (Words)_mm512_mask_blend_epi8(upper, (Register)find_bytes<N / 2>(table, low, high),
                                             (Register)find_bytes<N / 2>(table + N / 2, low, high));
    }
}
#else
FN Words gather_pairs(const u8* table, Words index) {
    return (Words)_mm256_i32gather_epi32((const int*)table, (Register)index, 2);
}
#endif

// Four of N entries per row, by the low and high bytes of their indices. The result has their first bytes and their
// second ones, or if WHOLE, the first and third entry and the other two.
template <int N, bool WHOLE> FN Pair find_entries(const u8* book, Words low, Words high) {
    const u8* table = ((const Grid*)book)->entries;
#ifdef __AVX512F__
    Pair found{find_bytes<N>(table, low, high), find_bytes<N>(table + N, low, high)};
    return WHOLE ? crossed(found) : found;
#else
    auto two = [&](Words index) {
        return (Words)_mm256_blend_epi16((Register)gather_pairs(table, index & (N - 1)),
                                         (Register)gather_pairs(table - 2, down(index, 16) & (N - 1)), 0xaa);
    };
    Pair index = crossed({low, high}), found{two(index.a), two(index.b)};
    return WHOLE ? found : crossed(found);
#endif
}

// Per half: byte i of `a` has magnitudes 4i and 4i + 1, and that of `b` the next two.
struct Sizes {
    const u8* book;
    Pair half[2];
};

template <int N> FN Sizes eights(const u8* book, Words low,
                                 Words high) {  // of entries 0, 2, 1 and 3
    Pair found = find_entries<N, true>(book, low, high);
    return {book, {{found.a + found.a, down(found.a, 1)}, {found.b + found.b, down(found.b, 1)}}};
}

FN Sizes grid8(const u8* book, Place low, int) { return eights<256>(book, pick(word_at(low), 0x03010200), Words{}); }
FN Sizes grid8(const u8* book, const Words* w) {
    Pair index = crossed({w[0], w[1]});
    return eights<512>(book, index.a, index.b);
}
FN Sizes grid8(const u8* book, Place low, Words high) {
    high |= high << 14;
    return eights<1024>(book, pick(word_at(low), 0x03010200), merge(0x00ff00ff, high, high << 4));
}

template <int N> FN Sizes fours(const u8* book, Place low, Words high) {
    return {book,
            {find_entries<N, false>(book, word_at(low), high),
             find_entries<N, false>(book, word_at(low + 4), down(high, 4))}};
}

FN Sizes grid4(const u8* book, Place low, int) { return fours<256>(book, low, Words{}); }
FN Sizes grid4(const u8* book, Place low, Words high) {
    high |= high << 14;
    return fours<512>(book, low, high | high << 7);
}

// IQ1_M has no signs, and too many entries to permute.
FN Plain grid8(const u8* book, Words a, Words b, Words c, Words d) {
    auto find = [&](Words index) {
#ifdef __AVX512F__
        return (Words)_mm512_i32gather_epi32((Register)index, ((const Grid*)book)->entries, 2);
#else
        return gather_pairs(((const Grid*)book)->entries, index);
#endif
    };
    auto spread = [](Words entry, int byte) {
        Words both = pick(entry, 0x80008000 + byte * 0x10001);
        both = merge(0xffff, both, down(both, 2));
        return (both << 3 | both << 7) & 0x18181818;
    };
    Words found[4] = {find(a), find(b), find(c), find(d)};
    COLUMNS(false, spread(found[i / 2], i % 2));
}

FN Columns<true> with_signs(Sizes sizes, Words signs) {
    Words both[4];
    UNROLL for (int h = 0; h < 2; h++) {
        Words own = pick(signs, 0x80018000 + h * 0x20002), spread = own << 3 | own << 7;
        both[2 * h] = merge(0x18181818, spread, sizes.half[h].a);
        both[2 * h + 1] = merge(0x18181818, down(spread, 2), sizes.half[h].b);
    }
    COLUMNS(true, look_up(((const Grid*)sizes.book)->codes[i % 2], down(both[i / 2], i % 2 * 4)));
}

// The top bit of each byte is a stray one. Flipping it where the byte's count is odd makes the count even.
FN Words made_even(Words runs) {
    static constexpr u8 ODD[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return runs ^ look_up(ODD, runs ^ down(runs, 4));
}

template <int FIRST, int STEP> FN Columns<true> with_even_signs(Sizes sizes, Words packed) {
    static_assert(FIRST == 0 && STEP == 7);
    packed = merge(0xffff, packed, packed << 2);
    return with_signs(sizes, made_even(merge(0x00ff00ff, packed, packed + packed)));
}

template <int FIRST, int STEP> FN Columns<true> with_even_signs(Sizes sizes, Pair packed) {
    static_assert(FIRST == 9 && STEP == 16);
    return with_signs(sizes, made_even(down(pick(crossed(packed).b, 0x03010200), 1)));
}
