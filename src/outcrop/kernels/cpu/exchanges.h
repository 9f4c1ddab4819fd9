// The pool's work for idle moments: experts trade their frames in RAM, so that the hotter one lies in the pinned frame.
#pragma once

// A queue with one thread that adds and many that work. An exchange has PIECES pieces, which are claimed in order.
class Exchanges {
    static constexpr int CAPACITY = 16;
    static constexpr int PIECES = 32;
    static constexpr i64 LINE = 64;
    static constexpr i64 TURN_BYTES = 2048;  // A slow core exchanges this much in a microsecond.

    struct alignas(128) Entry {
        Exchange exchange;
        std::atomic<const Mailbox*> client{};
        std::atomic<int> unfinished{0};  // pieces
    };
    Entry entries[CAPACITY];
    alignas(128) std::atomic<i64> added{0};  // Both count pieces since the start.
    std::atomic<i64> claimed{0};
    alignas(128) std::atomic<bool> paused{false};  // Only threads with work read it, so its line is otherwise quiet.

    Entry& entry_of(i64 piece) { return entries[piece / PIECES % CAPACITY]; }

    static void swap_bytes(u8* __restrict first, u8* __restrict second, i64 bytes) {
        for (i64 i = 0; i < bytes; i++) std::swap(first[i], second[i]);
    }

  public:
    // What is left of the piece that one thread has claimed.
    struct Piece {
        Entry* entry = nullptr;
        i64 next, end;
    };

    // If the queue is full, the caller does the exchange at once. It cannot wait, since it may hold a piece itself.
    void add(const Exchange& exchange, const Mailbox* client) {
        Entry& entry = entry_of(added);
        if (entry.unfinished != 0) return swap_bytes(exchange.pinned, exchange.unpinned, exchange.bytes);
        entry.exchange = exchange;
        entry.client.store(client, std::memory_order_relaxed);
        entry.unfinished.store(PIECES, std::memory_order_release);
        added += PIECES;
    }

    void pause(bool on) { paused.store(on, std::memory_order_relaxed); }

    // The exchanges that still have unclaimed pieces.
    int backlog() const { return (added - claimed + PIECES - 1) / PIECES; }

    // Does one short turn of work, after which the thread can look for more urgent work. Returns whether it did.
    bool advance(Piece& piece) {
        if (!piece.entry && !claim(piece)) return false;
        if (paused.load(std::memory_order_relaxed)) return false;
        const Exchange& exchange = piece.entry->exchange;
        i64 bytes = std::min(TURN_BYTES, piece.end - piece.next);
        swap_bytes(exchange.pinned + piece.next, exchange.unpinned + piece.next, bytes);
        piece.next += bytes;
        if (piece.next == piece.end) std::exchange(piece.entry, nullptr)->unfinished--;
        return true;
    }

    // Waits for those that were added for one client before the call, or for all clients if that is null.
    void finish(const Mailbox* client) const {
        for (const Entry& entry : entries) {
            while (entry.unfinished != 0 && (!client || entry.client == client)) yield();
        }
    }

  private:
    bool claim(Piece& piece) {
        i64 number = claimed;
        do {
            if (number >= added) return false;
        } while (!claimed.compare_exchange_weak(number, number + 1));
        Entry& entry = entry_of(number);
        i64 bytes = entry.exchange.bytes;
        i64 share = (bytes / (PIECES * LINE) + 1) * LINE;
        i64 start = std::min(number % PIECES * share, bytes);
        piece = Piece{&entry, start, std::min(start + share, bytes)};
        return true;
    }
};
