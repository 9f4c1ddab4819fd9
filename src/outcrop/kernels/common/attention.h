// Attention for any head size and cache type, with an online softmax. cuda/attention.h and cpu/attention.h are faster
// for the usual ones.
#pragma once

constexpr int KEY_TILE = 8;  // So many of the widest entries fit in any GPU's shared memory.

// Team x takes one split of one KV head for row y, with all the query heads that share it. The team loads a tile of
// keys and values into shared memory, and then each warp takes one query head at a time through it.
template <class KV, class Visible>
FN void attend_to(const Attend& a, const Team& t) {
    if (t.y >= *a.batch.size) return;
    int split = t.x % a.splits;
    int kv_head = t.x / a.splits;
    int group = a.heads / a.kv_heads;
    int dim = a.dim;
    int value_dim = a.value_dim;
    int cols = Visible::entry_cols(a);
    Visible visible(a, t.y, split);
    float* keys = (float*)t.shared;
    float* values = keys + Visible::first_value(a);
    float* weights = keys + KEY_TILE * cols + warp() * KEY_TILE;
    auto part = [&](int h) { return ((i64)t.y * a.heads + kv_head * group + h) * a.splits + split; };
    WARPS(h, group) {
        LANES(i, value_dim) a.partial[part(h) * value_dim + i] = 0;
        if (lane() == 0) {
            a.stats[2 * part(h)] = -HUGE_FLOAT;
            a.stats[2 * part(h) + 1] = 0;
        }
    }
    for (int first = visible.first; first < visible.end; first += KEY_TILE) {
        int n = min(KEY_TILE, visible.end - first);
        sync_team();
        WARPS(j, n) {
            KvEntry<KV> entry = visible.template entry<KV>(a, first + j, kv_head);
            LANES(i, cols) keys[j * cols + i] = entry[i];
        }
        sync_team();
        WARPS(h, group) {
            const float* q = a.q[t.y] + (kv_head * group + h) * dim;
            float* out = a.partial + part(h) * value_dim;
            float* stats = a.stats + 2 * part(h);
            float old_top = stats[0];
            float top = old_top;
            for (int j = 0; j < n; j++) {
                float score = warp_sum(dim, [&](int i) { return q[i] * keys[j * cols + i]; });
                top = max(top, score);
                if (lane() == j % lanes()) weights[j] = score;  // This is the lane that reads it next.
            }
            float fade = fast_exp(old_top - top);
            float sum = warp_sum(n, [&](int j) {
                weights[j] = fast_exp(weights[j] - top);
                return weights[j];
            });
            sync_warp();
            LANES(i, value_dim) out[i] *= fade;
            for (int j = 0; j < n; j++) {
                float weight = weights[j];
                LANES(i, value_dim) out[i] += weight * values[j * cols + i];
            }
            if (lane() == 0) {
                stats[0] = top;
                stats[1] = stats[1] * fade + sum;
            }
            sync_warp();
        }
    }
}

template <class KV>
FN void attend(const Attend& a, Team t) {
    attend_to<KV, VisibleTokens>(a, t);
}

// Joins the splits of head x of row y, and applies the output gate. The last splits may have had no keys. Their
// partial sums may be unwritten, so they are not read.
FN void attend_join(const Attend& a, Team t) {
    if (t.y >= *a.batch.size) return;
    i64 first_part = ((i64)t.y * a.heads + t.x) * a.splits;
    const float* stats = a.stats + 2 * first_part;
    const float* partial = a.partial + first_part * a.value_dim;
    float* weights = (float*)t.shared;
    float top = team_max(a.splits, -HUGE_FLOAT, [&](int s) { return stats[2 * s]; });
    int used = team_max(a.splits, 0, [&](int s) { return stats[2 * s + 1] != 0 ? s + 1 : 0; });
    float total = team_sum(used, [&](int s) {
        float weight = fast_exp(stats[2 * s] - top);
        weights[s] = weight;
        return weight * stats[2 * s + 1];
    });
    total += sink_weight(a, t.x, top);
    EACH(i, a.value_dim) {
        float sum = 0;
        UNROLL_BY(8) for (int s = 0; s < used; s++)
            sum += weights[s] * partial[s * a.value_dim + i];
        float gate = a.gate ? sigmoid(a.gate[t.y][t.x * a.gate_step + i]) : 1.0f;
        a.out[t.y][t.x * a.value_dim + i] = sum / total * gate;
    }
}
