// The kernels that read the model's files. They are the only native code that calls the file system.
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/statfs.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <string>
#include <vector>

#include "types.h"

namespace {

// ---- Rows of a table

// One team's descriptor of a table's file. Threads that share an open file contend for its count of users, so a team
// with many rows to read opens the file anew, and closes it when it is done.
class TableFile {
    static constexpr int MANY_ROWS = 128;
    int shared;
    int own = -1;

  public:
    bool in_ram = false;  // The file is known to lie on a file system without a disk.

    TableFile(int file, i64 rows) : shared(file) {
        if (rows < MANY_ROWS) return;
        struct statfs system;
        in_ram = fstatfs(file, &system) == 0 && system.f_type == TMPFS_MAGIC;
        own = open(("/proc/self/fd/" + std::to_string(file)).c_str(), O_RDONLY | O_CLOEXEC);
        if (own >= 0) posix_fadvise(own, 0, 0, POSIX_FADV_RANDOM);
    }

    TableFile(const TableFile&) = delete;

    ~TableFile() {
        if (own >= 0) close(own);
    }

    int descriptor() const { return own < 0 ? shared : own; }
};

// A team takes a run of the rows. Those that are not in the page cache are all asked for before any is waited for, so
// that the disk works on them at the same time.
void read_rows(const ReadRows& a, Team t) {
    i64 count = (i64)*a.size * a.per_row;
    TableFile file(a.file, count / t.width);
    auto offset_of = [&](i64 i) { return a.offset + a.index[i] * a.bytes; };
    auto read = [&](i64 i, int flags) {
        iovec into{a.out + i * a.bytes, (size_t)a.bytes};
        return preadv2(file.descriptor(), &into, 1, offset_of(i), flags) == a.bytes;
    };
    std::vector<i64> late;
    for (i64 i = count * t.x / t.width; i < count * (t.x + 1) / t.width; i++) {
        if (!file.in_ram) {
            if (a.out && read(i, RWF_NOWAIT)) continue;
            posix_fadvise(file.descriptor(), offset_of(i), a.bytes, POSIX_FADV_WILLNEED);
        }
        if (a.out) late.push_back(i);
    }
    for (i64 i : late) {
        if (!read(i, 0)) *a.failed = 1;
    }
}

// ---- Experts

constexpr i64 SECTOR = 4096;
constexpr i64 PIECE = 1 << 20;  // The most that one call reads.
// Scratch memory holds a piece, a part of a sector on either side of it, and room to align all that.
static_assert(PIECE + 3 * SECTOR == READ_SCRATCH_BYTES);

// Reads at least `wanted` bytes, and at most `room`. Returns false if the file has an error or ends too soon.
bool read_fully(int file, u8* out, i64 offset, i64 wanted, i64 room) {
    i64 done = 0;
    while (done < wanted) {
        i64 got = pread(file, out + done, room - done, offset + done);
        if (got <= 0) return false;
        done += got;
    }
    return true;
}

// Reads without filling the page cache. A direct read must be of whole sectors, so it lands in `scratch` first. Where
// the file system has no direct reads, the pages are read as usual and then dropped.
bool read_around_cache(const Source& source, u8* out, i64 offset, i64 bytes, u8* scratch) {
    u8* aligned = scratch + -(u64)scratch % SECTOR;
    i64 skip = offset % SECTOR;
    i64 room = (skip + bytes + SECTOR - 1) / SECTOR * SECTOR;
    if (source.direct >= 0 && read_fully(source.direct, aligned, offset - skip, skip + bytes, room)) {
        std::memcpy(out, aligned + skip, bytes);
        return true;
    }
    bool whole = read_fully(source.file, out, offset, bytes, bytes);
    posix_fadvise(source.file, offset, bytes, POSIX_FADV_DONTNEED);
    return whole;
}

std::atomic<int> urgent_teams{0};  // Teams, in the whole process, that are reading experts which a step waits for.

// Teams take turns, one tensor of one expert at a time.
void read_experts(const ReadExperts& a, Team t) {
    constexpr int PAUSE_MICROSECONDS = 100;
    int count = *a.size * a.parts;
    if (t.x >= count) return;
    if (!a.ahead) urgent_teams++;
    for (int i = t.x; i < count; i += t.width) {
        const Source& source = a.sources[i % a.parts];
        const Read& read = a.reads[i / a.parts];
        for (i64 done = 0; done < source.bytes; done += PIECE) {
            while (a.ahead && urgent_teams > 0) usleep(PAUSE_MICROSECONDS);
            u8* out = read.target + source.at + done;
            i64 offset = source.offset + read.expert * source.bytes + done;
            i64 bytes = std::min(PIECE, source.bytes - done);
            bool whole = a.keep ? read_fully(source.file, out, offset, bytes, bytes)
                                : read_around_cache(source, out, offset, bytes, t.shared);
            if (!whole) *a.failed = 1;
        }
    }
    if (!a.ahead) urgent_teams--;
}

// Tells the GPU that the experts of its request are in RAM.
void announce_reads(const AwaitExperts& a, Team t) {
    __atomic_store_n(&a.mailbox->read, a.mailbox->request, __ATOMIC_RELEASE);
}

}  // namespace

extern const Entry DISK[] = {ENTRY(read_rows) ENTRY(read_experts) ENTRY(announce_reads){nullptr, nullptr}};
