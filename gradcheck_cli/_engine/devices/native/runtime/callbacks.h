// What the compiler calls under -fsanitize=thread, and the library functions that the linker sends here with --wrap.
#pragma once
#include <cxxabi.h>
#include <pthread.h>

#include <new>

#include "accesses.h"

namespace gradcheck {
extern "C" {

#define GRADCHECK_CALLBACK(name, size, verb, flags) \
  void name##size(char* at) { on_access({at, size, verb, flags, std::min(size, 8)}, GRADCHECK_CALLER); }
// The compiler takes 16 bytes as aligned if their type is aligned to 8.
#define GRADCHECK_CALLBACKS(size)                                             \
  GRADCHECK_CALLBACK(__tsan_read, size, Verb::load, 0)                        \
  GRADCHECK_CALLBACK(__tsan_write, size, Verb::store, 0)                      \
  GRADCHECK_CALLBACK(__tsan_volatile_read, size, Verb::load, Touch::VOLATILE) \
  GRADCHECK_CALLBACK(__tsan_volatile_write, size, Verb::store, Touch::VOLATILE)

GRADCHECK_CALLBACKS(1)
GRADCHECK_CALLBACKS(2)
GRADCHECK_CALLBACKS(4)
GRADCHECK_CALLBACKS(8)
GRADCHECK_CALLBACKS(16)

void __tsan_read_range(char* at, size_t size) { on_access({at, size, Verb::load}, GRADCHECK_CALLER); }
void __tsan_write_range(char* at, size_t size) { on_access({at, size, Verb::store}, GRADCHECK_CALLER); }
// What -fsanitize=bounds knows of an array.
struct ArrayUse {
  struct Type {
    uint16_t kind, info;
    char name[1];
  };
  const char* file;
  uint32_t line, column;
  const Type *array, *index;
};

// A kernel stops, since it might overwrite its own stack. No exception can pass through this call on the host.
void __ubsan_handle_out_of_bounds(const ArrayUse* use, int64_t index) {
  const bool is_an_int = use->index->info == (5 << 1 | 1);  // the logarithm of its bits, and that it has a sign
  const Event event{.kind = Kind::past_an_array,
                    .touch = watcher().touch(Verb::load, GRADCHECK_CALLER),
                    .offset = is_an_int ? int32_t(index) : index,
                    .text = use->array->name};
  if (watcher().role == Role::kernel) stop(event);
  if (conditions.watches) watcher().add(event);
}

void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __tsan_atomic_signal_fence(int) {}

// The host's atomics, from reference counts to `#pragma omp atomic`.
#define GRADCHECK_UPDATE(at) \
  if (arena.contains(at)) checked({reinterpret_cast<char*>(at), sizeof *at, Verb::atomic}, GRADCHECK_CALLER)
#define GRADCHECK_FETCH(bits, name, builtin)                                              \
  uint##bits##_t __tsan_atomic##bits##_##name(uint##bits##_t* at, uint##bits##_t value) { \
    GRADCHECK_UPDATE(at);                                                                 \
    return builtin(at, value, __ATOMIC_SEQ_CST);                                          \
  }
#define GRADCHECK_SWAP(bits, strength)                                                             \
  bool __tsan_atomic##bits##_compare_exchange_##strength(uint##bits##_t* at, uint##bits##_t* old,  \
                                                         uint##bits##_t value) {                   \
    GRADCHECK_UPDATE(at);                                                                          \
    return __atomic_compare_exchange_n(at, old, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST); \
  }
#define GRADCHECK_ATOMICS(bits)                                                                                   \
  uint##bits##_t __tsan_atomic##bits##_load(uint##bits##_t* at) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); } \
  GRADCHECK_FETCH(bits, store, __atomic_exchange_n)                                                               \
  GRADCHECK_FETCH(bits, exchange, __atomic_exchange_n)                                                            \
  GRADCHECK_FETCH(bits, fetch_add, __atomic_fetch_add)                                                            \
  GRADCHECK_FETCH(bits, fetch_sub, __atomic_fetch_sub)                                                            \
  GRADCHECK_FETCH(bits, fetch_and, __atomic_fetch_and)                                                            \
  GRADCHECK_FETCH(bits, fetch_or, __atomic_fetch_or)                                                              \
  GRADCHECK_FETCH(bits, fetch_xor, __atomic_fetch_xor)                                                            \
  GRADCHECK_SWAP(bits, strong)                                                                                    \
  GRADCHECK_SWAP(bits, weak)

GRADCHECK_ATOMICS(8)
GRADCHECK_ATOMICS(16)
GRADCHECK_ATOMICS(32)
GRADCHECK_ATOMICS(64)

void* __wrap_memmove(void* to, const void* from, size_t size) {
  if (!arena.contains(to) && !arena.contains(from)) return std::memmove(to, from, size);
  copy_checked(to, from, size, GRADCHECK_CALLER, false);
  return to;
}

void* __wrap_memcpy(void* to, const void* from, size_t size) __attribute__((alias("__wrap_memmove")));

void* __wrap_memset(void* to, int byte, size_t size) {
  if (!arena.contains(to)) return std::memset(to, byte, size);
  fill_checked(to, byte, size, GRADCHECK_CALLER, false);
  return to;
}

// What a kernel's thread or a loop's index allocates is its own.
static void* as_own(void* memory, size_t size) {
  if (own_watcher && own_watcher->role != Role::host) {
    auto& blocks = own_watcher->own_heap;
    const char* start = static_cast<char*>(memory);
    size_t& known = blocks[start];
    known = std::max(known, size);
    blocks.erase(blocks.upper_bound(start), blocks.lower_bound(start + known));
  }
  return memory;
}

void* __wrap_malloc(size_t size) { return as_own(std::malloc(size), size); }
void* __wrap_calloc(size_t count, size_t size) { return as_own(std::calloc(count, size), count * size); }
void* __wrap_realloc(void* old, size_t size) { return as_own(std::realloc(old, size), size); }
void* __wrap_aligned_alloc(size_t align, size_t size) { return as_own(std::aligned_alloc(align, size), size); }
void* __wrap__Znwm(size_t size) { return as_own(operator new(size), size); }
void* __wrap__Znam(size_t size) { return as_own(operator new[](size), size); }
void* __wrap__ZnwmSt11align_val_t(size_t size, std::align_val_t align) {
  return as_own(operator new(size, align), size);
}

int __wrap_posix_memalign(void** memory, size_t align, size_t size) {
  const int error = posix_memalign(memory, align, size);
  if (!error) as_own(*memory, size);
  return error;
}

int __wrap_pthread_mutex_lock(pthread_mutex_t* mutex) {
  watcher().settle();
  ++watcher().locks;
  return pthread_mutex_lock(mutex);
}

int __wrap_pthread_mutex_unlock(pthread_mutex_t* mutex) {
  watcher().locks = std::max(watcher().locks - 1, 0);
  return pthread_mutex_unlock(mutex);
}

// Only one thread initialises a static variable, and the others wait for it.
int __wrap___cxa_guard_acquire(int64_t* guard) {
  const int is_first = __cxxabiv1::__cxa_guard_acquire(reinterpret_cast<__cxxabiv1::__guard*>(guard));
  watcher().locks += is_first;
  return is_first;
}

void __wrap___cxa_guard_release(int64_t* guard) {
  --watcher().locks;
  __cxxabiv1::__cxa_guard_release(reinterpret_cast<__cxxabiv1::__guard*>(guard));
}

void __wrap___assert_fail(const char* condition, const char*, unsigned, const char*) {
  static std::string text;
  text = std::string("fails assert(") + condition + ")";
  stop(Kind::trap, GRADCHECK_CALLER, text.c_str());
}

}  // extern "C"
}  // namespace gradcheck
