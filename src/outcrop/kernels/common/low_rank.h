// LoRA adapters, which add scale * up(down(x)) to a matmul's results. A matmul computes down(x) beside its own work.
#pragma once

// Team x takes one slice of the columns, and team y a run of rows. A thread fetches its column's weights while the
// matmul is still running.
FN void add_low_rank(const AddLowRank& a, Team t) {
    LowRankSlice slice = a.slices[t.x];
    release_next();  // The next matmul may fetch its weights meanwhile, as it does without an adapter.
    float scale = *a.scale;
    FEW(col, slice.cols) {
        for (int first = 0; first < slice.rank; first += RANK_GROUP) {
            const float* up = a.up + slice.first_weight + col * slice.rank + first;
            float weights[RANK_GROUP];
            UNROLL for (int i = 0; i < RANK_GROUP; i++)
                weights[i] = up[i];
            await_inputs();
            int end = min(*a.size, (t.y + 1) * a.team_rows);
            for (int row = t.y * a.team_rows; row < end; row++) {
                const float* low = a.low[row] + slice.first_low + first;
                float sums[4] = {};
                UNROLL for (int i = 0; i < RANK_GROUP; i++)
                    sums[i % 4] += weights[i] * low[i];
                a.y[row][slice.first_col + col] += scale * (sums[0] + sums[1] + sums[2] + sums[3]);
            }
        }
    }
}

// For experts, a matmul has computed up(down(x)) too. Team x takes one of this device's pairs.
FN void add_pairs(const AddPairs& a, Team t) {
    if (t.x >= *a.size) return;
    int pair = a.order[t.x];
    float scale = *a.scale * a.gain;
    EACH(i, a.cols) a.y[pair][i] += scale * a.delta[pair][i];
}
