// The rest of avx.h: the codebooks of the IQ formats.
//
// A codebook has at most 8 distinct magnitudes. So a magnitude's rank among them and its sign fit in a nibble, and one
// lookup turns that nibble into the code. Entries are found as ranks, which makes them half as large or smaller.
#pragma once

// A codebook as ranks. The decoders are given this for their `codebook`.
struct alignas(64) Grid {
    u32 entries[2048];      // For gathers. Byte j of an entry has its ranks j and 4 + j.
    u8 planes[2048];        // For permutes. An entry is two bytes. All the first ones come before all the second ones.
    u8 magnitudes[16];      // By rank.
    u8 codes[16];           // By a nibble with the sign above the rank.
    u8 plane_codes[2][16];  // By the low nibble and by the high nibble of a plane's byte, once that has its signs.

    // Each entry has `length` codes, which is 4 or 8. `bias` is added to each code that has a sign.
    Grid(const u8* codebook, int bytes, int length, int bias) : entries{}, magnitudes{} {
        u8 rank[256] = {};
        EACH(i, bytes) rank[codebook[i]] = 1;  // For now this only says which magnitudes occur.
        int ranks = 0;
        EACH(magnitude, 256) {
            if (!rank[magnitude]) continue;
            rank[magnitude] = ranks;
            magnitudes[ranks] = magnitude;
            ranks++;
        }
        EACH(i, bytes) entries[i / length] |= rank[codebook[i]] << (i % 4 * 8 + i % length / 4 * 4);

        // A plane's byte has two ranks of 3 bits, or four of 2 bits. IQ1's codebook is too large, and only gathers.
        int count = bytes / length;
        EACH(i, min(2 * count, 2048)) {
            auto at = [&](int j) { return rank[codebook[i * length / 2 + j]]; };
            planes[i % 2 * min(count, 1024) + i / 2] =
                length == 4 ? at(0) | at(1) << 5 : at(0) | at(2) << 2 | at(1) << 4 | at(3) << 6;
        }
        // In a plane's nibble, a rank of 2 bits has a stray third bit beside it, which these tables ignore.
        EACH(n, 16) {
            auto code = [&](bool minus, int r) { return bias + (minus ? -magnitudes[r] : magnitudes[r]); };
            codes[n] = code(n & 8, n & 7);
            plane_codes[0][n] = code(n & 8, length == 4 ? n & 7 : (n >> 1) & 3);
            plane_codes[1][n] = code(n & 1, length == 4 ? n >> 1 : (n >> 1) & 3);
        }
    }
};

// ---- Gathers, which AVX2 uses for every codebook, and AVX-512 for IQ1's

// A group's ranks in each row. A word has 8 of them, as in Grid::entries.
struct GatheredRanks {
    const Grid* grid;
    Words w[4];
};

#ifndef __AVX512F__

// Does gather_entries() with plain loads. Inlining it would triple the length of a decoder, and slow it on Zen 5.
template <int N>
__attribute__((noinline)) void load_entries(const Grid* grid, Words (&words)[N]) {
    // Each entry is loaded into all lanes, and the blends keep it in the lane of its index.
    auto entry = [&](u32 index) INLINE { return (Register)_mm256_broadcast_ss((const float*)&grid->entries[index]); };
    UNROLL for (int i = 0; i < N; i++) {
        auto two_lanes = [&](int first) INLINE {
            u64 indices = ((const u64*)&words[i])[first / 2];
            asm("" : "+r"(indices));  // Without this, the compiler loads each index by itself.
            return _mm256_blend_epi32(entry((u32)indices), entry(indices >> 32), 0b10101010);
        };
        Register low = _mm256_blend_epi32(two_lanes(0), two_lanes(2), 0b11001100);
        Register high = _mm256_blend_epi32(two_lanes(4), two_lanes(6), 0b11001100);
        words[i] = (Words)_mm256_blend_epi32(low, high, 0b11110000);
    }
}

#endif

// Replaces each index in `words` with its entry.
template <int N>
FN void gather_entries(const Grid* grid, Words (&words)[N]) {
#ifdef __AVX512F__
    UNROLL for (int i = 0; i < N; i++)
        words[i] = (Words)_mm512_i32gather_epi32((Register)words[i], grid->entries, 4);
#elif defined(__AVXVNNI__)
    UNROLL for (int i = 0; i < N; i++)
        words[i] = (Words)_mm256_i32gather_epi32((const int*)grid->entries, (Register)words[i], 4);
#else
    // Intel's fix for the Downfall vulnerability slows the gather instruction on its CPUs from before AVX-VNNI.
    load_entries(grid, words);
#endif
}

FN GatheredRanks grid8(const u8* codebook, Words a, Words b, Words c, Words d) {
    Words words[4] = {a, b, c, d};
    gather_entries((const Grid*)codebook, words);
    return {(const Grid*)codebook, {words[0], words[1], words[2], words[3]}};
}

// IQ1_M has no signs, and adds its shifts to the magnitudes.
FN PlainCodes operator|(GatheredRanks a, PlainCodes b) {
    RETURN_CODES(PlainCodes, lookup_nibbles(a.grid->magnitudes, shift_right(a.w[i / 2], i % 2 * 4)) | b.w[i]);
}

#ifndef __AVX512F__

template <class High>
FN GatheredRanks grid4(const u8* codebook, Place low, High high) {
    GatheredRanks found{(const Grid*)codebook};
    Words words[8];
    UNROLL for (int i = 0; i < 8; i++)
        words[i] = low[i] | ((high << (8 - i)) & 256);
    gather_entries(found.grid, words);
    UNROLL for (int i = 0; i < 4; i++)
        found.w[i] = words[2 * i] | words[2 * i + 1] << 4;
    return found;
}

FN PlainCodes with_signs(GatheredRanks ranks, Words signs) {
    // Each nibble keeps its own bit of the signs, and adding 7 carries that bit to the nibble's top.
    auto minus = [&](int i) {
        return ((pick_bytes(signs, i * ONES) & (int)0x88442211) + 0x77777777) & (int)0x88888888;
    };
    RETURN_CODES(PlainCodes, lookup_nibbles(ranks.grid->codes, shift_right(ranks.w[i / 2] | minus(i / 2), i % 2 * 4)));
}

#else

// ---- Permutes, which find 64 entries at once and are several times as fast

// Looks up each byte in a plane of N bytes. The index's bits above the eighth are the lowest of the same byte of
// `high`. One permute reaches 128 bytes, so a larger plane is searched in halves.
template <int N>
FN Words find_bytes(const u8* plane, Words low, Words high) {
    if constexpr (N == 128) {
        return (Words)_mm512_permutex2var_epi8(_mm512_load_si512(plane), (Register)low, _mm512_load_si512(plane + 64));
    } else {
        __mmask64 in_upper_half = _mm512_movepi8_mask((Register)(N == 256 ? low : high << (N == 512 ? 7 : 6)));
        return (Words)_mm512_mask_blend_epi8(in_upper_half, (Register)find_bytes<N / 2>(plane, low, high),
                                             (Register)find_bytes<N / 2>(plane + N / 2, low, high));
    }
}

// The first bytes and the second bytes of four entries in each row, from a codebook of N entries.
template <int N>
FN WordsPair find_entries(const u8* codebook, Words low, Words high) {
    const u8* planes = ((const Grid*)codebook)->planes;
    return {find_bytes<N>(planes, low, high), find_bytes<N>(planes + N, low, high)};
}

// Swaps the odd bytes of a with the even bytes of b.
FN WordsPair crossed(WordsPair p) {
    return {merge(0x00ff00ff, p.a, p.b << 8), merge(0x00ff00ff, shift_right(p.a, 8), p.b)};
}

// A group's ranks in each row. In each half of the group, byte i of `a` has ranks 4i and 4i + 1 in its 3 lowest and 3
// highest bits, and byte i of `b` has the next two. The two bits between them are left for their signs.
struct PermutedRanks {
    const Grid* grid;
    WordsPair half[2];
};

// From four entries of 8 codes. The indices' low and high bytes come in the order of entries 0, 2, 1 and 3.
template <int N>
FN PermutedRanks ranks_of_eights(const u8* codebook, WordsPair index) {
    auto [a, b] = crossed(find_entries<N>(codebook, index.a, index.b));
    return {(const Grid*)codebook, {{a + a, shift_right(a, 1)}, {b + b, shift_right(b, 1)}}};
}

constexpr u32 SWAP_MIDDLE_BYTES = 0x03010200;

// For IQ2_XXS, whose indices have no high bits.
FN PermutedRanks grid8(const u8* codebook, Place low, int) {
    return ranks_of_eights<256>(codebook, {pick_bytes(word_at(low), SWAP_MIDDLE_BYTES), Words{}});
}

// For IQ2_XS.
FN PermutedRanks grid8(const u8* codebook, const Words* w) {
    return ranks_of_eights<512>(codebook, crossed({w[0], w[1]}));
}

// For IQ2_S. The shifts bring each index's two high bits to the bottom of its byte.
FN PermutedRanks grid8(const u8* codebook, Place low, Words high) {
    high |= high << 14;
    return ranks_of_eights<1024>(codebook,
                                 {pick_bytes(word_at(low), SWAP_MIDDLE_BYTES), merge(0x00ff00ff, high, high << 4)});
}

// From eight entries of 4 codes.
template <int N>
FN PermutedRanks ranks_of_fours(const u8* codebook, Place low, Words high) {
    auto half = [&](int h) { return find_entries<N>(codebook, word_at(low + 4 * h), shift_right(high, 4 * h)); };
    return {(const Grid*)codebook, {half(0), half(1)}};
}

// For IQ3_XXS, whose indices have no high bits.
FN PermutedRanks grid4(const u8* codebook, Place low, int) { return ranks_of_fours<256>(codebook, low, Words{}); }

// For IQ3_S. The shifts bring bit i of `high` to the bottom of byte i.
FN PermutedRanks grid4(const u8* codebook, Place low, Words high) {
    high |= high << 14;
    return ranks_of_fours<512>(codebook, low, high | high << 7);
}

FN StridedCodes with_signs(PermutedRanks ranks, Words signs) {
    constexpr int SIGN_BITS = 0x18 * ONES;
    Words signed_ranks[4];
    UNROLL for (int h = 0; h < 2; h++) {
        // The half's 16 signs are spread out until each byte has its own four, starting at bit 3.
        Words own = pick_bytes(signs, 0x80018000 + h * 0x20002);
        Words spread = own << 3 | own << 7;
        signed_ranks[2 * h] = merge(SIGN_BITS, spread, ranks.half[h].a);
        signed_ranks[2 * h + 1] = merge(SIGN_BITS, shift_right(spread, 2), ranks.half[h].b);
    }
    RETURN_CODES(StridedCodes,
                 lookup_nibbles(ranks.grid->plane_codes[i % 2], shift_right(signed_ranks[i / 2], i % 2 * 4)));
}

#endif

// ---- Runs of 7 signs

// Each byte has a run, and a stray bit above it. Flipping that bit where the byte's count of ones is odd makes it the
// run's eighth sign.
FN Words with_even_parity(Words runs) {
    static constexpr u8 IF_ODD[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return runs ^ lookup_nibbles(IF_ODD, runs ^ shift_right(runs, 4));
}

// The runs are adjacent in one word. Two merges move each to a byte of its own.
template <int FIRST, int STEP, class Ranks>
FN auto with_even_signs(Ranks ranks, Words packed) {
    static_assert(FIRST == 0 && STEP == 7);
    packed = merge(0xffff, packed, packed << 2);
    return with_signs(ranks, with_even_parity(merge(0x00ff00ff, packed, packed + packed)));
}

// The runs are the top 7 of each 16 bits of two words.
template <int FIRST, int STEP, class Ranks>
FN auto with_even_signs(Ranks ranks, WordsPair packed) {
    static_assert(FIRST == 9 && STEP == 16);
    Words high_bytes = pick_bytes(packed.a, 0x80800301) | pick_bytes(packed.b, 0x03018080);
    return with_signs(ranks, with_even_parity(shift_right(high_bytes, 1)));
}
