// Rotary positions. The kernel that rotates a token's keys also writes them, with its values, into the KV cache.
#pragma once

// A rotary position on three axes. Outside an image, the last two add nothing.
struct RotaryPlace {
    int rotary, row, col;
};

// The place of a position in the row's sequence, which must not lie beyond the row.
FN RotaryPlace place_of(const Batch& batch, const Row& row, int position) {
    for (int i = row.grids - 1; i >= 0; i--) {
        ImageGrid grid = batch.grids[row.sequence * MAX_GRIDS + i];
        int token = position - grid.start;
        if (token >= grid.tokens) return {grid.next_rotary + token - grid.tokens, 0, 0};
        if (token >= 0) return {grid.rotary, token / grid.cols, token % grid.cols};
    }
    return {position, 0, 0};
}

// The team fills `out` with a position's cosines, and then its sines.
FN void write_angles(float* out, const Rope& rope, const Batch& batch, const Row& row, int position) {
    RotaryPlace place = rope.row_pairs ? place_of(batch, row, position) : RotaryPlace{position, 0, 0};
    EACH(i, rope.pairs) {
        int rotary = place.rotary;
        if (i % 3 == 1 && i / 3 < rope.row_pairs) rotary += place.row;
        if (i % 3 == 2 && i / 3 < rope.col_pairs) rotary += place.col;
        float angle = rotary * rope.frequencies[i];
        out[i] = cosf(angle) * rope.gain;
        out[rope.pairs + i] = sinf(angle) * rope.gain;
    }
}

// It runs once in a step, for all layers.
FN void angles(const Angles& a, Team t) {
    if (t.y >= *a.batch.size) return;
    const Row& row = a.batch.rows[t.y];
    write_angles(a.out[t.y], a.rope, a.batch, row, row.position + a.ahead);
}

// One head's RMS norm, if it has a weight, its rotation, and a scale. Values past the pairs are not rotated.
template <class T>
FN void rotate_head(T* out, const float* x, int dim, const float* weight, float eps, Rope rope, const float* angles,
                    float scale) {
    if (weight) scale *= inverse_rms(x, dim, eps);
    auto value = [&](int i) { return x[i] * scale * (weight ? weight[i] : 1.0f); };
    EACH(pair, rope.pairs) {
        int i = rope.adjacent ? 2 * pair : pair;
        int j = rope.adjacent ? i + 1 : pair + rope.pairs;
        float cos = angles[pair];
        float sin = angles[rope.pairs + pair];
        float first = value(i);
        float second = value(j);
        out[i].set(first * cos - second * sin);
        out[j].set(second * cos + first * sin);
    }
    EACH(i, dim - 2 * rope.pairs) out[2 * rope.pairs + i].set(value(2 * rope.pairs + i));
}

// Rotates one of the adjacent pairs with which a head ends, in place. A `sign` of -1 undoes a rotation.
FN void rotate_tail_pair(float* head, int dim, int pairs, int pair, const float* angles, float sign) {
    float* x = head + dim - 2 * (pairs - pair);
    float cos = angles[pair];
    float sin = angles[pairs + pair] * sign;
    float first = x[0];
    float second = x[1];
    x[0] = first * cos - second * sin;
    x[1] = second * cos + first * sin;
}

// For row y, the first teams take a query head each, and the others a key head with its values.
template <class KV>
FN void rotate(const Rotate& a, Team t) {
    if (t.y >= *a.batch.size) return;
    if (t.x < a.heads) {
        float scale = a.scale;
        if (a.temperature) scale *= 1 + a.temperature * log1pf(a.batch.rows[t.y].position / a.temperature_tokens);
        rotate_head((F32*)a.out[t.y] + t.x * a.dim, a.q[t.y] + t.x * a.q_step, a.dim, a.q_norm, a.eps, a.rope,
                    a.angles[t.y], scale);
        return;
    }
    Row row = a.batch.rows[t.y];
    int head = t.x - a.heads;
    int cell = a.window.tokens ? row.position % PAGE : a.batch.cell(row.sequence, row.position);
    void* pages = a.window.tokens ? window_page(a.window, a.batch.rows[row.first], row.position / PAGE) : a.cache;
    float* entry = (float*)t.shared;  // The key, and then the values.
    const float* values = a.v[t.y] + head * a.dim;
    float value_scale = a.norms_values ? inverse_rms(values, a.dim, a.eps) : 1.0f;
    EACH(i, a.dim) entry[a.dim + i] = values[i] * value_scale;
    rotate_head((F32*)entry, a.k[t.y] + head * a.dim, a.dim, a.k_norm, a.eps, a.rope, a.angles[t.y], 1.0f);
    sync_team();
    KvEntry<KV>(pages, cell, head, a.kv_heads, 2 * a.dim).store(entry, 2 * a.dim);
    // The mirror may hold this block as it was before.
    if (a.mirror.tags && team_rank() == 0) a.mirror.tags[a.mirror.place(cell)] = 0;
}

// For row y, the first teams finish a query head each, and the last caches the latent vector.
template <class KV>
FN void rotate_latent(const RotateLatent& a, Team t) {
    if (t.y >= *a.batch.size) return;
    int rotated = 2 * a.rope.pairs;
    int cols = a.rank + rotated;
    const float* angles = a.angles[t.y];
    if (t.x < a.heads) {
        float* out = a.out[t.y] + t.x * cols;
        const float* q = a.q[t.y] + (t.x + 1) * a.q_step - rotated;
        EACH(i, a.rank) out[i] *= a.scale;
        rotate_head((F32*)out + a.rank, q, rotated, nullptr, 0.0f, a.rope, angles, a.scale);
        return;
    }
    const float* kv = a.kv[t.y];
    float* entry = (float*)t.shared;
    float scale = inverse_rms(kv, a.rank, a.eps);
    EACH(i, a.rank) entry[i] = kv[i] * scale * a.norm[i];
    rotate_head((F32*)entry + a.rank, kv + a.rank, rotated, nullptr, 0.0f, a.rope, angles, 1.0f);
    sync_team();
    Row row = a.batch.rows[t.y];
    KvEntry<KV>(a.cache, a.batch.cell(row.sequence, row.position), 0, 1, cols).store(entry, cols);
}
