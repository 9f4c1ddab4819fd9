// Which instruction sets this CPU runs. It asks the CPU, since __builtin_cpu_supports is always false under Zig.
#pragma once
#include <cpuid.h>

struct CpuLeaf {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// A leaf that the CPU lacks is all zeros.
inline CpuLeaf cpu_leaf(unsigned leaf, unsigned subleaf = 0) {
    CpuLeaf found;
    __get_cpuid_count(leaf, subleaf, &found.eax, &found.ebx, &found.ecx, &found.edx);
    return found;
}

inline bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Whether the operating system saves these registers when it switches between threads.
inline bool system_saves(unsigned registers) {
    if (!has_all(cpu_leaf(1).ecx, bit_OSXSAVE)) return false;
    unsigned low, high;
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return has_all(low, registers);
}

inline bool has_avx2() {
    constexpr unsigned XMM_AND_YMM = 0x06;
    return system_saves(XMM_AND_YMM) && has_all(cpu_leaf(1).ecx, bit_AVX | bit_FMA | bit_F16C) &&
           has_all(cpu_leaf(7).ebx, bit_AVX2 | bit_BMI2);
}

inline bool has_avx_vnni() {
    constexpr unsigned AVX_VNNI_BIT = 1 << 4;  // Older compilers have no name for it.
    return has_avx2() && has_all(cpu_leaf(7, 1).eax, AVX_VNNI_BIT);
}

// The AVX-512 kernels need VNNI and VBMI2, which came with Ice Lake and Zen 4.
inline bool has_avx512() {
    constexpr unsigned MASKS_AND_ZMM = 0xe0;
    CpuLeaf leaf = cpu_leaf(7);
    return has_avx2() && system_saves(MASKS_AND_ZMM) &&
           has_all(leaf.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512VL | bit_AVX512DQ) &&
           has_all(leaf.ecx, bit_AVX512VNNI | bit_AVX512VBMI | bit_AVX512VBMI2);
}
