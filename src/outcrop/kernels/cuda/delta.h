// The gated delta rule with the state in registers. A value's column of the state depends on no other, so a block
// of 64 threads takes 16 columns of one head through all the tokens: 8 lanes to each two columns.
#pragma once

template <int KEYS> FN void delta_columns(const Delta& a, Team t) {
    constexpr int RUN = 8, N = KEYS / 32;  // tokens fetched at once; float4s per lane and column
    struct Token {
        float4 q[KEYS / 4], k[KEYS / 4];
        float v[16], beta, decay;
        i64 mark;
    };
    __shared__ Token tokens[2][RUN];
    Row seq = a.batch.sequences[t.y];
    if (!seq.count) return begin();
    int head = 16 * t.x / a.value_dim, part = lane() % 8, col = member() / 8 * 2;
    float beta, alpha;
    i64 mark;
    auto fetch = [&](int first) {
        int n = least(RUN, seq.count - first);
        int key_head = head % a.key_heads;
        for (int j = 0; j < n; j++) {
            const float* x = a.qkv[seq.first + first + j];
            Token& token = tokens[first / RUN & 1][j];
            EACH(i, KEYS / 2)
                copy_async(token.q + i,
                           x + (key_head + i / (KEYS / 4) * a.key_heads) * KEYS + i % (KEYS / 4) * 4);
            if (member() < 4) copy_async(token.v + 4 * member(), x + 2 * a.key_heads * KEYS + 16 * t.x + 4 * member());
        }
        int r = seq.first + first + member();
        if (member() < n) beta = a.beta[r][head], alpha = a.alpha[r][head], mark = a.batch.rows[r].mark;
    };
    auto state = [&](float* slot, int c, int i) {
        return (float4*)(slot + (16 * t.x + col + c) * KEYS) + 8 * i + part;
    };
    auto dot = [](float4 x, float4 y) { return x.x * y.x + x.y * y.y + (x.z * y.z + x.w * y.w); };
    float4 s[2][N];
    UNROLL for (int c = 0; c < 2; c++)
        UNROLL for (int i = 0; i < N; i++)
            s[c][i] = seq.state_in < 0 ? float4{0, 0, 0, 0} : __ldcs(state(a.state[seq.state_in], c, i));
    begin();
    fetch(0);
    auto store = [&](float* slot) {
        UNROLL for (int c = 0; c < 2; c++)
            UNROLL for (int i = 0; i < N; i++) __stcs(state(slot, c, i), s[c][i]);
    };
    for (int first = 0; first < seq.count; first += RUN) {
        Token* run = tokens[first / RUN & 1];
        int n = least(RUN, seq.count - first);
        if (member() < n)
            run[member()].beta = sigmoid(beta), run[member()].decay = expf(log_decay(a, head, alpha)),
            run[member()].mark = mark;
        finish_copies();
        sync();
        fetch(first + RUN);
        UNROLL_BY(2) for (int j = 0; j < n; j++) {
            const Token& token = run[j];
            float4 k[N], q[N];
            float decay = token.decay, out[2] = {};
            UNROLL for (int i = 0; i < N; i++) k[i] = token.k[8 * i + part], q[i] = token.q[8 * i + part];
            UNROLL for (int c = 0; c < 2; c++) {
                float known = 0;
                UNROLL for (int i = 0; i < N; i++) known += dot(s[c][i], k[i]);
                float change = token.beta * (token.v[col + c] - decay * across_lanes<8>(known, Add{}));
                UNROLL for (int i = 0; i < N; i++) {
                    float4 old = s[c][i];
                    s[c][i] = {old.x * decay + change * k[i].x, old.y * decay + change * k[i].y,
                               old.z * decay + change * k[i].z, old.w * decay + change * k[i].w};
                    out[c] += dot(s[c][i], q[i]);
                }
                out[c] = across_lanes<8>(out[c], Add{});
            }
            if (part < 2)
                a.out[seq.first + first + j][16 * t.x + col + part] = (part ? out[1] : out[0]) * (1 / sqrtf(KEYS));
            if (token.mark) store(a.state[seq.state_out] + token.mark);
        }
    }
    store(a.state[seq.state_out]);
}
