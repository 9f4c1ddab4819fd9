// Threads, locks and the clock. On Linux they are the standard library's.
#pragma once

#ifdef _WIN32
#include "windows/threads.h"
#else
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

using Clock = std::chrono::steady_clock;
using Condition = std::condition_variable;
using Mutex = std::mutex;
using Thread = std::thread;
using std::this_thread::yield;
#endif
