// One launch: whether a GPU would take it, and its blocks one after another.
#pragma once
#include <unwind.h>

#include <string>

#include "faults.h"

namespace gradcheck {

constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10, MOST_SHARED_BYTES = 227 << 10;

class Launch {
 public:
  Launch(const Configuration& configuration, Place place) : configuration_(configuration) {
    watcher_.settle();
    watcher_.may_call_python = true;
    site_ = watcher_.site_of(place);
    python.before_launch();
    Faults::catch_signals();
    lock_.lock();
  }

  // Call the kernel so that it only says what it is.
  template <class Call>
  const Kernel& describe(Call call) {
    gradcheck_is_describing = true;
    call();
    gradcheck_is_describing = false;
    return kernel_;
  }

  static void described(const Kernel& kernel, Place inside) {
    kernel_ = kernel;
    function_ = _Unwind_FindEnclosingFunction(const_cast<char*>(inside.instruction));
    watcher().kernel_return = inside.caller().instruction;
  }

  void run(const Bytes* arguments, void (*thread)(void*), void* closure) {
    arguments_ = arguments;
    const std::string refusal = why_refused();
    if (refusal.empty()) run_blocks(thread, closure);
    else events_.add({.kind = Kind::refused, .text = refusal.c_str()});
    std::erase_if(events_.waiting, is_start_of_an_atomic);
    for (Event& event : events_.waiting) event.argument = argument_into(event.slot);
    const LaunchRecord record{kernel_.name, kernel_.parameters, configuration_, site_};
    lock_.unlock();
    if (const char* error = python.report(&record, events_.waiting.data(), events_.waiting.size()))
      throw std::runtime_error(error);
  }

  // Whether an address lies in the running kernel's arguments, which are on the host's stack.
  static bool is_argument(const char* at) {
    for (const Bytes* argument = arguments_; argument->at; ++argument)
      if (size_t(at - static_cast<const char*>(argument->at)) < argument->size) return true;
    return false;
  }

  static Slot& dynamic_shared() {
    static Slot& slot = arena.claim(Space::shared, {"the dynamic shared memory", 0, 1});
    return slot;
  }

  static inline std::map<const void*, size_t> allowed_shared_bytes;  // by kernel

 private:
  std::string why_refused() const {
    const auto [grid, block, shared] = configuration_;
    const uint64_t threads = uint64_t(block.x) * block.y * block.z;
    auto shape = [](dim3 size) {
      return "(" + std::to_string(size.x) + ", " + std::to_string(size.y) + ", " + std::to_string(size.z) + ")";
    };
    if (!grid.x || !grid.y || !grid.z) return "its grid is " + shape(grid) + ", and CUDA refuses an empty one";
    if (grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
      return "its grid is " + shape(grid) + ", and the most is (2147483647, 65535, 65535)";
    if (!threads || threads > MAX_THREADS || block.z > 64)
      return "its block is " + shape(block) + ", and a block has 1 to 1,024 threads, with 64 at most along z";
    if (kernel_.most_threads && threads > uint64_t(kernel_.most_threads))
      return "its block has " + std::to_string(threads) + " threads, and its __launch_bounds__ allow " +
             std::to_string(kernel_.most_threads);
    const auto raised = allowed_shared_bytes.find(function_);
    const size_t most = raised == allowed_shared_bytes.end() ? DEFAULT_SHARED_BYTES : raised->second;
    if (shared > std::min(most, MOST_SHARED_BYTES))
      return "it asks for " + std::to_string(shared) + " bytes of shared memory, and may have " +
             std::to_string(std::min(most, MOST_SHARED_BYTES));
    return "";
  }

  void run_blocks(void (*thread)(void*), void* closure) {
    static uint64_t launches = 0;
    Races races(true);
    Watcher outer = watcher_;
    watcher_.role = Role::kernel;
    watcher_.races = &races;
    watcher_.events = &events_;
    watcher_.launch = ++launches;
    watcher_.locks = 0;
    dynamic_shared().size = configuration_.shared_bytes;
    blockDim = configuration_.block;
    gridDim = configuration_.grid;
    Block block(watcher_, blockDim, thread, closure);
    const uint64_t count = uint64_t(gridDim.x) * gridDim.y * gridDim.z;
    for (uint64_t i = 0; i < count; ++i) {
      blockIdx = {unsigned(i % gridDim.x), unsigned(i / gridDim.x % gridDim.y), unsigned(i / gridDim.x / gridDim.y)};
      if (!block.run(i)) break;
    }
    watcher_ = outer;
  }

  // A plain load is the usual way to begin a compare-and-swap, or to skip an atomicMax that would change nothing.
  static bool is_start_of_an_atomic(const Event& event) {
    auto starts = [](const Touch& load, const Touch& update) {
      return load.verb == Verb::load && sites[load.site].is_peek && update.flags & Touch::CONDITIONAL;
    };
    return event.kind == Kind::race && (starts(event.touch, event.other) || starts(event.other, event.touch));
  }

  // The argument that is a pointer into the slot, or an accessor that begins with one.
  int argument_into(int slot) const {
    for (const Bytes* argument = arguments_; argument->at; ++argument) {
      int pointers = 0, first = -1;
      for (size_t offset = 0; offset + sizeof(void*) <= argument->size; offset += sizeof(void*)) {
        const void* pointer;
        std::memcpy(&pointer, static_cast<const char*>(argument->at) + offset, sizeof pointer);
        if (arena.contains(pointer) && !pointers++) first = arena.number_of(pointer);
      }
      if (pointers == 1 && first == slot) return argument - arguments_;
    }
    return -1;
  }

  Watcher& watcher_ = watcher();
  Configuration configuration_;
  SiteNumber site_;
  Events events_;
  std::unique_lock<std::mutex> lock_{mutex_, std::defer_lock};
  static inline std::mutex mutex_;  // one kernel runs at a time
  static inline Kernel kernel_;
  static inline const void* function_;
  static inline const Bytes* arguments_;
};

}  // namespace gradcheck
