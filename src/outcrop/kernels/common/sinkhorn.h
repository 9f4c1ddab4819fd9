// Sinkhorn hyper-connections, with which DeepSeek V4 and GLM-5.3 keep four residual streams. One matmul of all the
// streams gives a row's `mixes`, which are divided by the streams' RMS, scaled and biased. They have three parts:
//
//   pre     The block's input is rms_norm(the sum over s of (sigmoid(pre[s]) + eps) * stream s).
//   post    Afterwards stream d gains the block's output times 2 * sigmoid(post[d]).
//   blend   Stream d also takes blend[s][d] of stream s, once Sinkhorn's rounds have made rows and columns sum to 1.
#pragma once

constexpr int POST_MIXES = HYPER_STREAMS;  // The first column of each part but the first.
constexpr int BLEND_MIXES = 2 * HYPER_STREAMS;

#define STREAMS(s) UNROLL for (int s = 0; s < HYPER_STREAMS; s++)

// Turns logits into the blend: a softmax of each row, and then columns and rows are divided by their sums in turn.
FN void sinkhorn(float (&blend)[HYPER_STREAMS][HYPER_STREAMS], int rounds, float eps) {
    STREAMS(s) {
        float top = blend[s][0];
        STREAMS(d) top = max(top, blend[s][d]);
        float sum = 0;
        STREAMS(d) {
            blend[s][d] = expf(blend[s][d] - top);
            sum += blend[s][d];
        }
        STREAMS(d) blend[s][d] = blend[s][d] * fast_divide(1, sum) + eps;
    }
    for (int round = 1;; round++) {
        STREAMS(d) {
            float sum = eps;
            STREAMS(s) sum += blend[s][d];
            float inverse = fast_divide(1, sum);
            STREAMS(s) blend[s][d] *= inverse;
        }
        if (round >= rounds) return;
        STREAMS(s) {
            float sum = eps;
            STREAMS(d) sum += blend[s][d];
            float inverse = fast_divide(1, sum);
            STREAMS(d) blend[s][d] *= inverse;
        }
    }
}

// One row's mixes. `inverse` is 1 over the RMS of its streams.
struct Mixes {
    const ReadStreams& a;
    int row;
    float inverse;

    FN float logit(int part, int i) const { return a.mixes[row][i] * inverse * a.scales[part] + a.biases[i]; }
    FN float share(int stream) const { return a.mixes ? sigmoid(logit(0, stream)) + a.eps : 1.0f / HYPER_STREAMS; }

    // One thread replaces the logits of `post` and `blend` by their values.
    FN void prepare_for_writing() const {
        if (!a.rounds || team_rank() != 0) return;
        float post[HYPER_STREAMS];
        float blend[HYPER_STREAMS][HYPER_STREAMS];
        STREAMS(s) {
            post[s] = logit(1, POST_MIXES + s);
            STREAMS(d) blend[s][d] = logit(2, BLEND_MIXES + HYPER_STREAMS * s + d);
        }
        sinkhorn(blend, a.rounds, a.eps);
        STREAMS(s) {
            a.mixes[row][POST_MIXES + s] = 2 * sigmoid(post[s]);
            STREAMS(d) a.mixes[row][BLEND_MIXES + HYPER_STREAMS * s + d] = blend[s][d];
        }
    }
};

// A team takes row y.
FN void read_streams(const ReadStreams& a, Team t) {
    if (t.y >= *a.size) return;
    const float* x = a.x[t.y];
    float* out = a.out[t.y];
    Mixes mixes{a, t.y, a.mixes ? inverse_rms(x, HYPER_STREAMS * a.cols, a.norm_eps) : 0};
    float shares[HYPER_STREAMS];
    STREAMS(s) shares[s] = mixes.share(s);
    EACH(i, a.cols) {
        float sum = 0;
        STREAMS(s) sum += shares[s] * x[s * a.cols + i];
        out[i] = sum;
    }
    float scale = inverse_rms(out, a.cols, a.norm_eps);
    EACH(i, a.cols) out[i] *= scale * a.weight[i];
    mixes.prepare_for_writing();
}

// Team x takes a slice of the columns of row y, in every stream.
FN void write_streams(const WriteStreams& a, Team t) {
    if (t.y >= *a.size) return;
    int share = ceil_div(a.cols, t.width);
    int first = t.x * share;
    float* x = a.x[t.y] + first;
    const float* delta = a.delta[t.y] + first;
    float post[HYPER_STREAMS];
    float blend[HYPER_STREAMS][HYPER_STREAMS];
    STREAMS(s) {
        post[s] = a.mixes[t.y][POST_MIXES + s];
        STREAMS(d) blend[s][d] = a.mixes[t.y][BLEND_MIXES + HYPER_STREAMS * s + d];
    }
    EACH(i, min(share, a.cols - first)) {
        float sums[HYPER_STREAMS];
        STREAMS(d) sums[d] = post[d] * delta[i];
        STREAMS(s) {
            STREAMS(d) sums[d] += blend[s][d] * x[s * a.cols + i];
        }
        STREAMS(d) x[d * a.cols + i] = sums[d];
    }
}
