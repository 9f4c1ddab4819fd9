// The worker pool. It replays recorded programs: for a caller, or for the GPU through a mailbox.
// It never touches Python or CUDA.
#include <immintrin.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "types.h"

extern const Entry PORTABLE[], AVX2[], AVX512[];

namespace {

using Clock = std::chrono::steady_clock;
constexpr auto SPIN = std::chrono::milliseconds(3);  // longer than the gap between two steps

struct Op {
    Kernel kernel;
    const void* args;
    int width, height;
    i64 shared;
};

struct Program {
    const Op* ops;
    int count;
};

u8* scratch(i64 bytes) {
    struct alignas(64) Line {
        u8 bytes[64];
    };
    thread_local std::vector<Line> lines;
    if ((i64)lines.size() * 64 < bytes) lines.resize(bytes / 64 + 1);
    return (u8*)lines.data();
}

// Runs teams from `first` up to `end`. `more` says that this thread expects to go on from there.
void execute(const Op& op, int first, int end, bool more = false) {
    u8* shared = scratch(op.shared);
    for (int i = first; i < end; i++)
        op.kernel(op.args, Team{i % op.width, i / op.width, op.width, op.height, shared, !more && i + 1 == end});
}

// Gives way now and then, in case another thread needs this core.
void relax(int& spins) {
    if (++spins % 1024)
        _mm_pause();
    else
        std::this_thread::yield();
}

// The thread that runs a program hands out one op at a time and works too. Each thread gets adjacent teams, so that it
// reads one stream of weights, and then takes what others have left. A worker that is asleep or descheduled before it
// has begun therefore holds nobody up.
class Pool {
    struct Range {
        int first, end;
    };
    struct alignas(128) Share {
        std::atomic<Range> unclaimed{};
        std::atomic<const Op*> op{};
    };
    int threads;
    std::vector<Share> shares;
    alignas(64) std::atomic<int> done{0};
    alignas(64) std::atomic<int> sleepers{0};
    std::atomic<bool> busy{false}, stopping{false};
    std::mutex mutex;
    std::condition_variable alarm;
    std::vector<std::thread> workers;

    // Runs a share's teams until none is unclaimed: its owner from the front, and others from the back.
    bool drain(Share& share, bool own) {
        int count = 0;
        for (Range r = share.unclaimed.load(std::memory_order_relaxed); r.first < r.end;) {
            int n = 1 + (r.end - r.first) / 4, first = own ? r.first : r.end - n;
            Range rest = own ? Range{first + n, r.end} : Range{r.first, first};
            if (!share.unclaimed.compare_exchange_weak(r, rest, std::memory_order_acquire)) continue;
            execute(*share.op.load(std::memory_order_relaxed), first, first + n, own && rest.first < rest.end);
            count += n, r = rest;
        }
        if (count) done.fetch_add(count, std::memory_order_release);
        return count;
    }

    void help_others(int me) {
        for (int i = 1; i < threads; i++) __builtin_prefetch(&shares[(me + i) % threads]);
        for (int i = 1; i < threads; i++) drain(shares[(me + i) % threads], false);
    }

    bool work(int me) { return drain(shares[me], true) && (help_others(me), true); }

    // Calls poll() until the pool stops. It sleeps once there has been no step in progress for a while.
    template <class Poll>
    void spin(Poll poll) {
        auto active = Clock::now();
        for (int spins = 0; !stopping;) {
            if (poll()) continue;
            relax(spins);
            if (spins % 256) continue;
            if (busy) active = Clock::now();
            if (Clock::now() - active < SPIN) continue;
            std::unique_lock lock(mutex);
            sleepers++;
            alarm.wait(lock, [&] { return busy || stopping; });
            sleepers--, active = Clock::now();
        }
    }

    void wake() {
        if (!sleepers) return;
        std::lock_guard lock(mutex);
        alarm.notify_all();
    }

  public:
    explicit Pool(int threads) : threads(threads), shares(threads) {
        for (int i = 1; i < threads; i++) workers.emplace_back([this, i] { spin([this, i] { return work(i); }); });
    }

    ~Pool() {
        {
            std::lock_guard lock(mutex);
            stopping = true;
        }
        alarm.notify_all();
        for (auto& worker : workers) worker.join();
    }

    void set_busy(bool value) {
        busy = value;
        if (value) wake();
    }

    void run(Program program) {
        for (const Op* next = program.ops; next < program.ops + program.count; next++) {
            int teams = next->width * next->height;
            if (teams == 1 || threads == 1) {
                execute(*next, 0, teams);
                continue;
            }
            done.store(0, std::memory_order_relaxed);
            auto start = [&](i64 i) { return (int)((i * teams + threads - 1) / threads); };
            for (int i = 0; i < threads; i++) {
                shares[i].op.store(next, std::memory_order_relaxed);
                shares[i].unclaimed.store({start(i), start(i + 1)}, std::memory_order_release);
            }
            drain(shares[0], true), help_others(0);
            for (int spins = 0; done.load(std::memory_order_acquire) < teams;) relax(spins);
        }
    }

    // Adds the thread that stands in for the caller while the GPU asks. Requests come only while the pool is busy.
    void serve(Mailbox* box, std::vector<Program> programs) {
        auto answer = [this, box, programs] {
            u32 request = __atomic_load_n(&box->request, __ATOMIC_ACQUIRE);
            if (request == box->reply) return false;
            auto start = Clock::now();
            run(programs[box->program]);
            box->nanoseconds = std::chrono::nanoseconds(Clock::now() - start).count();
            __atomic_store_n(&box->reply, request, __ATOMIC_RELEASE);
            return true;
        };
        workers.emplace_back([this, answer] { spin(answer); });
    }
};

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

// 0: portable, 1: AVX2, 2: AVX-512 with VNNI and VBMI2, as from Ice Lake and Zen 4 on.
EXPORT int best_instructions() {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) return 0;
    bool wide = __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2");
    return wide && __builtin_cpu_supports("avx512vnni") ? 2 : 1;
}

EXPORT Kernel find_kernel(int instructions, const char* name) {
    const Entry* entry = instructions == 2 ? AVX512 : instructions == 1 ? AVX2 : PORTABLE;
    while (entry->name && std::strcmp(entry->name, name)) entry++;
    return entry->kernel;
}

EXPORT void run_here(const Op* op) { execute(*op, 0, op->width * op->height); }
EXPORT Pool* pool_start(int threads) { return new Pool(threads); }
EXPORT void pool_stop(Pool* pool) { delete pool; }
EXPORT void pool_set_busy(Pool* pool, int busy) { pool->set_busy(busy); }
EXPORT void pool_run(Pool* pool, const Program* program) { pool->run(*program); }
EXPORT void pool_serve(Pool* pool, Mailbox* box, const Program* programs, int count) {
    pool->serve(box, {programs, programs + count});
}
