// What the runtime tells Python, and what Python asks of it. runtime.py has the same structures.
#pragma once
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "arena.h"
#include "sites.h"

namespace gradcheck {

enum class Verb : uint8_t { load, store, atomic };

struct Touch {
  uint32_t time;    // 0 for none
  uint32_t thread;  // in a kernel, the block's number above THREAD_BITS and the thread's below
  SiteNumber site;
  Verb verb;
  uint8_t flags;

  static constexpr uint8_t VOLATILE = 1, CHANGED = 2, CONDITIONAL = 4, ON_INTEGER = 8;
};

constexpr int THREAD_BITS = 10;

enum class Kind : int {
  stored,
  non_finite,
  blank,
  undefined_lane,
  stray,
  race,
  lockstep,
  skipped_barrier,
  other_barrier,
  absent_lane,
  wrong_space,
  past_an_array,
  failed_check,  // torch is about to throw
  // These end the call with an error.
  unmapped,
  misaligned,
  trap,
  wrong_type,
  unsimulated,
  unbuilt,
  refused,
};

struct Event {
  Kind kind;
  Touch touch, other;
  int slot = -1;
  Space space = Space::unused;
  int argument = -1;  // the kernel's parameter that points into the slot
  int64_t offset = 0, width = 0;
  Array array = {};
  const char* text = nullptr;
};

inline Event event_at(Kind kind, Touch touch, const Slot& slot, const char* at, size_t width, Touch other = {}) {
  Event event{kind, touch, other, arena.number_of(slot), slot.space, -1, at - slot.data, int64_t(width), slot.array};
  event.array.bytes = slot.size;
  return event;
}

// Events, of which each is kept once for its place in the code.
struct Events {
  std::vector<Event> waiting;
  std::set<std::tuple<Kind, int, SiteNumber, SiteNumber>> seen;

  void add(const Event& event) {
    const bool is_new = seen.emplace(event.kind, event.slot, event.touch.site, event.other.site).second;
    if (is_new || event.kind >= Kind::failed_check) waiting.push_back(event);
  }
};

struct LaunchRecord {
  const char *name, *parameters;
  Configuration configuration;
  SiteNumber site;
};

// No lock may be held while one of these runs, since it waits for the interpreter.
struct Python {
  void* (*pointer_of)(const void* tensor, const char* name, SiteNumber);
  void (*left_blank)(const void* tensor, SiteNumber);
  void (*before_launch)();
  const char* (*report)(const LaunchRecord*, const Event*, size_t count);  // returns an error to raise, or null
};

struct Conditions {
  bool watches;               // if not, only bounds are kept
  bool fills_allocations;     // cudaMalloc gives zeros, and not the bits of unwritten memory
  bool has_marks;             // some site is marked
  bool watches_plain_memory;  // in parallel loops
  uint32_t epoch;             // changes with each kernel log
  std::set<SiteNumber> filled_lanes;
};

inline Python python;
inline Conditions conditions;

}  // namespace gradcheck
