// The scores of sparse attention's indexer (see common/indexer.h) without tensor cores, in fp32.
#pragma once

// A block keeps the queries of ROWS rows in shared memory, and the blocks along x take turns at the keys. A band of 8
// lanes holds four keys in registers, and takes them through all the queries.
template <class KV, int DIM, int ROWS, bool WEIGHTED = false>
FN void simt_index_scores(const IndexScores& a, Team t) {
    constexpr int WIDTH = 8, BAND_KEYS = 4;
    constexpr int FOURS = DIM / 4 / WIDTH;
    constexpr int WARP_KEYS = 32 / WIDTH * BAND_KEYS;
    int first_row = a.first_row + ROWS * t.y;
    int end_row = min(first_row + ROWS, *a.batch.size);
    int row_fours = a.heads * DIM / 4;
    Vec4* queries = (Vec4*)t.shared;
    for (int r = first_row; r < end_row; r++) {
        EACH(i, row_fours) queries[(r - first_row) * row_fours + i] = Vec4::at(a.q[r] + 4 * i);
    }
    sync_team();

    // The rows of one sequence share their keys, so each run of such rows is scored together.
    for (int run_first = first_row, run_end; run_first < end_row; run_first = run_end) {
        Row row = a.batch.rows[run_first];
        run_end = min(end_row, row.first + row.count);
        int blocks = contested_blocks(a, run_end - 1);
        for (int first = WARP_KEYS * (t.x * warps() + warp()); first < blocks; first += WARP_KEYS * t.width * warps()) {
            int band_first = first + lane() / WIDTH * BAND_KEYS;
            Vec4 keys[BAND_KEYS][FOURS];
            UNROLL for (int k = 0; k < BAND_KEYS; k++) {
                u32 cell = a.batch.cell(row.sequence, min(band_first + k, blocks - 1) * a.ratio);
                KvEntry<KV> key;
                key.at = (u8*)((const KV*)a.keys + cell / a.ratio * (i64)DIM);
                UNROLL for (int i = 0; i < FOURS; i++)
                    keys[k][i] = four_values(key, 4 * (WIDTH * i + lane() % WIDTH));
            }
            UNROLL_BY(1) for (int r = run_first; r < run_end; r++) {
                const Vec4* query = queries + (r - first_row) * row_fours + lane() % WIDTH;
                float score = 0;
                UNROLL_BY(2) for (int head = 0; head < a.heads; head++, query += DIM / 4) {
                    float products[BAND_KEYS] = {};
                    UNROLL for (int i = 0; i < FOURS; i++) {
                        Vec4 part = query[WIDTH * i];
                        UNROLL for (int k = 0; k < BAND_KEYS; k++)
                            products[k] = add_dot(part, keys[k][i], products[k]);
                    }
                    float match = max(sum_each<WIDTH>(products), 0.0f);
                    score += WEIGHTED ? a.weights[r][head] * match : match;
                }
                // sum_each() has left each key's score in two neighbouring lanes.
                int scored = band_first + lane() % WIDTH / 2;
                if (lane() % 2 == 0 && scored < blocks) a.scores[r - a.first_row][scored] = score;
            }
        }
    }
}
