// Rotary positions, the paged KV cache, the sparse-attention indexer, and attention for any size and type.
#pragma once

FN void angles(const Angles& a, Team t) {
    if (t.y >= *a.batch.size) return;
    EACH(i, a.rope.pairs) {
        float angle = a.batch.rows[t.y].position * a.rope.frequencies[i];
        a.out[t.y][i] = cosf(angle) * a.rope.gain, a.out[t.y][a.rope.pairs + i] = sinf(angle) * a.rope.gain;
    }
}

// A token's key, with its values after it. Within a page one head's tokens are adjacent, so reading them is sequential.
// As Q8_0 they are signed bytes, and then a half for each 32 of them as their scale.
template <class KV>
struct KvEntry {
    static constexpr bool BYTES = same<KV, Q8_0>;
    u8* at;
    const F16* scales;

    static FN int bytes(int dim) { return BYTES ? (2 * dim + 2 * ceil_div(2 * dim, 32) + 7) & ~7 : 2 * dim * KV::SIZE; }

    KvEntry() = default;
    FN KvEntry(const void* cache, u32 cell, int head, int kv_heads, int dim)
        : at((u8*)cache + (((i64)(cell / PAGE) * kv_heads + head) * PAGE + cell % PAGE) * bytes(dim)),
          scales((const F16*)(at + 2 * dim)) {}

    // `cell` is from VisibleTokens::find.
    FN KvEntry(const Attend& a, int cell, int head)
        : KvEntry(cell < 0 ? a.mirror.cache : a.cache, cell < 0 ? ~cell : cell, head, a.kv_heads, a.dim) {}

    FN float operator[](int i) const {
        if constexpr (BYTES)
            return (signed char)at[i] * scales[i / 32].get();
        else
            return ((const KV*)at)[i].get();
    }

    FN void store(const float* x, int n) {
        if constexpr (BYTES) {
            WARPS(run, ceil_div(n, 32)) {
                int first = 32 * run, count = min(32, n - first);
                F16 scale;
                u32 top = warp_max(count, 0u, [&](int i) { return float_to_bits(x[first + i]) << 1; }) >> 1;
                scale.set(bits_to_float(top) / 127);
                float inverse = scale.get() > 0 ? 1 / scale.get() : 0;
                LANES(i, count) at[first + i] = (int)rintf(max(min(x[first + i] * inverse, 127.0f), -127.0f));
                if (lane() == 0) ((F16*)scales)[run] = scale;
            }
        } else {
            EACH(i, n) ((KV*)at)[i].set(x[i]);
        }
    }
};

// One head: the norm if it has a weight, the rotation, then a scale.
template <class T>
FN void rotate_head(T* out, const float* x, int dim, const float* weight, float eps, Rope rope, const float* angles,
                    float scale) {
    if (weight) scale *= inverse_rms(x, dim, eps);
    auto value = [&](int i) { return x[i] * scale * (weight ? weight[i] : 1.0f); };
    EACH(i, rope.pairs) {
        int a = rope.adjacent ? 2 * i : i, b = rope.adjacent ? a + 1 : i + rope.pairs;
        float cos = angles[i], sin = angles[rope.pairs + i], first = value(a), second = value(b);
        out[a].set(first * cos - second * sin), out[b].set(second * cos + first * sin);
    }
    EACH(i, dim - 2 * rope.pairs) out[2 * rope.pairs + i].set(value(2 * rope.pairs + i));
}

// Team x takes a query head, or else a key head and its values, which go into the cache.
template <class KV>
FN void rotate(const Rotate& a, Team t) {
    if (t.y >= *a.batch.size) return;
    if (t.x < a.heads)
        return rotate_head((F32*)a.out[t.y] + t.x * a.dim, a.q[t.y] + t.x * a.q_step, a.dim, a.q_norm, a.eps, a.rope,
                           a.angles[t.y], a.scale);
    Row row = a.batch.rows[t.y];
    int head = t.x - a.heads, cell = a.batch.cell(row.sequence, row.position);
    float* both = (float*)t.shared;
    EACH(i, a.dim) both[a.dim + i] = a.v[t.y][head * a.dim + i];
    rotate_head((F32*)both, a.k[t.y] + head * a.dim, a.dim, a.k_norm, a.eps, a.rope, a.angles[t.y], 1.0f);
    sync_team();
    KvEntry<KV>(a.cache, cell, head, a.kv_heads, a.dim).store(both, 2 * a.dim);
    if (a.mirror.tags && team_rank() == 0) a.mirror.tags[a.mirror.place(cell)] = 0;
}

// A row that completes a block stores the block's key.
template <class KV>
FN void index_keys(const IndexKeys& a, Team t) {
    if (t.y >= *a.batch.size) return;
    History history{a.x, a.state, a.batch.rows[t.y], a.ratio - 1, a.dim};
    int index = t.y - history.row.first, start = history.row.position + 1 - a.ratio;
    history.save(index, 0, a.dim);
    if (start < 0 || start % a.ratio) return;
    float *mean = (float*)t.shared, *angles = mean + a.dim;
    EACH(i, a.dim) mean[i] = 0;
    for (int j = 0; j < a.ratio; j++)
        EACH(i, a.dim) mean[i] += history.at(index - j)[i] / a.ratio;
    EACH(i, a.rope.pairs) {
        float angle = start * a.rope.frequencies[i];
        angles[i] = cosf(angle) * a.rope.gain, angles[a.rope.pairs + i] = sinf(angle) * a.rope.gain;
    }
    sync_team();
    KV* key = (KV*)a.keys + a.batch.cell(history.row.sequence, start) / a.ratio * a.dim;
    rotate_head(key, mean, a.dim, a.norm, a.eps, a.rope, angles, 1.0f);
}

// The blocks that compete for a row's budget; none while they all fit.
FN int contested_blocks(const IndexScores& a, int r) {
    int blocks = r < *a.batch.size ? (a.batch.rows[r].position + 1) / a.ratio : 0;
    return blocks > a.budget ? blocks : 0;
}

template <class KV>
FN void index_scores(const IndexScores& a, Team t) {
    int r = a.first_row + t.y, blocks = contested_blocks(a, r), share = ceil_div(blocks, t.width), first = t.x * share;
    float* key = (float*)t.shared + warp() * a.dim;
    WARPS(j, min(share, blocks - first)) {
        widen(key, (const KV*)a.keys + a.batch.cell(a.batch.rows[r].sequence, (first + j) * a.ratio) / a.ratio * a.dim,
              a.dim);
        float score = 0;
        for (int h = 0; h < a.heads; h++) {
            const float* q = a.q[r] + h * a.dim;
            score += max(warp_sum(a.dim, [&](int i) { return q[i] * key[i]; }), 0.0f);
        }
        if (lane() == 0) a.scores[t.y][first + j] = score;
    }
}

// Ties go to the earlier block.
FN void index_picks(const IndexScores& a, Team t) {
    int r = a.first_row + t.y, blocks = contested_blocks(a, r);
    if (!blocks) return;
    const float* scores = a.scores[t.y];
    u32 cut = binned_threshold(scores, blocks, a.budget, (int*)t.shared);
    int share = ceil_div(blocks, team_size()), first = team_rank() * share, end = min(first + share, blocks);
    u64 mine = 0, total;  // two counts: above the cut in the low half, at it in the high half
    for (int i = first; i < end; i++) mine += ordered(scores[i]) > cut ? 1 : ordered(scores[i]) == cut ? 1ull << 32 : 0;
    u64 before = team_scan(mine, total);
    int ties = before >> 32, room = a.budget - (u32)total, next = (u32)before + min(ties, room);
    for (int i = first; i < end; i++)
        if (ordered(scores[i]) > cut || (ordered(scores[i]) == cut && ties++ < room))
            a.picks[(i64)r * a.budget + next++] = i;
}

// The tokens that a row attends to, numbered from 0, and the range of them that one split takes.
struct VisibleTokens {
    const int* picks = nullptr;
    int sequence, ratio, count, picked, tail, first, end;

    FN VisibleTokens(const Attend& a, int r, int split) : ratio(a.ratio) {
        sequence = a.batch.rows[r].sequence, count = a.batch.rows[r].position + 1;
        if (a.picks && count / ratio > a.budget) {
            picks = a.picks + (i64)r * a.budget, picked = a.budget * ratio, tail = count - count % ratio;
            count = picked + count % ratio;
        }
        int share = ceil_div(count, 16 * a.splits) * 16;
        first = split * share, end = min(first + share, count);
    }

    FN i64 cell(const Batch& batch, int i) const {
        return batch.cell(sequence, !picks ? i : i < picked ? picks[i / ratio] * ratio + i % ratio : tail + i - picked);
    }

    // The same, or the complement of its cell among the hot blocks.
    FN int find(const Attend& a, int i) const {
        int found = cell(a.batch, i);
        return a.mirror.has(found) ? ~(found % a.mirror.cells) : found;
    }
};

constexpr int KEY_TILE = 16;

// Team x takes one split of one KV head, with all its query heads.
template <class KV>
FN void attend(const Attend& a, Team t) {
    if (t.y >= *a.batch.size) return;
    int split = t.x % a.splits, kv_head = t.x / a.splits, group = a.heads / a.kv_heads, dim = a.dim;
    VisibleTokens visible(a, t.y, split);
    float *keys = (float*)t.shared, *values = keys + KEY_TILE * dim,
          *weights = values + KEY_TILE * dim + warp() * KEY_TILE;
    auto slot = [&](int h) { return ((i64)t.y * a.heads + kv_head * group + h) * a.splits + split; };
    WARPS(h, group) {
        LANES(i, dim) a.partial[slot(h) * dim + i] = 0;
        if (lane() == 0) a.stats[2 * slot(h)] = -HUGE_FLOAT, a.stats[2 * slot(h) + 1] = 0;
    }
    for (int first = visible.first; first < visible.end; first += KEY_TILE) {
        int n = min(KEY_TILE, visible.end - first);
        sync_team();
        WARPS(j, n) {
            KvEntry<KV> cached(a, visible.find(a, first + j), kv_head);
            LANES(i, dim) keys[j * dim + i] = cached[i], values[j * dim + i] = cached[dim + i];
        }
        sync_team();
        WARPS(h, group) {
            const float* q = a.q[t.y] + (kv_head * group + h) * dim;
            float *out = a.partial + slot(h) * dim, *stats = a.stats + 2 * slot(h), old = stats[0], top = old;
            for (int j = 0; j < n; j++) {
                float score = warp_sum(dim, [&](int i) { return q[i] * keys[j * dim + i]; });
                top = max(top, score);
                if (lane() == j % lanes()) weights[j] = score;
            }
            float fade = fast_exp(old - top),
                  sum = warp_sum(n, [&](int j) { return weights[j] = fast_exp(weights[j] - top); });
            sync_warp();
            LANES(i, dim) out[i] *= fade;
            for (int j = 0; j < n; j++) {
                float weight = weights[j];
                LANES(i, dim) out[i] += weight * values[j * dim + i];
            }
            if (lane() == 0) stats[0] = top, stats[1] = stats[1] * fade + sum;
            sync_warp();
        }
    }
}

// Joins head x's splits, and applies the output gate.
FN void attend_join(const Attend& a, Team t) {
    if (t.y >= *a.batch.size) return;
    i64 slot = ((i64)t.y * a.heads + t.x) * a.splits;
    const float *stats = a.stats + 2 * slot, *partial = a.partial + slot * a.dim;
    float *weights = (float*)t.shared, top = team_max(a.splits, -HUGE_FLOAT, [&](int s) { return stats[2 * s]; });
    int used = team_max(a.splits, 0, [&](int s) { return stats[2 * s + 1] != 0 ? s + 1 : 0; });
    float total = team_sum(used, [&](int s) { return (weights[s] = fast_exp(stats[2 * s] - top)) * stats[2 * s + 1]; });
    EACH(i, a.dim) {
        float sum = 0;
        UNROLL_BY(8) for (int s = 0; s < used; s++)
            sum += weights[s] * partial[s * a.dim + i];
        a.out[t.y][t.x * a.dim + i] = sum / total * (a.gate.data ? sigmoid(a.gate[t.y][t.x * a.gate_step + i]) : 1.0f);
    }
}
