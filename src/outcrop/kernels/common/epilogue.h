// What follows a matmul in some models. The usual SwiGLU is no part of it, since matmuls apply that to their inputs.
#pragma once

// The form with tanh, which is the sigmoid of twice its argument.
FN float gelu(float x) { return x * sigmoid(x * (1.59576912f + 0.07135482f * x * x)); }

// The limit comes first in min() and max(), so that a NaN stays one.
FN float clamped_swiglu(float gate, float up, float limit) {
    gate = min(limit, gate);
    return gate * sigmoid(1.702f * gate) * (max(-limit, min(limit, up)) + 1);
}

FN float limited_swiglu(float gate, float up, float limit) {
    return silu(min(limit, gate)) * max(-limit, min(limit, up));
}

// Team x takes one row, and the teams along y share its columns.
FN void epilogue(const Epilogue& a, Team t) {
    if (t.x >= *a.size) return;
    int row = a.order ? a.order[t.x] : t.x;
    int expert = a.order ? a.experts[row] : 0;
    bool gated = a.function == GEGLU || a.function == CLAMPED_SWIGLU || a.function == LIMITED_SWIGLU;
    int cols = gated ? a.cols / 2 : a.cols;
    int share = ceil_div(cols, t.height);
    int first = t.y * share;
    int n = min(share, cols - first);
    for (int start = first; start < a.cols; start += cols) {
        float* y = a.y[row] + start;
        if (a.gains) {
            float first_gain = a.gains[expert][0];
            float last_gain = a.gains[expert][(a.cols - 1) / a.gain_cols];
            EACH(i, n) y[i] *= start + i < a.gain_cols ? first_gain : last_gain;
        }
        if (a.biases) {
            const float* bias = a.biases[expert] + start;
            EACH(i, n) y[i] += bias[i];
        }
    }
    float* y = a.y[row] + first;
    float limit = a.limit;
    if (a.function == GEGLU) {
        EACH(i, n) y[i] = gelu(y[i]) * y[cols + i];
    } else if (a.function == CLAMPED_SWIGLU) {
        EACH(i, n) y[i] = clamped_swiglu(y[i], y[cols + i], limit);
    } else if (a.function == LIMITED_SWIGLU) {
        EACH(i, n) y[i] = limited_swiglu(y[i], y[cols + i], limit);
    } else if (a.function == GELU) {
        EACH(i, n) y[i] = gelu(y[i]);
    } else if (a.function == EXACT_GELU) {
        EACH(i, n) y[i] *= 0.5f + 0.5f * erff(y[i] * 0.70710678f);
    } else if (a.function == SOFT_CAP) {
        // An infinite result is a fault, which the cap must not hide.
        EACH(i, n) y[i] = is_finite(y[i]) ? limit * (2 * sigmoid(2 * y[i] / limit) - 1) : y[i];
    }
}
