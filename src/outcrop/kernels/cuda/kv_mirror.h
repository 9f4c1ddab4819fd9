// Sparse attention over a KV cache that lies in RAM.
//
// A short step keeps the blocks that it reads in a direct-mapped cache in VRAM. Where two of them want one place, the
// loser is read from RAM. A long step reads nearly every block many times, so it first copies all its pages.
#pragma once

// The first cell of a row's x-th visible block, or -1.
FN int visible_block(const Attend& a, int r, int x) {
    if (r >= *a.batch.size) return -1;
    VisibleTokens visible(a, r, 0);
    return x * a.ratio < visible.count ? visible.cell(a.batch, x * a.ratio) : -1;
}

FN void claim_mirror_blocks(const Attend& a, Team t) {
    FEW(x, a.budget + 1)
        if (int cell = visible_block(a, t.y, x); cell >= 0) a.mirror.claims[a.mirror.place(cell)] = cell;
}

// Rows that share a block may both copy it, which does no harm.
template <class KV>
FN void mirror_blocks(const Attend& a, Team t) {
    int cell = visible_block(a, t.y, t.x), chunks = a.ratio * KvEntry<KV>::bytes(a.dim) / 8;
    if (cell < 0 || a.mirror.claims[a.mirror.place(cell)] != cell) return;
    if (!a.mirror.has(cell))
        FEW(i, a.kv_heads * chunks) {
            KvEntry<KV> near(a.mirror.cache, cell % a.mirror.cells, i / chunks, a.kv_heads, a.dim);
            KvEntry<KV> far(a.cache, cell, i / chunks, a.kv_heads, a.dim);
            ((u64*)near.at)[i % chunks] = ((u64*)far.at)[i % chunks];
        }
    sync_team();
    if (team_rank() == 0) a.mirror.tags[a.mirror.place(cell)] = cell / a.ratio + 1;
}

template <class KV>
FN void mirror_pages(const Attend& a, Team t) {
    Row seq = a.batch.sequences[t.y];
    i64 bytes = PAGE * a.kv_heads * KvEntry<KV>::bytes(a.dim);
    for (int first = t.x * PAGE; seq.count && first < seq.position + seq.count; first += t.width * PAGE) {
        i64 at = a.batch.cell(t.y, first) / PAGE * bytes;
        copy_bytes((u8*)a.mirror.cache + at, (const u8*)a.cache + at, bytes, 0, 1);
    }
}
