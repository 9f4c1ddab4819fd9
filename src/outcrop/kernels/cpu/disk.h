// Reads from the model's files.
#pragma once

// Rows of a table. Those not in the page cache are all asked for before any is waited for.
FN void read_rows(const ReadRows& a, Team t) {
    i64 count = (i64)*a.size * a.per_row;
    std::vector<i64> late;
    auto read = [&](i64 i, int flags) {
        iovec into{a.out + i * a.bytes, (size_t)a.bytes};
        return preadv2(a.file, &into, 1, a.offset + a.index[i] * a.bytes, flags) == a.bytes;
    };
    for (i64 i = count * t.x / t.width; i < count * (t.x + 1) / t.width; i++) {
        if (a.out && read(i, RWF_NOWAIT)) continue;
        posix_fadvise(a.file, a.offset + a.index[i] * a.bytes, a.bytes, POSIX_FADV_WILLNEED);
        if (a.out) late.push_back(i);
    }
    for (i64 i : late)
        if (!read(i, 0)) *a.failed = 1;
}

constexpr i64 SECTOR = 4096, PIECE = 1 << 20;  // a team's shared memory holds a piece and three sectors

// At least `wanted` bytes, and at most `room`.
FN bool read_fully(int file, u8* out, i64 offset, i64 wanted, i64 room) {
    for (i64 done = 0, got; done < wanted; done += got)
        if ((got = pread(file, out + done, room - done, offset + done)) <= 0) return false;
    return true;
}

// A direct read must be of whole sectors, so it lands in `scratch` first.
FN bool read_around_cache(const Source& source, u8* out, i64 offset, i64 bytes, u8* scratch) {
    u8* aligned = scratch + -(u64)scratch % SECTOR;
    i64 skip = offset % SECTOR, room = (skip + bytes + SECTOR - 1) / SECTOR * SECTOR;
    if (source.direct >= 0 && read_fully(source.direct, aligned, offset - skip, skip + bytes, room))
        return std::memcpy(out, aligned + skip, bytes), true;
    bool whole = read_fully(source.file, out, offset, bytes, bytes);
    posix_fadvise(source.file, offset, bytes, POSIX_FADV_DONTNEED);
    return whole;
}

std::atomic<int> urgent_reads{0};

// Teams take turns, one tensor of one expert at a time.
FN void read_experts(const ReadExperts& a, Team t) {
    int count = *a.size * a.parts;
    if (t.x >= count) return;
    urgent_reads += !a.ahead;
    for (int i = t.x; i < count; i += t.width) {
        const Source& source = a.sources[i % a.parts];
        const Read& read = a.reads[i / a.parts];
        for (i64 done = 0; done < source.bytes; done += PIECE) {
            while (a.ahead && urgent_reads) usleep(100);
            u8* out = read.target + source.at + done;
            i64 offset = source.offset + read.expert * source.bytes + done, bytes = least(PIECE, source.bytes - done);
            if (!(a.keep ? read_fully(source.file, out, offset, bytes, bytes)
                         : read_around_cache(source, out, offset, bytes, t.shared)))
                *a.failed = 1;
        }
    }
    urgent_reads -= !a.ahead;
}

// Tells the GPU that the experts of its request are in RAM.
FN void announce(const Arrive& a, Team) { publish(&a.mailbox->read, a.mailbox->request); }
