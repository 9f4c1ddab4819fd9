// The kernels that read the model's files. They are the only native code that calls the file system.
#ifdef _WIN32
#include <windows.h>
#else
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "types.h"

namespace {

constexpr i64 SECTOR = 4096;  // A read that bypasses the page cache must be of whole sectors.

#include "row_cache.h"
#ifdef _WIN32
#include "windows/reads.h"
#else
#include "linux/reads.h"
#endif

// ---- Rows of a table

// Linux takes tens of milliseconds to close a queue, so the process keeps those that it has made.
class SpareQueues {
    Mutex mutex;
    std::vector<RowQueue*> queues;

  public:
    RowQueue* take() {
        std::lock_guard lock(mutex);
        if (queues.empty()) return new RowQueue;
        RowQueue* queue = queues.back();
        queues.pop_back();
        return queue;
    }

    void give_back(RowQueue* queue) {
        std::lock_guard lock(mutex);
        queues.push_back(queue);
    }
} spare_queues;

struct Share {
    i64 first, end;
};

Share share_of(const ReadRows& table, Team t) {
    i64 count = *table.count;
    return {count * t.x / t.width, count * (t.x + 1) / t.width};
}

// Returns a queue to which the team's rows have been added. The first team goes on with that of start_rows.
RowQueue* queue_rows(const ReadRows& a, Team t) {
    RowQueue* queue = a.started && t.x == 0 ? (RowQueue*)std::exchange(*a.started, 0) : nullptr;
    if (!queue) queue = spare_queues.take();
    Share share = share_of(a, t);
    for (i64 i = share.first; i < share.end; i++) {
        if (RowCache(a).claim(a.index[i])) queue->add(a, a.index[i]);
    }
    return queue;
}

// Sends a few rows on their way to the table's cache, and leaves the waiting to fetch_rows. It is for one team.
void start_rows(const ReadRows& a, Team t) {
    RowQueue* queue = queue_rows(a, t);
    queue->send(a);
    *a.started = (u64)queue;
}

// Brings rows to the table's cache, each distinct one once. Without a cache, it sends them on their way to the page
// cache. Either way the disk works on many at the same time.
void fetch_rows(const ReadRows& a, Team t) {
    if (!a.entries) {
        Share share = share_of(a, t);
        for (i64 i = share.first; i < share.end; i++) advise(a, a.index[i]);
        return;
    }
    RowQueue* queue = queue_rows(a, t);
    if (queue->finish(a)) spare_queues.give_back(queue);
}

// Copies rows to `out`. Those that the table's cache lacks come through the page cache, one at a time.
void read_rows(const ReadRows& a, Team t) {
    Share share = share_of(a, t);
    for (i64 i = share.first; i < share.end; i++) {
        i64 row = a.index[i];
        u8* out = a.out + i * a.bytes;
        if (a.entries && RowCache(a).get(row, out)) continue;
        if (read_at(a.file, out, a.bytes, offset_of(a, row)) != a.bytes) {
            *a.failed = 1;
        } else if (a.entries) {
            RowCache(a).put(row, out);
        }
    }
}

// ---- Experts

constexpr i64 PIECE = 1 << 20;  // The most that one call reads.
// Scratch memory holds a piece, a part of a sector on either side of it, and room to align all that.
static_assert(PIECE + 3 * SECTOR == READ_SCRATCH_BYTES);

// Reads at least `wanted` bytes, and at most `room`. Returns false if the file has an error or ends too soon.
bool read_fully(int file, u8* out, i64 offset, i64 wanted, i64 room) {
    i64 done = 0;
    while (done < wanted) {
        i64 got = read_at(file, out + done, room - done, offset + done);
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
    drop_from_page_cache(source.file, offset, bytes);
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
            while (a.ahead && urgent_teams > 0) sleep_for(PAUSE_MICROSECONDS);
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

#include "mailbox.h"

}  // namespace

// clang-format off
extern const Entry DISK[] = {
    ENTRY(start_rows) ENTRY(fetch_rows) ENTRY(read_rows) ENTRY(read_experts)
    ENTRY(announce_reads) ENTRY(await_reads) ENTRY(await_reply)
    {nullptr, nullptr},
};
// clang-format on
