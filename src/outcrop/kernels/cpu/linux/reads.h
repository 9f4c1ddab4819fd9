// How disk.cpp reads files on Linux. windows/reads.h has the same names.
#pragma once

// Returns the number of bytes, which is 0 at the end of the file, or -1.
i64 read_at(int file, u8* out, i64 bytes, i64 offset) { return pread(file, out, bytes, offset); }

void drop_from_page_cache(int file, i64 offset, i64 bytes) { posix_fadvise(file, offset, bytes, POSIX_FADV_DONTNEED); }

void sleep_for(int microseconds) { usleep(microseconds); }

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

    // Starts the reads that have been added. One that is refused is left to the page cache.
    void send(const ReadRows& table) {
        if (unsent.empty()) return;
        long sent = syscall(SYS_io_submit, context, unsent.size(), unsent.data());
        for (size_t i = std::max(sent, 0L); i < unsent.size(); i++) {
            advise(table, unsent[i]->aio_data);
            idle.push_back(unsent[i]);
        }
        unsent.clear();
    }

    // Waits for all the reads. Returns whether the queue can be used again.
    bool finish(const ReadRows& table) {
        send(table);
        while (in_flight() > 0 && !*table.failed) receive(table, in_flight());
        return in_flight() == 0;
    }
};
