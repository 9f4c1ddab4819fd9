// Reads from the model's files.
#pragma once

// Threads that share an open file contend for its count of users, so for many rows each team opens it anew.
struct TableFile {
    int shared, own = -1;
    bool in_ram = false;  // a file system without a disk

    TableFile(int file, i64 rows) : shared(file) {
        if (rows < 128) return;
        struct statfs system;
        in_ram = !fstatfs(file, &system) && system.f_type == TMPFS_MAGIC;
        own = open(("/proc/self/fd/" + std::to_string(file)).c_str(), O_RDONLY | O_CLOEXEC);
        if (own >= 0) posix_fadvise(own, 0, 0, POSIX_FADV_RANDOM);
    }
    ~TableFile() {
        if (own >= 0) close(own);
    }
    operator int() const { return own < 0 ? shared : own; }
};

// Rows of a table. Those not in the page cache are all asked for before any is waited for.
FN void read_rows(const ReadRows& a, Team t) {
    i64 count = (i64)*a.size * a.per_row;
    TableFile file(a.file, count / t.width);
    std::vector<i64> late;
    auto read = [&](i64 i, int flags) {
        iovec into{a.out + i * a.bytes, (size_t)a.bytes};
        return preadv2(file, &into, 1, a.offset + a.index[i] * a.bytes, flags) == a.bytes;
    };
    for (i64 i = count * t.x / t.width; i < count * (t.x + 1) / t.width; i++) {
        if (!file.in_ram && a.out && read(i, RWF_NOWAIT)) continue;
        if (!file.in_ram) posix_fadvise(file, a.offset + a.index[i] * a.bytes, a.bytes, POSIX_FADV_WILLNEED);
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
            i64 offset = source.offset + read.expert * source.bytes + done, bytes = min(PIECE, source.bytes - done);
            if (!(a.keep ? read_fully(source.file, out, offset, bytes, bytes)
                         : read_around_cache(source, out, offset, bytes, t.shared)))
                *a.failed = 1;
        }
    }
    urgent_reads -= !a.ahead;
}

// Tells the GPU that the experts of its request are in RAM.
FN void announce_reads(const AwaitExperts& a, Team) { store_release(&a.mailbox->read, a.mailbox->request); }
