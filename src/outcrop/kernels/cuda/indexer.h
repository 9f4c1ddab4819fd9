// The GPU's own kernels for the indexer of sparse attention.
#pragma once

// Three kernels that need nothing from each other, side by side. Along x come the attention's heads, then one team for
// the indexer's key, then the indexer's query heads.
template <class KV>
FN void rotate_indexed(const RotateIndexed& a, Team t) {
    int heads = a.rotate.heads + a.rotate.kv_heads;
    if (t.x == heads) return index_keys<F16>(a.keys, t);
    bool is_attention = t.x < heads;
    rotate<KV>(is_attention ? a.rotate : a.queries, {is_attention ? t.x : t.x - heads - 1, t.y, 0, 0, t.shared});
}

// index_scores on tensor cores. A warp scores 16 blocks at a time against TILES tiles of 8 queries. A tile is 8 heads
// of one row, or two rows if they have at most 4 heads each. The queries are normalised, so they fit in fp16.
template <int DIM, int TILES>
FN void index_tiles(const IndexScores& a, Team team) {
    int g = lane() / 4;
    int t = lane() % 4;
    bool paired = a.heads <= 4;
    int tile_rows = paired ? 2 : 1;
    int first_block = 16 * (team.x * warps() + warp());
    int first_row = a.first_row + team.y * TILES * tile_rows;
    int last_row = min(first_row + TILES * tile_rows, *a.batch.size) - 1;
    // The rows of one sequence share their keys, so each run of such rows is scored together.
    for (int run_first = first_row, run_last; run_first <= last_row; run_first = run_last + 1) {
        Row row = a.batch.rows[run_first];
        run_last = min(last_row, row.first + row.count - 1);
        int blocks = contested_blocks(a, run_last);
        for (int first_head = 0; first_head < a.heads && first_block < blocks; first_head += 8) {
            uint4 queries[TILES][DIM / 32];
            UNROLL for (int n = 0; n < TILES; n++) {
                int r = first_row + n * tile_rows + (paired ? g / 4 : 0);
                int head = paired ? g % 4 : first_head + g;
                UNROLL for (int c = 0; c < DIM / 32; c++) {
                    const float* values = a.q[r] + head * DIM + 32 * c + 8 * t;
                    bool is_real = head < a.heads && r <= run_last;
                    queries[n][c] = is_real ? eight_halves(Vec4::at(values), Vec4::at(values + 4)) : uint4{0, 0, 0, 0};
                }
            }
            for (int block = first_block + g; block - g < blocks; block += 16 * team.width * warps()) {
                uint4 keys[2][DIM / 32];  // of this block, and of the one 8 further on
                UNROLL for (int i = 0; i < 2; i++) {
                    u32 cell = a.batch.cell(row.sequence, min(block + 8 * i, blocks - 1) * a.ratio);
                    const F16* key = (const F16*)a.keys + cell / a.ratio * (i64)DIM;
                    UNROLL for (int c = 0; c < DIM / 32; c++) { keys[i][c] = ((const uint4*)key)[4 * c + t]; }
                }
                UNROLL for (int n = 0; n < TILES; n++) {
                    float products[4] = {};
                    UNROLL for (int c = 0; c < DIM / 32; c++) {
                        mma32(products, keys[0][c], keys[1][c], queries[n][c]);
                    }
                    // Even lanes sum the first block's heads, and odd lanes the second's.
                    float first = max(products[0], 0.0f) + max(products[1], 0.0f);
                    float second = max(products[2], 0.0f) + max(products[3], 0.0f);
                    float score = (t % 2 ? second : first) + __shfl_xor_sync(~0u, t % 2 ? first : second, 1);
                    if (!paired) score += __shfl_xor_sync(~0u, score, 2);
                    int r = first_row + n * tile_rows + (paired ? t / 2 : 0);
                    int scored = block + t % 2 * 8;
                    float* out = a.scores[r - a.first_row] + scored;
                    if ((paired || t < 2) && r >= run_first && r <= run_last && scored < blocks)
                        *out = first_head ? *out + score : score;
                }
            }
        }
    }
}
