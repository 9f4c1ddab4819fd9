// delta_chunks.h for a decay per channel. G is then a vector, and belongs inside the products of queries and keys.
//
// The quotient G(t) / G(s) cannot be split into G(t) and 1 / G(s), since those soon leave the range of any float. So
// the chunk's tokens are joined into runs of 1, 2, 4, 8 and 16. When two runs are joined, the decay from a token of the
// first to one of the second is split at their border, into two factors of at most 1.
#pragma once

// The decays of a lane's four keys around one token, within the run that has the token.
struct RunDecays {
    float4 through;  // From the run's start through the token.
    float4 after;    // From after the token to the run's end.
    float4 whole;

    FN explicit RunDecays(float4 factors) : through(factors), after{1, 1, 1, 1}, whole(factors) {}

    FN float4 to_border(bool is_second_run) const { return is_second_run ? through : after; }

    FN void join(float4 other_run, bool is_second_run) {
        if (is_second_run) {
            through = times(through, other_run);
        } else {
            after = times(after, other_run);
        }
        whole = times(whole, other_run);
    }
};

// A lane's part of one slice, for tokens g and g + 8.
struct ChannelSlice {
    float4 q[2], k[2], factors[2];

    FN ChannelSlice(const ChunkRows& rows, int s) {
        UNROLL for (int h = 0; h < 2; h++) {
            int token = lane() / 4 + 8 * h;
            q[h] = own_keys(rows.query(token), s);
            k[h] = own_keys(rows.key(token), s);
            factors[h] = token < rows.count ? own_keys(rows.factors(token), s) : float4{1, 1, 1, 1};
        }
    }

    FN SliceOperand queries(float4 early, float4 late) const { return {times(q[0], early), times(q[1], late)}; }
    FN SliceOperand keys(float4 early, float4 late) const { return {times(k[0], early), times(k[1], late)}; }
};

// Adds those elements of a . b^T whose two tokens first meet when runs of that length are joined. A length of 0 stands
// for the diagonal.
FN void add_products(Square& sum, const SliceOperand& a, const SliceOperand& b, int run) {
    Square products = {};
    mma16(products, a.as_first(), b.as_second());
    UNROLL for (int i = 0; i < 8; i++) {
        int later = row_in_square(i);
        int earlier = col_in_square(i);
        bool meet = run ? later > earlier && (later ^ earlier) / run == 1 : later == earlier;
        if (meet) element(sum, i) += element(products, i);
    }
}

// Its `q` and `k` are multiplied by G.
struct ChannelDecayChunk : DeltaChunk {
    static constexpr bool PER_CHANNEL = true;
    SharedOperand keys_at_end[KEY_SLICES];  // They are decayed from their token to the chunk's end.
    alignas(16) float decays[DELTA_KEYS];   // G at that end.

    FN void prepare(const ChunkRows& rows) {
        ChannelSlice next(rows, 0);
        float beta = load_gates(rows);
        Square kk = {}, qk = {};
        UNROLL_BY(1) for (int s = 0; s < KEY_SLICES; s++) {
            ChannelSlice slice = next;
            next = ChannelSlice(rows, min(s + 1, KEY_SLICES - 1));
            prepare_slice(slice, s, kk, qk);
        }
        solve(kk, qk, beta);
    }

    FN float decay(int) const { return 1; }

    // Takes slice s of the state from the chunk's start through token `last`, one token at a time.
    FN void advance_slice(Square& state, int s, Square& u, const ChunkRows& rows, int last) const {
        UNROLL_BY(2) for (int token = 0; token <= last; token++) {
            float4 factors = own_keys(rows.factors(token), s);
            float4 key = own_keys(rows.key(token), s);
            fade(state, factors);
            UNROLL for (int half = 0; half < 2; half++) {
                float even = token < 8 ? u[0][2 * half] : u[1][2 * half];
                float odd = token < 8 ? u[0][2 * half + 1] : u[1][2 * half + 1];
                float change = from_lane(token % 2 ? odd : even, lane() / 4 * 4 + token % 8 / 2);
                state[0][2 * half] += change * key.x;
                state[0][2 * half + 1] += change * key.y;
                state[1][2 * half] += change * key.z;
                state[1][2 * half + 1] += change * key.w;
            }
        }
    }

    // Takes the whole state through the whole chunk.
    FN void advance(Square (&state)[KEY_SLICES], Square& u) const {
        uint4 added = as_operand(u);
        UNROLL for (int s = 0; s < KEY_SLICES; s++) {
            fade(state[s], own_keys(decays, s));
            add_tokens(state[s], added, keys_at_end[s]);
        }
    }

  private:
    static FN void fade(Square& state, float4 factors) {
        UNROLL for (int half = 0; half < 2; half++) {
            state[0][2 * half] *= factors.x;
            state[0][2 * half + 1] *= factors.y;
            state[1][2 * half] *= factors.z;
            state[1][2 * half + 1] *= factors.w;
        }
    }

    static FN void add_decayed(const ChannelSlice& slice, float4 early, float4 late, int run, Square& kk, Square& qk) {
        SliceOperand keys = slice.keys(early, late);
        add_products(qk, slice.queries(early, late), keys, run);
        add_products(kk, keys, keys, run);
    }

    FN void prepare_slice(const ChannelSlice& slice, int s, Square& kk, Square& qk) {
        add_products(qk, {slice.q[0], slice.q[1]}, {slice.k[0], slice.k[1]}, 0);
        RunDecays early(slice.factors[0]);
        RunDecays late(slice.factors[1]);
        // Runs of up to four tokens have their neighbours in other lanes.
        UNROLL for (int run = 1; run < 8; run *= 2) {
            bool is_second = (lane() / 4 & run) != 0;
            add_decayed(slice, early.to_border(is_second), late.to_border(is_second), run, kk, qk);
            auto of_neighbour = [&](float4 x) {
                int other = lane() ^ 4 * run;
                return float4{from_lane(x.x, other), from_lane(x.y, other), from_lane(x.z, other),
                              from_lane(x.w, other)};
            };
            early.join(of_neighbour(early.whole), is_second);
            late.join(of_neighbour(late.whole), is_second);
        }
        add_decayed(slice, early.after, late.through, 8, kk, qk);
        float4 early_run = early.whole;
        early.join(late.whole, false);
        late.join(early_run, true);

        slice.queries(early.through, late.through).put(q[s]);
        slice.keys(early.through, late.through).put(k[s]);
        slice.keys(early.after, late.after).put(keys_at_end[s]);
        if (lane() < 4) ((float4*)decays)[4 * s + lane()] = early.whole;
    }
};

FN void channel_chunks(const Delta& a, Team t) {
    static_assert(DELTA_CHUNKS * sizeof(ChannelDecayChunk) == CHANNEL_CHUNKS_BYTES);
    delta_in_chunks(a, t, (ChannelDecayChunk*)t.shared);
}
