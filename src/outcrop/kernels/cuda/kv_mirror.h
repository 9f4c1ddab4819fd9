// Sparse attention over a KV cache that lies in RAM.
//
// A short step keeps the blocks that it reads in a KvMirror. First its rows claim the places of their blocks, and then
// each winner is copied unless it is there already. Where two blocks want one place, the loser is read from RAM.
// A long step reads nearly every block many times, so it first copies all its pages instead.
#pragma once

// The first cell of a row's i-th visible block, or -1. The tail counts as one more block.
FN int visible_block(const Attend& a, int row, int i) {
    if (row >= *a.batch.size) return -1;
    VisibleTokens visible(a, row, 0);
    return i * a.ratio < visible.count ? visible.cell(a.batch, i * a.ratio) : -1;
}

// A team takes row y. Whichever claim is stored last wins.
FN void claim_mirror_blocks(const Attend& a, Team t) {
    FEW(i, a.budget + 1) {
        int cell = visible_block(a, t.y, i);
        if (cell >= 0) a.mirror.claims[a.mirror.place(cell)] = cell;
    }
}

// A team takes visible block x of row y. Rows that share a block may both copy it, which does no harm.
template <class KV>
FN void mirror_blocks(const Attend& a, Team t) {
    int cell = visible_block(a, t.y, t.x);
    int head_words = a.ratio * KvEntry<KV>::bytes(a.entry_cols()) / 8;
    if (cell < 0 || a.mirror.claims[a.mirror.place(cell)] != cell) return;
    if (!a.mirror.has(cell)) {
        FEW(i, a.kv_heads * head_words) {
            int head = i / head_words;
            KvEntry<KV> target(a.mirror.cache, cell % a.mirror.cells, head, a.kv_heads, a.entry_cols());
            KvEntry<KV> source(a.cache, cell, head, a.kv_heads, a.entry_cols());
            ((u64*)target.at)[i % head_words] = ((u64*)source.at)[i % head_words];
        }
    }
    sync_team();  // Every thread has looked at the old tag.
    if (team_rank() == 0) a.mirror.tags[a.mirror.place(cell)] = a.mirror.tag(cell);
}

// The teams along x take turns at the pages of sequence y. Here the mirror's `cache` has room for the whole pool.
template <class KV>
FN void mirror_pages(const Attend& a, Team t) {
    Row seq = a.batch.sequences[t.y];
    i64 page_bytes = PAGE * a.kv_heads * KvEntry<KV>::bytes(a.entry_cols());
    for (int first = t.x * PAGE; seq.count && first < seq.position + seq.count; first += t.width * PAGE) {
        i64 at = a.batch.cell(t.y, first) / PAGE * page_bytes;
        copy_bytes((u8*)a.mirror.cache + at, (const u8*)a.cache + at, page_bytes, 0, 1);
    }
}
