// What the pool, the file readers and the kernels of every instruction set agree on.
#pragma once
#include <cstdint>

#include "threads.h"

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

#define INLINE __attribute__((always_inline))
#define FN inline INLINE
#include "../common/args.h"

// One call of a kernel. It corresponds to a thread block of the GPU, and one thread runs it.
struct Team {
    int x, y;           // Its place in the grid.
    int width, height;  // The grid's size.
    u8* shared;         // The thread's scratch memory, aligned to a cache line.
    bool last;          // This thread does not expect to run the next team, so it need not prefetch for that.
};

using Kernel = void (*)(const void* args, Team team);

// A row of a table of kernels. A row of nulls ends the table.
struct Entry {
    const char* name;
    Kernel kernel;
};

template <class Args>
FN Args copy_arguments(void (*)(const Args&, Team), const void* args) {
    return *(const Args*)args;
}

// A kernel as a Kernel. The arguments are copied, so that the compiler knows that no store changes them.
template <auto kernel>
static void call(const void* args, Team team) {
    kernel(copy_arguments(kernel, args), team);
}

#define ENTRY(kernel) {#kernel, call<kernel>},
