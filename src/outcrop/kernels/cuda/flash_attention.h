// Flash attention: dense causal attention on tensor cores, for an fp16 or int8 cache.
//
// A block takes the queries of consecutive tokens of one sequence that share a KV head, and one split of their keys. It
// stages those keys and their values in shared memory, a tile at a time, where all its warps use them. So the cache is
// read once for up to 128 queries. A query's result does not depend on which others share its block.
#pragma once

constexpr float LOG2_E = 1.44269504f;

// The queries of one block. Query i is head i % group of the sequence's token i / group in this step.
struct QueryTile {
    Row sequence;  // the first row of the sequence; its count is 0 if the block has no work
    int first;     // the tile's first query

    // Each sequence starts a new tile. Its later tiles see more keys, so they go to the blocks that start first.
    static FN QueryTile of_block(const Batch& batch, int block, int group, int size) {
        for (int row = 0; row < *batch.size;) {
            Row sequence = batch.rows[row];
            int tiles = ceil_div(sequence.count * group, size);
            if (block < tiles) return {sequence, (tiles - 1 - block) * size};
            block -= tiles;
            row += sequence.count;
        }
        return {};
    }
};

// KEYS tokens of one KV head in shared memory, as halves. A row is a key and then its values. Its padding puts the
// rows that ldmatrix() reads together into different banks.
template <int DIM, int KEYS>
struct KeyTile {
    static constexpr int CHUNKS = 2 * DIM / 8;  // of eight halves, in a row
    uint4 rows[KEYS][CHUNKS + 1];

    // Starts to copy `count` tokens from `cell` on, which lie in one page. The other rows repeat the last token, since
    // the rest of a page may hold NaNs, and a weight of zero would not hide those.
    template <class KV, int THREADS>
    FN void fill(const Attend& a, int cell, int kv_head, int count) {
        KvEntry<KV> first(a.cache, cell, kv_head, a.kv_heads, DIM);
        auto copy = [&](int key, int chunk, int source) {
            int offset = source * KvEntry<KV>::bytes(DIM);
            KvEntry<KV> token;
            token.at = first.at + offset;
            token.scales = first.scales + offset / 2;
            if constexpr (KvEntry<KV>::BYTES)
                rows[key][chunk] = eight_halves(token, 8 * chunk);
            else
                copy_async(&rows[key][chunk], token.at + 16 * chunk);
        };
        if (count >= KEYS) {
            constexpr int ACROSS = 16;  // threads that share a row
            u32 thread = team_rank() % THREADS;
            UNROLL for (int key = 0; key < KEYS; key += THREADS / ACROSS) {
                UNROLL for (int chunk = 0; chunk < CHUNKS; chunk += ACROSS) {
                    copy(key + thread / ACROSS, chunk + thread % ACROSS, key + thread / ACROSS);
                }
            }
        } else {
            FEW(i, KEYS * CHUNKS) copy(i / CHUNKS, i % CHUNKS, min(i / CHUNKS, count - 1));
        }
    }
};

// A warp's 16 * TILES queries, with their softmax and their outputs so far. [i][half] is query 16 i + 8 half + g.
template <int DIM, int KEYS, int TILES>
struct RunningAttention {
    // A weight may reach 2 to this power before the sums are rescaled, which fp16 holds with ease. Rescaling is then
    // rare, and most tiles of keys need no exchange between lanes.
    static constexpr float HEADROOM = 8;

    u32 query[TILES][DIM / 16][4];
    float gain[TILES][2];   // turns a product of the stored query and a key into a score in base 2
    float shift[TILES][2];  // a key's weight is 2 ^ (score - shift)
    float total[TILES][2];  // of this lane's weights
    float out[TILES][DIM / 8][4];

    // `values` is null for a query that only pads the tile.
    FN void begin(int i, int half, const float* values) {
        float2 pairs[DIM / 8];
        float largest = 0;
        UNROLL for (int n = 0; n < DIM / 8; n++) {
            pairs[n] = values ? ((const float2*)values)[4 * n + lane() % 4] : float2{0, 0};
            largest = fmaxf(largest, fmaxf(fabsf(pairs[n].x), fabsf(pairs[n].y)));
        }
        float scale = row_scale(warp_reduce<4>(largest, Max{}));
        float inverse = __fdividef(1, scale);
        UNROLL for (int n = 0; n < DIM / 8; n++) {
            query[i][n / 2][n % 2 * 2 + half] = pack_half2(pairs[n].x * inverse, pairs[n].y * inverse);
            out[i][n][2 * half] = 0;
            out[i][n][2 * half + 1] = 0;
        }
        gain[i][half] = scale * LOG2_E;
        shift[i][half] = -HUGE_FLOAT;
        total[i][half] = 0;
    }

    using Products = float[TILES][KEYS / 8][4];

    FN void multiply_keys(Products& products, const KeyTile<DIM, KEYS>& tile) const {
        UNROLL for (int c = 0; c < DIM / 32; c++) {
            UNROLL for (int n = 0; n < KEYS / 8; n++) {
                uint4 keys = ldmatrix(&tile.rows[8 * n + lane() % 8][4 * c + lane() / 8]);
                UNROLL for (int i = 0; i < TILES; i++) {
                    const u32* low = query[i][2 * c];
                    const u32* high = query[i][2 * c + 1];
                    mma(products[i][n], low[0], low[1], low[2], low[3], keys.x, keys.y);
                    mma(products[i][n], high[0], high[1], high[2], high[3], keys.z, keys.w);
                }
            }
        }
    }

    // Leaves one query only the tile's first `visible` keys.
    static FN void mask(Products& products, int i, int half, int visible) {
        const float MASKED = bits_to_float(0xff800000u);  // minus infinity
        UNROLL for (int n = 0; n < KEYS / 8; n++) {
            UNROLL for (int j = 0; j < 2; j++) {
                if (8 * n + 2 * (lane() % 4) + j >= visible) products[i][n][2 * half + j] = MASKED;
            }
        }
    }

    // Raises the shifts if a new score would get too large a weight, and fades what was summed under the old ones.
    FN void make_room(const Products& products) {
        float best[TILES][2];
        bool too_large = false;
        UNROLL for (int i = 0; i < TILES; i++) {
            UNROLL for (int half = 0; half < 2; half++) {
                float product = fmaxf(products[i][0][2 * half], products[i][0][2 * half + 1]);
                UNROLL for (int n = 1; n < KEYS / 8; n++) {
                    product = fmaxf(product, fmaxf(products[i][n][2 * half], products[i][n][2 * half + 1]));
                }
                best[i][half] = product * gain[i][half];
                too_large |= best[i][half] - shift[i][half] > HEADROOM;
            }
        }
        if (!warp_any(too_large)) return;
        UNROLL for (int i = 0; i < TILES; i++) {
            UNROLL for (int half = 0; half < 2; half++) {
                float highest = warp_reduce<4>(best[i][half], Max{});
                float raised = highest - shift[i][half] > HEADROOM ? highest : shift[i][half];
                float fade = exp2f(shift[i][half] - raised);
                shift[i][half] = raised;
                total[i][half] *= fade;
                UNROLL for (int n = 0; n < DIM / 8; n++) {
                    out[i][n][2 * half] *= fade;
                    out[i][n][2 * half + 1] *= fade;
                }
            }
        }
    }

    FN void add_values(const Products& products, const KeyTile<DIM, KEYS>& tile) {
        UNROLL for (int m = 0; m < KEYS / 16; m++) {
            u32 weights[TILES][4];
            UNROLL for (int i = 0; i < TILES; i++) {
                UNROLL for (int part = 0; part < 4; part++) {
                    int half = part % 2;
                    const float* pair = &products[i][2 * m + part / 2][2 * half];
                    float low = exp2f(pair[0] * gain[i][half] - shift[i][half]);
                    float high = exp2f(pair[1] * gain[i][half] - shift[i][half]);
                    total[i][half] += low + high;
                    weights[i][part] = pack_half2(low, high);
                }
            }
            UNROLL for (int n = 0; n < DIM / 8; n += 2) {
                uint4 values = ldmatrix<true>(&tile.rows[16 * m + lane() % 16][DIM / 8 + n + lane() / 16]);
                UNROLL for (int i = 0; i < TILES; i++) {
                    const u32* w = weights[i];
                    mma(out[i][n], w[0], w[1], w[2], w[3], values.x, values.y);
                    mma(out[i][n + 1], w[0], w[1], w[2], w[3], values.z, values.w);
                }
            }
        }
    }

    // Writes a query's gated output, or else its part for the join. `sum` is the total of all its four lanes.
    FN void store(int i, int half, const Attend& a, int row, int head, int split, float sum) const {
        int t = lane() % 4;
        if (a.joined) {
            float2* target = (float2*)(a.out[row] + head * DIM) + t;
            UNROLL for (int n = 0; n < DIM / 8; n++) {
                float values[2];
                UNROLL for (int j = 0; j < 2; j++) {
                    const float* gate = a.gate.data ? a.gate[row] + head * a.gate_step + 8 * n + 2 * t + j : nullptr;
                    values[j] = __fdividef(out[i][n][2 * half + j], output_divisor(sum, gate));
                }
                target[4 * n] = {values[0], values[1]};
            }
            return;
        }
        i64 part = ((i64)row * a.heads + head) * a.splits + split;
        if (t == 0) ((float2*)a.stats)[part] = {shift[i][half] / LOG2_E, sum};
        if (sum == 0) return;  // The join stops before the splits that had no keys.
        float2* target = (float2*)(a.partial + part * DIM) + t;
        UNROLL for (int n = 0; n < DIM / 8; n++) { target[4 * n] = {out[i][n][2 * half], out[i][n][2 * half + 1]}; }
    }
};

// The grid is (tiles of queries, KV heads * splits). Shared memory holds two tiles of keys: while the warps use one,
// the other is on its way.
template <class KV, int DIM, int BLOCK_WARPS, int TILES, int KEYS>
FN void flash_attention(const Attend& a, Team team) {
    static_assert(PAGE % KEYS == 0, "a tile of keys must lie in one page");
    constexpr int QUERIES = 16 * TILES * BLOCK_WARPS;
    constexpr int MIN_SPLIT_KEYS = BLOCK_WARPS == 1 ? KEYS : 256;  // Fewer would not pay for their part of the join.
    int group = a.heads / a.kv_heads;
    int kv_head = team.y / a.splits;
    int split = team.y % a.splits;
    QueryTile tile = QueryTile::of_block(a.batch, team.x, group, QUERIES);
    Row sequence = tile.sequence;
    if (!sequence.count) return;

    // The block's first token sees the keys before `shared_end`, and its last token those before `all_end`.
    int shared_end = sequence.position + tile.first / group + 1;
    int all_end = sequence.position + min((tile.first + QUERIES - 1) / group + 1, sequence.count);
    int share = max(ceil_div(all_end, KEYS * a.splits) * KEYS, MIN_SPLIT_KEYS);
    int first = split * share;
    int end = min(first + share, all_end);

    // The page table is read one tile ahead, so that a copy never waits for it.
    auto* stages = (KeyTile<DIM, KEYS>*)team.shared;
    auto page_of = [&](int key) {
        return a.batch.pages[sequence.sequence * a.batch.page_stride + min(key, all_end - 1) / PAGE];
    };
    int next_page = page_of(first);
    auto fetch_tile = [&](int key, int stage) {
        int cell = next_page * PAGE + (u32)key % PAGE;
        if (key < end) stages[stage].template fill<KV, 32 * BLOCK_WARPS>(a, cell, kv_head, end - key);
        next_page = page_of(key + KEYS);
    };
    fetch_tile(first, 0);

    auto query_of = [&](int i, int half) { return tile.first + 16 * (TILES * warp() + i) + 8 * half + lane() / 4; };
    RunningAttention<DIM, KEYS, TILES> running;
    UNROLL for (int i = 0; i < TILES; i++) {
        UNROLL for (int half = 0; half < 2; half++) {
            int token = query_of(i, half) / group;
            int head = kv_head * group + query_of(i, half) % group;
            bool needed = token < sequence.count && first < end;
            running.begin(i, half, needed ? a.q[sequence.first + token] + head * DIM : nullptr);
        }
    }

    for (int key = first, stage = 0; key < end; key += KEYS) {
        wait_copies();
        sync_team();  // This tile has arrived, and every warp has left the stage that is filled next.
        fetch_tile(key + KEYS, 1 - stage);
        float products[TILES][KEYS / 8][4] = {};
        running.multiply_keys(products, stages[stage]);
        if (key + KEYS > shared_end) {
            UNROLL for (int i = 0; i < TILES; i++) {
                UNROLL for (int half = 0; half < 2; half++) {
                    running.mask(products, i, half, sequence.position + query_of(i, half) / group + 1 - key);
                }
            }
        }
        running.make_room(products);
        running.add_values(products, stages[stage]);
        stage = 1 - stage;
    }

    UNROLL for (int i = 0; i < TILES; i++) {
        UNROLL for (int half = 0; half < 2; half++) {
            float sum = warp_reduce<4>(running.total[i][half], Add{});
            int token = query_of(i, half) / group;
            int head = kv_head * group + query_of(i, half) % group;
            if (token < sequence.count) running.store(i, half, a, sequence.first + token, head, split, sum);
        }
    }
}
