// Every GPU kernel, as device functions. compiler.py adds one entry point and compiles, for each that a model uses.
// Each header uses those before it.
#include <ptx.h>

// The namespace keeps CUDA's own min and max, which drop a NaN, from hiding those of scalar.h.
namespace outcrop {
#include "team.h"
#include "../common/args.h"
#include "../common/scalar.h"
#include "../common/codes.h"
#include "../common/formats.h"
#include "../common/copy.h"
#include "../common/hyper_connection.h"
#include "../common/rows.h"
#include "../common/epilogue.h"
#include "../common/recurrent.h"
#include "../common/select.h"
#include "../common/sliding_window.h"
#include "../common/kv_cache.h"
#include "../common/rope.h"
#include "../common/indexer.h"
#include "../common/attention.h"
#include "../common/tower.h"
#include "../common/low_rank.h"
#include "../common/router.h"
#include "choose.h"
#include "../common/routing.h"
#include "../common/dispatch.h"
#include "../common/sampling.h"
#include "rows.h"
#include "matmul.h"
#include "matmul_exact.h"
#include "gemv.h"
#include "tiles.h"
#include "gemm_small.h"
#include "gemm.h"
#include "gemm_fp16.h"
#include "gemm_int8.h"
#include "hyper.h"
#include "attention.h"
#include "flash_attention.h"
#include "sparse_attention.h"
#include "indexer.h"
#include "kv_mirror.h"
#include "delta.h"
#include "delta_chunks.h"
}  // namespace outcrop

using namespace outcrop;
