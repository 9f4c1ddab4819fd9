// The KV cache of a layer with a sliding window. See SlidingWindow in args.h.
//
// A step reads one ring and writes another, as with all recurrent state, so a step that fails has changed nothing.
#pragma once

// Where a step finds a page of the sequence whose first row that is. A sequence's rows touch at most two pages more
// than they fill, which keeps the fresh pages of several sequences apart.
FN u8* window_page(const SlidingWindow& w, const Row& first_row, int page) {
    int fresh = page - first_row.position / PAGE;
    if (fresh < 0) return (u8*)w.ring[first_row.state_in] + (i64)(page % w.ring_pages) * w.page_bytes;
    return w.fresh + (i64)(first_row.first / PAGE + 2 * first_row.sequence + fresh) * w.page_bytes;
}

// Copies the first `tokens` of one head in a page. The rest become zeros, or they would keep another request's keys.
FN void copy_head(const KeepWindow& a, u8* target, const u8* source, int head, int tokens) {
    int words = a.window.page_bytes / a.kv_heads / 8;
    int used = words / PAGE * tokens;
    u64* __restrict to = (u64*)target + head * words;
    const u64* __restrict from = (const u64*)source + head * words;
    EACH(i, used) to[i] = from[i];
    EACH(i, words - used) to[used + i] = 0;
}

// Before a step's keys are stored. Team x brings one head of sequence y's unfinished page from its ring.
FN void open_window(const KeepWindow& a, Team t) {
    Row first_row = a.batch.sequences[t.y];
    int tokens = first_row.position % PAGE;
    if (!first_row.count || !tokens) return;
    const SlidingWindow& w = a.window;
    int page = first_row.position / PAGE;
    const u8* kept = (u8*)w.ring[first_row.state_in] + (i64)(page % w.ring_pages) * w.page_bytes;
    copy_head(a, window_page(w, first_row, page), kept, t.x, tokens);
}

// After they are stored. Team x writes one head of one page of sequence y's new ring, and of those that its marks ask
// for.
FN void close_window(const KeepWindow& a, Team t) {
    Row first_row = a.batch.sequences[t.y];
    if (!first_row.count) return;
    const SlidingWindow& w = a.window;
    auto write_ring = [&](float* ring, int length) {
        int page = length / PAGE - t.x / a.kv_heads;  // Early in a sequence it is negative, and its place is empty.
        int tokens = page < 0 ? 0 : min(PAGE, length - page * PAGE);
        u8* target = (u8*)ring + (i64)((page + w.ring_pages) % w.ring_pages) * w.page_bytes;
        copy_head(a, target, tokens ? window_page(w, first_row, page) : w.fresh, t.x % a.kv_heads, tokens);
    };
    float* ring = w.ring[first_row.state_out];
    write_ring(ring, first_row.position + first_row.count);
    const Row* rows = a.batch.rows + first_row.first;
    int last_marked = team_max(first_row.count, -1, [&](int i) { return rows[i].mark ? i : -1; });
    for (int i = 0; i <= last_marked; i++) {
        if (rows[i].mark) write_ring(ring + rows[i].mark, first_row.position + i + 1);
    }
}
