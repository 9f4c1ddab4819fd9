// The arguments of every kernel, and the records that they share with Python.
// kernels/args.py reads this file: keep to plain fields, and to one line for anything with parentheses.
#pragma once

constexpr int PAGE = 64;  // tokens per KV page

struct View {  // rows of floats
    float* data;
    i64 stride;
    FN float* operator[](i64 row) const { return data + row * stride; }
};

// One token of a step. A sequence's rows are adjacent.
struct Row {
    int position, sequence;
    int first, count;         // its sequence's rows in this step
    int state_in, state_out;  // recurrent state slots; state_in is -1 at the start of a sequence
    i64 mark;                 // unless 0, the state after this row is also stored this many floats from state_out
};

struct Batch {
    const int* size;  // rows in use; a step is recorded for a bucket of sizes
    const Row* rows;
    const Row* sequences;  // each one's first row; count is 0 for an absent one
    const int* pages;
    int page_stride;
    FN i64 cell(int seq, int at) const { return (i64)pages[seq * page_stride + at / PAGE] * PAGE + at % PAGE; }
};

struct Copy {
    const u8* source;
    u8* target;
    i64 bytes;
};

// ---- Rows

struct Unpack {
    const int* size;
    const u8* source;  // packed rows, `cols` values each
    const u8* codebooks;
    View out;
    int cols;
    float gain;
};

struct Gather {
    const int* size;
    const int* index;
    View x, out;
    int cols;
};

struct Norm {
    const int* size;
    View x, addend, inject, out;  // x += gain * delta, weighted by inject if there is one; out = rms(x) * weight
    const float* weight;
    int cols, streams;
    float gain, eps;
};

struct HyperMix {
    const int* size;
    View normed, gate, out;
    int cols, streams;
};

constexpr int HYPER_DOWN_ROWS = 10, HYPER_UP_COLS = 20;  // for each block of hyper_down, and of hyper_up

struct Hyper {  // a norm of 4 streams, the low-rank product of that, and the mix
    Norm norm;  // its `out` is scratch: for each stream the product's terms, the norm's scale, and the gain of `delta`
    const u8 *down, *up;
    View out;
    int rank, down_rows;  // of `down`; those past the rank go to `inject`
};

struct NgramGate {
    const int* size;
    View x, key, value, out;
    const float *key_norm, *query_norm, *out_norm;
    int cols;
    float eps;
};

struct GatedNorm {
    const int* size;
    View x, gate;
    const float* weight;
    int cols, silu;
    float eps;
};

// ---- Recurrent layers

struct Conv {
    Batch batch;
    View x, out, state;
    const float* taps;  // [cols, width], oldest first
    int cols, width, dilation, accumulate;
    int head_cols, unit_cols;  // a team takes `head_cols` columns; heads below `unit_cols` are scaled to length 1
};

struct Delta {
    Batch batch;
    View qkv, beta, alpha, out, state;  // a state is [value head, value, key]
    const float *rate, *bias;
    int key_heads, value_heads, key_dim, value_dim;
};

struct DeltaNet {
    Conv conv;
    Delta delta;
    GatedNorm norm;
};

struct MtpInputs {  // for a draft head: out = [rms(embedded) | rms(the row before in x)] per stream, each with its
                    // weights
    Batch batch;
    View embedded, x, state, out;
    const float *embedding_norm, *norm;
    int cols;
    float eps;
};

struct SaveLastRow {
    Batch batch;
    View x, state;
    int cols;
};

// ---- Attention

struct KvMirror {  // copies in VRAM of some blocks of a KV cache that lies in RAM
    void* cache;
    int *tags, *claims;  // per place: the number of the block that is there, plus 1; the cell that a step has asked for
    int cells, ratio;
    FN int place(int cell) const { return (u32)cell % cells / ratio; }
    FN bool has(int cell) const { return tags && tags[place(cell)] == (u32)cell / ratio + 1; }
};

struct Rope {
    const float* frequencies;
    int pairs, adjacent;
    float gain;
};

struct Angles {
    Batch batch;
    Rope rope;
    View out;  // cosines, then sines
};

struct Rotate {
    Batch batch;
    Rope rope;
    View angles, q, k, v, out;
    const float *q_norm, *k_norm;
    void* cache;  // [page, head, token] of KvEntry
    KvMirror mirror;
    int heads, kv_heads, dim, q_step;
    float scale, eps;
};

struct IndexKeys {
    Batch batch;
    Rope rope;
    View x, state;
    const float* norm;
    void* keys;  // [cell / ratio, dim]
    int dim, ratio;
    float eps;
};

struct RotateIndexed {
    Rotate rotate;
    IndexKeys keys;
    Rotate queries;  // the indexer's
};

struct IndexScores {
    Batch batch;
    View q, scores;  // scores are of the rows from first_row on
    const void* keys;
    int* picks;  // [row, budget], ascending; unwritten where every block fits
    int heads, dim, ratio, budget, first_row;
};

struct Attend {
    Batch batch;
    View q, gate, out;
    const void* cache;
    KvMirror mirror;
    const int* picks;
    float* partial;  // [row, head, split, dim], not yet divided
    float* stats;    // [row, head, split]: the highest score and the sum of weights
    int heads, kv_heads, dim, splits, ratio, budget, gate_step;
    int tile_step;  // on tensor cores: tile rows from one token to the next
    int joined;     // there is one split, and its kernel writes `out` itself
};

// ---- Products

struct Job {  // up to one tile of rows for one expert
    u8* weights;
    const u8* source;  // if set, the kernel first pulls the weights from here; if odd, it swaps the two
    int first, count;  // in Routes.order
};

struct Routes {  // a pair is token * top_k + choice
    int* sizes;  // jobs, pairs
    Job* jobs;
    int* order;      // pairs, grouped by expert
    float* weights;  // per pair; negative if the other device computes it
};

struct GemvShape {
    int block_rows;   // of the matrix, for one block
    int input_bytes;  // of shared memory for the inputs
    int lane_bits;    // 2^lane_bits lanes sum one row
};

struct GemmShape {
    int block_cols;   // of the matrix, for one block
    int staged_cols;  // of the inputs, in shared memory at once
    int pitch;        // bytes between staged rows of weights
    int stages;       // staged chunks of weights per warp
    int warp_bits;    // 2^warp_bits warps share one tile
    int splits;       // blocks that share one row's columns
};

struct Matmul {  // y = activation(x) . weights^T
    const int* size;
    Routes routes;  // if it has jobs, `weights` is an offset into each one's, and y has a row per pair
    i64 weights;
    const u8* codebooks;
    View x, y;
    View mix;             // if set, y is the mean over 4 streams of this times the sigmoid of the product
    void* packed;         // x after the activation, in the form that the kernel multiplies
    float* input_scales;  // for gemm: the power of two by which each row of `packed` was divided
    float* partial;
    int* arrivals;
    int rows, cols;
    int pairs_per_row;  // of x
    int swiglu;         // x is [gate | up]
    float silu_gain;    // if not 0: the activation is silu(x * this)
    GemvShape gemv;
    GemmShape gemm;
    int weights_ready, inputs_ready;  // the weights are known, or x too, before the previous kernel ends
};

// ---- Experts

struct Mailbox {  // in RAM that the GPU can reach
    u32 request;
    int program, rows;
    int gap[13];      // a cache line for each direction
    u32 read, reply;  // the request whose experts are off the disk, and the one that is done
    float nanoseconds;
};

// Running totals, of distinct experts per layer and step, and the hand-over in progress.
struct Lanes {
    i64 hits, pulls, misses, hit_bytes, pull_bytes, miss_bytes, disk_bytes;
    i64 transfer_ns, cpu_ns;  // spent waiting for experts to arrive, and for the CPU lane
    u64 started, arrived;
    u32 ticket;
    int posted, reading, pulled, moved, failed;
    float cpu_work, credit;
};

struct Cost {  // nanoseconds per expert of one layer, in steps of about one size
    float pull, cpu;
};

struct Route {
    const int* size;
    View logits;
    int* ids;
    float* weights;
    int experts, top_k;
};

struct CacheState {  // of one step
    int slots;       // in service, over all layers; the rest are lent
    int frozen;      // no expert may change its place
};

struct Read {
    u8* target;
    int expert;
};

// Where one layer's experts are.
struct Tiers {
    u8 *slots, *stage;      // in VRAM: the cache, and room for a long step's misses
    u8 *ram, *transit;      // in RAM: the cache, and room for experts that only pass through from the disk
    int *slot_of, *ram_of;  // -1 for none
    float* heat;            // decayed count of uses
    const i64* prefetched;  // per expert, if a window brought it: its address in VRAM, or minus that in RAM
    i64 bytes, slot_stride;
    int stage_slots, ram_slots, transit_slots;
    int layer, layers, cached, pinned;
};

struct Dispatch {
    Route route;  // in a long step the ids are already there
    Tiers tiers;
    Routes local, cpu;
    View x, cpu_x;
    const CacheState* cache_state;
    Cost* cost;
    Lanes* lanes;
    Mailbox* mailbox;  // null on the CPU alone
    Copy *pulls, *keeps;
    int* moves;  // how many of those two
    Read* reads;
    int* read_count;
    int short_step, job_tokens, cols, program;
    float pull_share;  // negative: by cost
};

struct AwaitExperts {
    Lanes* lanes;
    Mailbox* mailbox;
    i64 timeout_ns;  // nanoseconds
};

struct Move {
    const int* size;
    const Copy* copies;
};

struct Combine {
    const int* size;
    const float* weights;
    View y, shared, shared_gate, cpu_out, out;
    Cost* cost;
    Lanes* lanes;
    Mailbox* mailbox;
    i64 timeout_ns;
    int cols, top_k;
};

// ---- Sampling

struct Sampler {
    u64 key;
    float temperature, top_p, min_p;
    int top_k, adjusted, masked;
};

struct Adjustment {
    int token;
    float bias, repeat, penalty;
};

struct Sample {
    const int* size;
    const Sampler* samplers;
    const Adjustment* adjustments;  // [row, vocabulary]
    const u32* masks;               // [row, token / 32]: a bit for each token that is allowed
    View logits, scratch;           // scratch is 4 * vocabulary wide
    int* tokens;                    // -1 where the best logit is not a finite number
    float* chances;                 // if set: each token's probability
    int vocabulary;
};

// ---- CPU only

struct ReadRows {
    const i64* index;
    u8* out;  // null only asks the system to read them ahead
    i64 offset;
    int* failed;
    const int* size;
    int file, bytes, per_row;
};

struct Source {             // one of the tensors that experts are made of
    i64 offset, bytes, at;  // of the first expert in the file; of each; of its place in the blob
    int file, direct;       // descriptors: plain, and one that bypasses the page cache or -1
};

struct ReadExperts {
    const Source* sources;
    const Read* reads;
    const int* size;
    int* failed;
    int parts;
    int ahead;  // not needed yet: gives way to other reads
    int keep;   // through the page cache
};
