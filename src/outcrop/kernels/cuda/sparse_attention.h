// Attention over the blocks that an indexer picked, on tensor cores, for an fp16 or int8 cache.
//
// Each token has keys of its own, so nothing is shared between warps. A warp takes up to 16 heads of one token that
// share a KV head, and one split of its keys, which it reads straight from the cache, 16 at a time.
#pragma once

// A warp's 16 queries, with their softmax and their outputs so far. Index `half` selects query g or g + 8.
template <class KV, int DIM>
struct SparseQueries {
    uint4 query[2][DIM / 32];
    float scale[2];  // by which the stored query is smaller than the real one
    float top[2];    // the highest score
    float total[2];  // of this lane's weights
    float out[DIM / 8][4] = {};

    // `values` is null for a query that only pads the tile.
    FN void begin(int half, const float* values) {
        Vec4 parts[DIM / 16];
        float largest = 0;
        UNROLL for (int n = 0; n < DIM / 16; n++) {
            parts[n] = values ? Vec4::at(values + n / 2 * 32 + 8 * (lane() % 4) + n % 2 * 4) : Vec4{};
            FOR4(k) largest = fmaxf(largest, fabsf(parts[n].v[k]));
        }
        scale[half] = row_scale(warp_reduce<4>(largest, Max{}));
        float inverse = __fdividef(1, scale[half]);
        UNROLL for (int n = 0; n < DIM / 16; n++) {
            FOR4(k) parts[n].v[k] *= inverse;
        }
        UNROLL for (int c = 0; c < DIM / 32; c++) { query[half][c] = eight_halves(parts[2 * c], parts[2 * c + 1]); }
        top[half] = -HUGE_FLOAT;
        total[half] = 0;
    }

    // The place among 16 keys of this lane's j-th, for j below 4.
    static FN int key_of(int j) { return 2 * (lane() % 4) + j % 2 + j / 2 * 8; }

    // Turns one query's products with 16 keys, of which the first `count` are real, into weights as halves.
    FN void weigh(int half, const float (&products)[2][4], int count, u32 (&packed)[2]) {
        float scores[4];
        float best = top[half];
        FOR4(j) {
            scores[j] = products[j / 2][2 * half + j % 2] * scale[half];
            if (key_of(j) < count) best = max(best, scores[j]);
        }
        best = warp_reduce<4>(best, Max{});
        float weights[4];
        FOR4(j) weights[j] = key_of(j) < count ? fast_exp(scores[j] - best) : 0;
        if (best > top[half]) {
            float fade = fast_exp(top[half] - best);
            UNROLL for (int n = 0; n < DIM / 8; n++) {
                out[n][2 * half] *= fade;
                out[n][2 * half + 1] *= fade;
            }
            total[half] *= fade;
            top[half] = best;
        }
        total[half] += weights[0] + weights[1] + weights[2] + weights[3];
        packed[0] = pack_half2(weights[0], weights[1]);
        packed[1] = pack_half2(weights[2], weights[3]);
    }

    // `keys` are tokens g and g + 8 of the 16, and `values` this lane's four tokens.
    FN void add_tokens(const KvEntry<KV> (&keys)[2], const KvEntry<KV> (&values)[4], int count) {
        float products[2][4] = {};
        UNROLL for (int c = 0; c < DIM / 32; c++) {
            UNROLL for (int n = 0; n < 2; n++) {
                mma32(products[n], query[0][c], query[1][c], eight_halves(keys[n], 32 * c + 8 * (lane() % 4)));
            }
        }
        u32 weights[2][2];
        weigh(0, products, count, weights[0]);
        weigh(1, products, count, weights[1]);
        // A lane loads 8 adjacent values of each token, which become column g of 8 tiles of the output.
        UNROLL for (int c = 0; c < DIM / 64; c++) {
            u32 pairs[4][4];
            FOR4(j) {
                uint4 eight = eight_halves(values[j], DIM + 64 * c + 8 * (lane() / 4));
                pairs[j][0] = eight.x;
                pairs[j][1] = eight.y;
                pairs[j][2] = eight.z;
                pairs[j][3] = eight.w;
            }
            UNROLL for (int n = 0; n < 8; n++) {
                u32 which_halves = n % 2 ? 0x7632 : 0x5410;
                mma(out[8 * c + n], weights[0][0], weights[1][0], weights[0][1], weights[1][1],
                    byte_perm(pairs[0][n / 2], pairs[1][n / 2], which_halves),
                    byte_perm(pairs[2][n / 2], pairs[3][n / 2], which_halves));
            }
        }
    }

    // Writes a query's gated output, or else its part for the join. `sum` is the total of all its four lanes.
    FN void store(int half, const Attend& a, int row, int head, int split, float sum) const {
        i64 part = ((i64)row * a.heads + head) * a.splits + split;
        if (lane() % 4 == 0) ((float2*)a.stats)[part] = {top[half], sum};
        if (sum == 0 && !a.joined) return;  // The join stops before the splits that had no keys.
        float* target = a.joined ? a.out[row] + head * DIM : a.partial + part * DIM;
        UNROLL for (int n = 0; n < DIM / 8; n += 4) {
            UNROLL for (int j = 0; j < 2; j++) {
                int at = n / 8 * 64 + 16 * (lane() % 4) + 8 * j + n % 8;  // This undoes the order of add_tokens().
                Vec4 four;
                FOR4(k) four.v[k] = out[n + k][2 * half + j];
                if (a.joined) {
                    Vec4 gate = a.gate.data ? Vec4::at(a.gate[row] + head * a.gate_step + at) : Vec4{};
                    FOR4(k) four.v[k] = __fdividef(four.v[k], output_divisor(sum, a.gate.data ? &gate.v[k] : nullptr));
                }
                four.put(target + at);
            }
        }
    }
};

// The grid is (blocks of tiles, KV heads * splits). A row has one tile for every 16 heads of a group.
template <class KV, int DIM>
FN void sparse_attention(const Attend& a, Team team) {
    int group = a.heads / a.kv_heads;
    int tile = team.x * warps() + warp();
    int row = tile / ceil_div(group, 16);
    int kv_head = team.y / a.splits;
    int split = team.y % a.splits;
    if (row >= *a.batch.size) return;
    auto member_of = [&](int half) { return tile % ceil_div(group, 16) * 16 + 8 * half + lane() / 4; };

    SparseQueries<KV, DIM> queries;
    UNROLL for (int half = 0; half < 2; half++) {
        queries.begin(half, member_of(half) < group ? a.q[row] + (kv_head * group + member_of(half)) * DIM : nullptr);
    }

    // Lane i looks up token i % 16 of a run. Past the end it repeats the last, which gets no weight.
    VisibleTokens visible(a, row, split);
    auto cell_at = [&](int key) { return visible.find(a, min(key + lane() % 16, visible.end - 1)); };
    auto prefetch_cell = [&](int cell) {
        const u8* token = KvEntry<KV>(a, cell, kv_head, 2 * DIM).at;
        UNROLL for (int i = 0; i < KvEntry<KV>::bytes(2 * DIM); i += 256) {
            prefetch(token + min(i + lane() / 16 * 128, KvEntry<KV>::bytes(2 * DIM) - 1));
        }
    };
    bool alone = warps() == 1;  // A lone warp has nothing else to hide its waits behind, so it prefetches.
    int cell = visible.first < visible.end ? cell_at(visible.first) : 0;
    for (int key = visible.first; key < visible.end; key += 16) {
        auto token = [&](int j) { return KvEntry<KV>(a, __shfl_sync(~0u, cell, j), kv_head, 2 * DIM); };
        KvEntry<KV> keys[2] = {token(lane() / 4), token(lane() / 4 + 8)};
        KvEntry<KV> values[4];
        FOR4(j) values[j] = token(queries.key_of(j));
        if (alone) prefetch_cell(cell);
        cell = cell_at(key + 16);
        if (alone && key + 16 < visible.end) prefetch_cell(cell);
        queries.add_tokens(keys, values, visible.end - key);
    }

    UNROLL for (int half = 0; half < 2; half++) {
        float sum = warp_reduce<4>(queries.total[half], Add{});
        if (member_of(half) < group) queries.store(half, a, row, kv_head * group + member_of(half), split, sum);
    }
}
