// The gated delta rule for long steps, on tensor cores, 16 tokens at a time.
//
// With G(t) the decay from a chunk's start through token t, and S the state at that start, token t adds u(t) k(t)^T:
//   u = T (v - G S k),   T = (1 + A)^-1 beta,   A(t, s) = beta(t) G(t) / G(s) k(t).k(s) for s < t
//   out = G S q + P u,   P(t, s) = G(t) / G(s) q(t).k(s) for s <= t
// T and P do not depend on the state. A block's four warps prepare a chunk each, and then each takes 16 values' rows
// of the state through all four.
#pragma once

constexpr int DELTA_KEYS = 128;

// Matrices of 8 x 8 halves, four at a time, each as the word that every lane holds.
struct alignas(16) Matrices {
    u32 w[4][32];

    FN void put(u32 a, u32 b, u32 c, u32 d) { w[0][lane()] = a, w[1][lane()] = b, w[2][lane()] = c, w[3][lane()] = d; }
    template <bool TRANSPOSE = false>
    FN uint4 get() const {
        return ldmatrix<TRANSPOSE>((uint4*)w + lane());
    }
};

// sum[16 x 16] += a . b^T, where b's rows are tokens: x and y have the first eight, z and w the others.
FN void mma16(float (&sum)[2][4], uint4 a, uint4 b) {
    mma(sum[0], a.x, a.y, a.z, a.w, b.x, b.y), mma(sum[1], a.x, a.y, a.z, a.w, b.z, b.w);
}

// One product's result as the next one's first operand.
FN uint4 as_operand(const float (&c)[2][4]) {
    return {pack_half2_unclipped(c[0][0], c[0][1]), pack_half2_unclipped(c[0][2], c[0][3]),
            pack_half2_unclipped(c[1][0], c[1][1]), pack_half2_unclipped(c[1][2], c[1][3])};
}

// Of each 16 keys, lane (g, t) holds 4t to 4t + 3. The order is free, as long as the state has the same.
struct DeltaChunk {
    Matrices q[DELTA_KEYS / 16], k[DELTA_KEYS / 16], t, p;
    alignas(16) float a[16][16], logs[16], decay[16];  // A; log G; G
    i64 marks[16];
    bool marked;

    FN void prepare(const Delta& args, int head, int first, int count) {
        int g = lane() / 4, token = lane() % 16, row = first + min(token, count - 1);
        auto keys = [&](int r) { return args.qkv[r] + head % args.key_heads * DELTA_KEYS; };
        float4 loaded[DELTA_KEYS / 16][4];  // q of tokens g and g + 8, then k
        UNROLL for (int s = 0; s < DELTA_KEYS / 16; s++)
            FOR4(i) {
                const float* x = keys(first + min(g + i % 2 * 8, count - 1)) + i / 2 * args.key_heads * DELTA_KEYS;
                loaded[s][i] = ((const float4*)x)[4 * s + lane() % 4];
            }
        // A token past the end has no beta and no decay, so it changes nothing.
        float beta = token < count ? sigmoid(args.beta[row][head]) : 0;
        float log = token < count ? max(-40.0f, log_decay(args, head, args.alpha[row][head])) : 0;
        i64 mark = token < count ? args.batch.rows[row].mark : 0;
        UNROLL for (int step = 1; step < 16; step *= 2) {
            float earlier = __shfl_sync(~0u, log, lane() - step & 31);
            if (token >= step) log += earlier;
        }
        logs[token] = log, decay[token] = fast_exp(log), marks[token] = mark, marked = warp_reduce_max(mark != 0);
        float kk[2][4] = {}, qk[2][4] = {};
        UNROLL for (int s = 0; s < DELTA_KEYS / 16; s++) {
            u32 h[4][2];
            FOR4(i)
                h[i][0] = pack_half2_unclipped(loaded[s][i].x, loaded[s][i].y),
                h[i][1] = pack_half2_unclipped(loaded[s][i].z, loaded[s][i].w);
            q[s].put(h[0][0], h[0][1], h[1][0], h[1][1]), k[s].put(h[2][0], h[2][1], h[3][0], h[3][1]);
            mma16(qk, {h[0][0], h[1][0], h[0][1], h[1][1]}, {h[2][0], h[2][1], h[3][0], h[3][1]});
            mma16(kk, {h[2][0], h[3][0], h[2][1], h[3][1]}, {h[2][0], h[2][1], h[3][0], h[3][1]});
        }
        sync_warp();
        UNROLL for (int i = 0; i < 8; i++) {
            int later = g + i / 2 % 2 * 8, earlier = i / 4 * 8 + lane() % 4 * 2 + i % 2;
            float between = earlier <= later ? fast_exp(logs[later] - logs[earlier]) : 0;
            qk[i / 4][i % 4] *= between;
            a[later][earlier] = kk[i / 4][i % 4] * between * __shfl_sync(~0u, beta, later);
        }
        uint4 both = as_operand(qk);
        p.put(both.x, both.z, both.y, both.w);
        sync_warp();
        float column[16];  // of T, by substitution
        UNROLL for (int i = 0; i < 16; i++) {
            column[i] = i == token ? beta : 0;
            UNROLL for (int s = 0; s < i; s++)
                column[i] -= a[i][s] * column[s];
            ((u16*)t.w[i / 8 * 2 + token / 8])[i % 8 * 8 + token % 8] = float_to_half(column[i]);
        }
    }

    // Takes 16 keys of the state from the chunk's start to a token, given the decay and the u that reach it.
    FN void advance(float (&state)[2][4], int s, float fade, uint4 u) const {
        UNROLL for (int i = 0; i < 8; i++)
            state[i / 4][i % 4] *= fade;
        uint4 keys = k[s].get<true>();
        mma16(state, u, {keys.x, keys.z, keys.y, keys.w});
    }
};

// Element i of a result is of this token, and of value g or g + 8.
FN int token_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

// The rule in fp32, token by token, for the 16 columns from `first_column` on. A warp comes here only if fp16
// overflowed in one of them. It can start again, since no step writes the slot that it reads.
FN void redo_in_fp32(const Delta& a, Row seq, int head, int first_column) {
    UNROLL_BY(1) for (int column = first_column; column < first_column + 16; column += 8) {
        Columns<DELTA_KEYS> state{{}, column + lane() / 8 * 2};
        state.load(a.state, seq.state_in);
        UNROLL_BY(1) for (int r = seq.first; r < seq.first + seq.count; r++) {
            const float* q = a.qkv[r] + head % a.key_heads * DELTA_KEYS;
            const float* k = q + a.key_heads * DELTA_KEYS;
            const float* v = a.qkv[r] + 2 * a.key_heads * DELTA_KEYS + state.first;
            float beta = sigmoid(a.beta[r][head]);
            float decay = expf(log_decay(a, head, a.alpha[r][head]));
            state.advance((const float4*)q, (const float4*)k, v, beta, decay, a.out[r] + state.first);
            if (i64 mark = a.batch.rows[r].mark) state.store(a.state[seq.state_out] + mark);
        }
        state.store(a.state[seq.state_out]);
    }
}

FN void delta_chunks(const Delta& a, Team team) {
    constexpr int SLICES = DELTA_KEYS / 16;
    __shared__ DeltaChunk chunks[4];
    Row seq = a.batch.sequences[team.y];
    if (!seq.count) return;
    int head = 64 * team.x / a.value_dim, value = 64 * team.x + 16 * warp() + lane() / 4;
    auto place = [&](float* slot, int s, int half) {
        return (float4*)(slot + (value + 8 * half) * DELTA_KEYS) + 4 * s + lane() % 4;
    };
    auto store = [&](float* slot, int s, const float (&c)[2][4]) {
        UNROLL for (int i = 0; i < 4; i += 2)
            *place(slot, s, i / 2) = {c[0][i], c[0][i + 1], c[1][i], c[1][i + 1]};
    };
    float state[SLICES][2][4] = {}, next[8];
    if (seq.state_in >= 0) UNROLL
        for (int s = 0; s < SLICES; s++) UNROLL
            for (int i = 0; i < 4; i += 2) {
                float4 x = *place(a.state[seq.state_in], s, i / 2);
                state[s][0][i] = x.x, state[s][0][i + 1] = x.y, state[s][1][i] = x.z, state[s][1][i + 1] = x.w;
            }
    auto qkv = [&](int token) { return a.qkv[seq.first + min(token, seq.count - 1)]; };
    auto fetch_values = [&](int first) {
        UNROLL for (int i = 0; i < 8; i++)
            next[i] = qkv(first + token_of(i))[2 * a.key_heads * DELTA_KEYS + value + i / 2 % 2 * 8];
    };
    fetch_values(0);
    bool overflow = false;
    for (int first = 0; first < seq.count; first += 16) {
        if (first % 64 == 0) {
            int own = first + 16 * warp();
            sync_team();
            if (own < seq.count) chunks[warp()].prepare(a, head, seq.first + own, seq.count - own);
            const float* coming = qkv(own + 64 + lane() / 2);
            FOR4(i) prefetch(coming + (head % a.key_heads + lane() % 2 * a.key_heads) * DELTA_KEYS + 32 * i);
            prefetch(coming + 2 * a.key_heads * DELTA_KEYS + 64 * team.x + lane() % 2 * 32);
            sync_team();
        }
        const DeltaChunk& chunk = chunks[first / 16 % 4];
        float known[2][4] = {}, out[2][4] = {}, u[2][4] = {};
        UNROLL for (int s = 0; s < SLICES; s++) {
            uint4 rounded = as_operand(state[s]);
            mma16(known, rounded, chunk.k[s].get()), mma16(out, rounded, chunk.q[s].get());
        }
        UNROLL for (int i = 0; i < 8; i++) {
            float decay = chunk.decay[token_of(i)];
            known[i / 4][i % 4] = next[i] - decay * known[i / 4][i % 4], out[i / 4][i % 4] *= decay;
        }
        fetch_values(first + 16);
        mma16(u, as_operand(known), chunk.t.get());
        mma16(out, as_operand(u), chunk.p.get());
        // An infinite operand of any of these products spoils its column's output for every token of the chunk.
        overflow |= !is_finite(out[0][0] + out[0][2]);
        auto reaching = [&](int last) {
            float faded[2][4];
            UNROLL for (int i = 0; i < 8; i++) {
                float log = chunk.logs[last] - chunk.logs[token_of(i)];
                faded[i / 4][i % 4] = token_of(i) <= last ? u[i / 4][i % 4] * fast_exp(log) : 0;
            }
            return as_operand(faded);
        };
        UNROLL_BY(1) for (int token = 0; chunk.marked && token < 16; token++) {
            if (!chunk.marks[token]) continue;
            uint4 added = reaching(token);
            UNROLL for (int s = 0; s < SLICES; s++) {
                float copy[2][4];
                UNROLL for (int i = 0; i < 8; i++)
                    copy[i / 4][i % 4] = state[s][i / 4][i % 4];
                chunk.advance(copy, s, chunk.decay[token], added);
                store(a.state[seq.state_out] + chunk.marks[token], s, copy);
            }
        }
        uint4 added = reaching(15);
        UNROLL for (int s = 0; s < SLICES; s++)
            chunk.advance(state[s], s, chunk.decay[15], added);
        UNROLL for (int i = 0; i < 8; i++)
            if (int token = first + token_of(i); token < seq.count)
                a.out[seq.first + token][value + i / 2 % 2 * 8] = out[i / 4][i % 4] * (1 / sqrtf(DELTA_KEYS));
    }
    UNROLL for (int s = 0; s < SLICES; s++)
        store(a.state[seq.state_out], s, state[s]);
    if (warp_any(overflow)) {
        sync_warp();  // Other lanes will overwrite what this one has stored.
        redo_in_fp32(a, seq, head, 64 * team.x + 16 * warp());
    }
}
