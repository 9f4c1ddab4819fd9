// The standard library's threads, locks and clock, as far as Outcrop uses them, over the Windows API.
//
// The DLL takes only headers from the C++ library, since Zig would spend minutes of each installation on compiling the
// rest. The definitions are in runtime.cpp, which keeps the macros of <windows.h> away from the kernels.
#pragma once
#include <chrono>
#include <mutex>
#include <utility>

struct Clock {
    using duration = std::chrono::nanoseconds;
    using time_point = std::chrono::time_point<std::chrono::steady_clock, duration>;
    static time_point now();
};

class Mutex {
    void* state = nullptr;  // It is an SRWLOCK.
    friend class Condition;

  public:
    void lock();
    void unlock();
};

class Condition {
    void* state = nullptr;  // It is a CONDITION_VARIABLE.
    void sleep(Mutex& mutex);

  public:
    template <class Predicate>
    void wait(std::unique_lock<Mutex>& lock, Predicate is_ready) {
        while (!is_ready()) sleep(*lock.mutex());
    }
    void notify_all();
};

// It must be joined exactly once.
class Thread {
    void* handle;
    static void* start(unsigned (*entry)(void*), void* argument);

    template <class Task>
    static unsigned run(void* argument) {
        Task* task = (Task*)argument;
        (*task)();
        delete task;
        return 0;
    }

  public:
    template <class Task>
    explicit Thread(Task task) : handle(start(run<Task>, new Task(std::move(task)))) {}
    void* native_handle() const { return handle; }
    void join();
};

// Lets another thread have this core, if one is waiting for it.
void yield();
