// The checks on each load and store of one thread of the process.
#pragma once
#include <map>

#include "races.h"

namespace gradcheck {

// For the usual sizes, these two need no call of the C library.
inline void copy_element(void* to, const void* from, size_t size) {
  if (size == 4) std::memcpy(to, from, 4);
  else if (size == 8) std::memcpy(to, from, 8);
  else std::memcpy(to, from, size);
}

inline bool are_same(const void* one, const void* other, size_t size) {
  if (size == 4) return !std::memcmp(one, other, 4);
  return size == 8 ? !std::memcmp(one, other, 8) : !std::memcmp(one, other, size);
}

// The compiler's callback comes before its store, so the new value can only be looked at later.
struct PendingStore {
  char* at = nullptr;
  size_t size;
  Slot* slot;  // null for memory that is no tensor's
  uint32_t generation;
  Touch touch;
  char before[16];

  // Whether it has been made by the time of that load. When a struct is copied, both callbacks come first.
  bool precedes(const char* load, size_t bytes) const {
    return touch.verb == Verb::atomic || (load < at + size && at < load + bytes);
  }
};

enum class Role { host, parallel_loop, kernel };

class Watcher {
 public:
  Role role = Role::host;
  Races* races = nullptr;  // of the launch or the parallel loop, if it is watched
  Events* events = &host_events_;
  uint64_t launch = 0;                     // a number that no other launch has
  const char* kernel_return = nullptr;     // the instruction that calls the kernel
  const char* loop_frame = nullptr;        // the stack below this is an index's own
  std::map<const char*, size_t> own_heap;  // what the kernel or the loop has allocated
  const char* next_name = nullptr;
  size_t static_shared_bytes = 0;  // that the kernel has touched
  bool has_written_a_global = false;
  int locks = 0;                 // the mutexes that it holds
  int worker = 0, workers = 1;   // as OpenMP counts
  bool may_call_python = false;  // a thread of the extension's own would wait for the interpreter for ever

  SiteNumber site_of(Place place) const {
    if (role == Role::kernel)
      return sites.number_of(place, [this](Place at) { return at.instruction == kernel_return || !at.frame; });
    return sites.number_of(place, [](Place at) { return !images.is_checked(at.instruction); });
  }

  Touch touch(Verb verb, Place place, uint8_t flags = 0) const {
    if (role == Role::host) return {0, NO_THREAD, site_of(place), verb, flags};
    return {races->order.now, races->order.thread, site_of(place), verb, flags};
  }

  // Check an access that lies inside its slot.
  void check(Slot& slot, char* at, size_t size, const Touch& touch) {
    if (touch.verb != Verb::load || pending_.precedes(at, size)) settle();
    if (touch.verb != Verb::store && conditions.watches) check_written(slot, at, size, touch);
    if (touch.verb != Verb::load) return defer(&slot, at, size, touch);
    if (!conditions.watches || role == Role::host || locks) return;
    auto [cell, end] = races->cells(slot, at, size);
    for (; cell != end; ++cell)
      if (auto other = races->load(*cell, touch, slot.space == Space::shared)) race(&slot, at, size, touch, *other);
  }

  // Check an access of a parallel loop to a variable or a buffer that its indices share.
  void check_plain(char* at, size_t size, const Touch& touch) {
    if (touch.verb != Verb::load || pending_.precedes(at, size)) settle();
    if (touch.verb != Verb::load) return defer(nullptr, at, size, touch);
    if (auto other = races->load(races->plain_cell(at), touch, false)) race(nullptr, at, size, touch, *other);
  }

  // Look at the last store, which has now been made.
  void settle() {
    if (!pending_.at) return;
    PendingStore store = pending_;
    pending_.at = nullptr;
    if (store.slot && (store.slot->generation != store.generation || store.slot->space == Space::unused)) return;
    if (store.slot && store.slot->is_float) note_value(store);
    if (!conditions.watches) return;
    if (store.slot && store.slot->space != Space::shared) note_store(store);
    if (role != Role::host) note_write(store);
  }

  bool owns(const char* at) const {
    auto after = own_heap.upper_bound(at);
    return after != own_heap.begin() && size_t(at - std::prev(after)->first) < std::prev(after)->second;
  }

  void add(const Event& event) {
    if (role == Role::kernel) return events->add(event);
    {
      std::lock_guard lock(host_mutex_);
      if (std::exchange(host_epoch_, conditions.epoch) != conditions.epoch) host_events_.seen.clear();
      host_events_.add(event);
    }
    if (event.kind < Kind::unmapped) report_host_events();
  }

  // Returns the error to raise, if there is one.
  const char* report_host_events() {
    if (!may_call_python) return nullptr;
    std::unique_lock lock(host_mutex_);
    const std::vector<Event> events = std::exchange(host_events_.waiting, {});
    lock.unlock();
    return events.empty() ? nullptr : python.report(nullptr, events.data(), events.size());
  }

  static constexpr uint32_t NO_THREAD = UINT32_MAX;

 private:
  void defer(Slot* slot, char* at, size_t size, const Touch& touch) {
    pending_ = {at, size, slot, slot ? slot->generation : 0, touch};
    if (locks) pending_.touch.verb = Verb::atomic;
    if (size <= sizeof pending_.before) copy_element(pending_.before, at, size);
  }

  void check_written(Slot& slot, char* at, size_t size, const Touch& touch) {
    bool is_blank = false;
    if (slot.space == Space::shared) {
      auto [cell, end] = races->cells(slot, at, size);
      for (; cell != end; ++cell) is_blank |= cell->writes[0].time < races->order.block_start;
    }
    const size_t element = slot.array.element;
    for (size_t offset = 0; slot.blank && offset + element <= size; offset += element)
      is_blank |= are_same(at + offset, &slot.blank, element);
    if (is_blank) add(event_at(Kind::blank, touch, slot, at, size));
  }

  void note_value(const PendingStore& store) {
    if (sites[store.touch.site].is_marked) std::memset(store.at, 0xFF, store.size);  // a NaN of every width
    const Slot& slot = *store.slot;
    const size_t element = slot.array.element;
    if (!conditions.watches || !slot.blank || store.size < element) return;
    uint64_t bits = 0;
    copy_element(&bits, store.at, element);
    // Python tells float16 from bfloat16, whose exponent has three more bits.
    const uint64_t exponent = element == 8 ? 0x7FF0ul << 48 : element == 4 ? 0x7F800000 : 0x7C00;
    if ((bits & exponent) != exponent || bits == slot.blank) return;
    Event event = event_at(Kind::non_finite, store.touch, slot, store.at, element);
    event.width = bits;
    add(event);
  }

  void note_store(const PendingStore& store) {
    const uint64_t serial = role == Role::kernel ? launch : conditions.epoch;
    const uint64_t key = (serial * SLOTS + arena.number_of(*store.slot)) * 2 + (role == Role::kernel);
    if (std::exchange(sites[store.touch.site].wrote, key) != key)
      add(event_at(Kind::stored, store.touch, *store.slot, store.at, store.size));
  }

  // A store of the value that is there already races with nothing.
  void note_write(PendingStore& store) {
    if (store.size > sizeof store.before || !are_same(store.before, store.at, store.size))
      store.touch.flags |= Touch::CHANGED;
    Cell* plain = store.slot ? nullptr : &races->plain_cell(store.at);
    auto [cell, end] = plain ? std::pair(plain, plain + 1) : races->cells(*store.slot, store.at, store.size);
    for (; cell != end; ++cell)
      if (auto other = races->write(*cell, store.touch, store.slot && store.slot->space == Space::shared))
        race(store.slot, store.at, store.size, store.touch, *other);
  }

  void race(Slot* slot, char* at, size_t size, const Touch& touch, const Touch& other) {
    const bool is_lockstep = touch.flags & other.flags & Touch::VOLATILE && races->order.is_same_warp(other);
    const Kind kind = is_lockstep ? Kind::lockstep : Kind::race;
    add(slot ? event_at(kind, touch, *slot, at, size, other) : Event{kind, touch, other});
  }

  PendingStore pending_;
  static inline Events host_events_;
  static inline std::mutex host_mutex_;
  static inline uint32_t host_epoch_ = 0;
};

// Every access reads this, so it is the quickest kind of thread-local. Python's threads are few, and it is never freed.
inline __thread Watcher* own_watcher __attribute__((tls_model("initial-exec"))) = nullptr;

inline Watcher& watcher() { return own_watcher ? *own_watcher : *(own_watcher = new Watcher); }

// End a call of the extension with the error that Python words for an event.
[[noreturn]] inline void raise(const Event& event) {
  watcher().add(event);
  const char* error = watcher().report_host_events();
  throw std::runtime_error(error ? error : "a thread of the extension failed");
}

}  // namespace gradcheck
