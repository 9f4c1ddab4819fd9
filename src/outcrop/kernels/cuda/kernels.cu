// Every GPU kernel, as device functions. compiler.py adds one entry point and compiles, for each that a model uses.
// The order matters.
#include <ptx.h>

// The namespace keeps CUDA's own min and max, which drop a NaN, from hiding those of scalar.h.
namespace outcrop {
#include "team.h"
#include "../common/args.h"
#include "../common/scalar.h"
#include "../common/codes.h"
#include "../common/formats.h"
#include "../common/rows.h"
#include "../common/recurrent.h"
#include "../common/select.h"
#include "../common/attention.h"
#include "choose.h"
#include "../common/routing.h"
#include "../common/dispatch.h"
#include "../common/sampling.h"
#include "rows.h"
#include "tiles.h"
#include "gemv.h"
#include "gemm_small.h"
#include "gemm.h"
#include "hyper.h"
#include "attention.h"
#include "kv_mirror.h"
#include "delta.h"
#include "delta_chunks.h"
}  // namespace outcrop

using namespace outcrop;
