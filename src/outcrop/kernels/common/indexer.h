// The indexer of sparse attention. Each block of `ratio` tokens has one small key. A row scores all its blocks against
// its own small queries, and attends only to the best `budget` of them.
#pragma once

// If row y completes a block, this stores the block's key: the mean of its rows of x, normed and rotated to its start.
template <class KV>
FN void index_keys(const IndexKeys& a, Team t) {
    if (t.y >= *a.batch.size) return;
    History history{a.x, a.state, a.batch.rows[t.y], a.ratio - 1, a.dim};
    int index = t.y - history.row.first;
    int start = history.row.position + 1 - a.ratio;
    history.save(index, 0, a.dim);
    if (start < 0 || start % a.ratio) return;
    float* mean = (float*)t.shared;
    float* angles = mean + a.dim;
    EACH(i, a.dim) mean[i] = 0;
    for (int j = 0; j < a.ratio; j++) {
        EACH(i, a.dim) mean[i] += history.at(index - j)[i] / a.ratio;
    }
    write_angles(angles, a.rope, a.batch, history.row, start);
    sync_team();
    KV* key = (KV*)a.keys + a.batch.cell(history.row.sequence, start) / a.ratio * a.dim;
    rotate_head(key, mean, a.dim, a.norm, a.eps, a.rope, angles, 1.0f);
}

// The number of blocks that compete for a row's budget. It is 0 while they all fit.
FN int contested_blocks(const IndexScores& a, int row) {
    int blocks = row < *a.batch.size ? (a.batch.rows[row].position + 1) / a.ratio : 0;
    return blocks > a.budget ? blocks : 0;
}

// A block's score is the sum over the heads of relu(q . key), times any weight. Team x takes a run of one row's
// blocks, and a warp takes one block at a time.
template <class KV>
FN void index_scores(const IndexScores& a, Team t) {
    int row = a.first_row + t.y;
    int blocks = contested_blocks(a, row);
    int share = ceil_div(blocks, t.width);
    int first = t.x * share;
    float* key = (float*)t.shared + warp() * a.dim;
    WARPS(j, min(share, blocks - first)) {
        i64 cell = a.batch.cell(a.batch.rows[row].sequence, (first + j) * a.ratio);
        widen(key, (const KV*)a.keys + cell / a.ratio * a.dim, a.dim);
        float score = 0;
        for (int head = 0; head < a.heads; head++) {
            const float* q = a.q[row] + head * a.dim;
            float weight = a.weights ? a.weights[row][head] : 1;
            score += weight * max(warp_sum(a.dim, [&](int i) { return q[i] * key[i]; }), 0.0f);
        }
        if (lane() == 0) a.scores[t.y][first + j] = score;
    }
}

// Lists one row's best blocks in ascending order. Ties go to the earlier block.
FN void index_picks(const IndexScores& a, Team t) {
    int row = a.first_row + t.y;
    int blocks = contested_blocks(a, row);
    if (!blocks) return;
    const float* scores = a.scores[t.y];
    u32 cut = binned_threshold(scores, blocks, a.budget, *(Histogram*)t.shared);

    // Each thread takes a run of blocks, and needs to know how many are picked before it. One scan serves two counts:
    // the blocks above the cut in the low half of a word, and those that tie with it in the high half.
    constexpr u64 ABOVE = 1, TIED = 1ull << 32;
    int share = ceil_div(blocks, team_size());
    int first = team_rank() * share;
    int end = min(first + share, blocks);
    u64 mine = 0;
    for (int i = first; i < end; i++) {
        u32 score = ordered(scores[i]);
        mine += score > cut ? ABOVE : score == cut ? TIED : 0;
    }
    u64 total;
    u64 before = team_scan(mine, total);
    int ties = before / TIED;
    int room_for_ties = a.budget - (u32)total;
    int next = (u32)before + min(ties, room_for_ties);
    for (int i = first; i < end; i++) {
        u32 score = ordered(scores[i]);
        bool picked = score > cut;
        if (score == cut) {
            picked = ties < room_for_ties;
            ties++;
        }
        if (picked) a.picks[(i64)row * a.budget + next++] = i;
    }
}

// The same for weighted scores. They may be negative, so they are first raised until the lowest is 0.
FN void index_picks_signed(const IndexScores& a, Team t) {
    int blocks = contested_blocks(a, a.first_row + t.y);
    if (!blocks) return;
    float* scores = a.scores[t.y];
    float raise = team_max(blocks, 0.0f, [&](int i) { return is_finite(scores[i]) ? -scores[i] : 0; });
    EACH(i, blocks) scores[i] = is_finite(scores[i]) ? scores[i] + raise : 0;
    sync_team();
    index_picks(a, t);
}
