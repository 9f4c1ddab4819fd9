// Hyper-connections, with which Flash-Next keeps several residual streams in place of one. A block reads them so:
//
//   normed           = each stream's rms_norm * weight
//   [low | inject]   = normed . down^T
//   gate             = silu(low / streams) . up^T
//   the block's input = the mean over the streams of normed * sigmoid(gate)        (the "mix")
//
// Afterwards each stream gains the block's output times inject_gain(). The next norm adds that.
//
// In the plain form these are a norm, two matmuls and hyper_mix. The GPU saves launches in two ways: its matmuls can
// end with the mix (cuda/matmul.h), and for a few tokens two kernels do it all (cuda/hyper.h).
#pragma once

FN float inject_gain(float inject, int streams) { return 2 * sigmoid(inject / streams); }

// Team x takes a slice of the columns of row y.
FN void hyper_mix(const HyperMix& a, Team t) {
    if (t.y >= *a.size) return;
    int share = ceil_div(a.cols, t.width);
    int first = t.x * share;
    int n = min(share, a.cols - first);
    float* sum = (float*)t.shared;
    float* out = a.out[t.y] + first;
    float mean = 1.0f / a.streams;
    EACH(i, n) sum[i] = 0;
    UNROLL_BY(4) for (int stream = 0; stream < a.streams; stream++) {
        const float* gate = a.gate[t.y] + stream * a.cols + first;
        const float* normed = a.normed[t.y] + stream * a.cols + first;
        EACH(i, n) sum[i] += sigmoid(gate[i]) * normed[i];
    }
    EACH(i, n) out[i] = sum[i] * mean;
}
