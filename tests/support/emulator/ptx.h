// Stands in for kernels/cuda/ptx.h and CUDA's built-ins, so that the GPU kernels run on the host. Each thread is a
// fiber. To expose mistakes, warps run as far apart as the barriers allow, shared memory starts as NaNs and is
// bounded, and asynchronous copies land as late as they may.
#pragma once
#include <immintrin.h>
#include <math.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <utility>
#include <vector>

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define FN inline
#define UNROLL
#define UNROLL_BY(n)
#define __shared__ static
#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "emulator: %s\n", #condition), abort()

struct alignas(16) uint4 {
    u32 x, y, z, w;
};
struct alignas(8) uint2 {
    u32 x, y;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
static struct {
    u32 x, y, z;
} threadIdx, blockIdx, blockDim, gridDim;

// ---- Threads

enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE, STATES };

// One thread of the block that is running.
static struct Fiber {
    void* stack_pointer;
    State state;
    // Lanes exchange values through these. Two buffers take turns, since a lane may go on to its next exchange before
    // the others have read its last.
    alignas(16) u32 offered[2][8];
    int turn;
    std::vector<std::pair<void*, const void*>> copies;  // Those that have not landed, as target and source.
    size_t committed;                                   // How many of them are in groups.
    size_t older;                                       // How many are in all groups but the last.
    alignas(16) u8 stack[1 << 15];
} fibers[1024];

static void* scheduler_stack_pointer;
static void (*kernel)(void*);
static void* arguments;
alignas(16) static u8 shared_memory[256 << 10];

// Saves the registers that a call must preserve on this stack, and goes on from another stack that was left so.
constexpr int SAVED_REGISTERS = 6;
extern "C" void switch_fiber(void** save, void* load);
asm(".hidden switch_fiber; switch_fiber: push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15;"
    "mov %rsp, (%rdi); mov %rsi, %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");

static void suspend(State state) {
    fibers[threadIdx.x].state = state;
    switch_fiber(&fibers[threadIdx.x].stack_pointer, scheduler_stack_pointer);
}

static void fiber_main() {
    kernel(arguments);
    suspend(DONE);
}

// Lays out the stack so that switch_fiber() returns into fiber_main().
static void reset(Fiber& fiber) {
    void** top = (void**)(fiber.stack + sizeof fiber.stack) - 2;
    *top = (void*)fiber_main;
    fiber.stack_pointer = top - SAVED_REGISTERS;
    fiber.state = READY;
    fiber.turn = 0;
    fiber.copies.clear();
    fiber.committed = 0;
    fiber.older = 0;
}

// Runs a warp until it ends or reaches a barrier of the block, and returns whether it was the latter.
static bool run_warp(int first_thread) {
    for (;;) {
        int counts[STATES] = {};
        for (int t = first_thread + 31; t >= first_thread; t--) {
            if (fibers[t].state != DONE) {
                threadIdx.x = t;
                switch_fiber(&scheduler_stack_pointer, fibers[t].stack_pointer);
            }
            counts[fibers[t].state]++;
        }
        if (counts[AT_WARP_BARRIER] == 0) return counts[AT_BLOCK_BARRIER] > 0;
        CHECK(counts[AT_WARP_BARRIER] == 32);
    }
}

// Blocks run one at a time, the last first. From one barrier to the next, warps run first to last and last to first in
// turn, so that a missing barrier shows whichever way its data flows.
extern "C" __attribute__((visibility("default"))) void launch(void (*entry)(void*), void* args, u32 x, u32 y, u32 z,
                                                              u32 threads, u32 shared) {
    constexpr int GUARD_BYTES = 4096;
    kernel = entry;
    arguments = args;
    gridDim = {x, y, z};
    blockDim = {threads, 1, 1};
    for (u32 block = x * y * z; block--;) {
        blockIdx = {block % x, block / x % y, block / x / y};
        memset(shared_memory, 0xff, shared + GUARD_BYTES);
        for (u32 t = 0; t < threads; t++) reset(fibers[t]);
        bool waiting = true;
        for (int pass = block; waiting; pass++) {
            waiting = false;
            for (u32 t = 0; t < threads; t += 32) waiting |= run_warp(pass % 2 ? t : threads - 32 - t);
        }
        for (u32 i = shared; i < shared + GUARD_BYTES; i++) CHECK(shared_memory[i] == 0xff);
    }
}

// Every lane of the warp offers a value. The result is a function that gives any lane's.
template <class T>
auto offer(T value) {
    Fiber& self = fibers[threadIdx.x];
    self.turn ^= 1;
    int turn = self.turn;
    memcpy(self.offered[turn], &value, sizeof value);
    suspend(AT_WARP_BARRIER);
    return [=](int lane) { return *(const T*)fibers[threadIdx.x / 32 * 32 + lane].offered[turn]; };
}

// ---- CUDA's built-ins

FN void __syncthreads() { suspend(AT_BLOCK_BARRIER); }
FN void sync_team_from_anywhere() { __syncthreads(); }
FN void __syncwarp() { suspend(AT_WARP_BARRIER); }
FN void __threadfence() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }
FN void __threadfence_system() { __threadfence(); }
template <class T>
T __shfl_sync(u32, T x, int lane) {
    return offer(x)(lane);
}
template <class T>
T __shfl_xor_sync(u32, T x, int mask) {
    return offer(x)(threadIdx.x % 32 ^ mask);
}
template <class T>
T __ldcg(const T* p) {
    return *p;
}
#define __ldcs __ldcg
#define __ldcv __ldcg
template <class T>
void __stcs(T* p, T x) {
    *p = x;
}
FN void prefetch(const void*) {}
FN u32 warp_reduce_max(u32 x) {
    auto of = offer(x);
    for (int i = 0; i < 32; i++) x = of(i) > x ? of(i) : x;
    return x;
}
FN bool __any_sync(u32, bool x) { return warp_reduce_max(x); }
FN bool __syncthreads_or(bool x) {
    static bool any;
    __syncthreads();
    any = false;
    __syncthreads();
    any |= x;
    __syncthreads();
    return any;
}
FN int atomicAdd(int* p, int n) { return std::exchange(*p, *p + n); }
FN u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
FN float __uint_as_float(u32 x) { return __builtin_bit_cast(float, x); }
FN int __popc(u32 x) { return __builtin_popcount(x); }
FN u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return (low | (u64)high << 32) >> shift % 32; }
#define __expf expf
FN float __fdividef(float a, float b) { return a / b; }

FN u32 __byte_perm(u32 low, u32 high, u32 which) {
    u32 picked = 0;
    for (int i = 0; i < 4; i++) picked |= (u32)((low | (u64)high << 32) >> 8 * (which >> 4 * i & 7) & 255) << 8 * i;
    return picked;
}

// ---- The functions of kernels/cuda/ptx.h, which explains them

FN u8* dynamic_shared() { return shared_memory; }
FN u32 shared_offset(const void* shared) { return (u64)shared; }
FN void fence_async_proxy() {}
FN void await_previous() {}
FN void release_next() {}
FN u64 now_ns() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

FN void copy_async(void* shared, const void* global) {
    CHECK(((u64)shared | (u64)global) % 16 == 0);
    memset(shared, 0xff, 16);
    fibers[threadIdx.x].copies.emplace_back(shared, global);
}

FN void commit_copies() {
    Fiber& self = fibers[threadIdx.x];
    self.older = self.committed;
    self.committed = self.copies.size();
}

FN void wait_older_copies() {
    Fiber& self = fibers[threadIdx.x];
    for (size_t i = 0; i < self.older; i++) memcpy(self.copies[i].first, self.copies[i].second, 16);
    self.copies.erase(self.copies.begin(), self.copies.begin() + self.older);
    self.committed -= self.older;
    self.older = 0;
}

FN void wait_copies() {
    commit_copies();
    commit_copies();  // This empty group makes all the copies older ones.
    wait_older_copies();
}

FN float half_to_float(u16 h) { return _cvtsh_ss(h); }
FN u16 float_to_half(float x) { return _cvtss_sh(x, 0); }
FN u32 pack_half2(float low, float high) { return float_to_half(low) | (u32)float_to_half(high) << 16; }

FN u32 dequant_half2(u32 x, u32 bias, u32 scale, u32 offset) {
    auto one = [&](int at) {
        return (half_to_float(x >> at) - half_to_float(bias >> at)) * half_to_float(scale >> at) +
               half_to_float(offset >> at);
    };
    return pack_half2(one(0), one(16));
}

FN void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    struct Parts {
        u32 a[4], b[2];
    };
    auto of = offer(Parts{{a0, a1, a2, a3}, {b0, b1}});
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++) {
        __m128 sum = {};
        for (int k = 0; k < 4; k++) {
            Parts row = of(4 * g + k), column = of(4 * (2 * t + i % 2) + k);
            sum += _mm_cvtph_ps(_mm_setr_epi32(row.a[i / 2], row.a[i / 2 + 2], 0, 0)) *
                   _mm_cvtph_ps(_mm_setr_epi32(column.b[0], column.b[1], 0, 0));
        }
        c[i] += sum[0] + sum[1] + sum[2] + sum[3];
    }
}

FN void mma_k8(float (&c)[4], u32 a0, u32 a1, u32 b) { mma(c, a0, a1, 0, 0, b, 0); }

FN void mma_bytes(int (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    struct Parts {
        u32 a[4], b[2];
    };
    auto of = offer(Parts{{a0, a1, a2, a3}, {b0, b1}});
    auto widened = [](u32 low, u32 high) { return _mm_cvtepi8_epi16(_mm_setr_epi32(low, high, 0, 0)); };
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++) {
        __v4si sum = {};
        for (int k = 0; k < 4; k++) {
            Parts row = of(4 * g + k), column = of(4 * (2 * t + i % 2) + k);
            sum += (__v4si)_mm_madd_epi16(widened(row.a[i / 2], row.a[i / 2 + 2]), widened(column.b[0], column.b[1]));
        }
        c[i] += sum[0] + sum[1] + sum[2] + sum[3];
    }
}

FN void mma_bytes(int (&c)[4], u32 a0, u32 a1, u32 b) { mma_bytes(c, a0, a1, 0, 0, b, 0); }

FN int dp4a(u32 codes, u32 inputs, int sum) {
    for (int i = 0; i < 32; i += 8) sum += (u8)(codes >> i) * (signed char)(inputs >> i);
    return sum;
}

FN int dp4a_signed(u32 codes, u32 inputs, int sum) {
    for (int i = 0; i < 32; i += 8) sum += (signed char)(codes >> i) * (signed char)(inputs >> i);
    return sum;
}

FN u32 spread_sign_bits(u32 x) { return (x >> 7 & 0x01010101) * 255; }

template <bool TRANSPOSE = false>
FN uint4 ldmatrix(const void* row) {
    auto of = offer(*(const uint4*)row);
    u16 out[4][2];
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 8; i++) {
        uint4 found = of(i / 2 * 8 + (TRANSPOSE ? 2 * t + i % 2 : g));
        out[i / 2][i % 2] = ((const u16*)&found)[TRANSPOSE ? g : 2 * t + i % 2];
    }
    return __builtin_bit_cast(uint4, out);
}
