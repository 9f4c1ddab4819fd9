// The worker pool, and the library's C interface. The pool replays recorded programs, for a caller or for the GPU
// through a mailbox. It never touches Python or CUDA.
#include <immintrin.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "cpu_features.h"
#include "types.h"

extern const Entry PORTABLE[], AVX2[], AVX_VNNI[], AVX512[];  // These are kernels.cpp, for each instruction set.
extern const Entry DISK[];

namespace {

#include "exchanges.h"

constexpr auto SPIN_TIME = std::chrono::milliseconds(3);  // It is longer than the gap between two steps.

// One launch. cpu/pool.py declares this struct and the next once more.
struct Op {
    Kernel kernel;
    const void* args;
    int width, height;
    i64 shared;  // Bytes of scratch memory for each team.
};

struct Program {
    const Op* ops;
    int count;
};

// The calling thread's scratch memory. It only ever grows.
u8* scratch(i64 bytes) {
    struct alignas(64) Line {
        u8 bytes[64];
    };
    thread_local std::vector<Line> lines;
    if ((i64)lines.size() * 64 < bytes) lines.resize(bytes / 64 + 1);
    return (u8*)lines.data();
}

// Runs the teams from `first` up to `end`. `goes_on` says that this thread expects to run those after them as well.
void execute(const Op& op, int first, int end, bool goes_on = false) {
    u8* shared = scratch(op.shared);
    for (int i = first; i < end; i++) {
        bool last = !goes_on && i + 1 == end;
        op.kernel(op.args, Team{i % op.width, i / op.width, op.width, op.height, shared, last});
    }
}

// One turn of a spinning loop. It gives way now and then, in case another thread needs this core.
void relax(int& spins) {
    constexpr int SPINS_PER_YIELD = 1024;
    spins++;
    if (spins % SPINS_PER_YIELD != 0) {
        _mm_pause();
    } else {
        yield();
    }
}

// A GPU, with the programs that it may ask for.
struct Client {
    Mailbox* box;
    std::vector<Program> programs;
};

// Owns the worker threads. Any thread may call run() and add_busy(). Programs run one at a time.
//
// The thread that runs a program hands out one op at a time, and works too. Each thread gets a share of adjacent
// teams, so that it reads one stream of weights, and then takes what the others have left. A worker that is asleep or
// descheduled before it has begun therefore holds nobody up. An op starts only when all teams of the last are done.
// Between the GPUs' requests, all threads work on the exchanges that those have asked for.
class Pool {
    struct Range {
        int first, end;
    };
    struct alignas(128) Share {  // The CPU fetches cache lines in pairs.
        std::atomic<Range> unclaimed{};
        std::atomic<const Op*> op{};  // It is valid for whoever has claimed a part of `unclaimed`.
    };
    int threads;
    std::vector<Share> shares;
    alignas(64) std::atomic<int> done{0};  // Teams of the present op.
    alignas(64) std::atomic<int> sleepers{0};
    std::atomic<int> busy{0};  // Steps in progress. While there is one, no worker may go to sleep.
    std::atomic<bool> stopping{false};
    Mutex mutex;
    Condition alarm;
    std::vector<Thread> workers;
    Mutex running;
    std::vector<Client> clients;
    Exchanges exchanges;

    // Runs a share's teams, a quarter of the rest at a time, until none is unclaimed. Its owner takes them from the
    // front, and others from the back. Returns whether it ran any.
    bool drain(Share& share, bool own) {
        int count = 0;
        Range seen = share.unclaimed.load(std::memory_order_relaxed);
        while (seen.first < seen.end) {
            int n = 1 + (seen.end - seen.first) / 4;
            int first = own ? seen.first : seen.end - n;
            Range rest = own ? Range{first + n, seen.end} : Range{seen.first, first};
            if (!share.unclaimed.compare_exchange_weak(seen, rest, std::memory_order_acquire)) continue;
            execute(*share.op.load(std::memory_order_relaxed), first, first + n, own && rest.first < rest.end);
            count += n;
            seen = rest;
        }
        if (count != 0) done.fetch_add(count, std::memory_order_release);
        return count != 0;
    }

    void help_others(int me) {
        for (int i = 1; i < threads; i++) __builtin_prefetch(&shares[(me + i) % threads]);
        for (int i = 1; i < threads; i++) drain(shares[(me + i) % threads], false);
    }

    // An idle worker looks only at its own share, which keeps the others' cache lines quiet.
    bool work(int me) {
        if (!drain(shares[me], true)) return false;
        help_others(me);
        return true;
    }

    // Calls poll() until the pool stops. It sleeps once there has been no step in progress for SPIN_TIME.
    template <class Poll>
    void spin(Poll poll) {
        constexpr int SPINS_PER_CLOCK_READ = 256;
        auto last_busy = Clock::now();
        int spins = 0;
        Exchanges::Piece piece;
        while (!stopping) {
            if (poll()) continue;
            if (exchanges.advance(piece)) {
                if (!piece.entry) yield();  // The thread that starts the next step may be waiting for this core.
                continue;
            }
            relax(spins);
            if (spins % SPINS_PER_CLOCK_READ != 0) continue;
            if (busy || piece.entry) last_busy = Clock::now();
            if (Clock::now() - last_busy < SPIN_TIME) continue;
            std::unique_lock lock(mutex);
            sleepers++;
            alarm.wait(lock, [&] { return busy || stopping; });
            sleepers--;
            last_busy = Clock::now();
        }
    }

    void wake() {
        if (sleepers == 0) return;
        std::lock_guard lock(mutex);
        alarm.notify_all();
    }

    void run_op(const Op& op) {
        int teams = op.width * op.height;
        if (teams == 1 || threads == 1) return execute(op, 0, teams);
        done.store(0, std::memory_order_relaxed);
        auto start = [&](i64 i) { return (int)((i * teams + threads - 1) / threads); };
        for (int i = 0; i < threads; i++) {
            shares[i].op.store(&op, std::memory_order_relaxed);
            shares[i].unclaimed.store({start(i), start(i + 1)}, std::memory_order_release);
        }
        drain(shares[0], true);
        help_others(0);
        int spins = 0;
        while (done.load(std::memory_order_acquire) < teams) relax(spins);
    }

    // Returns whether the GPU had asked for a program.
    bool answer(const Client& client) {
        Mailbox* box = client.box;
        u32 request = __atomic_load_n(&box->request, __ATOMIC_ACQUIRE);
        if (request == box->reply) return false;
        auto start = Clock::now();
        exchanges.pause(true);  // The GPU is waiting, so its request gets all the RAM's bandwidth.
        run(client.programs[box->program]);
        box->nanoseconds = std::chrono::nanoseconds(Clock::now() - start).count();
        for (int i = 0; i < box->exchange_count; i++) exchanges.add(box->exchanges[i], box);
        box->backlog = exchanges.backlog();
        __atomic_store_n(&box->reply, request, __ATOMIC_RELEASE);
        exchanges.pause(false);
        return true;
    }

    bool answer_all() {
        bool asked = false;
        for (const Client& client : clients) asked |= answer(client);
        return asked;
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

    void add_busy(int steps) {
        busy += steps;
        if (steps > 0) wake();
    }

    void run(Program program) {
        std::lock_guard lock(running);
        for (const Op* op = program.ops; op < program.ops + program.count; op++) run_op(*op);
    }

    void finish_exchanges(const Mailbox* client) { exchanges.finish(client); }

    // The system's handle of a thread that the pool has started, or 0 beyond the last.
    u64 thread_handle(int i) { return i < (int)workers.size() ? (u64)workers[i].native_handle() : 0; }

    // All clients must be added before serve().
    void add_client(Client client) { clients.push_back(std::move(client)); }

    // Starts the thread that runs programs whenever a GPU asks. Requests come only while the pool is busy.
    void serve() {
        workers.emplace_back([this] { spin([this] { return answer_all(); }); });
    }
};

// In the order of INSTRUCTIONS in cpu/pool.py.
enum InstructionSet { SET_PORTABLE, SET_AVX2, SET_AVX_VNNI, SET_AVX512 };
#ifdef HAS_AVX_VNNI
const Entry* const TABLES[] = {PORTABLE, AVX2, AVX_VNNI, AVX512};
#else
const Entry* const TABLES[] = {PORTABLE, AVX2, nullptr, AVX512};
#endif

Kernel find_in(const Entry* entry, const char* name) {
    while (entry->name && std::strcmp(entry->name, name) != 0) entry++;
    return entry->kernel;
}

}  // namespace

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

EXPORT int can_run(int instructions) {
    if (instructions == SET_AVX512) return has_avx512();
    if (instructions == SET_AVX_VNNI) return TABLES[SET_AVX_VNNI] && has_avx_vnni();
    return instructions == SET_PORTABLE || has_avx2();
}

// It returns null if there is no such kernel.
EXPORT Kernel find_kernel(int instructions, const char* name) {
    Kernel found = find_in(TABLES[instructions], name);
    return found ? found : find_in(DISK, name);
}

// On the calling thread, without the pool.
EXPORT void run_here(const Op* op) { execute(*op, 0, op->width * op->height); }

EXPORT Pool* pool_start(int threads) { return new Pool(threads); }
EXPORT u64 pool_thread(Pool* pool, int i) { return pool->thread_handle(i); }
EXPORT void pool_stop(Pool* pool) { delete pool; }
EXPORT void pool_add_busy(Pool* pool, int steps) { pool->add_busy(steps); }
EXPORT void pool_run(Pool* pool, const Program* program) {
    pool->add_busy(1);
    pool->run(*program);
    pool->add_busy(-1);
}
EXPORT void pool_add_client(Pool* pool, Mailbox* box, const Program* programs, int count) {
    pool->add_client({box, {programs, programs + count}});
}
EXPORT void pool_finish_exchanges(Pool* pool, const Mailbox* box) { pool->finish_exchanges(box); }
EXPORT void pool_serve(Pool* pool) { pool->serve(); }
