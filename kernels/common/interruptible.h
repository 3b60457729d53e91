// A parallel loop for CPU tasks that can take seconds, which Ctrl-C stops.
//
// Only the thread that made the call may ask Python about signals. It does so between the steps of
// its own tasks, and goes on asking while it waits for the other threads.
#pragma once

#include <chrono>
#include <exception>
#include <thread>

#include "common/cpu.h"

namespace matchops::cpu {

// One worker's view of whether the call is to stop.
class Interruption {
 public:
  using Clock = std::chrono::steady_clock;

  struct Shared {
    const Context& context;
    std::atomic<bool> stop{false};
    std::exception_ptr reason{};
    Clock::time_point asked = Clock::now();
  };

  Interruption(Shared& shared, int worker) : shared_(shared), asks_(worker == 0) {}

  // Cheap enough to call after each microsecond of work. Once it is true, it stays so.
  bool requested() {
    if (asks_ && ++calls_ % 256 == 0) ask_when_due();
    return shared_.stop.load(std::memory_order_relaxed);
  }

  // Asking takes the GIL, which another Python thread may hold for milliseconds.
  __attribute__((noinline)) void ask_when_due() {
    if (shared_.stop || Clock::now() - shared_.asked < std::chrono::milliseconds(100)) return;
    try {
      shared_.context.check_signals();
    } catch (...) {
      shared_.reason = std::current_exception();
      shared_.stop = true;
    }
    shared_.asked = Clock::now();
  }

 private:
  Shared& shared_;
  const bool asks_;
  unsigned calls_ = 0;
};

// As parallel_for, but calls body(vector_bytes, task, worker, interruption). The body should return
// soon after interruption.requested(). This then throws what the signal's handler has raised.
template <class Body>
void interruptible_for(const Context& context, int64_t tasks, const Body& body) {
  Interruption::Shared shared{context};
  std::atomic<int64_t> next{0}, finished{0};
  const auto work = [&](auto bytes, int64_t, int worker) {
    Interruption interruption(shared, worker);
    for (int64_t task; !interruption.requested() && (task = next++) < tasks; ++finished) {
      body(bytes, task, worker, interruption);
    }
    const auto idle_since = Interruption::Clock::now();
    while (worker == 0 && finished < tasks && !shared.stop) {
      // Sleeping for a share of the wait so far adds at most that share to it.
      const auto waited = Interruption::Clock::now() - idle_since;
      if (waited < std::chrono::milliseconds(2)) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(
            std::min<decltype(idle_since)::duration>(waited / 32, std::chrono::milliseconds(20)));
      }
      interruption.ask_when_due();
    }
  };
  const auto run = detail::widest<decltype(work)>();
#ifdef _OPENMP
#pragma omp parallel num_threads(workers(context, tasks))
  run(work, 0, omp_get_thread_num());
#else
  run(work, 0, 0);
#endif
  if (shared.reason) std::rethrow_exception(shared.reason);
}

}  // namespace matchops::cpu
