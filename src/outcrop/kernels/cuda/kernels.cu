// Every GPU kernel, as device functions. compiler.py adds one entry point and compiles, for each that a model uses.
// The order matters.
#include <ptx.h>
#include "team.h"
#include "../common/args.h"
#include "../common/scalar.h"
#include "../common/words.h"
#include "../common/formats.h"
#include "../common/rows.h"
#include "../common/recurrent.h"
#include "../common/select.h"
#include "../common/attention.h"
#include "../common/routing.h"
#include "../common/dispatch.h"
#include "../common/sampling.h"
#include "product.h"
#include "attention.h"
#include "hot.h"
#include "delta.h"
