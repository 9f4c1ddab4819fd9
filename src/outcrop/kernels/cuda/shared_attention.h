// Attention to one vector that all heads share (see common/shared_kv.h), on tensor cores, for an fp16 or int8 cache.
//
// Each token has keys of its own, but many heads. So a block takes up to 64 heads of one token, and gathers that
// token's keys into shared memory, a tile at a time. The warps use them as those of flash attention do.
#pragma once

template <int DIM>
struct SharedHead : HeadShape<DIM, DIM> {
    static constexpr int FIRST_VALUE = 0, ENTRY_COLS = DIM;
};

// The grid is (rows * groups of heads, splits). Shared memory is laid out as for flash attention.
template <class KV, int DIM>
FN void shared_attention(const Attend& a, Team team) {
    constexpr int KEYS = 16;
    using Head = SharedHead<DIM>;
    using Tile = KeyTile<DIM, KEYS>;
    int block_heads = 16 * warps() / Head::PARTS;
    int groups = ceil_div(a.heads, block_heads);
    int row = team.x / groups;
    if (row >= *a.batch.size) return;
    SharedTokens visible(a, row, team.y);

    // Lane i finds key i % 16 of a tile, one tile ahead. Past the end it repeats the last, which gets no weight.
    auto find = [&](int key) { return (u64)visible.entry<KV>(a, min(key + lane() % KEYS, visible.end - 1), 0).at; };
    u64 found = find(visible.first);
    Tile* stages = (Tile*)team.shared;
    auto fetch_tile = [&](int key, Tile& tile) {
        if (key >= visible.end) return;
        WARPS(j, KEYS) {
            KvEntry<KV> entry((const u8*)__shfl_sync(~0u, found, j), 0, 0, 1, DIM);
            LANES(chunk, Tile::CHUNKS) {
                if constexpr (KvEntry<KV>::BYTES) {
                    tile.rows[j][chunk] = eight_halves(entry, 8 * chunk);
                } else {
                    copy_async(&tile.rows[j][chunk], entry.at + 16 * chunk);
                }
            }
        }
        found = find(key + KEYS);
    };
    fetch_tile(visible.first, stages[0]);

    auto head_of = [&](int half) {
        return team.x % groups * block_heads + 16 * (warp() / Head::PARTS) + 8 * half + lane() / 4;
    };
    RunningAttention<Head, KEYS, 1> running;
    UNROLL for (int half = 0; half < 2; half++) {
        bool needed = head_of(half) < a.heads && visible.first < visible.end;
        running.begin(0, half, needed ? a.q[row] + head_of(half) * DIM + Head::part() * Head::OWN_KEYS : nullptr);
    }

    for (int key = visible.first, stage = 0; key < visible.end; key += KEYS) {
        wait_copies();
        sync_team();  // This tile has arrived, and every warp has left the stage that is filled next.
        fetch_tile(key + KEYS, stages[1 - stage]);
        float products[1][KEYS / 8][4] = {};
        running.multiply_keys(products, stages[stage]);
        if constexpr (Head::PARTS > 1) running.add_other_half(products, (float*)(stages + 2));
        if (key + KEYS > visible.end) {
            UNROLL for (int half = 0; half < 2; half++) {
                running.template mask<false>(products, 0, half, 0, visible.end - key);
            }
        }
        running.make_room(products);
        running.add_values(products, stages[stage]);
        stage = 1 - stage;
    }

    UNROLL for (int half = 0; half < 2; half++) {
        float sum = warp_reduce<4>(running.total[0][half], Add{});
        if (head_of(half) < a.heads) running.store(0, half, a, row, head_of(half), team.y, sum);
    }
}
