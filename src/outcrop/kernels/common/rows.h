// Kernels that treat each row alone. Like all of common/, they are written once for a team: a block of threads on
// the GPU, one thread on the CPU. See cuda/team.h for the vocabulary.
#pragma once

FN float inverse_rms(const float* x, int n, float eps) {
    return 1.0f / sqrtf(team_sum(n, [&](int i) { return x[i] * x[i]; }) / n + eps);
}

struct alignas(16) Chunk {
    u32 w[4];
};

// Part `part` of `parts`. Several loads are in flight at once, which matters over PCIe.
template <bool SWAP = false>
FN void copy_bytes(u8* target, const u8* source, i64 bytes, int part, int parts) {
    int chunks = (bytes + 15) / 16, share = ceil_div(ceil_div(chunks, parts), 8) * 8;
    int end = min(chunks, (part + 1) * share);
    for (int i = part * share + team_rank(); i < end; i += 4 * team_size()) {
        Chunk held[4];
        UNROLL for (int j = 0; j < 4; j++)
            held[j] = ((const Chunk*)source)[i + j * team_size() < end ? i + j * team_size() : i];
        UNROLL for (int j = 0; j < 4; j++) {
            int at = i + j * team_size();
            if (SWAP && at < end) ((Chunk*)source)[at] = ((Chunk*)target)[at];
            if (at < end) ((Chunk*)target)[at] = held[j];
        }
    }
}

FN void copy(const Copy& a, Team t) { copy_bytes(a.target, a.source, a.bytes, t.x, t.width); }

FN void move(const Move& a, Team t) {
    for (int i = t.y; i < *a.size; i += t.height) copy(a.copies[i], t);
}

// Only reads, to measure bandwidth.
FN void probe(const Copy& a, Team t) {
    int sectors = a.bytes / 32 / t.width;
    const u32* words = (const u32*)a.source + (i64)t.x * sectors * 8;
    u32 sum = team_sum(sectors, [&](int i) { return words[8 * i]; });
    if (sum == 1 && team_rank() == 0) *a.target = 0;
}

// Team x fills one copy of the row.
template <class F>
FN void unpack(const Unpack& a, Team t) {
    if (t.y >= *a.size) return;
    const u8* row = a.source + t.y * bytes_of<F>(a.cols);
    float* out = a.out[t.y] + t.x * a.cols;
    if constexpr (F::BLOCK == 1) {
        EACH(i, a.cols) out[i] = ((const F*)row)[i].get() * a.gain;
    } else {
        EACH(g, a.cols / 32) {
            Group<F> group(row, g, a.codebooks + F::CODEBOOK);
            UNROLL for (int i = 0; i < 32; i++) {
                int code = ((const u8*)&group.codes)[i];
                out[32 * g + i] = (group.scale[i / 16] * (code - F::BIAS) + group.offset[i / 16]) * a.gain;
            }
        }
    }
}

FN void gather(const Gather& a, Team t) {
    if (t.y >= *a.size) return;
    const float* x = a.x[a.index[t.y]];
    EACH(i, a.cols) a.out[t.y][i] = x[i];
}

// Team x takes one residual stream.
FN void norm(const Norm& a, Team t) {
    if (t.y >= *a.size) return;
    int at = t.x * a.cols;
    float* x = a.x[t.y] + at;
    if (a.addend.data) {
        const float* delta = a.addend[t.y];
        float gain = a.inject.data ? 2 * sigmoid(a.inject[t.y][t.x] / a.streams) : a.gain;
        EACH(i, a.cols) x[i] += gain * delta[i];
    }
    if (!a.weight) return;
    float scale = inverse_rms(x, a.cols, a.eps), *out = a.out[t.y] + at;
    EACH(i, a.cols) out[i] = x[i] * scale * a.weight[at + i];
}

// Team x takes a slice of the columns.
FN void hyper_mix(const HyperMix& a, Team t) {
    if (t.y >= *a.size) return;
    int share = ceil_div(a.cols, t.width), at = t.x * share, n = min(share, a.cols - at);
    float *sum = (float*)t.shared, *out = a.out[t.y] + at, mean = 1.0f / a.streams;
    EACH(i, n) sum[i] = 0;
    UNROLL_BY(4) for (int s = 0; s < a.streams; s++) {
        const float *gate = a.gate[t.y] + s * a.cols + at, *normed = a.normed[t.y] + s * a.cols + at;
        EACH(i, n) sum[i] += sigmoid(gate[i]) * normed[i];
    }
    EACH(i, n) out[i] = sum[i] * mean;
}

// Adds the gated n-gram value u to one stream, and leaves rms(u) * weight for the convolution.
FN void ngram_gate(const NgramGate& a, Team t) {
    if (t.y >= *a.size) return;
    int at = t.x * a.cols, n = a.cols;
    float *x = a.x[t.y] + at, *out = a.out[t.y] + at;
    const float *key = a.key[t.y] + at, *value = a.value[t.y];
    float s = team_sum(n, [&](int i) { return key[i] * a.key_norm[at + i] * x[i] * a.query_norm[at + i]; });
    s *= inverse_rms(key, n, a.eps) * inverse_rms(x, n, a.eps) / sqrtf(n);
    float gate = sigmoid(s == 0 ? 0 : copysignf(sqrtf(max(fabsf(s), 1e-6f)), s));
    EACH(i, n) out[i] = gate * value[i], x[i] += out[i];
    float scale = inverse_rms(out, n, a.eps);
    EACH(i, n) out[i] *= scale * a.out_norm[at + i];
}

// Team x takes one head, in place.
FN void gated_norm(const GatedNorm& a, Team t) {
    if (t.y >= *a.size) return;
    float* x = a.x[t.y] + t.x * a.cols;
    const float* gate = a.gate[t.y] + t.x * a.cols;
    float scale = inverse_rms(x, a.cols, a.eps);
    EACH(i, a.cols) x[i] *= scale * a.weight[i] * sigmoid(gate[i]) * (a.silu ? gate[i] : 1.0f);
}

// One value of a product's input.
FN float activate(const Matmul& a, float x, float up) {
    return a.swiglu ? silu(x) * up : a.silu_gain ? silu(x * a.silu_gain) : x;
}
