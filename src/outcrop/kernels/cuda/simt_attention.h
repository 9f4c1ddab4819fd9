// Attention without tensor cores, in fp32, for every kind of layer and cache.
//
// A block takes some queries that share a KV head, and one split of their keys. It converts a tile of those keys and
// their values to floats in shared memory, where all its warps use them. WIDTH neighbouring lanes, a *band*, share up
// to four queries, and each of those lanes holds every WIDTH-th four of their columns in registers. So each number that
// is read from shared memory serves several queries. A query's result does not depend on which others share its block.
#pragma once

// Values i to i + 3 of a cached token, where i is a multiple of 4.
template <class KV>
FN Vec4 four_values(const KvEntry<KV>& cached, int i) {
    Vec4 four;
    if constexpr (KvEntry<KV>::BYTES) {
        u32 codes = *(const u32*)(cached.at + i);
        float scale = cached.scales[i / GROUP].get();
        FOR4(j) four.v[j] = (signed char)(codes >> 8 * j) * scale;
    } else if constexpr (same<KV, F16>) {
        u64 halves = *(const u64*)(cached.at + 2 * i);
        FOR4(j) four.v[j] = half_to_float(halves >> 16 * j);
    } else {
        four = Vec4::at((const float*)cached.at + i);
    }
    return four;
}

FN float add_dot(Vec4 x, Vec4 y, float sum) {
    FOR4(i) sum = fmaf(x.v[i], y.v[i], sum);
    return sum;
}

// ---- What a block attends to
//
// These two have the same members. Query i is head i % group of row `first_row + i / group`. The block's queries start
// at `first_query`, and those from `end_query` on only pad it. Its split has the keys from `first` up to `end`.

struct KeyRange {
    int first, end;
    FN bool has(int key) const { return first <= key && key < end; }
};

// In dense attention, consecutive tokens of one sequence share a block. A key's number is its position.
struct SharedKeys {
    static constexpr int ALIGNMENT = 32;  // A split is whole tiles. A sum then has one order in a block of any size.
    const Attend& a;
    Row sequence;
    int first_row, first_query, end_query;
    int first, end;

    FN SharedKeys(const Attend& args, int block, int block_queries, int group, int split) : a(args) {
        QueryTile tile = QueryTile::of_block(a.batch, block, group, block_queries);
        sequence = tile.sequence;
        first_row = sequence.first;
        first_query = tile.first;
        end_query = sequence.count * group;
        if (!sequence.count) return;
        int last_query = min(first_query + block_queries, end_query) - 1;
        int all_first = visible_to(first_row + first_query / group).first / ALIGNMENT * ALIGNMENT;
        int all_end = visible_to(first_row + last_query / group).end;
        // A split of fewer keys than there are queries would not pay for its part of the join.
        int share = max(ceil_div(all_end - all_first, a.splits), block_queries);
        share = ceil_div(share, ALIGNMENT) * ALIGNMENT;
        first = all_first + split * share;
        end = min(first + share, all_end);
    }

    FN KeyRange visible_to(int row) const {
        return {a.window.first_visible(a.batch.rows[row].position), a.visible_end(a.batch.rows[row])};
    }

    template <class KV>
    FN KvEntry<KV> entry(int key, int head) const {
        if (a.window.tokens) {
            return {window_page(a.window, sequence, key / PAGE), (u32)key % PAGE, head, a.kv_heads, a.entry_cols()};
        }
        return {a.cache, (u32)a.batch.cell(sequence.sequence, key), head, a.kv_heads, a.entry_cols()};
    }
};

// In sparse attention each token has keys of its own, so only its heads share a block. `Visible` numbers the keys.
template <class Visible>
struct PickedKeys {
    const Attend& a;
    int first_row;
    Visible visible;
    int first_query, end_query;
    int first, end;

    FN PickedKeys(const Attend& args, int block, int block_queries, int group, int split)
        : a(args),
          first_row(block / ceil_div(group, block_queries)),
          visible(a, first_row < *a.batch.size ? first_row : 0, split) {
        first_query = block % ceil_div(group, block_queries) * block_queries;
        end_query = first_row < *a.batch.size ? group : 0;
        first = visible.first;
        end = visible.end;
    }

    FN KeyRange visible_to(int) const { return {first, end}; }

    template <class KV>
    FN KvEntry<KV> entry(int key, int head) const {
        return visible.template entry<KV>(a, key, head);
    }
};

// ---- The arithmetic

// KEYS tokens of one KV head in shared memory. A row is a key and then its values.
template <int COLS, int KEYS>
struct FloatKeyTile {
    static constexpr int FOURS = COLS / 4;
    Vec4 rows[KEYS][FOURS];

    template <class KV>
    FN void fill(const KvEntry<KV>* entries) {
        constexpr int IN_FLIGHT = 8;
        UNROLL_BY(1) for (u32 first = team_rank(); first < KEYS * FOURS; first += IN_FLIGHT * team_size()) {
            Vec4 held[IN_FLIGHT];
            UNROLL for (int j = 0; j < IN_FLIGHT; j++) {
                u32 i = min(first + j * team_size(), KEYS * FOURS - 1u);
                held[j] = four_values(entries[i / FOURS], i % FOURS * 4);
            }
            UNROLL for (int j = 0; j < IN_FLIGHT; j++) {
                u32 i = first + j * team_size();
                if (i < KEYS * FOURS) ((Vec4*)rows)[i] = held[j];
            }
        }
    }
};

// A band's queries, with their softmax and their outputs so far. They take the keys in rounds. In each round a lane
// works out the weight of one key, along with its TWINS - 1 neighbours.
template <class Head, int WIDTH, int QUERIES>
struct BandQueries {
    static constexpr int ROUND = WIDTH < 8 ? WIDTH : 8;
    static constexpr int TWINS = WIDTH / ROUND;
    static constexpr int KEY_FOURS = (Head::KEY_DIM / 4 + WIDTH - 1) / WIDTH;
    static constexpr int VALUE_FOURS = (Head::VALUE_DIM / 4 + WIDTH - 1) / WIDTH;
    using Entry = Vec4[Head::ENTRY_COLS / 4];

    // A weight may reach e to this power before the sums are rescaled, so that most rounds need no rescaling.
    static constexpr float HEADROOM = 6;

    Vec4 query[QUERIES][KEY_FOURS];
    Vec4 out[QUERIES][VALUE_FOURS] = {};
    KeyRange visible[QUERIES];
    float shift[QUERIES];  // A key's weight is exp(score - shift).
    float total[QUERIES];  // Of this lane's weights.

    // The lane's i-th four of a vector. If WIDTH does not divide the vector, some lanes' last four lies past its end.
    static FN int own_four(int i) { return WIDTH * i + lane() % WIDTH; }

    template <int COLS>
    static FN bool is_inside(int i) {
        return 4 * WIDTH * (i + 1) <= COLS || 4 * own_four(i) < COLS;
    }

    template <int COLS>
    static FN Vec4 own_part(const Vec4* vector, int i) {
        return is_inside<COLS>(i) ? vector[own_four(i)] : Vec4{};
    }

    // `values` is null for a query that only pads the block.
    FN void begin(int q, const float* values, KeyRange keys) {
        UNROLL for (int i = 0; i < KEY_FOURS; i++)
            query[q][i] = values ? own_part<Head::KEY_DIM>((const Vec4*)values, i) : Vec4{};
        visible[q] = keys;
        shift[q] = -HUGE_FLOAT;
        total[q] = 0;
    }

    // Each query's score of this lane's key of the round. It is minus infinity if the query cannot see that key.
    FN void score(float (&scores)[QUERIES], const Entry* entries, int first_key) const {
        const float MASKED = bits_to_float(0xff800000u);
        float products[QUERIES][ROUND] = {};
        UNROLL for (int key = 0; key < ROUND; key++) {
            UNROLL for (int i = 0; i < KEY_FOURS; i++) {
                Vec4 part = own_part<Head::KEY_DIM>(entries[key], i);
                UNROLL for (int q = 0; q < QUERIES; q++)
                    products[q][key] = add_dot(query[q][i], part, products[q][key]);
            }
        }
        UNROLL for (int q = 0; q < QUERIES; q++) {
            float sum = sum_each<WIDTH>(products[q]);
            scores[q] = visible[q].has(first_key + lane() % WIDTH / TWINS) ? sum : MASKED;
        }
    }

    // Raises the shifts if a new score would get too large a weight, and fades what was summed under the old ones.
    FN void make_room(const float (&scores)[QUERIES]) {
        bool too_large = false;
        UNROLL for (int q = 0; q < QUERIES; q++)
            too_large |= scores[q] - shift[q] > HEADROOM;
        if (!warp_any(too_large)) return;
        UNROLL for (int q = 0; q < QUERIES; q++) {
            float highest = warp_reduce<WIDTH>(scores[q], Max{});
            if (highest - shift[q] > HEADROOM) {
                float fade = fast_exp(shift[q] - highest);
                shift[q] = highest;
                total[q] *= fade;
                UNROLL for (int i = 0; i < VALUE_FOURS; i++) {
                    FOR4(j) out[q][i].v[j] *= fade;
                }
            }
        }
    }

    FN void add_round(const Entry* entries, int first_key) {
        float scores[QUERIES], weights[QUERIES];
        score(scores, entries, first_key);
        make_room(scores);
        // Latent values are part of the keys. Without a barrier the compiler would keep those in registers, and spill.
        if (Head::FIRST_VALUE == 0) sync_warp();
        UNROLL for (int q = 0; q < QUERIES; q++) {
            weights[q] = fast_exp(scores[q] - shift[q]);
            total[q] += weights[q];
        }
        UNROLL for (int key = 0; key < ROUND; key++) {
            float shares[QUERIES];
            UNROLL for (int q = 0; q < QUERIES; q++)
                shares[q] = from_lane(weights[q], lane() / WIDTH * WIDTH + TWINS * key);
            UNROLL for (int i = 0; i < VALUE_FOURS; i++) {
                Vec4 part = own_part<Head::VALUE_DIM>(entries[key] + Head::FIRST_VALUE / 4, i);
                UNROLL for (int q = 0; q < QUERIES; q++) {
                    FOR4(j) out[q][i].v[j] = fmaf(shares[q], part.v[j], out[q][i].v[j]);
                }
            }
        }
    }

    // The sum of all a query's weights. The whole warp must call this.
    FN float whole_total(int q) const { return warp_reduce<WIDTH>(total[q], Add{}) / TWINS; }

    // Writes a query's gated output, or else its part for the join. `sum` is from whole_total().
    FN void store(int q, const Attend& a, int row, int head, int split, float sum) const {
        i64 part = ((i64)row * a.heads + head) * a.splits + split;
        if (!a.joined && lane() % WIDTH == 0) ((float2*)a.stats)[part] = {shift[q], sum};
        // The join stops before the last splits that had no keys. Under a sliding window the first may have none too.
        if (!a.joined && sum == 0 && !a.window.tokens) return;
        if (a.joined) sum += sink_weight(a, head, shift[q]);
        float* target = a.joined ? a.out[row] + head * Head::VALUE_DIM : a.partial + part * Head::VALUE_DIM;
        UNROLL for (int i = 0; i < VALUE_FOURS; i++) {
            if (!is_inside<Head::VALUE_DIM>(i)) continue;
            int col = 4 * own_four(i);
            Vec4 four = out[q][i];
            if (a.joined) {
                const float* gate = a.gate.data ? a.gate[row] + head * a.gate_step + col : nullptr;
                FOR4(j) four.v[j] = fast_divide(four.v[j], output_divisor(sum, gate ? gate + j : nullptr));
            }
            four.put(target + col);
        }
    }
};

template <class KV, class Head, int WIDTH, int QUERIES, int KEYS, class Keys>
FN void attend_in_bands(const Attend& a, const Team& t) {
    using Band = BandQueries<Head, WIDTH, QUERIES>;
    constexpr int RUN = 32;  // Keys that are looked up in the page table together, one by each lane of a warp.
    static_assert(RUN % KEYS == 0 && KEYS % Band::ROUND == 0);
    __shared__ KvEntry<KV> entries[RUN];
    auto& tile = *(FloatKeyTile<Head::ENTRY_COLS, KEYS>*)t.shared;
    int group = a.heads / a.kv_heads;
    int kv_head = t.y / a.splits;
    int split = t.y % a.splits;
    Keys keys(a, t.x, team_size() / WIDTH * QUERIES, group, split);
    if (!keys.end_query) return;

    int own_first = keys.first_query + team_rank() / WIDTH * QUERIES;
    bool warp_has_queries = keys.first_query + 32 * warp() / WIDTH * QUERIES < keys.end_query;
    auto row_of = [&](int q) { return keys.first_row + (own_first + q) / group; };
    auto head_of = [&](int q) { return kv_head * group + (own_first + q) % group; };
    Band band;
    UNROLL for (int q = 0; q < QUERIES; q++) {
        bool needed = own_first + q < keys.end_query && keys.first < keys.end;
        const float* query = needed ? a.q[row_of(q)] + head_of(q) * Head::KEY_DIM : nullptr;
        band.begin(q, query, needed ? keys.visible_to(row_of(q)) : KeyRange{0, 0});
    }

    UNROLL_BY(1) for (int key = keys.first; key < keys.end; key += KEYS) {
        int in_run = (key - keys.first) % RUN;
        // Past the end the last key is repeated. The rest of a page may hold NaNs, which a weight of zero would not
        // hide.
        if (in_run == 0 && warp() == 0) {
            entries[lane()] = keys.template entry<KV>(min(key + lane(), keys.end - 1), kv_head);
        }
        sync_team();  // Every warp is done with the last tile.
        tile.fill(entries + in_run);
        sync_team();
        if (!warp_has_queries) continue;
        UNROLL_BY(1) for (int first = 0; first < min(KEYS, keys.end - key); first += Band::ROUND)
            band.add_round(tile.rows + first, key + first);
    }

    UNROLL for (int q = 0; q < QUERIES; q++) {
        float sum = band.whole_total(q);
        if (own_first + q < keys.end_query) band.store(q, a, row_of(q), head_of(q), split, sum);
    }
}

// The grid is (blocks of queries, KV heads * splits). Shared memory holds a tile of KEYS keys.
template <class KV, int KEY_DIM, int VALUE_DIM, int WIDTH, int QUERIES, int KEYS, bool SPARSE>
FN void simt_attention(const Attend& a, Team t) {
    using Head = HeadShape<KEY_DIM, VALUE_DIM>;
    if constexpr (SPARSE) {
        attend_in_bands<KV, Head, WIDTH, QUERIES, KEYS, PickedKeys<VisibleTokens>>(a, t);
    } else {
        attend_in_bands<KV, Head, WIDTH, QUERIES, KEYS, SharedKeys>(a, t);
    }
}

// The same for one vector that is the key and the values of all heads. See common/shared_kv.h.
template <class KV, int DIM, int WIDTH, int QUERIES, int KEYS>
FN void simt_shared_attention(const Attend& a, Team t) {
    attend_in_bands<KV, SharedHead<DIM>, WIDTH, QUERIES, KEYS, PickedKeys<SharedTokens>>(a, t);
}
