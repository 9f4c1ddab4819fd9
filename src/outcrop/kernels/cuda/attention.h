// Attention and the indexer's scores on tensor cores, for an fp16 or int8 cache. Each warp reads it by itself.
#pragma once

// Three kernels that need nothing from each other, side by side.
template <class KV>
FN void rotate_indexed(const RotateIndexed& a, Team t) {
    int heads = a.rotate.heads + a.rotate.kv_heads;
    if (t.x == heads) return index_keys<F16>(a.keys, t);
    rotate<KV>(t.x < heads ? a.rotate : a.queries, {t.x < heads ? t.x : t.x - heads - 1, t.y, 0, 0, t.shared});
}

FN uint4 eight_halves(const float* x) {
    if (!x) return {0, 0, 0, 0};
    float4 a = ((const float4*)x)[0], b = ((const float4*)x)[1];
    return {pack_half2(a.x, a.y), pack_half2(a.z, a.w), pack_half2(b.x, b.y), pack_half2(b.z, b.w)};
}

// From value i on, which is a multiple of 8.
template <class KV>
FN uint4 eight_halves(KvEntry<KV> cached, int i) {
    if constexpr (KvEntry<KV>::BYTES) {
        u64 raw = *(const u64*)(cached.at + i) ^ 0x8080808080808080ull;
        u32 scale = cached.scales[i / 32].raw * 0x10001u, out[4];
        UNROLL for (int j = 0; j < 4; j++) {
            u32 two = byte_perm(raw >> j / 2 * 32, 0x64646464, j % 2 ? 0x4342 : 0x4140);
            out[j] = dequant_half2(two, 0x64806480, scale, 0);
        }
        return {out[0], out[1], out[2], out[3]};
    } else {
        return *(const uint4*)(cached.at + 2 * i);
    }
}

// sum += top . other and bottom . other, for rows g and g + 8, over 32 values that the four lanes of g hold.
FN void mma32(float (&sum)[4], uint4 top, uint4 bottom, uint4 other) {
    mma(sum, top.x, bottom.x, top.y, bottom.y, other.x, other.y);
    mma(sum, top.z, bottom.z, top.w, bottom.w, other.z, other.w);
}

// A warp takes 16 (token, query head) pairs of one KV head, and one split of their keys. Tokens share a tile only
// where attention is dense, so that they also share their keys.
template <class KV, int DIM>
FN void attend_tiles(const Attend& a, Team team) {
    int g = lane() / 4, t = lane() % 4, group = a.heads / a.kv_heads;
    int tile = team.x * warps() + warp(), split = team.y % a.splits, kv_head = team.y / a.splits;
    int first = 16 * tile / a.tile_step, last = min((16 * tile + 15) / a.tile_step, *a.batch.size - 1);
    if (first > last) return;
    int token[2], head[2];
    uint4 q[2][DIM / 32];
    UNROLL for (int i = 0; i < 2; i++) {
        token[i] = (16 * tile + g + 8 * i) / a.tile_step, head[i] = (16 * tile + g + 8 * i) % a.tile_step;
        if (token[i] > last || head[i] >= group) token[i] = -1;
        head[i] += kv_head * group;
        UNROLL for (int c = 0; c < DIM / 32; c++)
            q[i][c] = eight_halves(token[i] < 0 ? nullptr : a.q[token[i]] + head[i] * DIM + 32 * c + 8 * t);
    }
    float out[DIM / 8][4] = {}, top[2] = {-HUGE_FLOAT, -HUGE_FLOAT}, total[2] = {};
    for (int run_end; first <= last; first = run_end + 1) {  // each run of tokens from one sequence
        run_end = min(last, a.batch.rows[first].first + a.batch.rows[first].count - 1);
        VisibleTokens visible(a, run_end, split);
        if (visible.first >= visible.end) continue;
        int limit[2];
        UNROLL for (int i = 0; i < 2; i++)
            limit[i] =
                token[i] < first || token[i] > run_end ? 0 : min(visible.end, visible.count - (run_end - token[i]));
        auto cell_at = [&](int key) { return visible.find(a, min(key + lane() % 16, visible.end - 1)); };
        auto prefetch_cell = [&](int cell) {  // a lone warp has nothing else to hide the wait behind
            const u8* at = KvEntry<KV>(a, cell, kv_head).at;
            UNROLL for (int i = 0; i < KvEntry<KV>::bytes(DIM); i += 256)
                prefetch(at + min(i + lane() / 16 * 128, KvEntry<KV>::bytes(DIM) - 1));
        };
        for (int key = visible.first, cell = cell_at(key); key < visible.end; key += 16) {
            auto entry = [&](int j) { return KvEntry<KV>(a, __shfl_sync(~0u, cell, j), kv_head); };
            KvEntry<KV> keys[2] = {entry(g), entry(g + 8)}, values[4];
            UNROLL for (int j = 0; j < 4; j++)
                values[j] = entry(2 * t + j % 2 + j / 2 * 8);
            if (warps() == 1) prefetch_cell(cell);
            cell = cell_at(key + 16);
            if (warps() == 1 && key + 16 < visible.end) prefetch_cell(cell);
            float s[2][4] = {};
            UNROLL for (int c = 0; c < DIM / 32; c++) UNROLL
                for (int n = 0; n < 2; n++) mma32(s[n], q[0][c], q[1][c], eight_halves(keys[n], 32 * c + 8 * t));
            u32 p[2][2];
            UNROLL for (int i = 0; i < 2; i++) {
                float best = top[i], weight[4];
                auto seen = [&](int j) { return key + 2 * t + j % 2 + j / 2 * 8 < limit[i]; };
                UNROLL for (int j = 0; j < 4; j++)
                    if (seen(j)) best = max(best, s[j / 2][2 * i + j % 2]);
                best = warp_reduce<4>(best, Max{});
                UNROLL for (int j = 0; j < 4; j++)
                    weight[j] = seen(j) ? fast_exp(s[j / 2][2 * i + j % 2] - best) : 0;
                if (best > top[i]) {
                    float fade = fast_exp(top[i] - best);
                    UNROLL for (int n = 0; n < DIM / 8; n++)
                        out[n][2 * i] *= fade, out[n][2 * i + 1] *= fade;
                    total[i] *= fade, top[i] = best;
                }
                total[i] += weight[0] + weight[1] + weight[2] + weight[3];
                p[i][0] = pack_half2(weight[0], weight[1]), p[i][1] = pack_half2(weight[2], weight[3]);
            }
            // Lane g loads 8 adjacent values of each key, which become column g of 8 tiles.
            UNROLL for (int c = 0; c < DIM / 64; c++) {
                u32 v[4][4];
                UNROLL for (int j = 0; j < 4; j++) {
                    uint4 eight = eight_halves(values[j], DIM + 64 * c + 8 * g);
                    v[j][0] = eight.x, v[j][1] = eight.y, v[j][2] = eight.z, v[j][3] = eight.w;
                }
                UNROLL for (int n = 0; n < 8; n++) {
                    u32 which = n % 2 ? 0x7632 : 0x5410;
                    mma(out[8 * c + n], p[0][0], p[1][0], p[0][1], p[1][1], byte_perm(v[0][n / 2], v[1][n / 2], which),
                        byte_perm(v[2][n / 2], v[3][n / 2], which));
                }
            }
        }
    }
    UNROLL for (int i = 0; i < 2; i++) {
        total[i] = warp_reduce<4>(total[i], Add{});
        if (token[i] < 0) continue;
        i64 slot = ((i64)token[i] * a.heads + head[i]) * a.splits + split;
        if (t == 0) a.stats[2 * slot] = top[i], a.stats[2 * slot + 1] = total[i];
        if (total[i] == 0 && !a.joined) continue;  // the join stops before the splits that had no keys
        UNROLL for (int n = 0; n < DIM / 8; n += 4) UNROLL
            for (int j = 0; j < 2; j++) {
                int at = n / 8 * 64 + 16 * t + 8 * j + n % 8;
                Vec4 sum;
                FOR4(k) sum.v[k] = out[n + k][2 * i + j];
                if (a.joined) {
                    Vec4 gate = a.gate.data ? Vec4::at(a.gate[token[i]] + head[i] * a.gate_step + at) : Vec4{};
                    FOR4(k) sum.v[k] = __fdividef(sum.v[k], total[i] * (a.gate.data ? 1 + fast_exp(-gate.v[k]) : 1));
                }
                sum.put((a.joined ? a.out[token[i]] + head[i] * DIM : a.partial + slot * DIM) + at);
            }
    }
}

// 16 blocks at a time against TILES tiles of 8 heads. With up to 4 heads, a tile holds two rows.
template <int DIM, int TILES>
FN void index_tiles(const IndexScores& a, Team team) {
    int g = lane() / 4, t = lane() % 4, paired = a.heads <= 4, start = 16 * (team.x * warps() + warp());
    int base = a.first_row + (team.y * TILES << paired), last = min(base + (TILES << paired), *a.batch.size) - 1;
    for (int first = base, run_end; first <= last; first = run_end + 1) {  // each run of rows from one sequence
        Row row = a.batch.rows[first];
        int blocks = contested_blocks(a, run_end = min(last, row.first + row.count - 1));
        for (int head = 0; head < a.heads && start < blocks; head += 8) {
            uint4 q[TILES][DIM / 32];
            UNROLL for (int n = 0; n < TILES; n++) {
                int r = base + (n << paired) + paired * (g / 4), h = paired ? g % 4 : head + g;
                UNROLL for (int c = 0; c < DIM / 32; c++)
                    q[n][c] = eight_halves(h < a.heads && r <= run_end ? a.q[r] + h * DIM + 32 * c + 8 * t : nullptr);
            }
            for (int block = start + g; block - g < blocks; block += 16 * team.width * warps()) {
                uint4 keys[2][DIM / 32];
                UNROLL for (int i = 0; i < 2; i++) {
                    u32 cell = a.batch.cell(row.sequence, min(block + 8 * i, blocks - 1) * a.ratio);
                    const F16* key = (const F16*)a.keys + cell / a.ratio * (i64)DIM;
                    UNROLL for (int c = 0; c < DIM / 32; c++)
                        keys[i][c] = ((const uint4*)key)[4 * c + t];
                }
                UNROLL for (int n = 0; n < TILES; n++) {
                    float s[4] = {};
                    UNROLL for (int c = 0; c < DIM / 32; c++)
                        mma32(s, keys[0][c], keys[1][c], q[n][c]);
                    // Even lanes sum the first block's heads, and odd lanes the second's.
                    float even = max(s[0], 0.0f) + max(s[1], 0.0f), odd = max(s[2], 0.0f) + max(s[3], 0.0f);
                    float score = (t % 2 ? odd : even) + __shfl_xor_sync(~0u, t % 2 ? even : odd, 1);
                    if (!paired) score += __shfl_xor_sync(~0u, score, 2);
                    int r = base + (n << paired) + paired * (t / 2), mine = block + t % 2 * 8;
                    float* out = a.scores[r - a.first_row] + mine;
                    if ((paired || t < 2) && r >= first && r <= run_end && mine < blocks)
                        *out = head ? *out + score : score;
                }
            }
        }
    }
}
