// Memory in which an address names its owner: each storage and shared array has 32 GiB of addresses to itself.
// A stray access therefore lands in pages that belong to nothing, and harms nothing.
#pragma once
#include <sys/mman.h>

#include <cstring>
#include <mutex>
#include <stdexcept>

#include <gradcheck/abi.h>

namespace gradcheck {

constexpr int SLOT_BITS = 35, SLOTS = 1024;
constexpr size_t SLOT_BYTES = size_t(1) << SLOT_BITS, ARENA_BYTES = SLOTS * SLOT_BYTES;
constexpr size_t INSET = SLOT_BYTES / 4;  // of the data, so that no 32-bit index of floats leaves the slot
constexpr size_t SMALL_BYTES = 64 << 10;  // up to this, clearing pages is quicker than giving them back

enum class Space : int { unused, device, host, managed, shared };

struct Slot {
  Space space;
  char* data;
  size_t size;
  Array array;          // what to call it, unless it is a tensor's
  uint64_t blank;       // the bits of an element that nothing has written, or 0
  uint32_t generation;  // tells it from earlier owners of the same addresses
  bool is_float, has_strayed;
  bool is_filled;          // shared memory starts as zeros and not as NaNs
  uint64_t launch, block;  // the last that used this shared memory

  bool holds(const char* at, size_t bytes) const { return size_t(at - data) < size && bytes <= size - (at - data); }
};

// Returns addresses that take no memory until they are touched, or null.
inline char* reserve(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  madvise(start, bytes, MADV_NOHUGEPAGE);
  madvise(start, bytes, MADV_DONTDUMP);
  return static_cast<char*>(start);
}

class Arena {
 public:
  bool is_reserved() const { return start_ != nullptr; }
  bool contains(const void* at) const { return size_t(static_cast<const char*>(at) - start_) < ARENA_BYTES; }
  int number_of(const void* at) const { return (static_cast<const char*>(at) - start_) >> SLOT_BITS; }
  int number_of(const Slot& slot) const { return &slot - slots_; }
  Slot& operator[](int number) { return slots_[number]; }

  // Slots are taken in turn, so that a pointer to freed memory stays stray for as long as possible.
  Slot& claim(Space space, const Array& array) {
    std::lock_guard lock(mutex_);
    for (int tried = 0; tried < SLOTS; ++tried) {
      latest_ = (latest_ + 1) % SLOTS;
      Slot& slot = slots_[latest_];
      if (slot.space != Space::unused) continue;
      if (slot.has_strayed) drop_pages(slot);
      slot = {space, start_ + latest_ * SLOT_BYTES + INSET, array.bytes, array, 0, slot.generation + 1};
      return slot;
    }
    throw std::runtime_error("the simulated device holds 1,024 allocations at most");
  }

  void release(Slot& slot) {
    if (slot.has_strayed || slot.size > SMALL_BYTES) drop_pages(slot);
    else std::memset(slot.data, 0, slot.size);
    std::lock_guard lock(mutex_);
    slot.space = Space::unused;
    slot.size = 0;
  }

 private:
  void drop_pages(Slot& slot) {
    madvise(start_ + number_of(slot) * SLOT_BYTES, SLOT_BYTES, MADV_DONTNEED);
    slot.has_strayed = false;
  }

  char* start_ = reserve(ARENA_BYTES);
  Slot slots_[SLOTS] = {};
  int latest_ = 0;
  std::mutex mutex_;
};

inline Arena arena;

}  // namespace gradcheck
