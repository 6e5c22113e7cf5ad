// Who last touched each element in one launch or parallel loop, and whether anything orders two accesses.
#pragma once
#include <cstdlib>
#include <memory>
#include <optional>
#include <unordered_map>

#include "events.h"

namespace gradcheck {

constexpr int WARP = 32, MAX_THREADS = 1 << THREAD_BITS;

// The latest access of each sort, and one before it that others may still race with.
struct Cell {
  Touch writes[2], reads[2];
};

// The cells of one slot. They are as wide as its narrowest access so far.
class Shadow {
 public:
  uint32_t generation = 0;

  std::pair<Cell*, Cell*> cells(size_t slot_size, size_t offset, size_t size) {
    const int needed = __builtin_ctzl(offset | size | WIDEST);
    if (!cells_ || needed < shift_) split(slot_size, needed);
    return {&cells_[offset >> shift_], &cells_[(offset + size) >> shift_]};
  }

  void clear() { cells_.reset(); }

 private:
  static constexpr size_t WIDEST = 16, HUGE_PAGE = 2 << 20;
  struct Free {
    void operator()(Cell* cells) const { std::free(cells); }
  };

  void split(size_t slot_size, int shift) {
    const size_t count = (slot_size >> shift) + 1;
    std::unique_ptr<Cell[], Free> finer(static_cast<Cell*>(std::calloc(count, sizeof(Cell))));
    if (const size_t bytes = count * sizeof(Cell);
        bytes >= 4 * HUGE_PAGE)  // its page faults cost as much as the checks
      madvise(reinterpret_cast<void*>(uintptr_t(finer.get()) & -4096ul), bytes, MADV_HUGEPAGE);
    for (size_t i = 0; cells_ && i < count; ++i) finer[i] = cells_[i >> (shift_ - shift)];
    cells_ = std::move(finer);
    shift_ = shift;
  }

  std::unique_ptr<Cell[], Free> cells_;
  int shift_ = 0;
};

// Threads run one at a time, and the clock ticks whenever some of them meet.
class Order {
 public:
  explicit Order(bool has_blocks) : has_blocks_(has_blocks) {}

  uint32_t now = 1, thread = 0, block_start = 0;

  void begin_block() {
    block_start = barrier_ = ++now;
    horizon_ = acquired_ = 1;
  }

  void pass_barrier() { barrier_ = ++now; }

  void meet(int warp, unsigned lanes, bool are_all) {
    ++now;
    if (are_all) {
      whole_warp_[warp] = now;
      return;
    }
    if (pairs_.empty()) pairs_.resize(MAX_THREADS * WARP);
    for (unsigned a = lanes; a; a &= a - 1)
      for (unsigned b = lanes; b; b &= b - 1) pairs_[(warp * WARP + __builtin_ctz(a)) * WARP + __builtin_ctz(b)] = now;
  }

  void fence() { fence_ = ++now; }

  // An integer that is updated after a fence, as a lock or a counter is, orders its next reader after that fence.
  void synchronise(const void* at, bool writes) {
    if (!fence_) return;
    if (auto released = released_.find(at); released != released_.end()) {
      horizon_ = std::max(horizon_, released->second);
      acquired_ = ++now;
    }
    if (writes && fence_ > block_start) released_[at] = fence_;
  }

  bool is_unordered(const Touch& earlier, bool is_shared) const {
    if (earlier.time < horizon_ || earlier.thread == thread) return false;
    if (!has_blocks_) return true;
    if (earlier.verb == Verb::atomic && earlier.time < acquired_ && earlier.flags & Touch::ON_INTEGER) return false;
    if (earlier.time < block_start) return !is_shared;
    if (earlier.time < barrier_) return false;
    if (!is_same_warp(earlier)) return true;
    const int own = thread % MAX_THREADS;
    if (earlier.time < whole_warp_[own / WARP]) return false;
    return pairs_.empty() || earlier.time >= pairs_[own * WARP + earlier.thread % WARP];
  }

  bool is_same_warp(const Touch& other) const { return has_blocks_ && other.thread / WARP == thread / WARP; }
  bool has_fenced() const { return fence_; }

 private:
  bool has_blocks_;
  uint32_t barrier_ = 0, fence_ = 0, whole_warp_[MAX_THREADS / WARP] = {};
  uint32_t horizon_ = 1;         // all that came before this time is ordered
  uint32_t acquired_ = 1;        // and so are the updates of counters before this, which the last block may reset
  std::vector<uint32_t> pairs_;  // when two lanes last met without the rest of their warp
  std::unordered_map<const void*, uint32_t> released_;
};

class Races {
 public:
  explicit Races(bool has_blocks) : order(has_blocks) {}

  Order order;

  std::pair<Cell*, Cell*> cells(const Slot& slot, const char* at, size_t size) {
    Shadow& shadow = shadows_[arena.number_of(slot)];
    if (shadow.generation != slot.generation) {
      shadow.clear();
      shadow.generation = slot.generation;
    }
    return shadow.cells(slot.size, at - slot.data, size);
  }

  Cell& plain_cell(const char* at) { return plain_[at]; }

  // Note a load, and return a write that may or may not come before it.
  std::optional<Touch> load(Cell& cell, const Touch& touch, bool is_shared) const {
    if (order.is_unordered(cell.reads[0], is_shared)) cell.reads[1] = cell.reads[0];
    cell.reads[0] = touch;
    // What it has stored itself, others can only have stored too, or that store has been reported.
    if (cell.writes[0].thread == touch.thread && cell.writes[0].verb == Verb::store) return {};
    for (const Touch& write : cell.writes)
      if (write.flags & Touch::CHANGED && conflicts(write, touch, is_shared)) return write;
    return {};
  }

  // Note a write, and return an access that it races with if it has changed the value.
  std::optional<Touch> write(Cell& cell, const Touch& touch, bool is_shared) const {
    std::optional<Touch> found;
    if (touch.flags & Touch::CONDITIONAL && cell.reads[0].time && cell.reads[0].thread == touch.thread)
      sites[cell.reads[0].site].is_peek = true;
    if (touch.flags & Touch::CHANGED)
      for (const Touch& other : {cell.reads[1], cell.reads[0], cell.writes[1], cell.writes[0]})
        if (conflicts(other, touch, is_shared)) found = other;
    const Touch& last = cell.writes[0];
    if (is_worth_keeping(last, touch, cell.writes[1], is_shared)) cell.writes[1] = last;
    const bool had_changed = last.thread == touch.thread && last.time == touch.time && last.flags & Touch::CHANGED;
    cell.writes[0] = touch;
    if (had_changed) cell.writes[0].flags |= Touch::CHANGED;
    return found;
  }

 private:
  // Of two earlier writes, keep the one that more can race with: a plain store, or one that changed the value.
  bool is_worth_keeping(const Touch& last, const Touch& touch, const Touch& kept, bool is_shared) const {
    auto rank = [](const Touch& one) { return 2 * (one.verb == Verb::store) + bool(one.flags & Touch::CHANGED); };
    if (!last.time || (last.thread == touch.thread && last.verb == touch.verb)) return false;
    const bool is_over = !kept.time || (is_shared && kept.thread != touch.thread && !order.is_unordered(kept, true));
    return is_over || rank(last) >= rank(kept);
  }

  bool conflicts(const Touch& earlier, const Touch& touch, bool is_shared) const {
    if (!order.is_unordered(earlier, is_shared)) return false;
    if (earlier.verb == Verb::atomic && touch.verb == Verb::atomic) return false;
    return !is_polling(earlier, touch) && !is_polling(touch, earlier);
  }

  // A volatile load that waits for a flag.
  bool is_polling(const Touch& load, const Touch& write) const {
    if (load.verb != Verb::load || !(load.flags & Touch::VOLATILE) || !order.has_fenced()) return false;
    return write.verb == Verb::atomic || write.flags & Touch::VOLATILE;
  }

  Shadow shadows_[SLOTS];
  std::unordered_map<const char*, Cell> plain_;
};

}  // namespace gradcheck
