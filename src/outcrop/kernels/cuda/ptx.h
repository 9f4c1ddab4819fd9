// Every instruction that needs inline PTX. Each has a path for Pascal, or stands under a macro that says it exists.
// Only those of the tensor cores need Turing. The tests swap this file for tests/support/emulator/ptx.h.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// Before Volta, a kernel whose arguments must have an address works on a copy of them.
#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

#define FN __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(n) PRAGMA(unroll n)

FN u8* dynamic_shared() {
    extern __shared__ __align__(16) u8 memory[];
    return memory;
}

FN u32 shared_offset(const void* shared) { return __cvta_generic_to_shared(shared); }

// From sm_90 on, a kernel may start while the one before it still runs, and fetch weights meanwhile. It starts once
// every block of that one has called release_next(). await_previous() returns when that one has ended.
FN void await_previous() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

FN void release_next() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A block's barrier that its warps may reach at different places in the code.
FN void sync_team_from_anywhere() { asm volatile("barrier.sync 0;" ::: "memory"); }

FN u64 now_ns() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

// Starts to copy 16 bytes from global to shared memory. They have come after wait_copies().
// It takes no cache hint, since ptxas 13.0
// encodes an illegal instruction if it finds part of a hinted copy's target to be uniform.
FN void copy_async(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_offset(shared)), "l"(global) : "memory");
#else
    *(uint4*)shared = __ldcg((const uint4*)global);
#endif
}

FN void wait_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Ends a group of copies. wait_older_copies() waits for all groups but the last.
FN void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

FN void wait_older_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group 1;" ::: "memory");
#endif
}

#if __CUDA_ARCH__ >= 900
#define BULK_COPIES

// Copies runs of bytes from global to shared memory, by the copy engine. One thread of a block calls expect() with
// their total size, then copy() for each, and then wait(). It may do so again, and `round` counts those times from 0.
// The runs are the first to leave the L2 cache, which keeps code and activations there.
struct Bulk {
    static FN u32 barrier() {
        __shared__ u64 state;
        return shared_offset(&state);
    }

    static FN void expect(u32 bytes, bool just_written, int round) {
        if (round == 0) {
            if (just_written) asm volatile("fence.proxy.async.global;" ::: "memory");
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(barrier())
                         : "memory");
        }
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier()), "r"(bytes) : "memory");
    }

    static FN void copy(void* shared, const void* global, u32 bytes) {
        asm volatile(
            "{.reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;"
            "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
            "[%0], [%1], %2, [%3], once;}" ::"r"(shared_offset(shared)),
            "l"(global), "r"(bytes), "r"(barrier())
            : "memory");
    }

    static FN void wait(int round) {
        for (int done = 0; !done;)
            asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                         : "=r"(done)
                         : "r"(barrier()), "r"(round & 1)
                         : "memory");
    }
};
#endif

FN void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

FN u32 warp_reduce_max(u32 x) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0u, x);
#else
    for (int step = 16; step; step /= 2) x = max(x, __shfl_xor_sync(~0u, x, step));
    return x;
#endif
}

FN float half_to_float(u16 h) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h));
    return x;
}

FN u16 float_to_half(float x) {
    u16 h;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x));
    return h;
}

// Two halves in a word, the first in the low bits. A value that is too large is not clipped. It becomes infinite, so
// that it shows in every sum that it enters.
FN u32 pack_half2(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
#else
    return float_to_half(low) | (u32)float_to_half(high) << 16;
#endif
}

// (x - bias) * scale + offset, on two halves.
FN u32 dequant_half2(u32 x, u32 bias, u32 scale, u32 offset) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(x) : "r"(bias));
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(scale), "r"(offset));
    return x;
}

// c[16 x 8] += a[16 x 16] b[16 x 8], across a warp. With g = lane / 4 and t = lane % 4: a0 and a2 are of row g, a1
// and a3 of row g + 8; b0 and b1 are of column g, and meet a0, a1 and a2, a3 of the lanes with the same t; c holds
// columns 2t and 2t + 1 of row g, then of row g + 8.
FN void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#endif
}

// The same for 8 columns of a.
FN void mma_k8(float (&c)[4], u32 a0, u32 a1, u32 b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(b));
}

// These two are the same for signed bytes, four to a word: with 16 columns of a, and with 32.
FN void mma_bytes(int (&c)[4], u32 a0, u32 a1, u32 b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
#else
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%4}, {%6}, {%0,%1};"
        "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%2,%3}, {%5}, {%6}, {%2,%3};"
#endif
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a0), "r"(a1), "r"(b));
}

FN void mma_bytes(int (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
    mma_bytes(c, a0, a1, b0);
    mma_bytes(c, a2, a3, b1);
#endif
}

// The P100 lacks dp4a, but it can multiply and add one byte of each word at a time.
#define BYTE_PRODUCT(type, byte) "vmad.s32." type ".s32 %0, %1.b" #byte ", %2.b" #byte ", %0;"
#define BYTE_PRODUCTS(type) BYTE_PRODUCT(type, 0) BYTE_PRODUCT(type, 1) BYTE_PRODUCT(type, 2) BYTE_PRODUCT(type, 3)

// `sum` plus the products of four bytes without a sign and four with one.
FN int dp4a(u32 codes, u32 inputs, int sum) {
#if __CUDA_ARCH__ >= 610
    asm("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(codes), "r"(inputs), "r"(sum));
#else
    asm(BYTE_PRODUCTS("u32") : "+r"(sum) : "r"(codes), "r"(inputs));
#endif
    return sum;
}

// The same where all the bytes have signs.
FN int dp4a_signed(u32 codes, u32 inputs, int sum) {
#if __CUDA_ARCH__ >= 610
    asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(codes), "r"(inputs), "r"(sum));
#else
    asm(BYTE_PRODUCTS("s32") : "+r"(sum) : "r"(codes), "r"(inputs));
#endif
    return sum;
}

// Each byte becomes 255 if its top bit is set, and else 0.
FN u32 spread_sign_bits(u32 x) {
    asm("prmt.b32 %0, %0, 0, 0xba98;" : "+r"(x));
    return x;
}

// Four matrices of 8 x 8 halves from shared memory. Lane 8 i + r names row r of matrix i. Lane (g, t) gets columns
// 2t and 2t + 1 of row g of each, or of its transpose.
template <bool TRANSPOSE = false>
FN uint4 ldmatrix(const void* row) {
    uint4 m;
    if constexpr (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(shared_offset(row))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(shared_offset(row))
                     : "memory");
    return m;
}

// Hopper's tensor cores serve four warps at once, and read the second operand from shared memory themselves.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define WARP_GROUPS

// This must come before the barrier that hands copies in shared memory to wgmma.
FN void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

FN void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Eight mma at once, for 64 tokens of a HalfPanel. `rows` is a sixteenth of the shared offset of the first token's 16
// halves. The descriptor's high word says that rows are swizzled, and that 8 of them take 1,024 bytes.
FN void wgmma(float (&c)[8][4], u32 a0, u32 a1, u32 a2, u32 a3, u32 rows) {
    u64 descriptor;
    asm("mov.b64 %0, {%1, 0x40000040};" : "=l"(descriptor) : "r"(rows + 0x10000));
#define C(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,"
        "%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, "
        "1, 1, 1, 0;"
        : C(0), C(1), C(2), C(3), C(4), C(5), C(6), C(7)
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(descriptor));
#undef C
}

FN void wgmma_wait() { asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// wgmma reads and writes registers behind the compiler's back. It must neither compute x after this, nor use it before.
FN void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }
FN void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
#else
FN void fence_async_proxy() {}
#endif
