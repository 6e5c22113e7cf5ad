// Where each load and store of checked code arrives.
#pragma once
#include "launch.h"

namespace gradcheck {

struct Access {
  char* at;
  size_t size;
  Verb verb;
  uint8_t flags = 0;
  size_t alignment = 1;  // that its type promises
};

// Shared memory starts each block as garbage: NaNs, or -1 for integers.
inline void begin_shared(Watcher& self, Slot& slot) {
  if (slot.launch != self.launch && &slot != &Launch::dynamic_shared()) self.static_shared_bytes += slot.size;
  if (self.static_shared_bytes > DEFAULT_SHARED_BYTES)
    stop({.kind = Kind::refused,
          .text = "its __shared__ variables take more than the 49152 bytes of shared memory that they may"});
  slot.launch = self.launch;
  slot.block = Block::serial;
  std::memset(slot.data, slot.is_filled ? 0 : 0xFF, slot.size);
}

// `is_copy` is for cudaMemcpy and the like, which reach memory of either side.
inline void in_arena(Watcher& self, const Access& access, Place place, bool is_copy = false) {
  const bool in_kernel = self.role == Role::kernel;
  if (in_kernel && access.flags & Touch::VOLATILE) Block::running->let_others_run();  // as if the lanes were in step
  Slot& slot = arena[arena.number_of(access.at)];
  auto event = [&](Kind kind) { return event_at(kind, self.touch(access.verb, place), slot, access.at, access.size); };
  if (!slot.holds(access.at, access.size)) {
    slot.has_strayed = true;
    if (conditions.watches) self.add(event(Kind::stray));
    return;
  }
  if (in_kernel) {
    if (slot.space == Space::host) stop(event(Kind::wrong_space));
    if (uintptr_t(access.at) & (access.alignment - 1)) stop(event(Kind::misaligned));
    if (slot.space == Space::shared && slot.block != Block::serial) begin_shared(self, slot);
    if (access.flags & Touch::VOLATILE) self.races->order.synchronise(access.at, access.verb != Verb::load);
  } else if (slot.space != Space::host && slot.space != Space::managed && !is_copy) {
    if (conditions.watches) self.add(event(Kind::wrong_space));
    return;
  }
  if (conditions.watches || conditions.has_marks)
    self.check(slot, access.at, access.size, self.touch(access.verb, place, access.flags));
}

// A kernel can reach its own variables and arguments, and what its file declares. All else is the host's.
inline void outside_in_kernel(Watcher& self, const Access& access, Place place) {
  if (images.contains(access.at)) {
    // Most kernels only read what their file declares, so that is watched from its first write on.
    if (!conditions.watches || self.locks || (access.verb == Verb::load && !self.has_written_a_global)) return;
    self.has_written_a_global = true;
    return self.check_plain(access.at, access.size, self.touch(access.verb, place, access.flags));
  }
  if (Launch::is_argument(access.at) || self.owns(access.at)) return;
  unsigned char is_resident;
  const bool is_mapped = !mincore(reinterpret_cast<void*>(uintptr_t(access.at) & -4096ul), 1, &is_resident);
  stop(is_mapped ? Kind::wrong_space : Kind::unmapped, place, uintptr_t(access.at) < 4096 ? "null" : nullptr,
       access.verb);
}

inline void outside_on_host(Watcher& self, const Access& access, Place place) {
  Faults::last_verb = access.verb;
  if (access.verb != Verb::load) self.settle();
  if (self.role != Role::parallel_loop || !conditions.watches || !conditions.watches_plain_memory) return;
  const bool is_own_variable = access.at > __builtin_frame_address(0) && access.at < self.loop_frame;
  if (is_own_variable || self.locks || access.verb == Verb::atomic) return;
  if (self.owns(access.at)) return;
  static __thread uintptr_t last_page;
  unsigned char is_resident;
  const uintptr_t page = uintptr_t(access.at) & -4096ul;
  if (access.verb != Verb::load && page != last_page) {  // its value is about to be read
    if (mincore(reinterpret_cast<void*>(page), 1, &is_resident)) return;
    last_page = page;
  }
  self.check_plain(access.at, access.size, self.touch(access.verb, place));
}

__attribute__((noinline)) inline void checked(const Access& access, Place place) {
  Watcher& self = watcher();
  if (arena.contains(access.at)) in_arena(self, access, place);
  else if (self.role == Role::kernel) outside_in_kernel(self, access, place);
  else outside_on_host(self, access, place);
}

GRADCHECK_INLINE void on_access(const Access& access, Place place) {
  if (!is_on_a_fiber_stack(access.at)) checked(access, place);
}

// Check a range that a library function is about to read or write. Returns whether it lies inside its memory.
inline bool check_range(const void* start, size_t size, Verb verb, Place place, bool is_copy) {
  char* at = static_cast<char*>(const_cast<void*>(start));
  if (!size || !arena.contains(at)) return true;
  in_arena(watcher(), {at, size, verb}, place, is_copy);
  return arena[arena.number_of(at)].holds(at, size);
}

inline void copy_checked(void* to, const void* from, size_t size, Place place, bool is_copy) {
  const bool can_read = check_range(from, size, Verb::load, place, is_copy);
  const bool can_write = check_range(to, size, Verb::store, place, is_copy);
  if ((can_read && can_write) || size < INSET) std::memmove(to, from, size);
  watcher().settle();
}

inline void fill_checked(void* to, int byte, size_t size, Place place, bool is_copy) {
  if (check_range(to, size, Verb::store, place, is_copy) || size < INSET) std::memset(to, byte, size);
  watcher().settle();
}

}  // namespace gradcheck
