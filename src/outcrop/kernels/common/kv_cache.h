// The paged KV cache: how a token is stored, and which tokens a row attends to.
#pragma once

// Where attention finds a token is one int: a cell of the cache, or the complement of a cell of its mirror.
FN int mirror_location(int mirror_cell) { return ~mirror_cell; }
FN bool is_in_mirror(int location) { return location < 0; }
FN int cell_at_location(int location) { return is_in_mirror(location) ? ~location : location; }

// One head's `cols` numbers for one token: its key, and then any values. Within a page one head's tokens are adjacent,
// so reading them is sequential. As Q8_0 they are signed bytes, followed by a half for each 32 of them as their scale.
template <class KV>
struct KvEntry {
    static constexpr bool BYTES = same<KV, Q8_0>;
    u8* at;
    const F16* scales;

    static FN int bytes(int cols) { return BYTES ? (cols + 2 * ceil_div(cols, GROUP) + 7) & ~7 : cols * KV::SIZE; }

    KvEntry() = default;

    FN KvEntry(const void* cache, u32 cell, int head, int kv_heads, int cols)
        : at((u8*)cache + (((i64)(cell / PAGE) * kv_heads + head) * PAGE + cell % PAGE) * bytes(cols)),
          scales((const F16*)(at + cols)) {}

    // `location` is from VisibleTokens::find().
    FN KvEntry(const Attend& a, int location, int head, int cols)
        : KvEntry(is_in_mirror(location) ? a.mirror.cache : a.cache, cell_at_location(location), head, a.kv_heads,
                  cols) {}

    FN float operator[](int i) const {
        if constexpr (BYTES) {
            return (signed char)at[i] * scales[i / GROUP].get();
        } else {
            return ((const KV*)at)[i].get();
        }
    }

    // The whole team stores n floats: the key and the values.
    FN void store(const float* x, int n) {
        if constexpr (BYTES) {
            WARPS(group, ceil_div(n, GROUP)) {
                int first = GROUP * group;
                int count = min(GROUP, n - first);
                // Magnitudes are compared as integers, so that a NaN wins and reaches the scale.
                u32 peak = warp_max(count, 0u, [&](int i) { return float_to_bits(x[first + i]) << 1; }) >> 1;
                F16 scale;
                scale.set(bits_to_float(peak) / 127);
                // Tensor cores read the values as halves, so a number that fp16 cannot hold is refused here too.
                F16 largest;
                largest.set(127 * scale.get());
                if (!is_finite(largest.get())) scale = largest;
                float inverse = scale.get() > 0 ? 1 / scale.get() : 0;
                LANES(i, count) at[first + i] = (int)rintf(max(min(x[first + i] * inverse, 127.0f), -127.0f));
                if (lane() == 0) ((F16*)scales)[group] = scale;
            }
        } else {
            EACH(i, n) ((KV*)at)[i].set(x[i]);
        }
    }
};

// The tokens that a row attends to, numbered from 0 to `count`. In dense attention they are all tokens up to the row's
// own, or the last of those. In sparse attention they are the picked blocks, and then the tail: the tokens that do not
// yet fill a block.
struct VisibleTokens {
    static constexpr int SPLIT_ALIGNMENT = 16;  // A split is whole tiles of keys.
    const int* picks = nullptr;
    int sequence, ratio, count;
    int oldest;      // The position of the first, in dense attention.
    int picked;      // The number of tokens in picked blocks.
    int tail;        // The position at which the tail begins.
    int first, end;  // The range that this split takes. It may be empty.

    static FN int entry_cols(const Attend& a) { return a.entry_cols(); }
    static FN int first_value(const Attend& a) { return a.first_value(); }

    FN VisibleTokens(const Attend& a, int row, int split) : ratio(a.ratio) {
        sequence = a.batch.rows[row].sequence;
        oldest = a.window.first_visible(a.batch.rows[row].position);
        count = a.visible_end(a.batch.rows[row]) - oldest;
        if (a.picks && count / ratio > a.budget) {
            picks = a.picks + (i64)row * a.budget;
            picked = a.budget * ratio;
            tail = count - count % ratio;
            count = picked + count % ratio;
        }
        int share = ceil_div(count, SPLIT_ALIGNMENT * a.splits) * SPLIT_ALIGNMENT;
        first = split * share;
        end = min(first + share, count);
    }

    FN int position(int i) const {
        if (!picks) return oldest + i;
        return i < picked ? picks[i / ratio] * ratio + i % ratio : tail + i - picked;
    }

    FN i64 cell(const Batch& batch, int i) const { return batch.cell(sequence, position(i)); }

    // The location of token i, which is in the mirror if that has it.
    FN int find(const Attend& a, int i) const {
        int found = cell(a.batch, i);
        return a.mirror.has(found) ? mirror_location(found % a.mirror.cells) : found;
    }

    template <class KV>
    FN KvEntry<KV> entry(const Attend& a, int i, int head) const {
        if (!a.window.tokens) return {a, find(a, i), head, a.entry_cols()};
        const u8* page = window_page(a.window, a.batch.sequences[sequence], position(i) / PAGE);
        return {page, (u32)position(i) % PAGE, head, a.kv_heads, a.entry_cols()};
    }
};

// What a head's sink adds to the sum of its weights, which are relative to the score `top`.
FN float sink_weight(const Attend& a, int head, float top) { return a.sinks ? fast_exp(a.sinks[head] - top) : 0; }
