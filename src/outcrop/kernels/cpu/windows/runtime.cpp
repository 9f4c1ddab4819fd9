// What the DLL has in place of the compiled part of the C++ library. It throws no exceptions, so a failure aborts.
#include <malloc.h>
#include <process.h>
#include <windows.h>

#include <cstdlib>
#include <new>

#include "threads.h"

namespace {

void* required(void* resource) {
    if (!resource) std::abort();
    return resource;
}

SRWLOCK initialising = SRWLOCK_INIT;

}  // namespace

// The compiler puts these two around the first use of a static variable in a function, as the Itanium C++ ABI lays
// down. All such variables share one lock, so none may need another for its construction.
extern "C" int __cxa_guard_acquire(char* is_done) {
    AcquireSRWLockExclusive(&initialising);
    if (!*is_done) return 1;
    ReleaseSRWLockExclusive(&initialising);
    return 0;
}

extern "C" void __cxa_guard_release(char* is_done) {
    __atomic_store_n(is_done, 1, __ATOMIC_RELEASE);
    ReleaseSRWLockExclusive(&initialising);
}

void* operator new(size_t size) { return required(std::malloc(size)); }
void* operator new(size_t size, std::align_val_t to) { return required(_aligned_malloc(size, (size_t)to)); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { _aligned_free(memory); }

Clock::time_point Clock::now() {
    constexpr long long GIGA = 1'000'000'000;
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    auto [seconds, rest] = std::lldiv(ticks.QuadPart, per_second.QuadPart);  // The plain product would overflow.
    return time_point(duration(seconds * GIGA + rest * GIGA / per_second.QuadPart));
}

void Mutex::lock() { AcquireSRWLockExclusive((SRWLOCK*)&state); }
void Mutex::unlock() { ReleaseSRWLockExclusive((SRWLOCK*)&state); }

void Condition::sleep(Mutex& mutex) {
    SleepConditionVariableSRW((CONDITION_VARIABLE*)&state, (SRWLOCK*)&mutex.state, INFINITE, 0);
}

void Condition::notify_all() { WakeAllConditionVariable((CONDITION_VARIABLE*)&state); }

void* Thread::start(unsigned (*entry)(void*), void* argument) {
    return required((void*)_beginthreadex(nullptr, 0, entry, argument, 0, nullptr));
}

void Thread::join() {
    WaitForSingleObject(handle, INFINITE);
    CloseHandle(handle);
}

void yield() { SwitchToThread(); }
