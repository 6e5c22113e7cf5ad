// Runs independent tasks on several threads. No two tasks write the same element, so the thread count changes no bit.
#pragma once

#include <pthread.h>

#include "arrays.h"

struct Threads {
  int64_t count;
  // The address of GOMP_parallel in torch's OpenMP runtime, or 0. Its workers spin for a while after each torch op,
  // so threads of our own would compete with them for the cores.
  int64_t openmp;
};

// Waking a thread costs about as much as handling this many elements.
constexpr int64_t MIN_PARALLEL_ELEMENTS = 1 << 15;
// Enough claims to even out unequal tasks, and few enough that neighbouring tasks mostly share a thread.
constexpr int64_t CLAIMS_PER_THREAD = 8;

struct Job {
  void (*run)(const void* body, int64_t task, void* scratch);
  const void* body;
  int64_t tasks, claim, scratch_bytes, next;
};

// A thread that gets no scratch memory claims nothing, and leaves the tasks to the others.
inline void work(void* shared) {
  Job& job = *static_cast<Job*>(shared);
  const Buffer<char> memory(job.scratch_bytes + CACHE_LINE);
  if (!memory.data) return;
  char* scratch = memory.data + -reinterpret_cast<uintptr_t>(memory.data) % CACHE_LINE;
  for (int64_t begin; (begin = __atomic_fetch_add(&job.next, job.claim, __ATOMIC_RELAXED)) < job.tasks;) {
    for (int64_t task = begin; task < lesser(begin + job.claim, job.tasks); ++task) job.run(job.body, task, scratch);
  }
}

inline void work_on_own_threads(Job& job, int64_t count) {
  const Buffer<pthread_t> threads(count);
  const auto start = [](void* shared) -> void* { return work(shared), nullptr; };
  int64_t started = 0;
  for (; threads.data && started < count - 1; ++started) {
    if (pthread_create(threads.data + started, nullptr, start, &job) != 0) break;
  }
  work(&job);
  while (started) pthread_join(threads.data[--started], nullptr);
}

// Calls `body(task, scratch)` for each task. `scratch` is the thread's own, and aligned to a cache line.
template <class Body>
Status parallel_for(const Threads& threads, int64_t tasks, int64_t elements, int64_t scratch_bytes, const Body& body) {
  if (tasks == 0) return OK;
  const auto run = [](const void* body, int64_t task, void* scratch) {
    (*static_cast<const Body*>(body))(task, scratch);
  };
  Job job{run, &body, tasks, greater(1, tasks / (threads.count * CLAIMS_PER_THREAD)), scratch_bytes, 0};
  if (threads.count == 1 || tasks == 1 || elements < MIN_PARALLEL_ELEMENTS) {
    work(&job);
  } else if (threads.openmp) {
    using GompParallel = void (*)(void (*body)(void*), void* shared, unsigned threads, unsigned flags);
    reinterpret_cast<GompParallel>(threads.openmp)(work, &job, threads.count, 0);
  } else {
    work_on_own_threads(job, lesser(threads.count, tasks));
  }
  return job.next >= tasks ? OK : NO_MEMORY;
}
