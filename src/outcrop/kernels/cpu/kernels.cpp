// Every CPU kernel. This file is compiled once per instruction set, with TABLE naming its list of entries.
#include <fcntl.h>
#include <immintrin.h>
#include <linux/magic.h>
#include <sys/statfs.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstring>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "types.h"

namespace {
// The order matters.
#include "team.h"
#include "../common/scalar.h"
#include "../common/codes.h"
#include "floats.h"
#ifdef __AVX2__
#include "avx.h"
#include "grids.h"
#endif
#include "../common/formats.h"
#include "../common/rows.h"
#include "../common/recurrent.h"
#include "../common/select.h"
#include "../common/attention.h"
#include "choose.h"
#include "../common/routing.h"
#include "../common/dispatch.h"
#include "../common/sampling.h"
#include "attention.h"
#include "delta.h"
#include "dots.h"
#include "matmul.h"
#include "disk.h"

// The arguments are copied, so that the compiler knows that no store changes them.
template <class Args>
FN Args arguments(void (*)(const Args&, Team), const void* args) {
    return *(const Args*)args;
}
template <auto kernel>
void call(const void* args, Team team) {
    kernel(arguments(kernel, args), team);
}
}  // namespace

#define ENTRY(kernel) {#kernel, call<kernel>},
#define PER_FORMAT(F) ENTRY(unpack<F>) ENTRY(pack_inputs<F>) ENTRY(matmul<F>)
#define PER_CACHE(KV) ENTRY(rotate<KV>) ENTRY(attend<KV>) ENTRY(attend_vectors<KV>)
#define PER_INDEX(KV) ENTRY(index_keys<KV>) ENTRY(index_scores<KV>)

// clang-format off
extern const Entry TABLE[] = {
    FORMATS(PER_FORMAT) PER_CACHE(F16) PER_CACHE(F32) PER_CACHE(Q8_0) PER_INDEX(F16) PER_INDEX(F32)
    ENTRY(read_rows) ENTRY(copy) ENTRY(gather) ENTRY(norm) ENTRY(hyper_mix)
    ENTRY(ngram_gate) ENTRY(gated_norm) ENTRY(conv) ENTRY(delta) ENTRY(angles) ENTRY(index_picks) ENTRY(attend_join)
    ENTRY(route) ENTRY(dispatch) ENTRY(combine) ENTRY(sample) ENTRY(probe) ENTRY(move)
    ENTRY(await_experts) ENTRY(read_experts) ENTRY(announce_reads) ENTRY(delta_vectors) ENTRY(mtp_inputs) ENTRY(save_last_row)
    {nullptr, nullptr},
};
// clang-format on
