// The vocabulary of the kernels in common/, for the GPU. A team is a thread block. cpu/team.h has the same words for a
// team of one thread.
//
//   EACH(i, n)    The team's threads share a loop. Loops with the same n give each thread the same items, so a thread
//                 may read what it wrote in an earlier one without a barrier.
//   FEW(i, n)     The same, not unrolled: for a long body, with about one item per thread.
//   WARPS(i, n)   The team's warps share a loop.
//   LANES(i, n)   A warp's lanes share a loop.
//   team_sum(n, term), team_max, warp_sum and warp_max share a loop over term(i), and give every thread the result.
//                 Those of a team contain barriers, so all its threads must call them.
#pragma once

struct Team {
    int x, y;           // Its place in the grid.
    int width, height;  // The grid's size.
    u8* shared;         // The dynamic shared memory that the launch asked for.
};

FN int team_rank() { return threadIdx.x; }
FN int team_size() { return blockDim.x; }
FN int warp() { return threadIdx.x / 32; }
FN int warps() { return blockDim.x / 32; }
FN int lane() { return threadIdx.x % 32; }
FN int lanes() { return 32; }
FN Team this_team() { return {(int)blockIdx.x, (int)blockIdx.y, (int)gridDim.x, (int)gridDim.y, dynamic_shared()}; }
FN void sync_team() { __syncthreads(); }
FN void sync_warp() { __syncwarp(); }
FN bool team_any(bool mine) { return __syncthreads_or(mine); }  // It is also a barrier.
FN bool warp_any(bool mine) { return __any_sync(~0u, mine); }
FN int atomic_add(int* counter, int n) { return atomicAdd(counter, n); }

// The x of another lane. The whole warp must call this, from the same place in the code.
template <class T>
FN T from_lane(T x, int other) {
    return __shfl_sync(~0u, x, other);
}

// Waits until the previous kernel has ended, and then lets the next one start. A kernel's entry point calls this,
// unless the kernel has something to fetch first and calls it itself.
FN void await_inputs() {
    await_previous();
    release_next();
}

#define EACH(i, n) UNROLL_BY(4) for (int i = team_rank(), i##_end = (n); i < i##_end; i += team_size())
#define FEW(i, n) UNROLL_BY(1) for (int i = team_rank(), i##_end = (n); i < i##_end; i += team_size())
#define WARPS(i, n) for (int i = warp(), i##_end = (n); i < i##_end; i += warps())
#define LANES(i, n) UNROLL_BY(8) for (int i = lane(), i##_end = (n); i < i##_end; i += 32)

// ---- Reductions

struct Add {
    template <class T>
    FN T operator()(T a, T b) const {
        return a + b;
    }
};

struct Max {
    template <class T>
    FN T operator()(T a, T b) const {
        return a > b ? a : b;
    }
};

// Over each WIDTH neighbouring lanes.
template <int WIDTH = 32, class T, class Join>
FN T warp_reduce(T x, Join join) {
    UNROLL for (int step = WIDTH / 2; step; step /= 2)
        x = join(x, __shfl_xor_sync(~0u, x, step));
    return x;
}

// Sums each of N values over WIDTH lanes, at the price of about one shuffle each. At every level a lane passes on one
// half of its values and takes over the other. In the end each WIDTH / N neighbouring lanes have one sum, in order.
template <int WIDTH, int N>
FN float sum_each(const float (&v)[N]) {
    if constexpr (N == 1) {
        return warp_reduce<WIDTH>(v[0], Add{});
    } else {
        float kept[N / 2];
        bool upper = lane() & (WIDTH / 2);
        UNROLL for (int i = 0; i < N / 2; i++) {
            kept[i] = (upper ? v[N / 2 + i] : v[i]) + __shfl_xor_sync(~0u, upper ? v[i] : v[N / 2 + i], WIDTH / 2);
        }
        return sum_each<WIDTH / 2>(kept);
    }
}

FN u64* warp_results() {
    __shared__ u64 results[32];
    return results;
}

template <class T, class Join>
FN T team_reduce(T x, T identity, Join join) {
    T* results = (T*)warp_results();
    x = warp_reduce(x, join);
    sync_team();  // Every warp has read the results of the last reduction.
    if (lane() == 0) results[warp()] = x;
    sync_team();
    return warp_reduce(lane() < warps() ? results[lane()] : identity, join);
}

template <class Term>
FN auto warp_sum(int n, Term term) {
    decltype(term(0) + 0) sum = 0;
    LANES(i, n) sum += term(i);
    return warp_reduce(sum, Add{});
}

template <class T, class Term>
FN T warp_max(int n, T lowest, Term term) {
    T top = lowest;
    LANES(i, n) top = Max{}(top, (T)term(i));
    return warp_reduce(top, Max{});
}

template <class Term>
FN auto team_sum(int n, Term term) {
    using T = decltype(term(0) + 0);
    T sum = 0;
    EACH(i, n) sum += term(i);
    return team_reduce(sum, (T)0, Add{});
}

template <class T, class Term>
FN T team_max(int n, T lowest, Term term) {
    T top = lowest;
    EACH(i, n) top = Max{}(top, (T)term(i));
    return team_reduce(top, lowest, Max{});
}

// Returns the sum over the threads before this one, and sets `total` to the sum over all.
FN u64 team_scan(u64 mine, u64& total) {
    u64* results = warp_results();
    u64 inclusive = mine;
    UNROLL for (int step = 1; step < 32; step *= 2) {
        u64 earlier = __shfl_sync(~0u, inclusive, (lane() - step) & 31);
        if (lane() >= step) inclusive += earlier;
    }
    sync_team();
    if (lane() == 31) results[warp()] = inclusive;
    sync_team();
    total = warp_reduce(lane() < warps() ? results[lane()] : 0, Add{});
    return warp_reduce(lane() < warp() ? results[lane()] : 0, Add{}) + inclusive - mine;
}

// ---- Flags and data that the CPU reads or changes while a kernel runs

template <class T>
FN T load_volatile(const T* p) {
    return *(const volatile T*)p;
}

template <class T>
FN void store_volatile(T* p, T value) {
    *(volatile T*)p = value;
}

FN void store_release(u32* flag, u32 value) {
    __threadfence_system();
    store_volatile(flag, value);
}

// What the flag announces must be read past the caches, or after fence_system().
FN u32 load_acquire(const u32* flag) {
    u32 value = load_volatile(flag);
    __threadfence();
    return value;
}

FN void fence_system() { __threadfence_system(); }

// ---- Bits and loads

FN u32 float_to_bits(float x) { return __float_as_uint(x); }
FN float bits_to_float(u32 x) { return __uint_as_float(x); }
FN int popcount(u32 x) { return __popc(x); }
FN float fast_exp(float x) { return __expf(x); }
FN float fast_divide(float a, float b) { return __fdividef(a, b); }

// Nibble i of `which` names the one of the eight bytes of `low` and `high` that becomes byte i of the result.
FN u32 byte_perm(u32 low, u32 high, u32 which) { return __byte_perm(low, high, which); }

// N words from an address that is only known to be a multiple of ALIGN. It may read one word more.
template <int N, int ALIGN>
FN void load_words(u32* out, const u8* p) {
    if constexpr (ALIGN == 16) {
        UNROLL for (int i = 0; i < N; i += 4) {
            uint4 four = ((const uint4*)p)[i / 4];
            out[i] = four.x;
            out[i + 1] = four.y;
            out[i + 2] = four.z;
            out[i + 3] = four.w;
        }
    } else if constexpr (ALIGN == 4) {
        UNROLL for (int i = 0; i < N; i++)
            out[i] = ((const u32*)p)[i];
    } else {
        u32 skip = (u32)(u64)p & 3;
        u32 aligned[N + 1];
        load_words<N + 1, 4>(aligned, p - skip);
        UNROLL for (int i = 0; i < N; i++)
            out[i] = __funnelshift_r(aligned[i], aligned[i + 1], 8 * skip);
    }
}

// One warp converts n values to floats.
template <class T>
FN void widen(float* out, const T* in, int n) {
    LANES(i, n) out[i] = in[i].get();
}
