// The arguments of every kernel, and the records that the kernels share with Python.
//
// kernels/args.py reads this file. Inside a struct, keep to plain fields, and to one line for each method.
//
// A step is recorded once for a bucket of row counts, so most kernels are launched for more rows than are in use. They
// read the true count from `size`, and a team whose row lies beyond it does nothing.
#pragma once

constexpr int PAGE = 64;  // Tokens in a page of the KV cache.

// Sizes that Python needs for its launches. Each is used or checked where its layout is defined.
constexpr int DISPATCH_FIXED_BYTES = 112;    // Shared memory for dispatch.
constexpr int DISPATCH_EXPERT_BYTES = 60;    // It needs this much more for each expert.
constexpr int INDEX_PICKS_BYTES = 4112;      // Shared memory for index_picks.
constexpr int CHANNEL_CHUNKS_BYTES = 59968;  // Shared memory for channel_chunks.
constexpr int READ_SCRATCH_BYTES = 1060864;  // Shared memory for read_experts.
constexpr int CPU_INPUT_GROUP_BYTES = 44;    // 32 inputs, as the CPU packs them for quantised weights.
constexpr int CPU_TILE_ROWS = 16;            // Rows of weights that the CPU takes at a time.
constexpr int CPU_TILE_TOKENS = 128;         // Tokens that meet them. This many packed rows stay in a core's L2 cache.

// A matrix of floats whose rows are `stride` floats apart. An optional one is absent if it has no data.
struct View {
    float* data;
    i64 stride;
    FN float* operator[](i64 row) const { return data + row * stride; }
    FN explicit operator bool() const { return data; }
};

// One token of a step. The rows of one sequence are adjacent.
struct Row {
    int position, sequence;
    int first, count;         // The rows that its sequence has in this step.
    int state_in, state_out;  // Slots of recurrent state. state_in is -1 at the start of a sequence.
    i64 mark;        // Unless it is 0, the state after this row is also stored this many floats from state_out.
    int image_left;  // The tokens of its image from this one on, or 0 if it is text.
    int grids;       // The images of its sequence that have begun by this token.
};

constexpr int MAX_GRIDS = 1024;  // Images in one sequence.

// Where rotary positions have three axes, an image's tokens have those of their rows and columns.
struct ImageGrid {
    int start, tokens, cols;
    int rotary;       // The rotary position of its first token.
    int next_rotary;  // That of the text after it, which trails the text's own position.
};

// A cell is a token's place in the KV pool: its page times PAGE, plus its place in that page.
struct Batch {
    const int* size;
    const Row* rows;
    const Row* sequences;  // The first row of each. An absent sequence has a count of 0.
    const int* pages;      // [sequence, page_stride]: the page tables.
    int page_stride;
    const ImageGrid* grids;  // [sequence, MAX_GRIDS]
    FN i64 cell(int seq, int at) const { return (i64)pages[seq * page_stride + at / PAGE] * PAGE + at % PAGE; }
};

// Both addresses are multiples of 16, and the copy is rounded up to a multiple of 16 bytes.
struct Copy {
    const u8* source;
    u8* target;
    i64 bytes;
};

// ---- Rows

struct Unpack {
    const int* size;
    const u8* source;  // Quantised rows of `cols` values each.
    const u8* codebooks;
    View out;
    int cols;
    float gain;
};

struct Gather {  // out[row] = x[index[row]]
    const int* size;
    const int* index;
    View x, out;
    int cols;
};

// x += gain * addend, in place, and then out = rms_norm(x) * weight. Either part is optional. A row of x is `streams`
// runs of `cols` values, which are normed apart. With `inject`, each stream takes its own gain from there.
struct Norm {
    const int* size;
    View x, addend, inject, out;
    const float* weight;
    int cols, streams;
    float gain, eps;
};

// What few models do to a matmul's results, in place: y = y * gain + bias, and then a function. Each part is optional.
// With routes, y has a row for each pair, and `gains` and `biases` have one for each expert.
constexpr int GEGLU = 1;           // A row [gate | up] becomes gelu(gate) * up in its first half.
constexpr int CLAMPED_SWIGLU = 2;  // The same, with gpt-oss's function, which clamps both to `limit`.
constexpr int SOFT_CAP = 3;        // limit * tanh(y / limit)
constexpr int GELU = 4;            // The form with tanh.
constexpr int EXACT_GELU = 5;      // The form with the error function.
constexpr int LIMITED_SWIGLU = 6;  // Like GEGLU, with silu(min(gate, limit)) * clamp(up, -limit, limit).

struct Epilogue {
    const int* size;     // The number of rows, or of this device's pairs.
    const int* order;    // Those pairs, or null.
    const int* experts;  // The expert of every pair.
    View y, biases;
    View gains;  // It has one column, or a second for the columns of y from `gain_cols` on.
    int cols, gain_cols;
    int function;
    float limit;
};

struct GatedNorm {  // x = rms_norm(x) * weight * sigmoid(gate), for each head of `cols` values.
    const int* size;
    View x, gate;
    const float* weight;
    int cols;
    int silu;  // The gate goes through SiLU instead.
    float eps;
};

struct NgramGate {
    const int* size;
    View x, key, value, out;
    const float *key_norm, *query_norm, *out_norm;
    int cols;
    float eps;
};

// ---- Hyper-connections, which hyper_connection.h explains

constexpr int HYPER_STREAMS = 4;     // The GPU's fused kernels serve this number of streams only.
constexpr int HYPER_DOWN_ROWS = 10;  // Rows of `down` for one block of hyper_down.
constexpr int HYPER_UP_COLS = 20;    // Columns of `out` for one block of hyper_up.

struct HyperMix {  // out = the mean over the streams of normed * sigmoid(gate)
    const int* size;
    View normed, gate, out;
    int cols, streams;
};

struct Hyper {
    Norm norm;            // Its `out` is only scratch memory between the two kernels.
    const u8 *down, *up;  // BF16 matrices: [down_rows, streams * cols] and [streams * cols, rank].
    View out;
    int rank;
    int down_rows;  // The results of those past the rank go to norm.inject.
};

// ---- Sinkhorn hyper-connections, which sinkhorn.h explains. A row of x is HYPER_STREAMS runs of `cols` values.

struct ReadStreams {
    const int* size;
    View x, out;
    View mixes;  // Without them, the streams count alike. They are left ready for WriteStreams, unless `rounds` is 0.
    const float *scales, *biases;  // One for each part of the mixes, and one for each of their columns.
    const float* weight;           // That of the norm of `out`.
    int cols, rounds;
    float eps, norm_eps;
};

struct WriteStreams {
    const int* size;
    View x, delta, mixes;
    int cols;
};

// ---- Recurrent layers

struct Conv {  // out = silu(a causal convolution of each column of x)
    Batch batch;
    View x, out, state;
    const float* taps;  // [cols, width], the oldest first.
    int cols, width, dilation;
    int accumulate;  // The result is added to `out`.
    int head_cols;   // One team takes this many columns.
    int unit_cols;   // Each head below this column is scaled to length 1.
};

struct Delta {
    Batch batch;
    View qkv;  // All query heads, then all key heads, then all value heads. Queries and keys have length 1.
    View beta, alpha, out;
    View state;                // [state buffer, value head, value, key]
    const float *rate, *bias;  // Per value head; see log_decay().
    int key_heads, value_heads, key_dim, value_dim;
    int group;        // So many neighbouring value heads share a key head. With 1, they take the key heads in turn.
    int per_channel;  // `alpha` holds a factor for each key of each value head, from ChannelDecays.
    FN int key_head(int value_head) const { return value_head / group % key_heads; }
    FN bool is_first_of_key_head(int value_head) const { return value_head == key_head(value_head) * group; }
};

struct ChannelDecays {  // x = exp(lowest * sigmoid(-rate * (x + bias))), in place.
    const int* size;
    View x;
    const float *rate, *bias;  // One for each head of `head_cols` columns, and one for each column.
    int cols, head_cols;
    float lowest;
};

struct DeltaNet {
    Conv conv;
    Delta delta;
    GatedNorm norm;
};

// The input of an MTP head. For each stream: [rms_norm(embedded) * embedding_norm | rms_norm(the row before in x) *
// norm].
struct MtpInputs {
    Batch batch;
    View embedded, x, state, out;
    const float *embedding_norm, *norm;
    int cols;
    float eps;
};

struct SaveLastRow {  // Each sequence's last row of x becomes its state.
    Batch batch;
    View x, state;
    int cols;
};

// ---- Attention. Sparse attention reads the KV cache in blocks of `ratio` tokens, at most `budget` of them per row.

// A direct-mapped cache, in VRAM, of some blocks of a KV cache that lies in RAM. It is absent if it has no tags.
struct KvMirror {
    void* cache;
    int* tags;    // Per place: tag() of the block that is there, or 0.
    int* claims;  // Per place: the first cell of the block that the present step wants there.
    int cells, ratio;
    FN int place(int cell) const { return (u32)cell % cells / ratio; }
    FN u32 tag(int cell) const { return (u32)cell / ratio + 1; }
    FN bool has(int cell) const { return tags && tags[place(cell)] == tag(cell); }
};

// A layer that sees only the last `tokens` has no pages in the pool. It keeps its latest pages in a ring in the
// recurrent state. A step that does not append to the ring writes to `fresh` pages. It is absent if `tokens` is 0.
struct SlidingWindow {
    View ring;  // [state buffer, page % ring_pages]
    u8* fresh;
    int tokens, ring_pages, page_bytes;
    FN int first_visible(int position) const { return tokens && position >= tokens ? position + 1 - tokens : 0; }
};

struct KeepWindow {
    Batch batch;
    SlidingWindow window;
    int kv_heads;
};

// A ring may also hold a row of floats for each token. keep_rows stores x there, and join_kept_rows makes
// out = [x | the stored row of the token before].
struct KeptRows {
    Batch batch;
    SlidingWindow window;
    View x, out;
    int cols;
};

struct Rope {
    const float* frequencies;
    int pairs;
    int adjacent;  // Pair i is values 2i and 2i + 1, and not i and i + pairs.
    float gain;
    int row_pairs;  // In an image, so many of the pairs 1, 4, 7... follow the row.
    int col_pairs;  // So many of the pairs 2, 5, 8... follow the column.
};

struct Angles {
    Batch batch;
    Rope rope;
    View out;   // The cosines, then the sines.
    int ahead;  // It is added to each row's position.
};

struct Rotate {
    Batch batch;
    Rope rope;
    View angles, q, k, v, out;
    const float *q_norm, *k_norm;  // Both are optional.
    void* cache;                   // [page, head, token] of KvEntry
    KvMirror mirror;
    SlidingWindow window;
    int heads, kv_heads, dim;
    int norms_values;  // Each head's values get an RMS norm without weights.
    int q_step;        // Floats from one head of q to the next.
    float scale, eps;
    float temperature;  // Queries grow by this much for each factor of e in their number of `temperature_tokens`.
    int temperature_tokens;
};

// Latent attention caches one vector for all heads: `rank` values that are both key and values, then a rotated key.
struct RotateLatent {
    Batch batch;
    Rope rope;
    View angles;
    View q;    // Each head has `q_step` values, of which the last are rotated.
    View kv;   // The vector to be cached.
    View out;  // Each head's query in the layout of that vector. Its first `rank` values are there already.
    const float* norm;
    void* cache;
    int heads, rank, q_step;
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
    Rotate queries;  // These are the indexer's queries.
};

struct IndexScores {
    Batch batch;
    View q;
    View scores;  // [row - first_row, block]
    const void* keys;
    int* picks;  // [row, budget], ascending. A row whose blocks all fit in the budget is left unwritten.
    int heads, dim, ratio, budget, first_row;
    View weights;  // If it is set, each head of a row has a weight, which may be negative.
};

constexpr int COMPRESSED_ALIGNMENT = 16;  // A compressor's entries are a multiple of this many bytes apart.

// An unfinished entry is three runs of `dim` floats: the highest gate, the sum of the weights, and the weighted sum.
constexpr int POOL_SUMS = 3;

struct Compress {  // See compressor.h.
    Batch batch;
    Rope rope;  // It rotates the end of an entry, and may have no pairs.
    View values, gates;
    View state;           // [state buffer, 1 + overlap, POOL_SUMS, dim]
    const float* biases;  // [place in a block, column of the gates]
    const float* norm;    // It is optional.
    void* cache;
    int dim, ratio, overlap;
    float eps;
};

struct RotateTails {  // It rotates the end of each head of x, in place.
    const int* size;
    View x, angles;
    int heads, dim, pairs;
    float sign;       // -1 undoes a rotation.
    float norm_gain;  // Unless it is 0, each head is first given this RMS.
    float eps;
};

struct StoreShared {  // See shared_kv.h.
    Batch batch;
    SlidingWindow window;
    View x, angles;
    const float* norm;
    int dim, pairs;
    float eps;
};

// A row's keys are shared out among `splits` teams, and attend_join puts their results together.
struct Attend {
    Batch batch;
    View q, gate, out;
    const void* cache;
    KvMirror mirror;
    SlidingWindow window;
    const float* sinks;  // If it is set, each head has one more score, whose value is zero.
    const int* picks;    // Without these, attention is dense.
    float* partial;      // [row, head, split, value_dim]: weighted sums, not yet divided by the sum of the weights.
    float* stats;        // [row, head, split, 2]: the highest score, and the sum of the weights.
    int heads, kv_heads, dim, splits, ratio, budget, gate_step;
    int value_dim;  // If it is less than `dim`, the values are the start of the key. Otherwise they follow it.
    int joined;     // There is one split, and its kernel writes `out` itself.
    int two_way;    // A token of an image also sees the rest of that image, which must be in the same step.
    FN int visible_end(const Row& row) const { return row.position + (two_way && row.image_left ? row.image_left : 1); }
    FN int first_value() const { return value_dim < dim ? 0 : dim; }
    FN int entry_cols() const { return value_dim < dim ? dim : 2 * dim; }
};

// ---- Vision towers

struct Patch {
    int row, col;
    int taps[4];  // Its position's embedding is a weighted sum of these rows of a table.
    float weights[4];
};

struct CutPatches {
    const int* size;
    const Patch* patches;
    const u8* pixels;  // [line, column, colour]
    const int* image_width;
    const float *gains, *biases;  // Per colour.
    View out;
    int side;  // Pixels along one side of a patch.
};

struct AddPositions {
    const int* size;
    const Patch* patches;
    View table, x;
    int cols;
};

struct PatchAngles {
    const int* size;
    const Patch* patches;
    const float* frequencies;
    View out;  // The cosines, then the sines.
    int pairs;
    int col_first;  // The first half of the pairs follows the column, and not the row.
};

struct LayerNorm {  // out = (x - its mean) / its deviation * weight + bias
    const int* size;
    View x, out;
    const float *weight, *bias;
    int cols;
    float eps;
};

// Readies all heads for attention, whose kernels take sizes that 64 divides. Row y gets cell y of the cache.
struct SplitHeads {
    const int* size;
    View qkv, queries;
    View angles;                   // Without them, nothing is rotated.
    const float *q_norm, *k_norm;  // Both are optional.
    void* cache;
    int heads, dim, padded_dim;
    int sections;      // A head has so many parts. Within each, value i pairs with the one half a part further.
    int norms_values;  // Each head's values get an RMS norm without weights.
    float scale, eps;
};

struct JoinHeads {  // It takes the padding out again.
    const int* size;
    View x, out;
    int heads, dim, padded_dim;
};

struct PoolRows {  // out = the sum of `group` rows of x * gains + biases
    const int* size;
    View x, out;
    const float *gains, *biases;
    int cols, group;
};

struct InsertImages {  // The rows of x that belong to images become those of `embeddings`.
    Batch batch;
    View embeddings, x;
    int cols;
};

// ---- LoRA adapters

constexpr int RANK_GROUP = 16;  // Zeros pad a dense matrix's rank to a multiple of this.

struct LowRankSlice {  // Some columns of y, to which one pair of an adapter's matrices adds.
    int first_col, cols;
    int first_low, rank;
    int first_weight;  // Its weights in `up` are [column, rank].
};

struct AddLowRank {  // y += scale * low . up^T
    const int* size;
    const LowRankSlice* slices;
    const float *up, *scale;
    View low, y;
    int team_rows;
};

struct AddPairs {      // y += scale * gain * delta
    const int* size;   // The number of this device's pairs.
    const int* order;  // Those pairs.
    const float* scale;
    View delta, y;
    int cols;
    float gain;
};

// ---- Matmuls

// Some tokens that meet one matrix. On the GPU, a job can also bring its expert from RAM: see pull_rows().
// Experts are aligned, so the lowest bit of `source` is free. It asks for the old contents of `weights` to go to RAM.
struct Job {
    u8* weights;
    const u8* source;  // If it is set, the kernel first copies the weights from here.
    int first, count;  // A range of Routes.order.
    const u8* early;   // A prediction has brought the first `early_bytes` of the source here, to VRAM.
    i64 early_bytes;
    FN bool swaps() const { return (u64)source & 1; }
    FN const u8* swap_source() const { return source - 1; }
};

FN const u8* job_source(const u8* expert, bool swap) { return expert + (swap ? 1 : 0); }

// One device's work in a layer of experts. A pair is a token and one of its experts: token * top_k + choice.
struct Routes {
    int* sizes;
    Job* jobs;
    int* order;      // This device's pairs, grouped by expert.
    float* weights;  // The router's weight for every pair; see runs_elsewhere().
    FN int& job_count() const { return sizes[0]; }
    FN int& pair_count() const { return sizes[1]; }
};

// A router's weight is at least this, so that its sign is free to say that the other device computes the pair.
constexpr float MIN_ROUTER_WEIGHT = 1e-30f;
FN bool runs_elsewhere(float weight) { return weight < 0; }
FN float with_other_device(float weight) { return -weight; }

// Lists the jobs that multiply each head of every row by that head's own matrix, as if the heads were experts.
struct ListHeads {
    const int* size;
    Routes routes;
    i64 head_bytes;
    int heads, job_tokens;
};

// Weights in shared memory need so many spare bytes: up to 15 before them for alignment, and a word after them.
constexpr int STAGING_SLACK = 19;
constexpr int STREAM_SUM_LANES = 8;     // In gemv_stream, so many neighbouring lanes add up their dot products at once.
constexpr int STREAM_STAGE_PASSES = 2;  // A warp of gemv_stream fetches the weights of so many passes at once.

struct GemvShape {
    int block_rows;   // Rows of the matrix for one block.
    int round_rows;   // So many of them are multiplied at once. A plain gemv takes them all.
    int input_bytes;  // Shared memory for the inputs.
    int lane_bits;    // 2^lane_bits lanes sum one row.
};

struct GemmShape {
    int block_cols;   // Columns of the matrix for one block.
    int staged_cols;  // gemm_small: columns of the inputs that are in shared memory at once.
    int pitch;        // Bytes between rows of weights in shared memory.
    int stages;       // gemm_small: chunks of weights that a warp has in shared memory.
    int warp_bits;    // gemm_small: 2^warp_bits warps share one tile.
    int splits;       // sum_splits: blocks that shared one row's columns.
};

// y = activation(x) . weights^T, for a matrix of `rows` by `cols`.
struct Matmul {
    const int* size;
    Routes routes;  // With jobs, `weights` is an offset into each job's expert, and y has a row for each pair.
    i64 weights;    // Without them, it is the matrix's address.
    const u8* codebooks;
    View x, y;
    View mix;      // If it is set, this is a hyper-connection's last matmul, and y is the HyperMix of its results.
    void* packed;  // x after the activation, as it was packed.
    float* input_scales;  // For gemm_fp16: the power of two by which each row of `packed` was divided.
    float* partial;       // For gemm_small: [token, split, row], if several blocks share a row's columns.
    int* arrivals;        // Counts those blocks as they end, and returns to 0.
    int rows, cols;
    int pairs_per_row;  // Pairs that share one row of x: top_k if x has a row per token, and otherwise 1.
    int swiglu;         // A row of x is [gate | up], and the activation is silu(gate) * up.
    float silu_gain;    // Unless it is 0, the activation is silu(x * silu_gain).
    GemvShape gemv;
    GemmShape gemm;
    int weights_ready;  // The weights may be fetched before the previous kernel has ended.
    int inputs_ready;   // So may x.
    FN bool routed() const { return routes.jobs; }
    FN bool has_input_per_pair() const { return routed() && pairs_per_row == 1; }
    FN bool activates() const { return swiglu || silu_gain; }
};

// ---- Experts

// Two frames in RAM that trade their experts. Both addresses are the host's.
struct Exchange {
    u8 *pinned, *unpinned;
    i64 bytes;
};

constexpr int MAX_EXCHANGES = 2;  // In one request.

// The GPU asks, and the CPU's pool answers, by writing a ticket. It lies in RAM that the GPU can reach.
struct Mailbox {
    u32 request;
    int program, rows;
    int exchange_count;
    Exchange exchanges[2];  // The pool does them after its reply, and before this GPU's next program.
    // The host's fields begin a cache line of their own.
    int abandoned;      // The host has given up waiting for an answer.
    u32 read;           // The last request whose experts have come from the disk.
    u32 reply;          // The last request that is done.
    float nanoseconds;  // The time that it took.
    int backlog;        // The exchanges that the pool then had yet to do.
};
static_assert(sizeof(Mailbox::exchanges) == MAX_EXCHANGES * sizeof(Exchange));

constexpr int LANES_TIMED_OUT = 1;  // The CPU did not answer in time.
constexpr int LANES_LACK_ROOM = 2;  // RAM had no room for an expert.

// Running totals, in which an expert counts once per layer and step, and the state of the layer in progress.
struct Lanes {
    i64 hits, pulls, misses, hit_bytes, pull_bytes, miss_bytes, disk_bytes;
    i64 transfer_ns, cpu_ns;  // Time spent waiting for experts to arrive, and for the CPU lane.
    u64 started, arrived;     // When this layer was dispatched, and when its experts were last waited for.
    u64 gpu_done;             // When the GPU's experts were done, if the host has waited since. Otherwise it is 0.
    u32 ticket;               // The number of the latest request.
    int posted;               // This layer has sent a request.
    int reading;              // This layer's experts that come from the disk.
    float pulled;             // Those that come over PCIe, less what a prediction has brought already.
    int moved;                // Those of the pulled that `move` copies before the matmuls start.
    int failed;               // LANES_TIMED_OUT or LANES_LACK_ROOM. The rest of the step then has no experts.
    float cpu_work;           // This layer's work for the CPU, in experts of one row.
    float credit;             // The fraction of a pull that a fixed pull_share has left over.
    int backlog;              // The mailbox's, as of the latest reply.
};

struct Cost {         // Running averages for one layer, in steps of about one size.
    float pull, cpu;  // Nanoseconds per expert.
    float precision;  // The share of the predicted misses that the router went on to choose.
};

struct Route {
    const int* size;
    View logits;
    int* ids;        // [row, top_k]
    float* weights;  // [row, top_k]
    // Without it, the weights are a softmax of the chosen logits. With it, experts are chosen by sigmoid(logit) + bias,
    // and weighted by their sigmoids alone.
    const float* bias;
    int experts, top_k;
    float total;  // What a row's weights add up to.
};

struct ScoreExperts {  // See expert_scores.h.
    const int* size;
    View logits;
    const int* listed;  // [row, top_k]: the experts that each token's id gives it.
    const float* bias;  // Without those, the experts are chosen by score + bias.
    int experts, top_k;
};

struct CacheState {    // The experts' cache in VRAM, during one step.
    int frames;        // The arena's frames in service, over all layers. The rest are lent.
    int extra_frames;  // Each layer has so many more, in unused KV pages and state buffers. They are its first.
    int frozen_first;  // No expert may change its place in the layers from this one up to `frozen_end`.
    int frozen_end;
};

struct Read {
    u8* target;
    int expert;
};

// How far pull_ahead has come. The dispatch that follows it sets all to zero again.
struct Ahead {
    int listed;  // Experts that it would pull.
    int claimed_pieces;
    int begun;  // Experts that it had begun when it was stopped.
    u32 stopped;
    FN int arrived() const { return begun < listed ? begun : listed; }
};

// Where one layer's experts are.
struct Tiers {
    u8 *frames, *stage;      // In VRAM: the cache, and room for a long step's misses.
    u8** extra;              // The addresses of the extra frames. See CacheState.
    u8 *ram, *transit;       // In RAM: the cache, and room for experts that only pass through from the disk.
    u8* pinned;              // Where the GPU reaches the first `pinned_frames` of `ram`. Transit has one address.
    int *frame_of, *ram_of;  // Per expert: its frame in each cache, or -1.
    float* heat;             // Per expert: a count of its uses that decays.
    const i64* prefetched;   // Per expert, in a window: its address in VRAM, minus its address in RAM, or 0.
    Ahead* ahead;
    int* listed_ahead;  // The experts in the first frames of the stage.
    i64 bytes, frame_stride;
    int stage_frames, ram_frames, pinned_frames, transit_frames;
    int layer, layers;
    int cached;  // This layer has frames in VRAM.

    // The arena's frames in service are dealt to the layers in turn.
    FN int dealt_frames(int frames) const { return (frames + layers - 1 - layer) / layers; }
    FN int live_frames(CacheState cache) const { return cached ? cache.extra_frames + dealt_frames(cache.frames) : 0; }
};

// The pinned frame of an expert that VRAM lacks, or -1. It is a valid frame even while a dispatch changes the tables.
FN int frame_to_pull(const Tiers& tiers, int expert, int live_frames) {
    int frame = tiers.frame_of[expert];
    int ram_frame = *(volatile int*)(tiers.ram_of + expert);
    bool in_vram = 0 <= frame && frame < live_frames;
    return tiers.cached && !in_vram && ram_frame < tiers.pinned_frames ? ram_frame : -1;
}

struct PullAhead {
    Tiers tiers;
    const CacheState* cache_state;
    int experts;
};

constexpr int MAX_PREDICTED = 8;        // The misses of one layer that pull_predicted may bring.
constexpr int PREDICTION_PULLERS = 32;  // Its blocks.

// How far pull_predicted has come for one layer. A step starts by setting all to zero.
struct Prediction {
    int experts[8];    // They follow each other in the stage.
    u32 count;         // It is set after those.
    u32 progress[32];  // Per block: it has copied all its pieces that lie below this byte of the stage.
    u32 stopped;
};
static_assert(sizeof(Prediction::experts) == MAX_PREDICTED * sizeof(int));
static_assert(sizeof(Prediction::progress) == PREDICTION_PULLERS * sizeof(u32));

struct ClearPredictions {
    Prediction* predictions;
    int count;
};

struct Predicted {  // Where a layer's prediction and its experts go. Both are null if the layer is not predicted.
    Prediction* prediction;
    u8* stage;
};

struct Predict {  // See cuda/predict.h.
    const int* size;
    View x, scores;
    const u8* router;
    const float *logit_bias, *sigmoid_bias, *softplus_bias;  // Each is optional. See Route and ScoreExperts.
    const int* listed;                                       // If it is set, nothing needs to be scored.
    Tiers tiers;
    const CacheState* cache_state;
    const Cost* cost;
    Predicted out;
    int stage_bytes;
    int cols, experts, top_k;
};

FN bool prefetched_to_vram(i64 entry) { return entry > 0; }
FN u8* prefetched_ram_address(i64 entry) { return (u8*)-entry; }

struct Dispatch {
    Route route;  // In a long step, `route` has run already.
    Tiers tiers;
    Predicted predicted;
    Routes local, cpu;  // The work of the device that dispatches, and of the CPU lane.
    View x, cpu_x;
    int* cpu_ids;  // If it is set, the CPU lane gets a copy of route.ids.
    const CacheState* cache_state;
    Cost* cost;
    Lanes* lanes;
    Mailbox* mailbox;     // It is null if the CPU runs the whole model.
    Copy *pulls, *keeps;  // From RAM to the stage before the matmuls, and from the stage to frames after them.
    int* moves;           // The lengths of those two lists.
    Read* reads;
    int* read_count;
    int first_expert, end_expert;  // It sees only the pairs of these. Other dispatches of the layer take the rest.
    int short_step;
    int job_tokens;      // The most tokens in one local job.
    int hit_job_tokens;  // The most tokens in one job of an expert that is in VRAM already.
    int cols;
    int program;       // What the CPU lane runs for this layer.
    float pull_share;  // The share of the misses to pull. If it is negative, the lanes' costs decide.
    FN bool takes(int expert) const { return first_expert <= expert && expert < end_expert; }
    FN bool has_cpu_lane() const { return mailbox; }
    FN bool has_fixed_share() const { return pull_share >= 0; }
};

struct AwaitExperts {
    Lanes* lanes;
    Mailbox* mailbox;
    i64 timeout_ns;
};

struct Move {
    const int* size;
    const Copy* copies;
};

// out = the weighted sum of a token's pairs in y + the CPU lane's sum + shared * sigmoid(shared_gate, if set)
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
    u64 key;  // It seeds the noise.
    float temperature, top_p, min_p;
    int top_k;
    int adjusted;  // The number of this row's adjustments.
    int masked;    // This row has a mask.
};

struct Adjustment {
    int token;
    float bias, repeat, penalty;
};

struct Sample {
    const int* size;
    const Sampler* samplers;
    const Adjustment* adjustments;  // [row, vocabulary]
    const u32* masks;               // [row, token / 32]: a bit for each token that is allowed.
    View logits;
    View scratch;    // [row, 3 * vocabulary and the words of a mask]
    int* tokens;     // A token is -1 where the best logit is not a finite number.
    float* chances;  // If it is set, it receives each token's probability.
    int vocabulary;
};

// ---- Reading the model's files, on the CPU only

constexpr int ROW_CACHE_WAYS = 16;  // A row of a table may be cached in any entry of one set, which has this many.

struct CachedRow {  // Zeroes make an empty entry.
    i64 row;
    i64 used;  // It rises with each use of the set. The entry with the lowest is replaced.
    int state;
};

struct ReadRows {
    const i64* index;
    const int* count;
    u8* out;
    i64 offset;  // The table's place in the file.
    int* failed;
    CachedRow* entries;  // [set, way], or null if the table has no cache.
    u8* cached;          // [set, way, byte]
    u64* started;        // It holds the queue that start_rows has left under way, or 0. It may be null.
    int sets;
    int file;
    int direct;  // A descriptor of the same file that bypasses the page cache. A table with a cache must have one.
    int bytes;   // The size of a row of the table.
};

struct Source {  // One of the tensors that a layer's experts are made of.
    i64 offset;  // The first expert's place in the file.
    i64 bytes;   // The size of each expert's part.
    i64 at;      // That part's place in an expert in memory.
    int file;
    int direct;  // A descriptor of the same file that bypasses the page cache, or -1.
};

struct ReadExperts {
    const Source* sources;
    const Read* reads;
    const int* size;
    int* failed;
    int parts;  // The number of sources.
    int ahead;  // These experts are not needed yet, so other reads go first.
    int keep;   // The reads go through the page cache.
};
