// The gated delta rule (see common/recurrent.h), token by token, with the state in registers.
//
// Each value has a row of the state that depends on no other, so the values can be shared out freely.
#pragma once

FN float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }

// The state of two neighbouring values, in 8 lanes. Each lane has every eighth four of the keys.
template <int KEYS>
struct StatePair {
    static constexpr int LANES_PER_PAIR = 8;
    static constexpr int FOURS = KEYS / 4 / LANES_PER_PAIR;
    float4 s[2][FOURS];
    int first;  // The first of the two values, counted over all heads.

    FN float4* at(float* slot, int value, int i) const {
        return (float4*)(slot + (first + value) * KEYS) + LANES_PER_PAIR * i + lane() % LANES_PER_PAIR;
    }

    template <class Visit>
    FN void each(Visit visit) {
        UNROLL for (int value = 0; value < 2; value++) {
            UNROLL for (int i = 0; i < FOURS; i++)
                visit(value, i);
        }
    }

    // A state is touched once in a step, so these ask the caches not to keep it.
    FN void load(View state, int slot) {
        each(
            [&](int value, int i) { s[value][i] = slot < 0 ? float4{0, 0, 0, 0} : __ldcs(at(state[slot], value, i)); });
    }

    FN void store(float* slot) {
        each([&](int value, int i) { __stcs(at(slot, value, i), s[value][i]); });
    }

    // Multiplies each key's column by its own factor.
    FN void fade(const float4* factors) {
        each([&](int value, int i) {
            float4 by = factors[LANES_PER_PAIR * i + lane() % LANES_PER_PAIR];
            s[value][i] = times(s[value][i], by);
        });
    }

    // Takes one token. `v` and `out` begin at these two values.
    FN void advance(const float4* query, const float4* key, const float* v, float beta, float decay, float* out) {
        auto dot = [](float4 x, float4 y) { return x.x * y.x + x.y * y.y + (x.z * y.z + x.w * y.w); };
        float4 k[FOURS], q[FOURS];
        float result[2] = {};
        int part = lane() % LANES_PER_PAIR;
        UNROLL for (int i = 0; i < FOURS; i++) {
            k[i] = key[LANES_PER_PAIR * i + part];
            q[i] = query[LANES_PER_PAIR * i + part];
        }
        UNROLL for (int value = 0; value < 2; value++) {
            float recalled = 0;
            UNROLL for (int i = 0; i < FOURS; i++)
                recalled += dot(s[value][i], k[i]);
            float change = beta * (v[value] - decay * warp_reduce<LANES_PER_PAIR>(recalled, Add{}));
            UNROLL for (int i = 0; i < FOURS; i++) {
                float4 old = s[value][i];
                s[value][i] = {old.x * decay + change * k[i].x, old.y * decay + change * k[i].y,
                               old.z * decay + change * k[i].z, old.w * decay + change * k[i].w};
                result[value] += dot(s[value][i], q[i]);
            }
            result[value] = warp_reduce<LANES_PER_PAIR>(result[value], Add{});
        }
        if (part < 2) out[part] = (part == 0 ? result[0] : result[1]) * (1 / sqrtf(KEYS));
    }
};

// What the rule needs of one token, in shared memory.
template <int KEYS, int VALUES>
struct DeltaToken {
    float4 q[KEYS / 4], k[KEYS / 4];
    float v[VALUES], beta, decay;
    i64 mark;

    FN void set_gates(const Delta& a, int head, float raw_beta, float alpha) {
        beta = sigmoid(raw_beta);
        decay = expf(log_decay(a, head, alpha));
    }
};

// A block of 64 threads takes 16 values of one head through all the tokens of sequence y. While it works on one run of
// tokens, the next is on its way. With a decay per channel, dynamic shared memory holds the factors of both runs.
template <int KEYS, bool PER_CHANNEL = false>
FN void delta_columns(const Delta& a, Team t) {
    constexpr int VALUES = 16, RUN = 8;
    __shared__ DeltaToken<KEYS, VALUES> tokens[2][RUN];
    Row seq = a.batch.sequences[t.y];
    if (!seq.count) return await_inputs();
    int first_value = VALUES * t.x;
    int head = first_value / a.value_dim;
    int own_value = team_rank() / 8 * 2;
    auto factors = [&](int token) { return (float4*)t.shared + token % (2 * RUN) * (KEYS / 4); };

    // Thread j holds these for token j of the run that is on its way.
    float beta, alpha;
    i64 mark;
    auto fetch = [&](int first) {
        int n = min(RUN, seq.count - first);
        int key_head = a.key_head(head);
        for (int j = 0; j < n; j++) {
            const float* x = a.qkv[seq.first + first + j];
            auto& token = tokens[(first / RUN) & 1][j];
            // The key follows the query in `token`, so one loop fetches both.
            EACH(i, 2 * KEYS / 4) {
                copy_async(token.q + i, x + (key_head + i / (KEYS / 4) * a.key_heads) * KEYS + i % (KEYS / 4) * 4);
            }
            if constexpr (PER_CHANNEL) {
                EACH(i, KEYS / 4)
                    copy_async(factors(first + j) + i, a.alpha[seq.first + first + j] + head * KEYS + 4 * i);
            }
            if (team_rank() < VALUES / 4) {
                copy_async(token.v + 4 * team_rank(), x + 2 * a.key_heads * KEYS + first_value + 4 * team_rank());
            }
        }
        int r = seq.first + first + team_rank();
        if (team_rank() < n) {
            beta = a.beta[r][head];
            if constexpr (!PER_CHANNEL) alpha = a.alpha[r][head];
            mark = a.batch.rows[r].mark;
        }
    };

    StatePair<KEYS> state{{}, first_value + own_value};
    state.load(a.state, seq.state_in);
    await_inputs();
    fetch(0);
    for (int first = 0; first < seq.count; first += RUN) {
        auto* run = tokens[(first / RUN) & 1];
        int n = min(RUN, seq.count - first);
        if (team_rank() < n) {
            if constexpr (PER_CHANNEL) {
                run[team_rank()].beta = sigmoid(beta);
            } else {
                run[team_rank()].set_gates(a, head, beta, alpha);
            }
            run[team_rank()].mark = mark;
        }
        wait_copies();
        sync_team();
        fetch(first + RUN);
        UNROLL_BY(2) for (int j = 0; j < n; j++) {
            const auto& token = run[j];
            float* out = a.out[seq.first + first + j] + state.first;
            if constexpr (PER_CHANNEL) state.fade(factors(first + j));
            state.advance(token.q, token.k, token.v + own_value, token.beta, PER_CHANNEL ? 1 : token.decay, out);
            if (token.mark) state.store(a.state[seq.state_out] + token.mark);
        }
    }
    state.store(a.state[seq.state_out]);
}

// The convolution, the rule and the gated norm in one kernel. A block of 8 warps takes head x of sequence y, which has
// up to 8 tokens. It holds half of the head's state at a time. The second half waits in shared memory, which leaves the
// next matmul enough registers to start beside this kernel.
FN void delta_net(const DeltaNet& args, Team t) {
    constexpr int DIM = WARP_COLS, MAX_TOKENS = 8, THREADS = 256;
    constexpr int CONV_WARPS = 6;  // They are two sets of three, which take the even tokens and the odd ones.
    enum { QUERY, KEY, VALUE, PARTS };
    __shared__ DeltaToken<DIM, DIM> tokens[MAX_TOKENS];
    __shared__ Vec4 outs[MAX_TOKENS][32];
    const Delta& a = args.delta;
    Row seq = a.batch.sequences[t.y];
    if (!seq.count) return await_inputs();

    // The state and the weights are fetched while the previous kernel ends.
    int own_value = team_rank() / 8 * 2;
    int part = warp() % PARTS;
    StatePair<DIM> state{{}, DIM * t.x + DIM / 2 + own_value};
    auto parked = [&](int value, int i) {
        return (float4*)t.shared + (state.FOURS * value + i) * THREADS + team_rank();
    };
    if (seq.state_in >= 0) {
        state.each([&](int value, int i) { copy_async(parked(value, i), state.at(a.state[seq.state_in], value, i)); });
    }
    state.first -= DIM / 2;
    state.load(a.state, seq.state_in);
    int conv_head = part * a.key_heads + (part < VALUE ? a.key_head(t.x) : t.x);
    Convolver convolve(args.conv, DIM * conv_head + 4 * lane(), seq.state_in);
    Vec4 weight = Vec4::at(args.norm.weight + 4 * lane());
    prefetch(a.rate + t.x);
    prefetch(a.bias + t.x);
    await_inputs();

    // For the norm at the end, each warp takes one token.
    int norm_row = seq.first + min(warp(), seq.count - 1);
    int norm_col = DIM * t.x + 4 * lane();
    Vec4 gate = Vec4::at(args.norm.gate[norm_row] + norm_col);
    if (warp() < CONV_WARPS) {
        UNROLL_BY(1) for (int j = warp() / PARTS; j < seq.count; j += CONV_WARPS / PARTS) {
            int r = seq.first + j;
            seq.mark = a.batch.rows[r].mark;
            convolve(r, seq, false).put((float*)(tokens + j) + DIM * part + 4 * lane());
            // Several blocks convolve each key head, and the first of them saves its history.
            if (part == VALUE || a.is_first_of_key_head(t.x)) convolve.save(r, seq);
        }
    } else if (warp() == CONV_WARPS && lane() < seq.count) {
        int r = seq.first + lane();
        tokens[lane()].set_gates(a, t.x, a.beta[r][t.x], a.alpha[r][t.x]);
        tokens[lane()].mark = a.batch.rows[r].mark;
    }
    wait_copies();
    sync_team();

    UNROLL_BY(1) for (; own_value < DIM; own_value += DIM / 2, state.first += DIM / 2) {
        if (own_value >= DIM / 2) {
            state.each([&](int value, int i) { state.s[value][i] = seq.state_in < 0 ? float4{} : *parked(value, i); });
        }
        UNROLL_BY(1) for (int j = 0; j < seq.count; j++) {
            const auto& token = tokens[j];
            state.advance(token.q, token.k, token.v + own_value, token.beta, token.decay, (float*)outs[j] + own_value);
            if (token.mark) state.store(a.state[seq.state_out] + token.mark);
        }
        state.store(a.state[seq.state_out]);
    }
    sync_team();
    if (warp() < seq.count)
        warp_gated_norm(args.norm, outs[warp()][lane()], gate, weight).put(a.out[norm_row] + norm_col);
}
