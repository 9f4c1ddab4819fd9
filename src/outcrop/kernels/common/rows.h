// Kernels that treat each row alone. Team y takes row y.
//
// Like all of common/, they are written once for a team: a block of threads on the GPU, and one thread on the CPU.
// cuda/team.h explains the vocabulary.
#pragma once

FN float inverse_rms(const float* x, int n, float eps) {
    return rms_scale(team_sum(n, [&](int i) { return x[i] * x[i]; }), n, eps);
}

// Dequantises a row. Team x fills the x-th copy of it.
template <class F>
FN void unpack(const Unpack& a, Team t) {
    if (t.y >= *a.size) return;
    const u8* row = a.source + t.y * bytes_of<F>(a.cols);
    float* out = a.out[t.y] + t.x * a.cols;
    if constexpr (is_quantized<F>) {
        EACH(g, a.cols / GROUP) {
            Group<F> group(row, g, a.codebooks + F::CODEBOOK);
            UNROLL for (int i = 0; i < GROUP; i++) {
                int code = ((const u8*)&group.codes)[i];
                int half = i / (GROUP / 2);
                out[GROUP * g + i] = (group.scale[half] * (code - F::BIAS) + group.offset[half]) * a.gain;
            }
        }
    } else {
        EACH(i, a.cols) out[i] = ((const F*)row)[i].get() * a.gain;
    }
}

FN void gather(const Gather& a, Team t) {
    if (t.y >= *a.size) return;
    const float* x = a.x[a.index[t.y]];
    EACH(i, a.cols) a.out[t.y][i] = x[i];
}

FN float addend_gain(const Norm& a, int row, int stream) {
    return a.inject ? inject_gain(a.inject[row][stream], a.streams) : a.gain;
}

// Team x takes one residual stream.
FN void norm(const Norm& a, Team t) {
    if (t.y >= *a.size) return;
    int first = t.x * a.cols;
    float* x = a.x[t.y] + first;
    if (a.addend) {
        const float* addend = a.addend[t.y];
        float gain = addend_gain(a, t.y, t.x);
        EACH(i, a.cols) x[i] += gain * addend[i];
    }
    if (!a.weight) return;
    float scale = inverse_rms(x, a.cols, a.eps);
    float* out = a.out[t.y] + first;
    EACH(i, a.cols) out[i] = x[i] * scale * a.weight[first + i];
}

// What a gated norm multiplies a value by, where `weight` includes the norm's scale.
FN float gated_weight(const GatedNorm& a, float weight, float gate) {
    return weight * sigmoid(gate) * (a.silu ? gate : 1.0f);
}

// Team x takes one head, in place.
FN void gated_norm(const GatedNorm& a, Team t) {
    if (t.y >= *a.size) return;
    float* x = a.x[t.y] + t.x * a.cols;
    const float* gate = a.gate[t.y] + t.x * a.cols;
    float scale = inverse_rms(x, a.cols, a.eps);
    EACH(i, a.cols) x[i] *= gated_weight(a, scale * a.weight[i], gate[i]);
}

// Gates the n-gram's value by how well its key matches stream x, and adds it to that stream. `out` receives the gated
// value's norm, which a convolution takes next.
FN void ngram_gate(const NgramGate& a, Team t) {
    if (t.y >= *a.size) return;
    int first = t.x * a.cols;
    int n = a.cols;
    float* x = a.x[t.y] + first;
    float* out = a.out[t.y] + first;
    const float* key = a.key[t.y] + first;
    const float* value = a.value[t.y];
    float score = team_sum(n, [&](int i) { return key[i] * a.key_norm[first + i] * x[i] * a.query_norm[first + i]; });
    score *= inverse_rms(key, n, a.eps) * inverse_rms(x, n, a.eps) / sqrtf(n);
    float signed_root = score == 0 ? 0 : copysignf(sqrtf(max(fabsf(score), 1e-6f)), score);
    float gate = sigmoid(signed_root);
    EACH(i, n) {
        out[i] = gate * value[i];
        x[i] += out[i];
    }
    float scale = inverse_rms(out, n, a.eps);
    EACH(i, n) out[i] *= scale * a.out_norm[first + i];
}
