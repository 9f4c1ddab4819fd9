// What a vision tower needs besides matmuls and attention. Team y takes row y, which is one patch of the image.
#pragma once

// A row becomes its patch's pixels: all the red ones line by line, then the green, and then the blue.
FN void cut_patches(const CutPatches& a, Team t) {
    if (t.y >= *a.size) return;
    Patch patch = a.patches[t.y];
    int area = a.side * a.side;
    for (int colour = 0; colour < 3; colour++) {
        EACH(i, area) {
            int line = patch.row * a.side + i / a.side;
            int col = patch.col * a.side + i % a.side;
            float value = a.pixels[3 * ((i64)line * *a.image_width + col) + colour];
            a.out[t.y][colour * area + i] = value * a.gains[colour] + a.biases[colour];
        }
    }
}

FN void add_positions(const AddPositions& a, Team t) {
    if (t.y >= *a.size) return;
    const Patch& patch = a.patches[t.y];
    for (int tap = 0; tap < 4; tap++) {
        float weight = patch.weights[tap];
        const float* position = a.table[patch.taps[tap]];
        EACH(i, a.cols) a.x[t.y][i] += weight * position[i];
    }
}

// Half of the pairs follow one of the patch's coordinates, and half the other, with the same frequencies.
FN void patch_angles(const PatchAngles& a, Team t) {
    if (t.y >= *a.size) return;
    const Patch& patch = a.patches[t.y];
    int half = a.pairs / 2;
    EACH(i, a.pairs) {
        bool follows_col = a.col_first ? i < half : i >= half;
        float angle = (follows_col ? patch.col : patch.row) * a.frequencies[i % half];
        a.out[t.y][i] = cosf(angle);
        a.out[t.y][a.pairs + i] = sinf(angle);
    }
}

FN void layer_norm(const LayerNorm& a, Team t) {
    if (t.y >= *a.size) return;
    const float* x = a.x[t.y];
    float mean = team_sum(a.cols, [&](int i) { return x[i]; }) / a.cols;
    float squares = team_sum(a.cols, [&](int i) { return (x[i] - mean) * (x[i] - mean); });
    float scale = rms_scale(squares, a.cols, a.eps);
    EACH(i, a.cols) a.out[t.y][i] = (x[i] - mean) * scale * a.weight[i] + a.bias[i];
}

// Norms, rotates and scales one head of queries or keys, and pads it with zeros.
FN void place_head(float* out, const float* x, const float* weight, float scale, const SplitHeads& a, int row) {
    if (weight) scale *= inverse_rms(x, a.dim, a.eps);
    int pairs = a.dim / 2;
    int section_pairs = pairs / a.sections;
    EACH(pair, pairs) {
        int i = pair / section_pairs * 2 * section_pairs + pair % section_pairs;
        int j = i + section_pairs;
        float cos = a.angles ? a.angles[row][pair] : 1.0f;
        float sin = a.angles ? a.angles[row][pairs + pair] : 0.0f;
        float first = x[i] * scale * (weight ? weight[i] : 1.0f);
        float second = x[j] * scale * (weight ? weight[j] : 1.0f);
        out[i] = first * cos - second * sin;
        out[j] = second * cos + first * sin;
    }
    EACH(i, a.padded_dim - a.dim) out[a.dim + i] = 0;
}

// Team x takes one head.
template <class KV>
FN void split_heads(const SplitHeads& a, Team t) {
    if (t.y >= *a.size) return;
    const float* q = a.qkv[t.y] + t.x * a.dim;
    const float* k = q + a.heads * a.dim;
    const float* v = k + a.heads * a.dim;
    float* entry = (float*)t.shared;  // The key, and then the values.
    place_head(a.queries[t.y] + t.x * a.padded_dim, q, a.q_norm, a.scale, a, t.y);
    place_head(entry, k, a.k_norm, 1.0f, a, t.y);
    float value_scale = a.norms_values ? inverse_rms(v, a.dim, a.eps) : 1.0f;
    EACH(i, a.padded_dim) entry[a.padded_dim + i] = i < a.dim ? v[i] * value_scale : 0;
    sync_team();
    KvEntry<KV>(a.cache, t.y, t.x, a.heads, 2 * a.padded_dim).store(entry, 2 * a.padded_dim);
}

FN void join_heads(const JoinHeads& a, Team t) {
    if (t.y >= *a.size) return;
    EACH(i, a.heads * a.dim) a.out[t.y][i] = a.x[t.y][i / a.dim * a.padded_dim + i % a.dim];
}

FN void pool_rows(const PoolRows& a, Team t) {
    if (t.y >= *a.size) return;
    EACH(i, a.cols) {
        float sum = 0;
        for (int row = t.y * a.group; row < (t.y + 1) * a.group; row++) sum += a.x[row][i];
        a.out[t.y][i] = sum * a.gains[i] + a.biases[i];
    }
}

// This one runs in the language model. Team x fills the x-th copy of the row.
FN void insert_images(const InsertImages& a, Team t) {
    if (t.y >= *a.batch.size || !a.batch.rows[t.y].image_left) return;
    EACH(i, a.cols) a.x[t.y][t.x * a.cols + i] = a.embeddings[t.y][i];
}
