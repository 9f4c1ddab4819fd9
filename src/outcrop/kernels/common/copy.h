// Copies of bytes. Either side may be RAM that the GPU reaches over PCIe.
#pragma once

struct alignas(16) Chunk {
    u32 w[4];
};

// Copies part `part` of `parts`. With SWAP, the source receives what the target held.
template <bool SWAP = false>
FN void copy_bytes(u8* target, const u8* source, i64 bytes, int part, int parts) {
    constexpr int IN_FLIGHT = 4;  // Loads per thread. One at a time would leave PCIe idle.
    constexpr int LINE = 8;       // Parts begin at whole cache lines of this many chunks.
    int chunks = (bytes + 15) / 16;
    int share = ceil_div(ceil_div(chunks, parts), LINE) * LINE;
    int end = min(chunks, (part + 1) * share);
    for (int i = part * share + team_rank(); i < end; i += IN_FLIGHT * team_size()) {
        Chunk held[IN_FLIGHT];
        UNROLL for (int j = 0; j < IN_FLIGHT; j++) {
            int at = i + j * team_size();
            held[j] = ((const Chunk*)source)[at < end ? at : i];
        }
        UNROLL for (int j = 0; j < IN_FLIGHT; j++) {
            int at = i + j * team_size();
            if (SWAP && at < end) ((Chunk*)source)[at] = ((Chunk*)target)[at];
            if (at < end) ((Chunk*)target)[at] = held[j];
        }
    }
}

// The teams along x share one copy.
FN void copy(const Copy& a, Team t) { copy_bytes(a.target, a.source, a.bytes, t.x, t.width); }

// The teams along y take turns at a list of copies.
FN void move(const Move& a, Team t) {
    for (int i = t.y; i < *a.size; i += t.height) copy(a.copies[i], t);
}

// Reads one word of every 32 bytes of the source, to measure bandwidth.
FN void probe(const Copy& a, Team t) {
    int sectors = a.bytes / 32 / t.width;
    const u32* words = (const u32*)a.source + (i64)t.x * sectors * 8;
    u32 sum = team_sum(sectors, [&](int i) { return words[8 * i]; });
    if (sum == 1 && team_rank() == 0) *a.target = 0;  // The compiler would drop reads whose sum had no use.
}
