// The rows of a table that have been read from the disk lately.
#pragma once

// A set-associative cache of a table's rows, in memory that Python owns. Any thread may use it.
class RowCache {
    enum State { EMPTY, COMING, HERE };
    static constexpr int LOCKS = 1024;
    static inline Mutex locks[LOCKS];
    const ReadRows& table;

    Mutex& lock_of(i64 row) const { return locks[row % table.sets % LOCKS]; }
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
