// A compressor caches one entry for each block of `ratio` tokens. Each column of it is a mean of the tokens' values,
// weighted by a softmax of their gates. With overlap, an entry also pools the block before its own: a token has twice
// as many values and gates, of which the first half is for the next block's entry.
//
// The softmax is taken token by token, so the state is no more than the running sums of the unfinished entries. Their
// order does not depend on where a step ends.
#pragma once

template <class KV>
FN int compressed_bytes(int dim) {
    return ceil_div(KvEntry<KV>::bytes(dim), COMPRESSED_ALIGNMENT) * COMPRESSED_ALIGNMENT;
}

// An entry lies in the page of its last token, whose cell this is. A page has room for at least one.
template <class KV>
FN KvEntry<KV> compressed_entry(const void* cache, u32 cell, int ratio, int dim) {
    return {(const u8*)cache + (i64)(cell / min(ratio, PAGE)) * compressed_bytes<KV>(dim), 0, 0, 1, dim};
}

// Fills `sums` with an entry as it stands after the row's token.
FN void pool_tokens(float* sums, const Compress& a, const Row& row, int entry) {
    float* top = sums;
    float* total = sums + a.dim;
    float* pooled = sums + 2 * a.dim;
    int step_start = a.batch.rows[row.first].position;
    int start = max(entry - a.overlap, 0) * a.ratio;
    if (start < step_start) {
        const float* kept = a.state[row.state_in] + (entry - step_start / a.ratio) * POOL_SUMS * a.dim;
        for (int run = 0; run < POOL_SUMS; run++) {
            EACH(i, a.dim) sums[run * a.dim + i] = kept[run * a.dim + i];
        }
    } else {
        EACH(i, a.dim) {
            top[i] = -HUGE_FLOAT;
            total[i] = 0;
            pooled[i] = 0;
        }
    }
    for (int position = max(start, step_start); position <= row.position; position++) {
        int first_col = position / a.ratio == entry ? a.overlap * a.dim : 0;
        const float* values = a.values[row.first + position - step_start] + first_col;
        const float* gates = a.gates[row.first + position - step_start] + first_col;
        const float* biases = a.biases + position % a.ratio * (1 + a.overlap) * a.dim + first_col;
        EACH(i, a.dim) {
            float gate = gates[i] + biases[i];
            float highest = max(top[i], gate);
            float fade = fast_exp(top[i] - highest);
            float weight = fast_exp(gate - highest);
            top[i] = highest;
            total[i] = total[i] * fade + weight;
            pooled[i] = pooled[i] * fade + weight * values[i];
        }
    }
}

// Caches the entry that the row has completed. It is normed, and rotated to its block's start.
template <class KV>
FN void finish_entry(float* sums, const Compress& a, const Row& row) {
    float* entry = sums + 2 * a.dim;
    float* angles = sums + POOL_SUMS * a.dim;
    EACH(i, a.dim) entry[i] /= sums[a.dim + i];
    if (a.norm) {
        float scale = inverse_rms(entry, a.dim, a.eps);
        EACH(i, a.dim) entry[i] *= scale * a.norm[i];
    }
    write_angles(angles, a.rope, a.batch, row, row.position + 1 - a.ratio);
    sync_team();
    EACH(pair, a.rope.pairs) rotate_tail_pair(entry, a.dim, a.rope.pairs, pair, angles, 1);
    sync_team();
    compressed_entry<KV>(a.cache, a.batch.cell(row.sequence, row.position), a.ratio, a.dim).store(entry, a.dim);
    sync_team();  // The sums are used again.
}

// A team takes row y. It has work only if the row completes a block, ends its sequence's rows or has a mark.
template <class KV>
FN void compress(const Compress& a, Team t) {
    if (t.y >= *a.batch.size) return;
    Row row = a.batch.rows[t.y];
    float* sums = (float*)t.shared;
    bool is_last = t.y == row.first + row.count - 1;
    int first_open = (row.position + 1) / a.ratio;
    int end = is_last || row.mark ? first_open + 1 + a.overlap : first_open;
    for (int entry = row.position / a.ratio; entry < end; entry++) {
        pool_tokens(sums, a, row, entry);
        if (entry < first_open) {
            finish_entry<KV>(sums, a, row);
            continue;
        }
        for (int run = 0; run < POOL_SUMS; run++) {
            float* kept = a.state[row.state_out] + ((entry - first_open) * POOL_SUMS + run) * a.dim;
            if (is_last) {
                EACH(i, a.dim) kept[i] = sums[run * a.dim + i];
            }
            if (row.mark) {
                EACH(i, a.dim) kept[row.mark + i] = sums[run * a.dim + i];
            }
        }
    }
    // A page in which no block ends would otherwise keep another request's entry.
    if ((row.position + 1) % PAGE == 0 && (row.position + 1) % a.ratio) {
        u8* unused = compressed_entry<KV>(a.cache, a.batch.cell(row.sequence, row.position), a.ratio, a.dim).at;
        EACH(i, compressed_bytes<KV>(a.dim)) unused[i] = 0;
    }
}
