// How a router weights the experts that it has chosen. Each device has a choose() of its own.
#pragma once

// `top` is the logit of the first choice.
FN float raw_weight(const Route& a, float logit, float top) { return a.bias ? sigmoid(logit) : fast_exp(logit - top); }

// A row's sigmoids may all be zero.
FN float final_weight(const Route& a, float raw, float sum) {
    return max(MIN_ROUTER_WEIGHT, raw / (sum + 1e-20f) * a.total);
}
