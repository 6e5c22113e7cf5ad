// The host's parallel loops. Their threads run one after another, and nothing orders them.
#pragma once
#include "accesses.h"

namespace gradcheck {

constexpr int WORKERS = 64;  // enough for each index of a small loop to have a thread of its own

class ParallelLoop {
 public:
  explicit ParallelLoop(const void* frame) {
    self_.settle();
    self_.role = Role::parallel_loop;
    self_.races = &races_;
    self_.loop_frame = static_cast<const char*>(frame);
  }

  ~ParallelLoop() {
    self_.settle();
    self_.role = Role::host;
    self_.races = nullptr;
    self_.worker = 0;
    self_.workers = 1;
    self_.own_heap.clear();
  }

  void turn_to(uint32_t thread) {
    self_.settle();
    races_.order.thread = thread;
  }

 private:
  Watcher& self_ = watcher();
  Races races_{false};
};

// at::parallel_for, whatever the grain size. Its tasks take one index and two by turns: small ones show the races,
// and the others what a task carries from one index to the next.
void in_parallel(int64_t begin, int64_t end, void (*chunk)(void*, int64_t, int64_t), void* closure) {
  if (begin >= end) return;
  if (watcher().role != Role::host) return chunk(closure, begin, end);  // torch runs an inner loop in one piece too
  ParallelLoop loop(__builtin_frame_address(0));
  for (int64_t task = 0; begin < end; ++task) {
    const int64_t next = std::min(begin + 1 + task % 2, end);
    loop.turn_to(task);
    watcher().worker = task % WORKERS;
    chunk(closure, std::exchange(begin, next), next);
  }
}

int worker_count() { return WORKERS; }

// Code that asks keeps a buffer for each worker, so the indices of one worker are one thread from then on.
int worker_number() {
  Watcher& self = watcher();
  if (self.role == Role::parallel_loop) {
    self.settle();
    self.races->order.thread = self.worker;
  }
  return self.worker;
}

extern "C" {

// The rewriter asks for one thread wherever the threads might wait for each other.
void __wrap_GOMP_parallel(void (*region)(void*), void* closure, unsigned threads, unsigned) {
  Watcher& self = watcher();
  if (threads == 1 || self.role != Role::host) {
    const auto [worker, workers] = std::pair(std::exchange(self.worker, 0), std::exchange(self.workers, 1));
    region(closure);
    std::tie(self.worker, self.workers) = std::pair(worker, workers);
    return;
  }
  ParallelLoop loop(__builtin_frame_address(0));
  self.workers = threads ? threads : WORKERS;
  for (self.worker = 0; self.worker < self.workers; ++self.worker) {
    loop.turn_to(self.worker);
    region(closure);
  }
}

int __wrap_omp_get_thread_num() { return worker_number(); }
int __wrap_omp_get_num_threads() { return watcher().workers; }
int __wrap_omp_get_max_threads() { return WORKERS; }

void __wrap_GOMP_critical_start() {
  watcher().settle();
  ++watcher().locks;
}

void __wrap_GOMP_critical_end() { --watcher().locks; }

void __wrap_GOMP_critical_name_start() __attribute__((alias("__wrap_GOMP_critical_start")));
void __wrap_GOMP_critical_name_end() __attribute__((alias("__wrap_GOMP_critical_end")));
void __wrap_GOMP_atomic_start() __attribute__((alias("__wrap_GOMP_critical_start")));
void __wrap_GOMP_atomic_end() __attribute__((alias("__wrap_GOMP_critical_end")));
void __wrap_omp_set_lock() __attribute__((alias("__wrap_GOMP_critical_start")));
void __wrap_omp_unset_lock() __attribute__((alias("__wrap_GOMP_critical_end")));

}  // extern "C"

}  // namespace gradcheck
