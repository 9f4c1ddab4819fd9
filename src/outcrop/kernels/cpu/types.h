// What the pool and the kernels of every instruction set agree on.
#pragma once
#include <cstdint>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

#define FN inline __attribute__((always_inline))
#include "../common/args.h"

struct Team {
    int x, y, width, height;
    u8* shared;
    bool last;  // this thread does not expect to run the next team
};

using Kernel = void (*)(const void* args, Team team);

struct Entry {
    const char* name;
    Kernel kernel;
};
