// Attention with the sums in registers, for heads that are a multiple of 4 * WIDTH wide.
#pragma once

template <class KV>
FN Floats load_floats(KvEntry<KV> entry, int i) {
    if constexpr (KvEntry<KV>::BYTES) {
        return load_floats((const signed char*)entry.at + i) * entry.scales[i / GROUP].get();
    } else {
        return load_floats((const KV*)entry.at + i);
    }
}

template <class KV>
FN void prefetch_entry(KvEntry<KV> entry, int cols) {
    for (int at = 0; at < KvEntry<KV>::bytes(cols); at += 64) prefetch_to_l2(entry.at + at);
}

constexpr int KEY_RUN = 64;  // Tokens whose scores are held at once.

// The scores of H query heads against the first n keys of a run, rounded up to whole vectors. If there is an `upcoming`
// run, it is prefetched in step with this one.
template <int H, class KV>
FN void score_run(float (&scores)[H][KEY_RUN], const F32* q, int dim, const KvEntry<KV>* run, int n,
                  const KvEntry<KV>* upcoming, int entry_cols) {
    for (int j = 0; j < n; j += WIDTH) {
        Floats dots[H][WIDTH];
        UNROLL for (int k = 0; k < WIDTH; k += 4) {
            if (upcoming) {
                EACH(i, 4) prefetch_entry(upcoming[j + k + i], entry_cols);
            }
            Floats sum[H][4] = {};
            for (int c = 0; c < dim; c += WIDTH) {
                UNROLL for (int i = 0; i < 4; i++) {
                    Floats key = load_floats(run[j + k + i], c);
                    UNROLL for (int h = 0; h < H; h++)
                        sum[h][i] = multiply_add(key, load_floats(q + h * dim + c), sum[h][i]);
                }
            }
            UNROLL for (int h = 0; h < H; h++) {
                UNROLL for (int i = 0; i < 4; i++)
                    dots[h][k + i] = sum[h][i];
            }
        }
        UNROLL for (int h = 0; h < H; h++)
            *(Floats*)(scores[h] + j) = totals(dots[h]);
    }
}

// One step of the online softmax. It turns a head's n scores into weights, updates the head's stats, and returns what
// the head's earlier sums must be multiplied by.
FN float weigh_run(float* scores, int n, float* stats) {
    for (int j = n; j < KEY_RUN; j++) scores[j] = -HUGE_FLOAT;
    // A maximum of integers vectorises, and one of floats does not.
    float top = unordered(warp_max(KEY_RUN, ordered(stats[0]), [&](int j) { return ordered(scores[j]); }));
    EACH(j, KEY_RUN) scores[j] = fast_exp(scores[j] - top);
    Floats sum = {};
    UNROLL for (int j = 0; j < KEY_RUN; j += WIDTH)
        sum += *(Floats*)(scores + j);
    float fade = fast_exp(stats[0] - top);
    stats[0] = top;
    stats[1] = stats[1] * fade + total(sum);
    return fade;
}

// It has the same teams and results as attend(). A run of keys is taken through the query heads, two at a time.
template <class KV, class Visible>
FN void attend_vectors_to(const Attend& a, const Team& t) {
    if (t.y >= *a.batch.size) return;
    int split = t.x % a.splits;
    int kv_head = t.x / a.splits;
    int group = a.heads / a.kv_heads;
    int dim = a.dim;
    int value_dim = a.value_dim;
    int first_value = Visible::first_value(a);
    int entry_cols = Visible::entry_cols(a);
    Visible visible(a, t.y, split);
    auto part = [&](int h) { return ((i64)t.y * a.heads + kv_head * group + h) * a.splits + split; };
    EACH(h, group) {
        std::memset(a.partial + part(h) * value_dim, 0, 4 * value_dim);
        a.stats[2 * part(h)] = -HUGE_FLOAT;
        a.stats[2 * part(h) + 1] = 0;
    }
    KvEntry<KV> runs[2][KEY_RUN];
    KvEntry<KV>* run = runs[0];
    KvEntry<KV>* next_run = runs[1];
    // Past the end, a run repeats the last token.
    auto locate = [&](KvEntry<KV>* entries, int first) {
        EACH(j, KEY_RUN) entries[j] = visible.template entry<KV>(a, min(first + j, visible.end - 1), kv_head);
    };
    if (visible.first >= visible.end) return;
    locate(run, visible.first);
    EACH(j, KEY_RUN) prefetch_entry(run[j], entry_cols);
    for (int first = visible.first; first < visible.end; first += KEY_RUN) {
        int n = min(KEY_RUN, visible.end - first);
        bool has_next = first + KEY_RUN < visible.end;
        if (has_next) locate(next_run, first + KEY_RUN);
        in_runs<2>(group, [&](auto heads, int head) {
            constexpr int H = decltype(heads)::value;
            const F32* q = (const F32*)a.q[t.y] + (kv_head * group + head) * dim;
            float weights[H][KEY_RUN];
            float fade[H];
            score_run(weights, q, dim, run, n, has_next && head == 0 ? next_run : nullptr, entry_cols);
            UNROLL for (int h = 0; h < H; h++)
                fade[h] = weigh_run(weights[h], n, a.stats + 2 * part(head + h));
            for (int c = 0; c < value_dim; c += 4 * WIDTH) {
                auto out = [&](int h) { return (Floats*)(a.partial + part(head + h) * value_dim + c); };
                Floats sum[H][4];
                UNROLL for (int h = 0; h < H; h++) {
                    UNROLL for (int i = 0; i < 4; i++)
                        sum[h][i] = out(h)[i] * fade[h];
                }
                for (int j = 0; j < n; j++) {
                    UNROLL for (int i = 0; i < 4; i++) {
                        Floats value = load_floats(run[j], first_value + c + i * WIDTH);
                        UNROLL for (int h = 0; h < H; h++)
                            sum[h][i] = multiply_add(value, broadcast(weights[h][j]), sum[h][i]);
                    }
                }
                UNROLL for (int h = 0; h < H; h++) {
                    UNROLL for (int i = 0; i < 4; i++)
                        out(h)[i] = sum[h][i];
                }
            }
        });
        std::swap(run, next_run);
    }
}

template <class KV>
FN void attend_vectors(const Attend& a, Team t) {
    attend_vectors_to<KV, VisibleTokens>(a, t);
}

template <class KV>
FN void attend_shared_vectors(const Attend& a, Team t) {
    attend_vectors_to<KV, SharedTokens>(a, t);
}
