// The gated delta rule for long steps, on tensor cores, a chunk of 16 tokens at a time.
//
// With G(t) the decay from a chunk's start through token t, and S the state at that start, token t adds u(t) k(t)^T:
//
//   u = T (v - G S k),   T = (1 + A)^-1 beta,   A(t, s) = beta(t) G(t) / G(s) k(t).k(s) for s < t
//   out = G S q + P u,   P(t, s) = G(t) / G(s) q(t).k(s) for s <= t
//
// T and P do not depend on the state. A block's four warps prepare a chunk each, and then each warp takes the state of
// its own 16 values through all four.
//
// The operands are rounded to fp16. Queries and keys have length 1, so they, T and P always fit. The state and u are as
// large as v, which has no bound. They are rounded without clipping, and a warp that overflows starts again in fp32.
// A scale would not do here, since one huge token would drown the tokens before it. Values that are too small for fp16
// do no harm: they are far below the epsilon of the norm that follows.
#pragma once

constexpr int DELTA_KEYS = 128;
constexpr int DELTA_TOKENS = 16;             // In a chunk.
constexpr int DELTA_CHUNKS = 4;              // In shared memory at once.
constexpr int KEY_SLICES = DELTA_KEYS / 16;  // Of each slice, lane (g, t) holds keys 4t to 4t + 3. Any order would do.

// A 16 x 16 result of tensor cores. Element i of a lane's 8 is in row row_in_square(i) and column col_in_square(i).
using Square = float[2][4];
FN int row_in_square(int i) { return lane() / 4 + i / 2 % 2 * 8; }
FN int col_in_square(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
FN float& element(Square& square, int i) { return square[i / 4][i % 4]; }

// sum += a . b^T. Of b, the words x and y have its first eight rows, and z and w the others.
FN void mma16(Square& sum, uint4 a, uint4 b) {
    mma(sum[0], a.x, a.y, a.z, a.w, b.x, b.y);
    mma(sum[1], a.x, a.y, a.z, a.w, b.z, b.w);
}

// One product's result as the next one's first operand.
FN uint4 as_operand(const Square& c) {
    return {pack_half2(c[0][0], c[0][1]), pack_half2(c[0][2], c[0][3]), pack_half2(c[1][0], c[1][1]),
            pack_half2(c[1][2], c[1][3])};
}

// A 16 x 16 second operand in shared memory: four matrices of 8 x 8 halves, each as the word that every lane holds.
struct alignas(16) SharedOperand {
    u32 w[4][32];

    FN void put(u32 a, u32 b, u32 c, u32 d) {
        w[0][lane()] = a;
        w[1][lane()] = b;
        w[2][lane()] = c;
        w[3][lane()] = d;
    }

    FN void set(int row, int col, float x) {
        ((u16*)w[row / 8 * 2 + col / 8])[row % 8 * 8 + col % 8] = float_to_half(x);
    }

    template <bool TRANSPOSE = false>
    FN uint4 get() const {
        return ldmatrix<TRANSPOSE>((uint4*)w + lane());
    }
};

// A lane's four keys of one slice, as the two words that tensor cores take.
FN uint2 as_halves(float4 x) { return {pack_half2(x.x, x.y), pack_half2(x.z, x.w)}; }

// One slice of a chunk's queries or keys. A lane has tokens g and g + 8.
struct SliceOperand {
    uint2 early, late;

    FN SliceOperand(float4 first, float4 second) : early(as_halves(first)), late(as_halves(second)) {}
    FN uint4 as_first() const { return {early.x, late.x, early.y, late.y}; }
    FN uint4 as_second() const { return {early.x, early.y, late.x, late.y}; }
    FN void put(SharedOperand& out) const { out.put(early.x, early.y, late.x, late.y); }
};

// The tokens of one head in one chunk. Only the first `count` exist.
struct ChunkRows {
    const Delta& args;
    int head, first, count;

    FN int row(int token) const { return first + min(token, count - 1); }
    FN const float* query(int token) const { return args.qkv[row(token)] + args.key_head(head) * DELTA_KEYS; }
    FN const float* key(int token) const { return query(token) + args.key_heads * DELTA_KEYS; }
    // Only a decay per channel has these.
    FN const float* factors(int token) const { return args.alpha[row(token)] + head * DELTA_KEYS; }
};

// A lane's four keys of slice s.
FN float4 own_keys(const float* all, int s) { return ((const float4*)all)[4 * s + lane() % 4]; }

// What a chunk needs besides its values and its decays, in shared memory. One warp fills it.
struct DeltaChunk {
    SharedOperand q[KEY_SLICES], k[KEY_SLICES], t, p;
    alignas(16) float a[DELTA_TOKENS][DELTA_TOKENS];
    i64 marks[DELTA_TOKENS];
    bool has_mark;

    // Returns the beta of the lane's token. A token past the end has none, so it changes nothing.
    FN float load_gates(const ChunkRows& rows) {
        int token = lane() % DELTA_TOKENS;
        i64 mark = token < rows.count ? rows.args.batch.rows[rows.row(token)].mark : 0;
        float beta = token < rows.count ? sigmoid(rows.args.beta[rows.row(token)][rows.head]) : 0;
        marks[token] = mark;
        has_mark = warp_any(mark != 0);
        return beta;
    }

    // Makes T and P. kk and qk are k(t).k(s) and q(t).k(s), each times the decay from token s to token t.
    FN void solve(Square& kk, const Square& qk, float beta) {
        int token = lane() % DELTA_TOKENS;
        UNROLL for (int i = 0; i < 8; i++)
            a[row_in_square(i)][col_in_square(i)] = element(kk, i) * __shfl_sync(~0u, beta, row_in_square(i));
        uint4 p_words = as_operand(qk);
        p.put(p_words.x, p_words.z, p_words.y, p_words.w);
        sync_warp();

        // Each lane finds its token's column of T, by forward substitution.
        float column[DELTA_TOKENS];
        UNROLL for (int i = 0; i < DELTA_TOKENS; i++) {
            column[i] = i == token ? beta : 0;
            UNROLL for (int s = 0; s < i; s++)
                column[i] -= a[i][s] * column[s];
            t.set(i, token, column[i]);
        }
    }

    // A slice of the state gains u times these keys.
    static FN void add_tokens(Square& state, uint4 u, const SharedOperand& keys) {
        uint4 words = keys.get<true>();
        mma16(state, u, {words.x, words.z, words.y, words.w});
    }
};

// A chunk in which each token has one decay for the whole head.
struct HeadDecayChunk : DeltaChunk {
    static constexpr bool PER_CHANNEL = false;
    alignas(16) float log_decays[DELTA_TOKENS], decays[DELTA_TOKENS];  // log G and G

    FN void prepare(const ChunkRows& rows) {
        // It leaves nothing of the state, and keeps the sums of logarithms precise.
        constexpr float MIN_LOG_DECAY = -40;
        int g = lane() / 4;
        int token = lane() % DELTA_TOKENS;
        float4 loaded[KEY_SLICES][4];  // The queries of tokens g and g + 8, and then their keys.
        UNROLL for (int s = 0; s < KEY_SLICES; s++) {
            FOR4(i) loaded[s][i] = own_keys(i < 2 ? rows.query(g + i % 2 * 8) : rows.key(g + i % 2 * 8), s);
        }

        float alpha = rows.args.alpha[rows.row(token)][rows.head];
        float beta = load_gates(rows);
        float log = token < rows.count ? max(MIN_LOG_DECAY, log_decay(rows.args, rows.head, alpha)) : 0;
        UNROLL for (int step = 1; step < DELTA_TOKENS; step *= 2) {
            float earlier = __shfl_sync(~0u, log, (lane() - step) & 31);
            if (token >= step) log += earlier;
        }
        log_decays[token] = log;
        decays[token] = fast_exp(log);

        Square kk = {}, qk = {};
        UNROLL for (int s = 0; s < KEY_SLICES; s++) {
            SliceOperand queries(loaded[s][0], loaded[s][1]);
            SliceOperand keys(loaded[s][2], loaded[s][3]);
            queries.put(q[s]);
            keys.put(k[s]);
            mma16(qk, queries.as_first(), keys.as_second());
            mma16(kk, keys.as_first(), keys.as_second());
        }
        sync_warp();
        UNROLL for (int i = 0; i < 8; i++) {
            int later = row_in_square(i);
            int earlier = col_in_square(i);
            float decay_between = earlier <= later ? fast_exp(log_decays[later] - log_decays[earlier]) : 0;
            element(qk, i) *= decay_between;
            element(kk, i) *= decay_between;
        }
        solve(kk, qk, beta);
    }

    // The part of G that `q` and `k` lack.
    FN float decay(int token) const { return decays[token]; }

    // Takes slice s of the state from the chunk's start through token `last`.
    FN void advance_slice(Square& state, int s, Square& u, const ChunkRows&, int last) const {
        add_decayed(state, s, reaching(u, last), last);
    }

    // Takes the whole state through the whole chunk.
    FN void advance(Square (&state)[KEY_SLICES], Square& u) const {
        uint4 added = reaching(u, DELTA_TOKENS - 1);
        UNROLL for (int s = 0; s < KEY_SLICES; s++)
            add_decayed(state[s], s, added, DELTA_TOKENS - 1);
    }

  private:
    // u as it is felt at token `last`: decayed from each token up to that one, and zero for later tokens.
    FN uint4 reaching(Square& u, int last) const {
        Square decayed;
        UNROLL for (int i = 0; i < 8; i++) {
            int token = col_in_square(i);
            float log = log_decays[last] - log_decays[token];
            element(decayed, i) = token <= last ? element(u, i) * fast_exp(log) : 0;
        }
        return as_operand(decayed);
    }

    FN void add_decayed(Square& state, int s, uint4 added, int last) const {
        float decay = decays[last];
        UNROLL for (int i = 0; i < 8; i++)
            element(state, i) *= decay;
        add_tokens(state, added, k[s]);
    }
};

// The rule in fp32, token by token, for 16 values. A warp can start again, since no step writes the slot that it reads.
template <bool PER_CHANNEL>
FN void redo_in_fp32(const Delta& a, Row seq, int head, int first_value) {
    UNROLL_BY(1) for (int value = first_value; value < first_value + 16; value += 8) {
        StatePair<DELTA_KEYS> state{{}, value + lane() / 8 * 2};
        state.load(a.state, seq.state_in);
        UNROLL_BY(1) for (int r = seq.first; r < seq.first + seq.count; r++) {
            const float* q = a.qkv[r] + a.key_head(head) * DELTA_KEYS;
            const float* k = q + a.key_heads * DELTA_KEYS;
            const float* v = a.qkv[r] + 2 * a.key_heads * DELTA_KEYS + state.first;
            float beta = sigmoid(a.beta[r][head]);
            float decay = PER_CHANNEL ? 1 : expf(log_decay(a, head, a.alpha[r][head]));
            if constexpr (PER_CHANNEL) state.fade((const float4*)(a.alpha[r] + head * DELTA_KEYS));
            state.advance((const float4*)q, (const float4*)k, v, beta, decay, a.out[r] + state.first);
            if (i64 mark = a.batch.rows[r].mark) state.store(a.state[seq.state_out] + mark);
        }
        state.store(a.state[seq.state_out]);
    }
}

// Where a lane's part of a slice of the state lies in a slot. `value` is the first of its two rows, which are 8 apart.
FN float4* slice_row(float* slot, int value, int s, int half) {
    return (float4*)(slot + (value + 8 * half) * DELTA_KEYS) + 4 * s + lane() % 4;
}

FN void load_slice(Square& state, float* slot, int value, int s) {
    UNROLL for (int half = 0; half < 2; half++) {
        float4 x = *slice_row(slot, value, s, half);
        state[0][2 * half] = x.x;
        state[0][2 * half + 1] = x.y;
        state[1][2 * half] = x.z;
        state[1][2 * half + 1] = x.w;
    }
}

FN void store_slice(const Square& state, float* slot, int value, int s) {
    UNROLL for (int half = 0; half < 2; half++) {
        int i = 2 * half;
        *slice_row(slot, value, s, half) = {state[0][i], state[0][i + 1], state[1][i], state[1][i + 1]};
    }
}

// A block takes 64 values of one head through sequence y. In every Square here, the rows are the warp's 16 values. The
// columns are keys in the state, and tokens in the others.
template <class Chunk>
FN void delta_in_chunks(const Delta& a, const Team& t, Chunk* chunks) {
    constexpr int BLOCK_VALUES = 16 * DELTA_CHUNKS, ROUND_TOKENS = DELTA_TOKENS * DELTA_CHUNKS;
    Row seq = a.batch.sequences[t.y];
    if (!seq.count) return;
    int head = BLOCK_VALUES * t.x / a.value_dim;
    int first_value = BLOCK_VALUES * t.x + 16 * warp();
    int value = first_value + lane() / 4;
    Square state[KEY_SLICES] = {};
    if (seq.state_in >= 0) {
        UNROLL for (int s = 0; s < KEY_SLICES; s++)
            load_slice(state[s], a.state[seq.state_in], value, s);
    }

    // The values are loaded one chunk ahead.
    float v[8];
    auto qkv = [&](int token) { return a.qkv[seq.first + min(token, seq.count - 1)]; };
    auto load_values = [&](int first) {
        UNROLL for (int i = 0; i < 8; i++) {
            v[i] = qkv(first + col_in_square(i))[2 * a.key_heads * DELTA_KEYS + value + i / 2 % 2 * 8];
        }
    };
    load_values(0);

    auto rows_from = [&](int token) { return ChunkRows{a, head, seq.first + token, seq.count - token}; };
    bool overflow = false;
    for (int first = 0; first < seq.count; first += DELTA_TOKENS) {
        if (first % ROUND_TOKENS == 0) {
            int own = first + DELTA_TOKENS * warp();
            sync_team();
            if (own < seq.count) chunks[warp()].prepare(rows_from(own));
            // Two lanes share each token of the next round. One asks for its query, and the other for its key.
            const float* coming = qkv(own + ROUND_TOKENS + lane() / 2);
            FOR4(i) prefetch(coming + (a.key_head(head) + lane() % 2 * a.key_heads) * DELTA_KEYS + 32 * i);
            prefetch(coming + 2 * a.key_heads * DELTA_KEYS + BLOCK_VALUES * t.x + lane() % 2 * 32);
            if constexpr (Chunk::PER_CHANNEL) {
                const float* factors = rows_from(0).factors(own + ROUND_TOKENS + lane() / 2);
                for (int i = 0; i < 2; i++) prefetch(factors + lane() % 2 * 64 + 32 * i);
            }
            sync_team();
        }
        const Chunk& chunk = chunks[first / DELTA_TOKENS % DELTA_CHUNKS];
        Square surprise = {};  // First S k, and then v - G S k.
        Square out = {};
        Square u = {};
        UNROLL for (int s = 0; s < KEY_SLICES; s++) {
            uint4 rounded = as_operand(state[s]);
            mma16(surprise, rounded, chunk.k[s].get());
            mma16(out, rounded, chunk.q[s].get());
        }
        UNROLL for (int i = 0; i < 8; i++) {
            float decay = chunk.decay(col_in_square(i));
            element(surprise, i) = v[i] - decay * element(surprise, i);
            element(out, i) *= decay;
        }
        load_values(first + DELTA_TOKENS);
        mma16(u, as_operand(surprise), chunk.t.get());
        mma16(out, as_operand(u), chunk.p.get());
        // An infinite operand of any of these products spoils its value's output for every token of the chunk.
        overflow |= !is_finite(out[0][0] + out[0][2]);

        UNROLL_BY(1) for (int token = 0; chunk.has_mark && token < DELTA_TOKENS; token++) {
            if (!chunk.marks[token]) continue;
            UNROLL for (int s = 0; s < KEY_SLICES; s++) {
                Square checkpoint;
                UNROLL for (int i = 0; i < 8; i++)
                    element(checkpoint, i) = element(state[s], i);
                chunk.advance_slice(checkpoint, s, u, rows_from(first), token);
                store_slice(checkpoint, a.state[seq.state_out] + chunk.marks[token], value, s);
            }
        }
        chunk.advance(state, u);
        UNROLL for (int i = 0; i < 8; i++) {
            int token = first + col_in_square(i);
            if (token < seq.count)
                a.out[seq.first + token][value + i / 2 % 2 * 8] = element(out, i) * (1 / sqrtf(DELTA_KEYS));
        }
    }
    UNROLL for (int s = 0; s < KEY_SLICES; s++)
        store_slice(state[s], a.state[seq.state_out], value, s);
    if (warp_any(overflow)) {
        sync_warp();  // Other lanes will overwrite what this one has stored.
        redo_in_fp32<Chunk::PER_CHANNEL>(a, seq, head, first_value);
    }
}

FN void delta_chunks(const Delta& a, Team t) {
    __shared__ HeadDecayChunk chunks[DELTA_CHUNKS];
    delta_in_chunks(a, t, chunks);
}
