// How disk.cpp reads files on Windows, under the names of linux/reads.h. A file is a handle for overlapped reads.
#pragma once

// Owns a handle. If it could not be made, the calls that take it fail.
class Handle {
    HANDLE handle;

  public:
    explicit Handle(HANDLE handle) : handle(handle) {}
    Handle(const Handle&) = delete;
    ~Handle() {
        if (handle) CloseHandle(handle);
    }
    operator HANDLE() const { return handle; }
};

// One read at a time. Many threads share a file's handle, so each read waits on an event of its own.
class OverlappedRead {
    Handle done{CreateEventW(nullptr, TRUE, FALSE, nullptr)};
    HANDLE handle = nullptr;
    OVERLAPPED request{};

  public:
    // Returns whether the system has taken the read. Only then must finish() follow.
    bool start(int file, u8* out, i64 bytes, i64 offset) {
        if (!done) return false;
        handle = LongToHandle(file);
        request = OVERLAPPED{};
        request.Offset = (DWORD)offset;
        request.OffsetHigh = (DWORD)(offset >> 32);
        request.hEvent = done;
        return ReadFile(handle, out, bytes, nullptr, &request) || GetLastError() == ERROR_IO_PENDING;
    }

    // Waits for the read. Returns the number of bytes, or -1.
    i64 finish() {
        DWORD count;
        return GetOverlappedResult(handle, &request, &count, TRUE) ? (i64)count : -1;
    }
};

// Returns the number of bytes, or -1. A read that starts at the end of the file fails.
i64 read_at(int file, u8* out, i64 bytes, i64 offset) {
    thread_local OverlappedRead read;
    return read.start(file, out, bytes, offset) ? read.finish() : -1;
}

// Windows takes no advice about a part of a file, so these two do nothing.
void drop_from_page_cache(int file, i64 offset, i64 bytes) {}
void advise(const ReadRows& table, i64 row) {}

// Sleep() would last until the next tick of the system's timer, which is 1 to 16 ms away.
void sleep_for(int microseconds) {
    constexpr int TICKS_PER_MICROSECOND = 10;
    thread_local Handle timer{
        CreateWaitableTimerExW(nullptr, nullptr, CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, TIMER_ALL_ACCESS)};
    LARGE_INTEGER due;
    due.QuadPart = -(i64)microseconds * TICKS_PER_MICROSECOND;  // A negative time counts from now.
    if (SetWaitableTimer(timer, &due, 0, nullptr, nullptr, FALSE)) WaitForSingleObject(timer, INFINITE);
}

// Reads rows into a table's cache, many at once, and past the page cache. One thread at a time may use it.
//
// The reads form a ring, and are collected in the order in which they were started. A row whose read has failed is
// left out. read_rows tries it again, and reports the failure.
class RowQueue {
    static constexpr int DEPTH = 32;
    alignas(SECTOR) u8 buffers[DEPTH][2 * SECTOR];  // A row can lie across two sectors.
    OverlappedRead reads[DEPTH];
    i64 rows[DEPTH];
    i64 started = 0;
    i64 received = 0;

    void receive_oldest(const ReadRows& table) {
        int place = received++ % DEPTH;
        i64 skip = offset_of(table, rows[place]) % SECTOR;
        if (reads[place].finish() >= skip + table.bytes) RowCache(table).put(rows[place], buffers[place] + skip);
    }

  public:
    void add(const ReadRows& table, i64 row) {
        if (started - received == DEPTH) receive_oldest(table);
        int place = started % DEPTH;
        i64 offset = offset_of(table, row);
        i64 skip = offset % SECTOR;
        i64 bytes = skip + table.bytes > SECTOR ? 2 * SECTOR : SECTOR;
        rows[place] = row;
        if (reads[place].start(table.direct, buffers[place], bytes, offset - skip)) started++;
    }

    // Each read has started as it was added.
    void send(const ReadRows& table) {}

    // Waits for all the reads. Returns whether the queue can be used again.
    bool finish(const ReadRows& table) {
        while (received < started) receive_oldest(table);
        return true;
    }
};
