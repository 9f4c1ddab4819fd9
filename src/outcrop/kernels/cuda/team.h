// The vocabulary of the kernels in common/. A team is a thread block.
//
//   EACH(i, n)    the team's members share a loop; the same n gives each member the same items
//   FEW(i, n)     the same, not unrolled: for a long body with about one item per member
//   WARPS(i, n)   its warps share a loop, and LANES(i, n) one inside it
//   team_sum(n, term), team_max, warp_sum, warp_max    share a loop and give every thread the result
#pragma once

struct Team {
    int x, y, width, height;
    u8* shared;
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
FN void await_inputs() { await_previous(), release_next(); }

#define EACH(i, n) UNROLL_BY(4) for (int i = team_rank(), i##_end = (n); i < i##_end; i += team_size())
#define FEW(i, n) UNROLL_BY(1) for (int i = team_rank(), i##_end = (n); i < i##_end; i += team_size())
#define WARPS(i, n) for (int i = warp(), i##_end = (n); i < i##_end; i += warps())
#define LANES(i, n) UNROLL_BY(8) for (int i = lane(), i##_end = (n); i < i##_end; i += 32)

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

template <int LANES_ = 32, class T, class Join>
FN T warp_reduce(T x, Join join) {
    UNROLL for (int step = LANES_ / 2; step; step /= 2)
        x = join(x, __shfl_xor_sync(~0u, x, step));
    return x;
}

FN u64* warp_results() {
    __shared__ u64 results[32];
    return results;
}

template <class T, class Join>
FN T team_reduce(T x, T nothing, Join join) {
    T* results = (T*)warp_results();
    x = warp_reduce(x, join);
    sync_team();
    if (lane() == 0) results[warp()] = x;
    sync_team();
    return warp_reduce(lane() < warps() ? results[lane()] : nothing, join);
}

template <class Term>
FN auto warp_sum(int n, Term term) {
    decltype(term(0) + 0) sum = 0;
    LANES(i, n) sum += term(i);
    return warp_reduce(sum, Add{});
}

template <class T, class Term>
FN T warp_max(int n, T top, Term term) {
    LANES(i, n) top = Max{}(top, (T)term(i));
    return warp_reduce(top, Max{});
}

template <class Term>
FN auto team_sum(int n, Term term) {
    decltype(term(0) + 0) sum = 0, zero = 0;
    EACH(i, n) sum += term(i);
    return team_reduce(sum, zero, Add{});
}

template <class T, class Term>
FN T team_max(int n, T lowest, Term term) {
    T top = lowest;
    EACH(i, n) top = Max{}(top, (T)term(i));
    return team_reduce(top, lowest, Max{});
}

// The sum over the members before this one.
FN u64 team_scan(u64 mine, u64& total) {
    u64 through = mine, *results = warp_results();
    UNROLL for (int step = 1; step < 32; step *= 2) {
        u64 earlier = __shfl_sync(~0u, through, lane() - step & 31);
        if (lane() >= step) through += earlier;
    }
    sync_team();
    if (lane() == 31) results[warp()] = through;
    sync_team();
    total = warp_reduce(lane() < warps() ? results[lane()] : 0, Add{});
    return warp_reduce(lane() < warp() ? results[lane()] : 0, Add{}) + through - mine;
}

// Flags and data that the CPU changes while a kernel runs.
template <class T>
FN T load_volatile(const T* p) {
    return *(const volatile T*)p;
}

FN void store_release(u32* flag, u32 value) {
    __threadfence_system();
    *(volatile u32*)flag = value;
}

FN u32 load_acquire(const u32* flag) {
    u32 value = load_volatile(flag);
    __threadfence();
    return value;
}

FN void fence_system() { __threadfence_system(); }

FN u32 float_to_bits(float x) { return __float_as_uint(x); }
FN float bits_to_float(u32 x) { return __uint_as_float(x); }
FN int popcount(u32 x) { return __popc(x); }
FN float fast_exp(float x) { return __expf(x); }
FN u32 byte_perm(u32 low, u32 high, u32 which) { return __byte_perm(low, high, which); }

// N words from an address that is only known to be a multiple of ALIGN. It may read one word more.
template <int N, int ALIGN>
FN void load_words(u32* out, const u8* p) {
    if constexpr (ALIGN == 16) {
        UNROLL for (int i = 0; i < N; i += 4) {
            uint4 four = ((const uint4*)p)[i / 4];
            out[i] = four.x, out[i + 1] = four.y, out[i + 2] = four.z, out[i + 3] = four.w;
        }
    } else if constexpr (ALIGN == 4) {
        UNROLL for (int i = 0; i < N; i++)
            out[i] = ((const u32*)p)[i];
    } else {
        u32 skip = (u32)(u64)p & 3, w[N + 1];
        load_words<N + 1, 4>(w, p - skip);
        UNROLL for (int i = 0; i < N; i++)
            out[i] = __funnelshift_r(w[i], w[i + 1], 8 * skip);
    }
}

template <class T>
FN void widen(float* out, const T* in, int n) {
    LANES(i, n) out[i] = in[i].get();
}
