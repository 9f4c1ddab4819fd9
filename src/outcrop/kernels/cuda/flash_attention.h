// Flash attention: dense attention on tensor cores, for an fp16 or int8 cache.
//
// A block takes the queries of consecutive tokens of one sequence that share a KV head, and one split of their keys. It
// stages those keys and their values in shared memory, a tile at a time, where all its warps use them. So the cache is
// read once for up to 128 queries. A query's result does not depend on which others share its block.
//
// A warp's registers hold heads of up to 256. Two neighbouring warps share wider ones: each takes half of the key's
// columns and half of the values, and they add up their products in shared memory.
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

// The sizes that follow from those of a head's key and values. See Attend in args.h.
template <int KEY_DIM_, int VALUE_DIM_>
struct HeadShape {
    static constexpr int KEY_DIM = KEY_DIM_, VALUE_DIM = VALUE_DIM_;
    static constexpr int FIRST_VALUE = VALUE_DIM < KEY_DIM ? 0 : KEY_DIM;
    static constexpr int ENTRY_COLS = VALUE_DIM < KEY_DIM ? KEY_DIM : 2 * KEY_DIM;
    static constexpr int PARTS = KEY_DIM > 256 ? 2 : 1;  // Warps that share a query.
    static constexpr int OWN_KEYS = KEY_DIM / PARTS, OWN_VALUES = VALUE_DIM / PARTS;

    static FN int part() { return PARTS == 1 ? 0 : warp() % PARTS; }
};

// KEYS tokens of one KV head in shared memory, as halves. A row is a key and then its values. Its padding puts the
// rows that ldmatrix() reads together into different banks.
template <int COLS, int KEYS>
struct KeyTile {
    static constexpr int CHUNKS = COLS / 8;  // of eight halves, in a row
    uint4 rows[KEYS][CHUNKS + 1];

    // Starts to copy `count` tokens from `first` on, which lie in one page. The other rows repeat the last token, since
    // the rest of a page may hold NaNs, and a weight of zero would not hide those.
    template <class KV, int THREADS>
    FN void fill(KvEntry<KV> first, int count) {
        auto copy = [&](int key, int chunk, int source) {
            int offset = source * KvEntry<KV>::bytes(COLS);
            KvEntry<KV> token;
            token.at = first.at + offset;
            token.scales = first.scales + offset / 2;
            if constexpr (KvEntry<KV>::BYTES)
                rows[key][chunk] = eight_halves(token, 8 * chunk);
            else
                copy_async(&rows[key][chunk], token.at + 16 * chunk);
        };
        if (count >= KEYS) {
            constexpr int ACROSS = CHUNKS % 16 ? 8 : 16;  // threads that share a row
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
template <class Head, int KEYS, int TILES>
struct RunningAttention {
    using Keys = KeyTile<Head::ENTRY_COLS, KEYS>;
    static constexpr int DIM = Head::OWN_KEYS, VALUES = Head::OWN_VALUES;

    // A weight may reach 2 to this power before the sums are rescaled, which fp16 holds with ease. Rescaling is then
    // rare, and most tiles of keys need no exchange between lanes.
    static constexpr float HEADROOM = 8;

    u32 query[TILES][DIM / 16][4];
    float gain[TILES][2];   // turns a product of the stored query and a key into a score in base 2
    float shift[TILES][2];  // a key's weight is 2 ^ (score - shift)
    float total[TILES][2];  // of this lane's weights
    float out[TILES][VALUES / 8][4];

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
        }
        UNROLL for (int n = 0; n < VALUES / 8; n++) {
            out[i][n][2 * half] = 0;
            out[i][n][2 * half + 1] = 0;
        }
        gain[i][half] = scale * LOG2_E;
        shift[i][half] = -HUGE_FLOAT;
        total[i][half] = 0;
    }

    using Products = float[TILES][KEYS / 8][4];

    FN void multiply_keys(Products& products, const Keys& tile) const {
        int first_chunk = Head::part() * DIM / 8;
        UNROLL for (int c = 0; c < DIM / 32; c++) {
            UNROLL for (int n = 0; n < KEYS / 8; n++) {
                uint4 keys = ldmatrix(&tile.rows[8 * n + lane() % 8][first_chunk + 4 * c + lane() / 8]);
                UNROLL for (int i = 0; i < TILES; i++) {
                    const u32* low = query[i][2 * c];
                    const u32* high = query[i][2 * c + 1];
                    mma(products[i][n], low[0], low[1], low[2], low[3], keys.x, keys.y);
                    mma(products[i][n], high[0], high[1], high[2], high[3], keys.z, keys.w);
                }
            }
        }
    }

    // Turns the products of two warps that share their queries into whole scores. The whole block must call this, and
    // must pass a barrier before it does so again. `exchange` has room for every thread's products.
    FN void add_other_half(Products& products, float* exchange) const {
        constexpr int COUNT = TILES * KEYS / 2;
        float* own = &products[0][0][0];
        UNROLL for (int k = 0; k < COUNT; k++) {
            own[k] *= gain[k / (KEYS / 2)][k % 4 / 2];
            exchange[k * team_size() + team_rank()] = own[k];
        }
        sync_team();
        UNROLL for (int k = 0; k < COUNT; k++)
            own[k] += exchange[k * team_size() + (team_rank() ^ 32)];
    }

    FN float score(float product, int i, int half) const {
        return Head::PARTS == 1 ? product * gain[i][half] : product;
    }

    // Leaves one query only the tile's keys from `first` up to `end`.
    template <bool SLIDING>
    static FN void mask(Products& products, int i, int half, int first, int end) {
        const float MASKED = bits_to_float(0xff800000u);  // minus infinity
        UNROLL for (int n = 0; n < KEYS / 8; n++) {
            UNROLL for (int j = 0; j < 2; j++) {
                int key = 8 * n + 2 * (lane() % 4) + j;
                if (key >= end || (SLIDING && key < first)) products[i][n][2 * half + j] = MASKED;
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
                best[i][half] = score(product, i, half);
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
                UNROLL for (int n = 0; n < VALUES / 8; n++) {
                    out[i][n][2 * half] *= fade;
                    out[i][n][2 * half + 1] *= fade;
                }
            }
        }
    }

    FN void add_values(const Products& products, const Keys& tile) {
        int first_chunk = (Head::FIRST_VALUE + Head::part() * VALUES) / 8;
        UNROLL for (int m = 0; m < KEYS / 16; m++) {
            u32 weights[TILES][4];
            UNROLL for (int i = 0; i < TILES; i++) {
                UNROLL for (int part = 0; part < 4; part++) {
                    int half = part % 2;
                    const float* pair = &products[i][2 * m + part / 2][2 * half];
                    float low = exp2f(score(pair[0], i, half) - shift[i][half]);
                    float high = exp2f(score(pair[1], i, half) - shift[i][half]);
                    total[i][half] += low + high;
                    weights[i][part] = pack_half2(low, high);
                }
            }
            UNROLL for (int n = 0; n < VALUES / 8; n += 2) {
                uint4 values = ldmatrix<true>(&tile.rows[16 * m + lane() % 16][first_chunk + n + lane() / 16]);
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
        int first_col = Head::part() * VALUES + 2 * (lane() % 4);
        float top = shift[i][half] / LOG2_E;
        if (a.joined) {
            sum += sink_weight(a, head, top);
            float2* target = (float2*)(a.out[row] + head * Head::VALUE_DIM + first_col);
            UNROLL for (int n = 0; n < VALUES / 8; n++) {
                float values[2];
                UNROLL for (int j = 0; j < 2; j++) {
                    const float* gate =
                        a.gate.data ? a.gate[row] + head * a.gate_step + first_col + 8 * n + j : nullptr;
                    values[j] = __fdividef(out[i][n][2 * half + j], output_divisor(sum, gate));
                }
                target[4 * n] = {values[0], values[1]};
            }
            return;
        }
        i64 part = ((i64)row * a.heads + head) * a.splits + split;
        if (first_col == 0) ((float2*)a.stats)[part] = {top, sum};
        // The join stops before the last splits that had no keys. Under a sliding window the first may have none too.
        if (sum == 0 && !a.window.tokens) return;
        float2* target = (float2*)(a.partial + part * Head::VALUE_DIM + first_col);
        UNROLL for (int n = 0; n < VALUES / 8; n++) {
            target[4 * n] = {out[i][n][2 * half], out[i][n][2 * half + 1]};
        }
    }
};

// The grid is (tiles of queries, KV heads * splits). Shared memory holds STAGES tiles of keys. With two, one is on its
// way while the warps use the other. After them comes the room in which warps exchange their products.
template <class KV, int KEY_DIM, int VALUE_DIM, int BLOCK_WARPS, int TILES, int KEYS, bool SLIDING, bool TWO_WAY,
          int STAGES>
FN void flash_attention(const Attend& a, Team team) {
    static_assert(PAGE % KEYS == 0, "a tile of keys must lie in one page");
    using Head = HeadShape<KEY_DIM, VALUE_DIM>;
    constexpr int QUERIES = 16 * TILES * BLOCK_WARPS / Head::PARTS;
    constexpr int MIN_SPLIT_KEYS = QUERIES == 16 ? KEYS : 256;  // Fewer would not pay for their part of the join.
    int group = a.heads / a.kv_heads;
    int kv_head = team.y / a.splits;
    int split = team.y % a.splits;
    QueryTile tile = QueryTile::of_block(a.batch, team.x, group, QUERIES);
    Row sequence = tile.sequence;
    if (!sequence.count) return;

    auto visible_end = [&](int token) {
        if constexpr (TWO_WAY) return a.visible_end(a.batch.rows[sequence.first + min(token, sequence.count - 1)]);
        return sequence.position + token + 1;
    };

    // The block's first token sees the keys before `shared_end`, and its last token those before `all_end`.
    int first_token = tile.first / group;
    int last_token = min((tile.first + QUERIES - 1) / group, sequence.count - 1);
    int shared_end = visible_end(first_token);
    int all_end = visible_end(last_token);
    int all_first = SLIDING ? a.window.first_visible(sequence.position + first_token) / KEYS * KEYS : 0;
    int shared_first = SLIDING ? a.window.first_visible(sequence.position + last_token) : 0;
    int share = max(ceil_div(all_end - all_first, KEYS * a.splits) * KEYS, MIN_SPLIT_KEYS);
    int first = all_first + split * share;
    int end = min(first + share, all_end);

    // The page table is read one tile ahead, so that a copy never waits for it.
    auto* stages = (KeyTile<Head::ENTRY_COLS, KEYS>*)team.shared;
    auto page_of = [&](int key) {
        return SLIDING ? 0 : a.batch.pages[sequence.sequence * a.batch.page_stride + min(key, all_end - 1) / PAGE];
    };
    int next_page = page_of(first);
    auto fetch_tile = [&](int key, int stage) {
        if (key < end) {
            const void* pages = SLIDING ? window_page(a.window, sequence, key / PAGE) : a.cache;
            KvEntry<KV> entry(pages, next_page * PAGE + (u32)key % PAGE, kv_head, a.kv_heads, Head::ENTRY_COLS);
            stages[stage].template fill<KV, 32 * BLOCK_WARPS>(entry, end - key);
        }
        next_page = page_of(key + KEYS);
    };
    fetch_tile(first, 0);

    auto query_of = [&](int i, int half) {
        return tile.first + 16 * (TILES * (warp() / Head::PARTS) + i) + 8 * half + lane() / 4;
    };
    RunningAttention<Head, KEYS, TILES> running;
    UNROLL for (int i = 0; i < TILES; i++) {
        UNROLL for (int half = 0; half < 2; half++) {
            int token = query_of(i, half) / group;
            int head = kv_head * group + query_of(i, half) % group;
            bool needed = token < sequence.count && first < end;
            const float* query = a.q[sequence.first + token] + head * KEY_DIM + Head::part() * Head::OWN_KEYS;
            running.begin(i, half, needed ? query : nullptr);
        }
    }

    for (int key = first, stage = 0; key < end; key += KEYS) {
        wait_copies();
        sync_team();  // This tile has arrived, and every warp has left the stage that is filled next.
        if constexpr (STAGES == 2) fetch_tile(key + KEYS, 1 - stage);
        float products[TILES][KEYS / 8][4] = {};
        running.multiply_keys(products, stages[stage]);
        if constexpr (Head::PARTS > 1) running.add_other_half(products, (float*)(stages + STAGES));
        if (key + KEYS > shared_end || (SLIDING && key < shared_first)) {
            UNROLL for (int i = 0; i < TILES; i++) {
                UNROLL for (int half = 0; half < 2; half++) {
                    int token = query_of(i, half) / group;
                    int oldest = a.window.first_visible(sequence.position + token);
                    running.template mask<SLIDING>(products, i, half, oldest - key, visible_end(token) - key);
                }
            }
        }
        running.make_room(products);
        running.add_values(products, stages[stage]);
        if constexpr (STAGES == 2) {
            stage = 1 - stage;
        } else {
            sync_team();  // Every warp has left the only stage.
            fetch_tile(key + KEYS, 0);
        }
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
