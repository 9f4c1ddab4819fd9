// Attention with the sums in registers, for heads that are a multiple of 4 * WIDTH wide.
#pragma once

template <class KV>
FN Floats load_floats(KvEntry<KV> cached, int i) {
    if constexpr (KvEntry<KV>::BYTES)
        return load_floats((const signed char*)cached.at + i) * cached.scales[i / 32].get();
    else
        return load_floats((const KV*)cached.at + i);
}

constexpr int KEY_RUN = 64;

// Like attend(), whose teams and results it shares.
template <class KV>
FN void attend_vectors(const Attend& a, Team t) {
    if (t.y >= *a.batch.size) return;
    int split = t.x % a.splits, kv_head = t.x / a.splits, group = a.heads / a.kv_heads, dim = a.dim;
    VisibleTokens visible(a, t.y, split);
    auto slot = [&](int h) { return ((i64)t.y * a.heads + kv_head * group + h) * a.splits + split; };
    EACH(h, group) {
        std::memset(a.partial + slot(h) * dim, 0, 4 * dim);
        a.stats[2 * slot(h)] = -HUGE_FLOAT, a.stats[2 * slot(h) + 1] = 0;
    }
    KvEntry<KV> runs[2][KEY_RUN], *cells = runs[0], *next = runs[1];
    auto find = [&](KvEntry<KV>* run, int first) {
        EACH(j, KEY_RUN)
            run[j] =
                KvEntry<KV>(a.cache, visible.cell(a.batch, min(first + j, visible.end - 1)), kv_head, a.kv_heads, dim);
    };
    auto fetch = [&](KvEntry<KV> cell) {
        for (int c = 0; c < KvEntry<KV>::bytes(dim); c += 64) __builtin_prefetch(cell.at + c, 0, 2);
    };
    if (visible.first >= visible.end) return;
    find(cells, visible.first);
    EACH(j, KEY_RUN) fetch(cells[j]);
    for (int first = visible.first; first < visible.end; first += KEY_RUN, std::swap(cells, next)) {
        int n = min(KEY_RUN, visible.end - first);
        bool more = first + KEY_RUN < visible.end;
        if (more) find(next, first + KEY_RUN);
        in_runs<2>(group, [&](auto heads, int head) {
            constexpr int H = decltype(heads)::value;
            const F32* q = (const F32*)a.q[t.y] + (kv_head * group + head) * dim;
            float weights[H][KEY_RUN], fade[H];
            for (int j = 0; j < n; j += WIDTH) {
                Floats dots[H][WIDTH];
                UNROLL for (int k = 0; k < WIDTH; k += 4) {
                    if (more && !head)
                        EACH(i, 4) fetch(next[j + k + i]);
                    Floats sum[H][4] = {};
                    for (int c = 0; c < dim; c += WIDTH)
                        UNROLL
                        for (int i = 0; i < 4; i++) {
                            Floats key = load_floats(cells[j + k + i], c);
                            UNROLL for (int h = 0; h < H; h++)
                                sum[h][i] = multiply_add(key, load_floats(q + h * dim + c), sum[h][i]);
                        }
                    UNROLL for (int h = 0; h < H; h++)
                        UNROLL
                        for (int i = 0; i < 4; i++) dots[h][k + i] = sum[h][i];
                }
                UNROLL for (int h = 0; h < H; h++)
                    *(Floats*)(weights[h] + j) = totals(dots[h]);
            }
            UNROLL for (int h = 0; h < H; h++) {
                float *stats = a.stats + 2 * slot(head + h), *w = weights[h];
                for (int j = n; j < KEY_RUN; j++) w[j] = -HUGE_FLOAT;
                float top = unordered(warp_max(KEY_RUN, ordered(stats[0]), [&](int j) { return ordered(w[j]); }));
                EACH(j, KEY_RUN) w[j] = fast_exp(w[j] - top);
                Floats sum = {};
                UNROLL for (int j = 0; j < KEY_RUN; j += WIDTH)
                    sum += *(Floats*)(w + j);
                fade[h] = fast_exp(stats[0] - top), stats[0] = top, stats[1] = stats[1] * fade[h] + total(sum);
            }
            for (int c = 0; c < dim; c += 4 * WIDTH) {
                auto out = [&](int h) { return (Floats*)(a.partial + slot(head + h) * dim + c); };
                Floats sum[H][4];
                UNROLL for (int h = 0; h < H; h++)
                    UNROLL
                    for (int i = 0; i < 4; i++) sum[h][i] = out(h)[i] * fade[h];
                for (int j = 0; j < n; j++)
                    UNROLL
                    for (int i = 0; i < 4; i++) {
                        Floats value = load_floats(cells[j], dim + c + i * WIDTH);
                        UNROLL for (int h = 0; h < H; h++)
                            sum[h][i] = multiply_add(value, weights[h][j] - Floats{}, sum[h][i]);
                    }
                UNROLL for (int h = 0; h < H; h++)
                    UNROLL
                    for (int i = 0; i < 4; i++) out(h)[i] = sum[h][i];
            }
        });
    }
}
