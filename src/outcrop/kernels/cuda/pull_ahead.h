// In a long step, PCIe would stand idle from one layer's experts to the next one's router. So `pull_ahead` runs beside
// that work, and copies the next layer's likeliest misses to the stage until `stop_pulling_ahead` tells it to end.
#pragma once

constexpr int AHEAD_PIECE_BYTES = 128 << 10;  // A block copies this much of an expert at a time.

FN int pieces_per_expert(const PullAhead& a) { return (a.tiers.bytes + AHEAD_PIECE_BYTES - 1) / AHEAD_PIECE_BYTES; }

// Lists the pinned experts that VRAM lacks, hottest first, in shared memory. Returns how many of them to pull.
FN int list_likely_misses(const PullAhead& a, int* listed) {
    const Tiers& tiers = a.tiers;
    float* heat = (float*)(listed + a.experts);
    int live_frames = tiers.live_frames(*a.cache_state);
    FEW(e, a.experts) heat[e] = frame_to_pull(tiers, e, live_frames) >= 0 ? tiers.heat[e] : 0;
    sync_team();
    FEW(e, a.experts) {
        int place = 0;
        for (int other = 0; other < a.experts; other++) {
            place += heat[other] > heat[e] || (heat[other] == heat[e] && other < e) ? 1 : 0;
        }
        listed[place] = e;
    }
    int warm = team_sum(a.experts, [&](int e) { return heat[e] > 0 ? 1 : 0; });
    // The rest of the stage is for the misses that it did not guess.
    return min(warm, ceil_div(tiers.stage_frames, 2));
}

// Every block makes the same list. The blocks then take its pieces in order, as they fall idle.
FN void pull_ahead(const PullAhead& a, Team t) {
    __shared__ int next_piece;
    const Tiers& tiers = a.tiers;
    Ahead& ahead = *tiers.ahead;
    int* listed = (int*)t.shared;
    int count = list_likely_misses(a, listed);
    if (t.x == 0) {
        FEW(i, count) tiers.listed_ahead[i] = listed[i];
        if (team_rank() == 0) ahead.listed = count;
    }
    int pieces = pieces_per_expert(a);
    while (true) {
        sync_team();
        if (team_rank() == 0) {
            int piece = atomic_add(&ahead.claimed_pieces, 1);
            int end = load_acquire(&ahead.stopped) ? min(count, load_volatile(&ahead.begun)) : count;
            next_piece = piece / pieces < end ? piece : -1;
        }
        sync_team();
        if (next_piece < 0) return;
        int i = next_piece / pieces;
        const u8* source = tiers.pinned + tiers.ram_of[listed[i]] * tiers.bytes;
        copy_bytes(tiers.stage + i * tiers.bytes, source, tiers.bytes, next_piece % pieces, pieces);
    }
}

// The experts that have been begun are still finished.
FN void stop_pulling_ahead(const PullAhead& a, Team) {
    if (team_rank() != 0) return;
    Ahead& ahead = *a.tiers.ahead;
    ahead.begun = ceil_div(load_volatile(&ahead.claimed_pieces), pieces_per_expert(a));
    store_release(&ahead.stopped, 1);
}
