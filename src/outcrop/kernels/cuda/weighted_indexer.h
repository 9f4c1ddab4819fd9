// index_scores on tensor cores, for an indexer with many heads that have weights.
//
// A warp holds all the heads of one row in its registers, as TILES tiles of 16, and reads each key once. The warps of
// a block take neighbouring rows through the same keys, so most of those reads are served by the first cache.
#pragma once

// The grid is (runs of blocks, groups of rows).
template <int DIM, int TILES>
FN void index_heads(const IndexScores& a, Team team) {
    constexpr int MIN_SHARE = 64;  // Fewer keys would not pay for loading the queries.
    int g = lane() / 4;
    int t = lane() % 4;
    int scored_row = team.y * warps() + warp();
    int row = a.first_row + scored_row;
    int blocks = contested_blocks(a, row);
    int share = max(ceil_div(blocks, 8 * team.width) * 8, MIN_SHARE);
    int first = team.x * share;
    int end = min(first + share, blocks);
    if (first >= end) return;

    // A query is scaled to fit in fp16, and its weight makes up for that.
    uint4 queries[TILES][2][DIM / 32];
    float weights[TILES][2];
    UNROLL for (int n = 0; n < TILES; n++) {
        UNROLL for (int half = 0; half < 2; half++) {
            int head = 16 * n + 8 * half + g;
            const float* query = a.q[row] + min(head, a.heads - 1) * DIM;
            Vec4 parts[DIM / 16];
            float largest = 0;
            UNROLL for (int i = 0; i < DIM / 16; i++) {
                parts[i] = Vec4::at(query + i / 2 * 32 + 8 * t + i % 2 * 4);
                FOR4(k) largest = fmaxf(largest, fabsf(parts[i].v[k]));
            }
            float scale = row_scale(warp_reduce<4>(largest, Max{}));
            float inverse = __fdividef(1, scale);
            UNROLL for (int i = 0; i < DIM / 16; i++) {
                FOR4(k) parts[i].v[k] *= inverse;
            }
            UNROLL for (int c = 0; c < DIM / 32; c++) {
                queries[n][half][c] = eight_halves(parts[2 * c], parts[2 * c + 1]);
            }
            weights[n][half] = head < a.heads ? a.weights[row][head] * scale : 0;
        }
    }

    int sequence = a.batch.rows[row].sequence;
    for (int block = first; block < end; block += 8) {
        u32 cell = a.batch.cell(sequence, min(block + g, end - 1) * a.ratio);
        const uint4* key = (const uint4*)((const F16*)a.keys + cell / a.ratio * (i64)DIM);
        uint4 columns[DIM / 32];
        UNROLL for (int c = 0; c < DIM / 32; c++) { columns[c] = key[4 * c + t]; }
        float scores[2] = {};  // This lane's heads, for blocks 2t and 2t + 1 of the eight.
        UNROLL for (int n = 0; n < TILES; n++) {
            float products[4] = {};
            UNROLL for (int c = 0; c < DIM / 32; c++) {
                mma32(products, queries[n][0][c], queries[n][1][c], columns[c]);
            }
            FOR4(i) scores[i % 2] += weights[n][i / 2] * max(products[i], 0.0f);
        }
        UNROLL for (int j = 0; j < 2; j++) {
            UNROLL for (int step = 4; step < 32; step *= 2) { scores[j] += __shfl_xor_sync(~0u, scores[j], step); }
            int scored = block + 2 * t + j;
            if (g == 0 && scored < end) a.scores[scored_row][scored] = scores[j];
        }
    }
}
