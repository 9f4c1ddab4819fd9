// Attention in which one cached vector is the key and the values of all heads. A row sees its latest tokens, and some
// of what came before them:
//
//   Without a window   the tokens of the picked blocks. The latest tokens are those that do not yet fill a block.
//   With a window      a compressor's entries, one for each block: the picked ones, or else all.
#pragma once

// It is to these kernels what VisibleTokens is to the others. The older keys come first.
struct SharedTokens {
    const int* picks = nullptr;
    int sequence;
    int older = 0;   // The number of keys before the latest tokens.
    int latest = 0;  // The position at which those begin.
    int first, end;  // The range that this split takes. It may be empty.

    static FN int entry_cols(const Attend& a) { return a.dim; }
    static FN int first_value(const Attend&) { return 0; }

    FN SharedTokens(const Attend& a, int row, int split) : sequence(a.batch.rows[row].sequence) {
        int length = a.batch.rows[row].position + 1;
        int blocks = a.ratio ? length / a.ratio : 0;
        if (a.picks && blocks > a.budget) picks = a.picks + (i64)row * a.budget;
        if (a.window.tokens) {
            older = picks ? a.budget : blocks;
            latest = a.window.first_visible(length - 1);
        } else if (picks) {
            older = a.budget * a.ratio;
            latest = blocks * a.ratio;
        }
        int count = older + length - latest;
        int share = ceil_div(count, VisibleTokens::SPLIT_ALIGNMENT * a.splits) * VisibleTokens::SPLIT_ALIGNMENT;
        first = split * share;
        end = min(first + share, count);
    }

    template <class KV>
    FN KvEntry<KV> entry(const Attend& a, int i, int /* head */) const {
        int position = latest + i - older;
        if (!a.window.tokens) {
            if (i < older) position = picks[i / a.ratio] * a.ratio + i % a.ratio;
            return {a.cache, (u32)a.batch.cell(sequence, position), 0, 1, a.dim};
        }
        if (i >= older) {
            const u8* page = window_page(a.window, a.batch.sequences[sequence], position / PAGE);
            return {page, (u32)position % PAGE, 0, 1, a.dim};
        }
        int block = picks ? picks[i] : i;
        return compressed_entry<KV>(a.cache, a.batch.cell(sequence, (block + 1) * a.ratio - 1), a.ratio, a.dim);
    }
};

template <class KV>
FN void attend_shared(const Attend& a, Team t) {
    attend_to<KV, SharedTokens>(a, t);
}

// Team x takes a run of the heads of row y, and a warp one head at a time.
FN void rotate_tails(const RotateTails& a, Team t) {
    if (t.y >= *a.size) return;
    int share = ceil_div(a.heads, t.width);
    int first = t.x * share;
    const float* angles = a.angles[t.y];
    WARPS(h, min(share, a.heads - first)) {
        float* head = a.x[t.y] + (first + h) * a.dim;
        if (a.norm_gain) {
            float squares = warp_sum(a.dim, [&](int i) { return head[i] * head[i]; });
            float scale = a.norm_gain * rms_scale(squares, a.dim, a.eps);
            LANES(i, a.dim) head[i] *= scale;
            sync_warp();
        }
        LANES(pair, a.pairs) rotate_tail_pair(head, a.dim, a.pairs, pair, angles, a.sign);
    }
}

// A team norms and rotates the vector of row y, and puts it in the window.
template <class KV>
FN void store_shared(const StoreShared& a, Team t) {
    if (t.y >= *a.batch.size) return;
    const float* x = a.x[t.y];
    float* entry = (float*)t.shared;
    float scale = inverse_rms(x, a.dim, a.eps);
    EACH(i, a.dim) entry[i] = x[i] * scale * a.norm[i];
    sync_team();
    EACH(pair, a.pairs) rotate_tail_pair(entry, a.dim, a.pairs, pair, a.angles[t.y], 1);
    sync_team();
    Row row = a.batch.rows[t.y];
    u8* page = window_page(a.window, a.batch.rows[row.first], row.position / PAGE);
    KvEntry<KV>(page, row.position % PAGE, 0, 1, a.dim).store(entry, a.dim);
}
