// The KV cache of a layer with a sliding window. See SlidingWindow in args.h.
//
// A step that fails must leave the ring as good as it was. So it reads one ring and writes another, as with all
// recurrent state, unless it is short. A ring has room for PAGE tokens beyond those that the next token can see, so a
// step of at most that many may name one state buffer for both, and then nothing is copied.
//
// A longer step may do so too, if it is never repeated and the old ring is no longer needed.
#pragma once

FN u8* ring_page(const SlidingWindow& w, float* ring, int page) {
    return (u8*)ring + (i64)(page % w.ring_pages) * w.page_bytes;
}

// Whether the step stores the keys of the sequence whose first row that is straight into the ring that it reads.
FN bool appends_to_ring(const Row& first_row) {
    return first_row.state_in == first_row.state_out && first_row.count <= PAGE;
}

// Where a step finds a page of that sequence. A sequence's rows touch at most two pages more than they fill, which
// keeps the fresh pages of several sequences apart.
FN u8* window_page(const SlidingWindow& w, const Row& first_row, int page) {
    int fresh = page - first_row.position / PAGE;
    if (fresh < 0 || appends_to_ring(first_row)) return ring_page(w, w.ring[first_row.state_in], page);
    return w.fresh + (i64)(first_row.first / PAGE + 2 * first_row.sequence + fresh) * w.page_bytes;
}

// Copies one head's tokens from `first` up to `end` in a page. The rest become zeros, or they would keep the keys of
// another request, or of later tokens.
FN void copy_head(const KeepWindow& a, u8* target, const u8* source, int head, int first, int end) {
    int words = a.window.page_bytes / a.kv_heads / 8;
    int skipped = words / PAGE * first;
    int used = words / PAGE * end;
    u64* __restrict to = (u64*)target + head * words;
    const u64* __restrict from = (const u64*)source + head * words;
    EACH(i, skipped) to[i] = 0;
    EACH(i, used - skipped) to[skipped + i] = from[skipped + i];
    EACH(i, words - used) to[used + i] = 0;
}

// Before a step's keys are stored. Team x brings one head of sequence y's unfinished page from its ring.
FN void open_window(const KeepWindow& a, Team t) {
    Row first_row = a.batch.sequences[t.y];
    int tokens = first_row.position % PAGE;
    if (!first_row.count || !tokens || appends_to_ring(first_row)) return;
    const SlidingWindow& w = a.window;
    int page = first_row.position / PAGE;
    copy_head(a, window_page(w, first_row, page), ring_page(w, w.ring[first_row.state_in], page), t.x, 0, tokens);
}

// After they are stored. Team x writes one head of one place in sequence y's new ring, and in those that its marks ask
// for. Of the old ring it reads only that place, so the new ring may be the old one.
FN void close_window(const KeepWindow& a, Team t) {
    Row first_row = a.batch.sequences[t.y];
    if (!first_row.count) return;
    const SlidingWindow& w = a.window;
    int place = t.x / a.kv_heads;
    auto write_ring = [&](float* ring, int length) {
        // Early in a sequence the page is negative, and its place is empty.
        int page = length / PAGE - (length / PAGE + w.ring_pages - place) % w.ring_pages;
        int end = page < 0 ? 0 : min(PAGE, length - page * PAGE);
        int first = min(max(w.first_visible(length) - page * PAGE, 0), end);
        u8* target = ring_page(w, ring, place);
        const u8* source = first < end ? window_page(w, first_row, page) : w.fresh;
        if (source != target) copy_head(a, target, source, t.x % a.kv_heads, first, end);
    };
    float* ring = w.ring[first_row.state_out];
    const Row* rows = a.batch.rows + first_row.first;
    int last_marked = team_max(first_row.count, -1, [&](int i) { return rows[i].mark ? i : -1; });
    for (int i = 0; i <= last_marked; i++) {
        if (rows[i].mark) write_ring(ring + rows[i].mark, first_row.position + i + 1);
    }
    if (appends_to_ring(first_row)) return;
    sync_team();  // The marks have read the old ring.
    write_ring(ring, first_row.position + first_row.count);
}

// Team x takes a slice of the columns of row y.
FN void keep_rows(const KeptRows& a, Team t) {
    if (t.y >= *a.batch.size) return;
    Row row = a.batch.rows[t.y];
    float* page = (float*)window_page(a.window, a.batch.rows[row.first], row.position / PAGE);
    float* kept = page + row.position % PAGE * a.cols;
    int share = ceil_div(a.cols, t.width);
    int first = t.x * share;
    EACH(i, min(share, a.cols - first)) kept[first + i] = a.x[t.y][first + i];
}

// Team x takes a slice of the columns of row y, which is its sequence's only row in the step, and not its first token.
FN void join_kept_rows(const KeptRows& a, Team t) {
    if (t.y >= *a.batch.size) return;
    Row row = a.batch.rows[t.y];
    int before = row.position - 1;
    const float* page = (const float*)ring_page(a.window, a.window.ring[row.state_in], before / PAGE);
    const float* kept = page + before % PAGE * a.cols;
    int share = ceil_div(a.cols, t.width);
    int first = t.x * share;
    EACH(i, min(share, a.cols - first)) {
        a.out[t.y][first + i] = a.x[t.y][first + i];
        a.out[t.y][a.cols + first + i] = kept[first + i];
    }
}
