// The kernels that read the model's files. They are the only native code that calls the file system.
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <mutex>
#include <thread>
#include <vector>

#include "types.h"

namespace {

constexpr i64 SECTOR = 4096;  // A read that bypasses the page cache must be of whole sectors.

// ---- Rows of a table

// A set-associative cache of a table's rows, in memory that Python owns. Any thread may use it.
class RowCache {
    enum State { EMPTY, COMING, HERE };
    static constexpr int LOCKS = 1024;
    static inline std::mutex locks[LOCKS];
    const ReadRows& table;

    std::mutex& lock_of(i64 row) const { return locks[row % table.sets % LOCKS]; }
    CachedRow* set_of(i64 row) const { return table.entries + row % table.sets * ROW_CACHE_WAYS; }
    u8* bytes_of(const CachedRow& entry) const { return table.cached + (&entry - table.entries) * table.bytes; }

    // Returns the row's entry, and counts it as used. If it has none, it takes the set's stalest, which is then EMPTY.
    CachedRow& entry_of(i64 row) const {
        CachedRow* set = set_of(row);
        CachedRow* found = nullptr;
        CachedRow* stalest = set;
        i64 latest = 0;
        for (CachedRow* entry = set; entry < set + ROW_CACHE_WAYS; entry++) {
            if (entry->row == row && entry->state != EMPTY) found = entry;
            if (entry->used < stalest->used) stalest = entry;
            latest = std::max(latest, entry->used);
        }
        if (!found) {
            found = stalest;
            found->row = row;
            found->state = EMPTY;
        }
        found->used = latest + 1;
        return *found;
    }

  public:
    explicit RowCache(const ReadRows& table) : table(table) {}

    // Returns whether the caller is the one to read the row, since it is neither here nor on its way.
    bool claim(i64 row) const {
        std::lock_guard lock(lock_of(row));
        CachedRow& entry = entry_of(row);
        if (entry.state != EMPTY) return false;
        entry.state = COMING;
        return true;
    }

    void put(i64 row, const u8* bytes) const {
        std::lock_guard lock(lock_of(row));
        CachedRow& entry = entry_of(row);
        std::memcpy(bytes_of(entry), bytes, table.bytes);
        entry.state = HERE;
    }

    // Returns whether the row was here.
    bool get(i64 row, u8* out) const {
        std::lock_guard lock(lock_of(row));
        CachedRow& entry = entry_of(row);
        if (entry.state != HERE) return false;
        std::memcpy(out, bytes_of(entry), table.bytes);
        return true;
    }
};

i64 offset_of(const ReadRows& table, i64 row) { return table.offset + row * table.bytes; }

// Has the system read a row into the page cache, and does not wait for that.
void advise(const ReadRows& table, i64 row) {
    posix_fadvise(table.file, offset_of(table, row), table.bytes, POSIX_FADV_WILLNEED);
}

// Reads rows into a table's cache, many at once, and past the page cache. One thread at a time may use it.
class RowQueue {
    static constexpr int DEPTH = 32;
    static constexpr int BATCH = DEPTH / 4;  // Each call to the system takes at least this many reads, if it can.
    aio_context_t context = 0;               // It stays 0 if the system refuses one, and then every read is refused.
    alignas(SECTOR) u8 buffers[DEPTH][2 * SECTOR];  // A row can lie across two sectors.
    iocb reads[DEPTH];
    std::vector<iocb*> idle;
    std::vector<iocb*> unsent;

    int in_flight() const { return DEPTH - (int)idle.size() - (int)unsent.size(); }

    // A read that is refused is left to the page cache.
    void send(const ReadRows& table) {
        if (unsent.empty()) return;
        long sent = syscall(SYS_io_submit, context, unsent.size(), unsent.data());
        for (size_t i = std::max(sent, 0L); i < unsent.size(); i++) {
            advise(table, unsent[i]->aio_data);
            idle.push_back(unsent[i]);
        }
        unsent.clear();
    }

    // A row whose read has failed is left out. read_rows tries it again, and reports the failure.
    void receive(const ReadRows& table, int at_least) {
        io_event events[DEPTH];
        long count = syscall(SYS_io_getevents, context, at_least, DEPTH, events, nullptr);
        if (count < 0 && errno != EINTR) *table.failed = 1;
        for (long i = 0; i < count; i++) {
            iocb* read = (iocb*)events[i].obj;
            i64 row = read->aio_data;
            i64 skip = offset_of(table, row) - read->aio_offset;
            if (events[i].res >= skip + table.bytes) RowCache(table).put(row, (u8*)read->aio_buf + skip);
            idle.push_back(read);
        }
    }

  public:
    RowQueue() {
        syscall(SYS_io_setup, DEPTH, &context);
        for (iocb& read : reads) idle.push_back(&read);
    }

    void add(const ReadRows& table, i64 row) {
        while (idle.empty()) {
            if (*table.failed) return;
            send(table);
            if (in_flight() >= BATCH) receive(table, BATCH);
        }
        iocb* read = idle.back();
        idle.pop_back();
        i64 offset = offset_of(table, row);
        i64 skip = offset % SECTOR;
        *read = iocb{};
        read->aio_data = row;
        read->aio_lio_opcode = IOCB_CMD_PREAD;
        read->aio_fildes = table.direct;
        read->aio_buf = (u64)buffers[read - reads];
        read->aio_nbytes = skip + table.bytes > SECTOR ? 2 * SECTOR : SECTOR;
        read->aio_offset = offset - skip;
        unsent.push_back(read);
    }

    // Waits for all the reads. Returns whether the queue can be used again.
    bool finish(const ReadRows& table) {
        send(table);
        while (in_flight() > 0 && !*table.failed) receive(table, in_flight());
        return in_flight() == 0;
    }
};

// The system takes tens of milliseconds to close a queue, so the process keeps those that it has made.
class SpareQueues {
    std::mutex mutex;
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

// Brings rows to the table's cache, each distinct one once. Without a cache, it sends them on their way to the page
// cache. Either way the disk works on many at the same time.
void fetch_rows(const ReadRows& a, Team t) {
    Share share = share_of(a, t);
    if (!a.entries) {
        for (i64 i = share.first; i < share.end; i++) advise(a, a.index[i]);
        return;
    }
    RowQueue* queue = spare_queues.take();
    for (i64 i = share.first; i < share.end; i++) {
        if (RowCache(a).claim(a.index[i])) queue->add(a, a.index[i]);
    }
    if (queue->finish(a)) spare_queues.give_back(queue);
}

// Copies rows to `out`. Those that the table's cache lacks come through the page cache, one at a time.
void read_rows(const ReadRows& a, Team t) {
    Share share = share_of(a, t);
    for (i64 i = share.first; i < share.end; i++) {
        i64 row = a.index[i];
        u8* out = a.out + i * a.bytes;
        if (a.entries && RowCache(a).get(row, out)) continue;
        if (pread(a.file, out, a.bytes, offset_of(a, row)) != a.bytes) {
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

#include "mailbox.h"

}  // namespace

// clang-format off
extern const Entry DISK[] = {
    ENTRY(fetch_rows) ENTRY(read_rows) ENTRY(read_experts)
    ENTRY(announce_reads) ENTRY(await_reads) ENTRY(await_reply)
    {nullptr, nullptr},
};
// clang-format on
