// Every CPU kernel that computes. This file is compiled once per instruction set, with TABLE naming its entries.
#include <immintrin.h>

#include <chrono>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "types.h"

// Each header uses those before it. The namespace keeps the instruction sets' functions apart.
namespace {
#include "team.h"
#include "../common/scalar.h"
#include "../common/codes.h"
#include "vectors.h"
#ifdef __AVX2__
#include "avx.h"
#include "grids.h"
#endif
#include "../common/formats.h"
#include "../common/copy.h"
#include "../common/hyper_connection.h"
#include "../common/rows.h"
#include "../common/sinkhorn.h"
#include "../common/epilogue.h"
#include "../common/recurrent.h"
#include "../common/select.h"
#include "../common/sliding_window.h"
#include "../common/kv_cache.h"
#include "../common/rope.h"
#include "../common/indexer.h"
#include "../common/attention.h"
#include "../common/compressor.h"
#include "../common/shared_kv.h"
#include "../common/tower.h"
#include "../common/low_rank.h"
#include "../common/expert_scores.h"
#include "../common/router.h"
#include "choose.h"
#include "../common/routing.h"
#include "../common/arrivals.h"
#include "../common/dispatch.h"
#include "../common/sampling.h"
#include "attention.h"
#include "delta.h"
#include "floats.h"
#include "dots.h"
#include "matmul.h"
}  // namespace

#define PER_FORMAT(F) ENTRY(unpack<F>) ENTRY(pack_inputs<F>) ENTRY(matmul<F>)
#define PER_CACHE(KV) ENTRY(rotate<KV>) ENTRY(rotate_latent<KV>) ENTRY(attend<KV>) ENTRY(attend_vectors<KV>)
#define PER_SHARED(KV) \
    ENTRY(compress<KV>) ENTRY(store_shared<KV>) ENTRY(attend_shared<KV>) ENTRY(attend_shared_vectors<KV>)
#define PER_INDEX(KV) ENTRY(index_keys<KV>) ENTRY(index_scores<KV>)

// clang-format off
extern const Entry TABLE[] = {
    FORMATS(PER_FORMAT)
    ENTRY(copy) ENTRY(move) ENTRY(probe)
    ENTRY(gather) ENTRY(norm) ENTRY(gated_norm) ENTRY(ngram_gate) ENTRY(hyper_mix) ENTRY(epilogue)
    ENTRY(conv) ENTRY(delta) ENTRY(delta_vectors) ENTRY(mtp_inputs) ENTRY(save_last_row)
    ENTRY(angles) PER_CACHE(F16) PER_CACHE(F32) PER_CACHE(Q8_0) ENTRY(attend_join)
    ENTRY(open_window) ENTRY(close_window) ENTRY(keep_rows) ENTRY(join_kept_rows)
    PER_INDEX(F16) PER_INDEX(F32) ENTRY(index_picks) ENTRY(index_picks_signed)
    PER_SHARED(F16) PER_SHARED(F32) PER_SHARED(Q8_0) ENTRY(rotate_tails)
    ENTRY(read_streams) ENTRY(write_streams) ENTRY(channel_decays) ENTRY(score_experts)
    ENTRY(route) ENTRY(list_heads) ENTRY(dispatch) ENTRY(await_experts) ENTRY(end_gpu_lane) ENTRY(combine)
    ENTRY(cut_patches) ENTRY(add_positions) ENTRY(patch_angles) ENTRY(layer_norm) ENTRY(pool_rows)
    ENTRY(split_heads<F16>) ENTRY(split_heads<F32>) ENTRY(join_heads) ENTRY(insert_images)
    ENTRY(add_low_rank) ENTRY(add_pairs)
    ENTRY(sample)
    {nullptr, nullptr},
};
// clang-format on
