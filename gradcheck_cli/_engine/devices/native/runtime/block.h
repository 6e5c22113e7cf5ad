// The threads of one block, as fibers that take turns. A fiber runs until it waits for others or ends.
#pragma once
#include "watcher.h"

extern "C" {
uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
bool gradcheck_is_describing;

// Save the registers that a call must keep, and go on from another stack.
void gradcheck_switch(void** from, void* to);
}

asm(R"(
  .pushsection .text
  .hidden gradcheck_switch
  .globl gradcheck_switch
gradcheck_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rcx
  jmp *%rcx
  .popsection
)");

namespace gradcheck {

constexpr size_t STACK_BYTES = 1 << 20;  // a GPU gives a thread half of that at most
inline char* const stacks = reserve(MAX_THREADS * STACK_BYTES);

inline bool is_on_a_fiber_stack(const void* at) {
  return size_t(static_cast<const char*>(at) - stacks) < MAX_THREADS * STACK_BYTES;
}

enum class State : uint8_t { unstarted, ready, at_barrier, in_warp, converging, done };

struct Fiber {
  void* stack_pointer;
  int stack;
  State state;
  bool ran_to_end;  // and did not leave by a `return`
  uint3 index;
  unsigned mask, met;
  uint64_t value;
  Place place;  // where it waits
};

class Block {
 public:
  Block(Watcher& watcher, dim3 size, void (*thread)(void*), void* closure)
      : watcher_(watcher),
        order_(watcher.races->order),
        count_(size.x * size.y * size.z),
        thread_(thread),
        closure_(closure) {
    for (int i = 0; i < count_; ++i) {
      fibers_[i].index = {i % size.x, i / size.x % size.y, i / size.x / size.y};
      idle_stacks_.push_back(count_ - 1 - i);
    }
    running = this;
  }

  ~Block() { running = nullptr; }

  static inline Block* running = nullptr;
  static inline uint64_t serial = 0;  // of the block that runs, among all of the process

  // Run one block of the grid. Returns false if the launch cannot go on.
  bool run(uint32_t number) {
    ++serial;
    first_thread_ = number << THREAD_BITS;
    order_.begin_block();
    votes_ = 0;
    for (int i = 0; i < count_; ++i) fibers_[i].state = State::unstarted;
    for (left_ = count_; left_;) {
      const bool any_is_ready = take_turns();
      if (has_failed_) return false;
      if (left_ && !release_warps() && !any_is_ready && !release_stuck_warps()) release_barrier();
    }
    return true;
  }

  // The rest is called on a fiber.

  int barrier(int vote, Place place) {
    votes_ += vote;
    wait(State::at_barrier, place);
    return tally_;
  }

  unsigned meet_lanes(unsigned mask, uint64_t value, const uint64_t** values, Place place) {
    const int own = current_ - fibers_;
    current_->mask = mask | 1u << own % WARP;
    current_->value = value;
    wait(State::in_warp, place);
    if (values) *values = values_ + own / WARP * WARP;
    return current_->met;
  }

  unsigned converged_lanes(Place place) {
    wait(State::converging, place);
    return current_->met;
  }

  void let_others_run() { wait(State::ready, {}); }
  void note_end() { current_->ran_to_end = true; }

  [[noreturn]] void fail(const Event& event) {
    watcher_.add(event);
    has_failed_ = true;
    wait(State::done, {});
    __builtin_unreachable();
  }

 private:
  void wait(State state, Place place) {
    watcher_.settle();
    current_->state = state;
    current_->place = place;
    gradcheck_switch(&current_->stack_pointer, scheduler_);
  }

  [[noreturn]] static void enter() {
    running->thread_(running->closure_);
    running->wait(State::done, {});
    __builtin_unreachable();
  }

  // A thread that never waits hands its stack straight to the next.
  void start(Fiber& fiber) {
    fiber.stack = idle_stacks_.back();
    idle_stacks_.pop_back();
    fiber.ran_to_end = false;
    const size_t stagger = fiber.stack % 64 * 576;  // or the tops of all stacks would compete for one cache line
    auto top = reinterpret_cast<void**>(stacks + (fiber.stack + 1) * STACK_BYTES - stagger);
    top[-1] = top[-3] = nullptr;  // its return address and its frame pointer
    top[-2] = reinterpret_cast<void*>(enter);
    fiber.stack_pointer = top - 8;
  }

  // Give each thread that can run a turn. Returns whether any can run on.
  bool take_turns() {
    bool any_is_ready = false;
    for (int i = 0; i < count_ && !has_failed_; ++i) {
      Fiber& fiber = fibers_[i];
      if (fiber.state > State::ready) continue;
      if (fiber.state == State::unstarted) start(fiber);
      current_ = &fiber;
      order_.thread = first_thread_ + i;
      threadIdx = fiber.index;
      gradcheck_switch(&scheduler_, fiber.stack_pointer);
      any_is_ready |= fiber.state == State::ready;
      if (fiber.state == State::in_warp || fiber.state == State::converging) waiting_warps_ |= 1u << i / WARP;
      if (fiber.state == State::done) {
        idle_stacks_.push_back(fiber.stack);
        --left_;
      }
    }
    return any_is_ready;
  }

  // The lanes of a warp for which `holds` is true.
  template <class Test>
  unsigned lanes(int warp, Test holds) const {
    unsigned found = 0;
    for (int lane = 0; lane < std::min(WARP, count_ - warp * WARP); ++lane)
      found |= unsigned(holds(fibers_[warp * WARP + lane])) << lane;
    return found;
  }

  unsigned lanes_in(int warp, State state) const {
    return lanes(warp, [state](const Fiber& fiber) { return fiber.state == state; });
  }

  unsigned live_lanes(int warp) const {
    return lanes(warp, [](const Fiber& fiber) { return fiber.state != State::done; });
  }

  Fiber& first_of(int warp, unsigned lanes) { return fibers_[warp * WARP + __builtin_ctz(lanes)]; }

  void release(int warp, unsigned group) {
    for (unsigned left = group; left; left &= left - 1) {
      Fiber& fiber = first_of(warp, left);
      values_[&fiber - fibers_] = fiber.value;
      fiber.met = group;
      fiber.state = State::ready;
    }
  }

  // Let each group of lanes go on that is complete. Returns whether there was one.
  bool release_warps() {
    bool any = false;
    for (unsigned warps = waiting_warps_; warps; warps &= warps - 1) {
      const int warp = __builtin_ctz(warps);
      const unsigned live = live_lanes(warp);
      unsigned waiting = lanes_in(warp, State::in_warp);
      for (unsigned left = waiting; left; left &= left - 1 & waiting) {
        const unsigned group = first_of(warp, left).mask & live;
        if (group & ~waiting) continue;
        release(warp, group);
        order_.meet(warp, group, group == live);
        waiting &= ~group;
        any = true;
      }
      if (!waiting && !lanes_in(warp, State::converging)) waiting_warps_ &= ~(1u << warp);
      else any |= release_converging(warp);
    }
    return any;
  }

  // __activemask gives the lanes that are at the same instruction, once no other lane can still get there.
  bool release_converging(int warp) {
    const unsigned asking = lanes_in(warp, State::converging);
    if (!asking || lanes_in(warp, State::ready)) return false;
    const SiteNumber site = watcher_.site_of(first_of(warp, asking).place);
    auto is_there = [&](const Fiber& one) {
      return one.state == State::converging && watcher_.site_of(one.place) == site;
    };
    release(warp, lanes(warp, is_there));
    return true;
  }

  // Nothing can run, and a mask names lanes that wait elsewhere. A GPU would hang, or go on with garbage.
  bool release_stuck_warps() {
    if (!waiting_warps_) return false;
    const int warp = __builtin_ctz(waiting_warps_);
    const unsigned waiting = lanes_in(warp, State::in_warp);
    const Fiber& first = first_of(warp, waiting);
    report(Kind::absent_lane, first, first_of(warp, first.mask & live_lanes(warp) & ~waiting));
    release(warp, first.mask & waiting);
    return true;
  }

  // Every thread now waits at a barrier or is done. CUDA lets a thread return early, but not go round a barrier.
  void release_barrier() {
    const Fiber* first = std::find_if(fibers_, fibers_ + count_, [](auto& one) { return one.state != State::done; });
    for (Fiber* fiber = fibers_; fiber != fibers_ + count_; ++fiber) {
      if (fiber->state == State::done) {
        if (fiber->ran_to_end) report(Kind::skipped_barrier, *first, *fiber);
        continue;
      }
      if (fiber->place.instruction != first->place.instruction) report(Kind::other_barrier, *first, *fiber);
      fiber->state = State::ready;
    }
    order_.pass_barrier();
    tally_ = std::exchange(votes_, 0);
  }

  void report(Kind kind, const Fiber& fiber, const Fiber& other) {
    auto touch = [this](const Fiber& one) {
      const SiteNumber site = one.place.frame ? watcher_.site_of(one.place) : 0;
      return Touch{order_.now, first_thread_ + uint32_t(&one - fibers_), site};
    };
    if (conditions.watches) watcher_.add({kind, touch(fiber), touch(other)});
  }

  Watcher& watcher_;
  Order& order_;
  const int count_;
  void (*thread_)(void*);
  void* closure_;
  Fiber* current_ = nullptr;
  void* scheduler_ = nullptr;
  std::vector<int> idle_stacks_;
  uint32_t first_thread_ = 0;
  unsigned waiting_warps_ = 0;
  int left_ = 0, votes_ = 0, tally_ = 0;
  bool has_failed_ = false;
  static inline Fiber fibers_[MAX_THREADS];
  static inline uint64_t values_[MAX_THREADS];  // that the lanes gave when they last met
};

}  // namespace gradcheck
