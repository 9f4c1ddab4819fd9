// The host's kernels for the mailbox. Where a display's watchdog forbids the GPU to wait long, the host waits for it.
#pragma once

// Tells the GPU that the experts of its request are in RAM.
FN void announce_reads(const AwaitExperts& a, Team t) {
    __atomic_store_n(&a.mailbox->read, a.mailbox->request, __ATOMIC_RELEASE);
}

// Waits until `flag` or the reply holds the latest request's ticket. After one timeout, no wait lasts any more.
FN void await_ticket(Mailbox& box, const u32* flag, i64 timeout_ns) {
    constexpr auto SPIN_TIME = std::chrono::milliseconds(20);  // A sleep on Windows can last nearly as long.
    constexpr int NAP_MICROSECONDS = 200;
    auto start = Clock::now();
    u32 ticket = __atomic_load_n(&box.request, __ATOMIC_ACQUIRE);
    auto holds_ticket = [&](const u32* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE) == ticket; };
    while (!box.abandoned && !holds_ticket(flag) && !holds_ticket(&box.reply)) {
        auto waited = Clock::now() - start;
        if (waited > std::chrono::nanoseconds(timeout_ns)) box.abandoned = true;
        if (waited < SPIN_TIME) {
            yield();
        } else {
            sleep_for(NAP_MICROSECONDS);
        }
    }
}

FN void await_reads(const AwaitExperts& a, Team t) { await_ticket(*a.mailbox, &a.mailbox->read, a.timeout_ns); }

FN void await_reply(const AwaitExperts& a, Team t) { await_ticket(*a.mailbox, &a.mailbox->reply, a.timeout_ns); }
