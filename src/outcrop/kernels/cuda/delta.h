// The gated delta rule with the state in registers. A value's column of the state depends on no other.
#pragma once

// 8 lanes hold two columns, each lane every eighth four of their keys.
template <int KEYS>
struct Columns {
    static constexpr int N = KEYS / 32;
    float4 s[2][N];
    int first;  // counted over all heads

    FN float4* at(float* slot, int c, int i) const { return (float4*)(slot + (first + c) * KEYS) + 8 * i + lane() % 8; }

    template <class Visit>
    FN void each(Visit visit) {
        UNROLL for (int c = 0; c < 2; c++) UNROLL
            for (int i = 0; i < N; i++) visit(c, i);
    }

    FN void load(View state, int slot) {
        each([&](int c, int i) { s[c][i] = slot < 0 ? float4{0, 0, 0, 0} : __ldcs(at(state[slot], c, i)); });
    }

    FN void store(float* slot) {
        each([&](int c, int i) { __stcs(at(slot, c, i), s[c][i]); });
    }

    // `v` and `out` begin at these two columns.
    FN void advance(const float4* query, const float4* key, const float* v, float beta, float decay, float* out) {
        auto dot = [](float4 x, float4 y) { return x.x * y.x + x.y * y.y + (x.z * y.z + x.w * y.w); };
        float4 k[N], q[N];
        float read[2] = {};
        int part = lane() % 8;
        UNROLL for (int i = 0; i < N; i++)
            k[i] = key[8 * i + part], q[i] = query[8 * i + part];
        UNROLL for (int c = 0; c < 2; c++) {
            float known = 0;
            UNROLL for (int i = 0; i < N; i++)
                known += dot(s[c][i], k[i]);
            float change = beta * (v[c] - decay * warp_reduce<8>(known, Add{}));
            UNROLL for (int i = 0; i < N; i++) {
                float4 old = s[c][i];
                s[c][i] = {old.x * decay + change * k[i].x, old.y * decay + change * k[i].y,
                           old.z * decay + change * k[i].z, old.w * decay + change * k[i].w};
                read[c] += dot(s[c][i], q[i]);
            }
            read[c] = warp_reduce<8>(read[c], Add{});
        }
        if (part < 2) out[part] = (part ? read[1] : read[0]) * (1 / sqrtf(KEYS));
    }
};

template <int KEYS, int VALUES>
struct DeltaToken {
    float4 q[KEYS / 4], k[KEYS / 4];
    float v[VALUES], beta, decay;
    i64 mark;
};

// A block of 64 threads takes 16 columns of one head through all the tokens.
template <int KEYS>
FN void delta_columns(const Delta& a, Team t) {
    constexpr int RUN = 8;  // tokens fetched at once
    __shared__ DeltaToken<KEYS, 16> tokens[2][RUN];
    Row seq = a.batch.sequences[t.y];
    if (!seq.count) return await_inputs();
    int head = 16 * t.x / a.value_dim, col = team_rank() / 8 * 2;
    float beta, alpha;
    i64 mark;
    auto fetch = [&](int first) {
        int n = min(RUN, seq.count - first);
        int key_head = head % a.key_heads;
        for (int j = 0; j < n; j++) {
            const float* x = a.qkv[seq.first + first + j];
            auto& token = tokens[first / RUN & 1][j];
            EACH(i, KEYS / 2)
                copy_async(token.q + i, x + (key_head + i / (KEYS / 4) * a.key_heads) * KEYS + i % (KEYS / 4) * 4);
            if (team_rank() < 4)
                copy_async(token.v + 4 * team_rank(), x + 2 * a.key_heads * KEYS + 16 * t.x + 4 * team_rank());
        }
        int r = seq.first + first + team_rank();
        if (team_rank() < n) beta = a.beta[r][head], alpha = a.alpha[r][head], mark = a.batch.rows[r].mark;
    };
    Columns<KEYS> state{{}, 16 * t.x + col};
    state.load(a.state, seq.state_in);
    await_inputs();
    fetch(0);
    for (int first = 0; first < seq.count; first += RUN) {
        auto* run = tokens[first / RUN & 1];
        int n = min(RUN, seq.count - first);
        if (team_rank() < n)
            run[team_rank()].beta = sigmoid(beta), run[team_rank()].decay = expf(log_decay(a, head, alpha)),
            run[team_rank()].mark = mark;
        wait_copies();
        sync_team();
        fetch(first + RUN);
        UNROLL_BY(2) for (int j = 0; j < n; j++) {
            const auto& token = run[j];
            float* out = a.out[seq.first + first + j] + state.first;
            state.advance(token.q, token.k, token.v + col, token.beta, token.decay, out);
            if (token.mark) state.store(a.state[seq.state_out] + token.mark);
        }
    }
    state.store(a.state[seq.state_out]);
}

// The convolution, the rule and the gated norm of one head of 128 by 128, for up to 8 tokens, in 8 warps. The second
// half of the state waits in shared memory, which leaves the next product registers enough to start its fetches.
FN void delta_net(const DeltaNet& args, Team t) {
    __shared__ DeltaToken<128, 128> tokens[8];
    __shared__ Vec4 outs[8][32];
    const Delta& a = args.delta;
    Row seq = a.batch.sequences[t.y];
    if (!seq.count) return await_inputs();
    int col = team_rank() / 8 * 2, part = warp() % 3;  // six warps convolve the queries, keys and values
    Columns<128> state{{}, 128 * t.x + 64 + col};
    auto waiting = [&](int c, int i) { return (float4*)t.shared + (4 * c + i) * 256 + team_rank(); };
    if (seq.state_in >= 0)
        state.each([&](int c, int i) { copy_async(waiting(c, i), state.at(a.state[seq.state_in], c, i)); });
    state.first -= 64, state.load(a.state, seq.state_in);
    int head = part * a.key_heads + (part < 2 ? t.x % a.key_heads : t.x);
    Convolver convolve(args.conv, 128 * head + 4 * lane(), seq.state_in);
    Vec4 weight = Vec4::at(args.norm.weight + 4 * lane());
    prefetch(a.rate + t.x), prefetch(a.bias + t.x);
    await_inputs();
    int own = seq.first + min(warp(), seq.count - 1), at = 128 * t.x + 4 * lane();
    Vec4 gate = Vec4::at(args.norm.gate[own] + at);
    if (warp() < 6) {
        UNROLL_BY(1) for (int j = warp() / 3; j < seq.count; j += 2) {
            seq.mark = a.batch.rows[seq.first + j].mark;
            convolve(seq.first + j, seq, false).put((float*)(tokens + j) + 128 * part + 4 * lane());
            if (part == 2 || t.x < a.key_heads) convolve.save(seq.first + j, seq);
        }
    } else if (int r = seq.first + lane(); warp() == 6 && lane() < seq.count) {
        auto& token = tokens[lane()];
        token.beta = sigmoid(a.beta[r][t.x]), token.decay = expf(log_decay(a, t.x, a.alpha[r][t.x]));
        token.mark = a.batch.rows[r].mark;
    }
    wait_copies();
    sync_team();
    UNROLL_BY(1) for (; col < 128; col += 64, state.first += 64) {
        if (col >= 64) state.each([&](int c, int i) { state.s[c][i] = seq.state_in < 0 ? float4{} : *waiting(c, i); });
        UNROLL_BY(1) for (int j = 0; j < seq.count; j++) {
            const auto& token = tokens[j];
            state.advance(token.q, token.k, token.v + col, token.beta, token.decay, (float*)outs[j] + col);
            if (token.mark) state.store(a.state[seq.state_out] + token.mark);
        }
        state.store(a.state[seq.state_out]);
    }
    sync_team();
    if (warp() < seq.count) gated(args.norm, outs[warp()][lane()], gate, weight).put(a.out[own] + at);
}
