// One decoder per quantised format, for every device.
//
// A group is 32 values: scale * (code - BIAS) + offset, with codes from 0 to TOP. `codes` and `scales` take the start
// of a block and a group's number from there, which may run on into later blocks if blocks are smaller than 256.
// `scales` is per half group (h). `p` is a pointer, or on the CPU one place in many rows, where a read gives a vector.
#pragma once

// Where the codebooks lie in the blob that kernels/codebooks.py makes.
constexpr int IQ4_CODEBOOK = 0, MXFP4_CODEBOOK = 16, IQ2_XXS_CODEBOOK = 32, IQ2_XS_CODEBOOK = IQ2_XXS_CODEBOOK + 2048,
              IQ2_S_CODEBOOK = IQ2_XS_CODEBOOK + 4096, IQ3_XXS_CODEBOOK = IQ2_S_CODEBOOK + 8192,
              IQ3_S_CODEBOOK = IQ3_XXS_CODEBOOK + 1024, IQ1_CODEBOOK = IQ3_S_CODEBOOK + 2048;

template <class P>
FN auto byte_at(P p, int i) {
    return +p[i];
}
template <class T>
FN int read_at(const u8* p, int offset) {
    return *(const T*)(p + offset);
}
FN float to_float(int x) { return (float)x; }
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

FN u64 joined(u32 low, u32 high) { return low | (u64)high << 32; }

// Four codebook entries. The indices are bytes, each with two more bits in `high`, or the low 9 of each 16 bits.
template <class P, class High>
FN auto grid8(const u8* codebook, P low, High high) {
    auto index = [&](int i) { return low[i] | (high << (8 - 2 * i) & 0x300); };
    return grid8(codebook, index(0), index(1), index(2), index(3));
}
template <class W>
FN auto grid8(const u8* codebook, const W* w) {
    return grid8(codebook, w[0] & 511, w[0] >> 16 & 511, w[1] & 511, w[1] >> 16 & 511);
}

template <int BLOCK_, int SIZE_, int BIAS_, int TOP_, int CODEBOOK_ = 0, int CODEBOOK_BYTES_ = 0>
struct Format {
    static constexpr int BLOCK = BLOCK_, SIZE = SIZE_, BIAS = BIAS_, TOP = TOP_, CODEBOOK = CODEBOOK_,
                         CODEBOOK_BYTES = CODEBOOK_BYTES_;
    static constexpr bool HALVES = false, OFFSET = false;  // scales differ between halves; there is an offset
};

#define CODES          \
    template <class P> \
    static FN auto codes(P p, int g, const u8* codebook)
#define SCALES                  \
    template <class P, class R> \
    static FN void scales(P p, int g, int h, R& scale, R& offset)

struct Q2_0 : Format<64, 18, 1, 3> {
    CODES { return crumbs(p + 18 * (g >> 1) + 2 + 8 * (g & 1)); }
    SCALES { scale = half_to_float(read_at<u16>(p, 18 * (g >> 1))); }
};

struct Q4_0 : Format<32, 18, 8, 15> {
    CODES { return nibbles<2>(p + 18 * g + 2); }
    SCALES { scale = half_to_float(read_at<u16>(p, 18 * g)); }
};

struct Q4_1 : Format<32, 20, 0, 15> {
    static constexpr bool OFFSET = true;
    CODES { return nibbles<4>(p + 20 * g + 4); }
    SCALES { scale = half_to_float(read_at<u16>(p, 20 * g)), offset = half_to_float(read_at<u16>(p, 20 * g + 2)); }
};

struct Q5_0 : Format<32, 22, 16, 31> {
    CODES { return nibbles<2>(p + 22 * g + 6) | bits(word_at(p + 22 * g + 2)) << 4; }
    SCALES { scale = half_to_float(read_at<u16>(p, 22 * g)); }
};

struct Q5_1 : Format<32, 24, 0, 31> {
    static constexpr bool OFFSET = true;
    CODES { return nibbles<4>(p + 24 * g + 8) | bits(word_at<4>(p + 24 * g + 4)) << 4; }
    SCALES { scale = half_to_float(read_at<u16>(p, 24 * g)), offset = half_to_float(read_at<u16>(p, 24 * g + 2)); }
};

struct Q8_0 : Format<32, 34, 128, 255> {
    CODES { return flip_top(load<2>(p + 34 * g + 2)); }
    SCALES { scale = half_to_float(read_at<u16>(p, 34 * g)); }
};

struct Q2_K : Format<256, 84, 0, 3> {
    static constexpr bool HALVES = true, OFFSET = true;
    CODES { return field(load<4>(p + 16 + 32 * (g >> 2)), 2 * (g & 3), 3); }
    SCALES {
        auto both = byte_at(p, 2 * g + h);
        scale = to_float(both & 15) * half_at(p + 80), offset = to_float(both >> 4) * -half_at(p + 82);
    }
};

struct Q3_K : Format<256, 110, 4, 7> {
    static constexpr bool HALVES = true;
    CODES { return field(load<2>(p + 32 + 32 * (g >> 2)), 2 * (g & 3), 3) | field(load<2>(p), g, 1) << 2; }
    SCALES {
        int j = 2 * g + h;
        auto low = byte_at(p + 96, j & 7) >> 4 * (j >> 3) & 15;
        auto high = byte_at(p + 96, 8 + (j & 3)) >> 2 * (j >> 2) & 3;
        scale = to_float((low | high << 4) - 32) * half_at(p + 108);
    }
};

struct Q4_K : Format<256, 144, 0, 15> {
    static constexpr bool OFFSET = true;
    CODES { return field(load<16>(p + 16 + 32 * (g >> 1)), 4 * (g & 1), 15); }
    SCALES {
        auto a = byte_at(p, 4 + (g & 3)), b = byte_at(p, 8 + (g & 3)), c = byte_at(p, 12 + (g & 3));
        scale = to_float(g < 4 ? a & 63 : (c & 15) | (a >> 6) << 4) * half_at(p);
        offset = to_float(g < 4 ? b & 63 : c >> 4 | (b >> 6) << 4) * -half_at(p + 2);
    }
};

struct Q5_K : Format<256, 176, 0, 31> {
    static constexpr bool OFFSET = true;
    CODES { return Q4_K::codes(p + 32, g, codebook) | field(load<16>(p + 16), g, 1) << 4; }
    SCALES { Q4_K::scales(p, g, h, scale, offset); }
};

struct Q6_K : Format<256, 210, 32, 63> {
    static constexpr bool HALVES = true;
    CODES {
        auto low = field(load<2>(p + 64 * (g >> 2) + 32 * (g & 1)), 2 * (g & 2), 15);
        return low | field(load<2>(p + 128 + 32 * (g >> 2)), 2 * (g & 3), 3) << 4;
    }
    SCALES { scale = to_float((byte_at(p + 192, 2 * g + h) ^ 128) - 128) * half_at(p + 208); }
};

struct IQ1_M
    : Format<256, 56, 9, 18, IQ1_CODEBOOK, 16384> {  // in eighths, so that the shift of 1/8 is part of the code
    static constexpr bool HALVES = true;
    CODES {
        decltype(word_at(p)) low = word_at<4>(p + 4 * g), high = read_at<u16>(p, 32 + 2 * g), raised = {};
        auto index = [&](int i) { return (low >> 8 * i & 255) | (high >> 4 * i & 7) << 8; };
        UNROLL for (int i = 0; i < 4; i++)
            raised |= high >> 4 * i & 8 ? 0 : (int)(255u << 8 * i);
        return grid8(codebook, index(0), index(1), index(2), index(3)) | bits(raised) << 1;
    }
    SCALES {
        auto s = [&](int i) { return read_at<u16>(p, 48 + 2 * i); };
        auto d = half_to_float(s(0) >> 12 | (s(1) >> 8 & 0xf0) | (s(2) >> 4 & 0xf00) | (s(3) & 0xf000));
        scale = to_float(2 * (read_at<u16>(p, 48 + (g & 6)) >> (6 * (g & 1) + 3 * h) & 7) + 1) * (d / 8);
    }
};

struct IQ2_XXS : Format<256, 66, 64, 107, IQ2_XXS_CODEBOOK, 2048> {
    CODES {
        P q = p + 2 + 8 * g;
        return with_even_signs<0, 7>(grid8(codebook, q, 0), word_at(q + 4));
    }
    SCALES { scale = to_float(2 * (read_at<u8>(p, 9 + 8 * g) >> 4) + 1) * (half_at(p) / 8); }
};

struct IQ2_XS : Format<256, 74, 64, 107, IQ2_XS_CODEBOOK, 4096> {
    static constexpr bool HALVES = true;
    CODES {
        decltype(word_at(p)) w[2];
        load_words<2, 2>(w, p + 2 + 8 * g);
        return with_even_signs<9, 16>(grid8(codebook, w), joined(w[0], w[1]));
    }
    SCALES { scale = to_float(2 * (byte_at(p + 66, g) >> 4 * h & 15) + 1) * (half_at(p) / 8); }
};

struct IQ2_S : Format<256, 82, 64, 107, IQ2_S_CODEBOOK, 8192> {
    static constexpr bool HALVES = true;
    CODES { return with_signs(grid8(codebook, p + 2 + 4 * g, p[66 + g]), word_at(p + 34 + 4 * g)); }
    SCALES { scale = to_float(2 * (byte_at(p + 74, g) >> 4 * h & 15) + 1) * (half_at(p) / 8); }
};

struct IQ3_XXS : Format<256, 98, 64, 126, IQ3_XXS_CODEBOOK, 1024> {
    CODES { return with_even_signs<0, 7>(grid4(codebook, p + 2 + 8 * g, 0), word_at(p + 66 + 4 * g)); }
    SCALES { scale = to_float(2 * (read_at<u8>(p, 69 + 4 * g) >> 4) + 1) * (half_at(p) / 4); }
};

struct IQ3_S : Format<256, 110, 64, 79, IQ3_S_CODEBOOK, 2048> {
    CODES { return with_signs(grid4(codebook, p + 2 + 8 * g, p[66 + g]), word_at(p + 74 + 4 * g)); }
    SCALES { scale = to_float(2 * (byte_at(p + 106, g >> 1) >> 4 * (g & 1) & 15) + 1) * half_at(p); }
};

struct IQ4_NL : Format<32, 18, 128, 255, IQ4_CODEBOOK, 16> {
    CODES { return lookup<2>(p + 18 * g + 2, codebook); }
    SCALES { scale = half_to_float(read_at<u16>(p, 18 * g)); }
};

struct IQ4_XS : Format<256, 136, 128, 255, IQ4_CODEBOOK, 16> {
    CODES { return lookup<4>(p + 8 + 16 * g, codebook); }
    SCALES {
        auto low = byte_at(p, 4 + (g >> 1)) >> 4 * (g & 1) & 15, high = byte_at(p, 2 + (g >> 2)) >> 2 * (g & 3) & 3;
        scale = to_float((low | high << 4) - 32) * half_at(p);
    }
};

struct MXFP4 : Format<32, 17, 12, 24, MXFP4_CODEBOOK, 16> {  // the codebook is doubled, and the scale halved
    CODES { return lookup<1>(p + 17 * g + 1, codebook); }
    SCALES {
        auto e = read_at<u8>(p, 17 * g);
        scale = bits_to_float(e < 2 ? (e + 1) << 21 : (e - 1) << 23);
    }
};

#undef CODES
#undef SCALES

// clang-format off
#define FORMATS(X)                                                                                                \
    X(F32) X(F16) X(BF16) X(Q2_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) \
    X(IQ1_M) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(IQ4_NL) X(IQ4_XS) X(MXFP4)
// clang-format on

// Group g of a row.
template <class F>
struct Group {
    Codes codes;
    float scale[2], offset[2] = {0, 0};
    FN Group(const u8* row, int g, const u8* codebook) {
        constexpr int GROUPS = F::BLOCK / 32;
        const u8* block = row + (u32)g / GROUPS * F::SIZE;
        int inner = (u32)g % GROUPS;
        codes = F::codes(block, inner, codebook);
        UNROLL for (int h = 0; h < 2; h++)
            F::scales(block, inner, h, scale[h], offset[h]);
    }
};
