// One decoder per quantised format, for every device.
//
// A group is 32 values, and each value is scale * (code - BIAS) + offset. A format has two functions:
//
//   codes(p, g, codebook)            returns the codes of group g, by the operations of codes.h
//   scales(p, g, h, scale, offset)   sets the scale, and the offset if the format has one, of half h of group g
//
// `p` is the start of a block. If blocks have fewer than 256 values, g may run on into later blocks. On a CPU with
// AVX2, `p` is the same place in many rows and every read gives a vector, which is why the types here are `auto`.
// The comment on each format lists a block's fields with their sizes in bytes; d and m are halves.
#pragma once

constexpr int GROUP = 32;

// Where each codebook lies in the table that kernels/codebooks.py makes.
constexpr int IQ4_CODEBOOK = 0;
constexpr int MXFP4_CODEBOOK = IQ4_CODEBOOK + 16;
constexpr int IQ2_XXS_CODEBOOK = MXFP4_CODEBOOK + 16;
constexpr int IQ2_XS_CODEBOOK = IQ2_XXS_CODEBOOK + 2048;
constexpr int IQ2_S_CODEBOOK = IQ2_XS_CODEBOOK + 4096;
constexpr int IQ3_XXS_CODEBOOK = IQ2_S_CODEBOOK + 8192;
constexpr int IQ3_S_CODEBOOK = IQ3_XXS_CODEBOOK + 1024;
constexpr int IQ1_CODEBOOK = IQ3_S_CODEBOOK + 2048;

// Reads from a pointer. cpu/avx.h overloads those that are not templates on P.
template <class P>
FN auto byte_at(P p, int i) {
    return +p[i];
}
template <class T>
FN int read_at(const u8* p, int offset) {
    return *(const T*)(p + offset);
}
template <class P>
FN auto half_at(P p) {
    return half_to_float(read_at<u16>(p, 0));
}

template <int ALIGN = 2>
FN u32 word_at(const u8* p) {
    u32 w[1];
    load_words<1, ALIGN>(w, p);
    return w[0];
}

FN float to_float(int x) { return (float)x; }
FN u64 joined(u32 low, u32 high) { return low | (u64)high << 32; }

// Four codebook entries, whose indices are four bytes at `low` with two more bits for each in `high`.
template <class P, class High>
FN auto grid8(const u8* codebook, P low, High high) {
    auto index = [&](int i) { return low[i] | ((high << (8 - 2 * i)) & 0x300); };
    return grid8(codebook, index(0), index(1), index(2), index(3));
}

// Four codebook entries, whose indices are the low 9 of each 16 bits of two words.
template <class W>
FN auto grid8(const u8* codebook, const W* w) {
    return grid8(codebook, w[0] & 511, (w[0] >> 16) & 511, w[1] & 511, (w[1] >> 16) & 511);
}

// A block has BLOCK values in SIZE bytes. Its codes go from 0 to TOP.
template <int BLOCK_, int SIZE_, int BIAS_, int TOP_, int CODEBOOK_ = 0, int CODEBOOK_BYTES_ = 0>
struct Format {
    static constexpr int BLOCK = BLOCK_, SIZE = SIZE_, BIAS = BIAS_, TOP = TOP_;
    static constexpr int CODEBOOK = CODEBOOK_, CODEBOOK_BYTES = CODEBOOK_BYTES_;
    static constexpr int GROUP_SCALES = 1;  // It is 2 if each half of a group has a scale of its own.
    static constexpr bool HAS_OFFSET = false;
    static constexpr bool HAS_SIGNS = BIAS == SIGN_BIAS;  // Its codes come from with_signs().
};

// clang-format off
#define CODES template <class P> static FN auto codes(P p, int g, const u8* codebook)
#define SCALES template <class P, class R> static FN void scales(P p, int g, int h, R& scale, R& offset)
// clang-format on

// d, codes 16
struct Q2_0 : Format<64, 18, 1, 3> {
    CODES { return crumbs(p + SIZE * (g >> 1) + 2 + 8 * (g & 1)); }
    SCALES { scale = half_to_float(read_at<u16>(p, SIZE * (g >> 1))); }
};

// d, codes 16
struct Q4_0 : Format<32, 18, 8, 15> {
    CODES { return nibbles<2>(p + SIZE * g + 2); }
    SCALES { scale = half_to_float(read_at<u16>(p, SIZE * g)); }
};

// d, m, codes 16
struct Q4_1 : Format<32, 20, 0, 15> {
    static constexpr bool HAS_OFFSET = true;
    CODES { return nibbles<4>(p + SIZE * g + 4); }
    SCALES {
        scale = half_to_float(read_at<u16>(p, SIZE * g));
        offset = half_to_float(read_at<u16>(p, SIZE * g + 2));
    }
};

// d, fifth bits 4, low bits 16
struct Q5_0 : Format<32, 22, 16, 31> {
    CODES { return nibbles<2>(p + SIZE * g + 6) | bits(word_at(p + SIZE * g + 2)) << 4; }
    SCALES { scale = half_to_float(read_at<u16>(p, SIZE * g)); }
};

// d, m, fifth bits 4, low bits 16
struct Q5_1 : Format<32, 24, 0, 31> {
    static constexpr bool HAS_OFFSET = true;
    CODES { return nibbles<4>(p + SIZE * g + 8) | bits(word_at<4>(p + SIZE * g + 4)) << 4; }
    SCALES {
        scale = half_to_float(read_at<u16>(p, SIZE * g));
        offset = half_to_float(read_at<u16>(p, SIZE * g + 2));
    }
};

// d, signed codes 32
struct Q8_0 : Format<32, 34, 128, 255> {
    CODES { return flip_top(load<2>(p + SIZE * g + 2)); }
    SCALES { scale = half_to_float(read_at<u16>(p, SIZE * g)); }
};

// scales and minimums 16, codes 64, d, m
struct Q2_K : Format<256, 84, 0, 3> {
    static constexpr int GROUP_SCALES = 2;
    static constexpr bool HAS_OFFSET = true;
    CODES { return field(load<4>(p + 16 + 32 * (g >> 2)), 2 * (g & 3), 3); }
    SCALES {
        auto both = byte_at(p, 2 * g + h);
        scale = to_float(both & 15) * half_at(p + 80);
        offset = to_float(both >> 4) * -half_at(p + 82);
    }
};

// third bits 32, low bits 64, scales of 6 bits 12, d
struct Q3_K : Format<256, 110, 4, 7> {
    static constexpr int GROUP_SCALES = 2;
    CODES { return field(load<2>(p + 32 + 32 * (g >> 2)), 2 * (g & 3), 3) | field(load<2>(p), g, 1) << 2; }
    SCALES {
        int j = 2 * g + h;
        auto low = (byte_at(p + 96, j & 7) >> 4 * (j >> 3)) & 15;
        auto high = (byte_at(p + 96, 8 + (j & 3)) >> 2 * (j >> 2)) & 3;
        scale = to_float((low | high << 4) - 32) * half_at(p + 108);
    }
};

// d, m, scales and minimums of 6 bits 12, codes 128
struct Q4_K : Format<256, 144, 0, 15> {
    static constexpr bool HAS_OFFSET = true;
    CODES { return field(load<16>(p + 16 + 32 * (g >> 1)), 4 * (g & 1), 15); }
    SCALES {
        // The first four groups have the low 6 bits of these two bytes. The others have their top bits, and `rest`.
        auto scales = byte_at(p, 4 + (g & 3));
        auto minimums = byte_at(p, 8 + (g & 3));
        auto rest = byte_at(p, 12 + (g & 3));
        scale = to_float(g < 4 ? scales & 63 : (rest & 15) | (scales >> 6) << 4) * half_at(p);
        offset = to_float(g < 4 ? minimums & 63 : rest >> 4 | (minimums >> 6) << 4) * -half_at(p + 2);
    }
};

// As Q4_K, with fifth bits 32 before the codes
struct Q5_K : Format<256, 176, 0, 31> {
    static constexpr bool HAS_OFFSET = true;
    CODES { return Q4_K::codes(p + 32, g, codebook) | field(load<16>(p + 16), g, 1) << 4; }
    SCALES { Q4_K::scales(p, g, h, scale, offset); }
};

// low bits 128, high bits 64, signed scales 16, d
struct Q6_K : Format<256, 210, 32, 63> {
    static constexpr int GROUP_SCALES = 2;
    CODES {
        auto low = field(load<2>(p + 64 * (g >> 2) + 32 * (g & 1)), 2 * (g & 2), 15);
        return low | field(load<2>(p + 128 + 32 * (g >> 2)), 2 * (g & 3), 3) << 4;
    }
    SCALES { scale = to_float((byte_at(p + 192, 2 * g + h) ^ 128) - 128) * half_at(p + 208); }
};

// d, low bits of indices 32, and for each group 16 bits: their high bits, a scale, and a shift as in IQ1_M
struct IQ1_S : Format<256, 50, 9, 18, IQ1_CODEBOOK, 16384> {
    CODES {
        using Word = decltype(word_at(p));
        Word low = word_at(p + 2 + 4 * g);
        Word high = read_at<u16>(p, 34 + 2 * g);
        Word shifted_up = (high >> 15) - 1;
        auto index = [&](int i) { return ((low >> 8 * i) & 255) | ((high >> 3 * i) & 7) << 8; };
        return grid8(codebook, index(0), index(1), index(2), index(3)) | bits(shifted_up) << 1;
    }
    SCALES { scale = to_float(2 * ((read_at<u16>(p, 34 + 2 * g) >> 12) & 7) + 1) * (half_at(p) / 8); }
};

// low bits of indices 32, their high bits and shifts 16, scales 8 with a nibble of d at the top of each two.
// Each entry is shifted up or down by 1/8. Codes count in eighths, so that the shift can be part of the code.
struct IQ1_M : Format<256, 56, 9, 18, IQ1_CODEBOOK, 16384> {
    static constexpr int GROUP_SCALES = 2;
    CODES {
        using Word = decltype(word_at(p));
        Word low = word_at<4>(p + 4 * g);
        Word high = read_at<u16>(p, 32 + 2 * g);
        Word shifted_up = {};
        auto index = [&](int i) { return ((low >> 8 * i) & 255) | ((high >> 4 * i) & 7) << 8; };
        UNROLL for (int i = 0; i < 4; i++)
            shifted_up |= (high >> 4 * i) & 8 ? 0 : (int)(255u << 8 * i);
        return grid8(codebook, index(0), index(1), index(2), index(3)) | bits(shifted_up) << 1;
    }
    SCALES {
        auto s = [&](int i) { return read_at<u16>(p, 48 + 2 * i); };
        auto d = half_to_float(s(0) >> 12 | (s(1) >> 8 & 0xf0) | (s(2) >> 4 & 0xf00) | (s(3) & 0xf000));
        scale = to_float(2 * ((read_at<u16>(p, 48 + (g & 6)) >> (6 * (g & 1) + 3 * h)) & 7) + 1) * (d / 8);
    }
};

// d, and for each group: indices 4, then a word of 28 signs and a scale
struct IQ2_XXS : Format<256, 66, SIGN_BIAS, 107, IQ2_XXS_CODEBOOK, 2048> {
    CODES {
        P group = p + 2 + 8 * g;
        return with_even_signs<0, 7>(grid8(codebook, group, 0), word_at(group + 4));
    }
    SCALES { scale = to_float(2 * (read_at<u8>(p, 9 + 8 * g) >> 4) + 1) * (half_at(p) / 8); }
};

// d, indices of 9 bits with 7 signs each 64, scales 8
struct IQ2_XS : Format<256, 74, SIGN_BIAS, 107, IQ2_XS_CODEBOOK, 4096> {
    static constexpr int GROUP_SCALES = 2;
    CODES {
        decltype(word_at(p)) w[2];
        load_words<2, 2>(w, p + 2 + 8 * g);
        return with_even_signs<9, 16>(grid8(codebook, w), joined(w[0], w[1]));
    }
    SCALES { scale = to_float(2 * ((byte_at(p + 66, g) >> 4 * h) & 15) + 1) * (half_at(p) / 8); }
};

// d, low bits of indices 32, signs 32, high bits of indices 8, scales 8
struct IQ2_S : Format<256, 82, SIGN_BIAS, 107, IQ2_S_CODEBOOK, 8192> {
    static constexpr int GROUP_SCALES = 2;
    CODES { return with_signs(grid8(codebook, p + 2 + 4 * g, p[66 + g]), word_at(p + 34 + 4 * g)); }
    SCALES { scale = to_float(2 * ((byte_at(p + 74, g) >> 4 * h) & 15) + 1) * (half_at(p) / 8); }
};

// d, indices 64, and for each group a word of 28 signs and a scale
struct IQ3_XXS : Format<256, 98, SIGN_BIAS, 126, IQ3_XXS_CODEBOOK, 1024> {
    CODES { return with_even_signs<0, 7>(grid4(codebook, p + 2 + 8 * g, 0), word_at(p + 66 + 4 * g)); }
    SCALES { scale = to_float(2 * (read_at<u8>(p, 69 + 4 * g) >> 4) + 1) * (half_at(p) / 4); }
};

// d, low bits of indices 64, their ninth bits 8, signs 32, scales 4
struct IQ3_S : Format<256, 110, SIGN_BIAS, 79, IQ3_S_CODEBOOK, 2048> {
    CODES { return with_signs(grid4(codebook, p + 2 + 8 * g, p[66 + g]), word_at(p + 74 + 4 * g)); }
    SCALES { scale = to_float(2 * ((byte_at(p + 106, g >> 1) >> 4 * (g & 1)) & 15) + 1) * half_at(p); }
};

// d, indices 16
struct IQ4_NL : Format<32, 18, 128, 255, IQ4_CODEBOOK, 16> {
    CODES { return lookup<2>(p + SIZE * g + 2, codebook); }
    SCALES { scale = half_to_float(read_at<u16>(p, SIZE * g)); }
};

// d, high bits of scales 2, their low bits 4, indices 128
struct IQ4_XS : Format<256, 136, 128, 255, IQ4_CODEBOOK, 16> {
    CODES { return lookup<4>(p + 8 + 16 * g, codebook); }
    SCALES {
        auto low = (byte_at(p, 4 + (g >> 1)) >> 4 * (g & 1)) & 15;
        auto high = (byte_at(p, 2 + (g >> 2)) >> 2 * (g & 3)) & 3;
        scale = to_float((low | high << 4) - 32) * half_at(p);
    }
};

// exponent 1, indices 16. The codebook is doubled to make it whole numbers, so the scale is 2^(exponent - 128).
struct MXFP4 : Format<32, 17, 12, 24, MXFP4_CODEBOOK, 16> {
    CODES { return lookup<1>(p + SIZE * g + 1, codebook); }
    SCALES {
        auto exponent = read_at<u8>(p, SIZE * g);
        scale = bits_to_float(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);  // The first are subnormal.
    }
};

// scales 4, as floats of 8 bits without a sign, and indices 32, in runs of 8 bytes for each 16 values
struct NVFP4 : Format<64, 36, 12, 24, MXFP4_CODEBOOK, 16> {
    static constexpr int GROUP_SCALES = 2;
    CODES {
        auto found = lookup<4>(p + SIZE * (g >> 1) + 4 + 16 * (g & 1), codebook);
        auto codes = found;
        UNROLL for (int i = 2; i < 4; i++) {  // The first run's high nibbles come before the second's low ones.
            codes.w[i] = found.w[i + 2];
            codes.w[i + 2] = found.w[i];
        }
        return codes;
    }
    SCALES {
        // Shifted, it is a half that is 256 times too small, and the codebook is doubled. All ones stand for zero.
        auto bits = read_at<u8>(p, SIZE * (g >> 1) + 2 * (g & 1) + h) & 127;
        scale = half_to_float((bits == 127 ? bits ^ bits : bits) << 7) * 128;
    }
};

#undef CODES
#undef SCALES

// clang-format off
#define FORMATS(X)                                                                                                \
    X(F32) X(F16) X(BF16) X(Q2_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) \
    X(IQ1_S) X(IQ1_M) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(IQ4_NL) X(IQ4_XS) X(MXFP4) X(NVFP4)
// clang-format on

// Group g of a row, decoded. Both halves have their scale and offset, even if those are the same.
template <class F>
struct Group {
    Codes codes;
    float scale[2];
    float offset[2] = {0, 0};

    FN Group(const u8* row, int g, const u8* codebook) {
        constexpr int GROUPS = F::BLOCK / GROUP;
        const u8* block = row + (u32)g / GROUPS * F::SIZE;
        int in_block = (u32)g % GROUPS;
        codes = F::codes(block, in_block, codebook);
        UNROLL for (int h = 0; h < 2; h++)
            F::scales(block, in_block, h, scale[h], offset[h]);
    }
};
