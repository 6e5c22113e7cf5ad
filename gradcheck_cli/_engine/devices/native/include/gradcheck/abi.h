// What the code of an extension may call in the runtime.
#pragma once
#include <cstddef>
#include <cstdint>

#define GRADCHECK_INLINE inline __attribute__((always_inline))
#define GRADCHECK_UNWATCHED __attribute__((no_sanitize("thread")))

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 size) : x(size.x), y(size.y), z(size.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};

namespace gradcheck {

// What a kernel says of itself when it is called while `gradcheck_is_describing` is set.
struct Kernel {
  const char* name;
  const char* parameters;  // their names, with commas between
  int most_threads;        // from __launch_bounds__, or 0
  const size_t* sizes;     // of the parameters, and then 0
  void (*call)(const void* kernel, void** arguments);
};

struct Bytes {
  const void* at;
  size_t size;
};

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
};

// The layout of a __shared__ variable. Extents that it does not have are 0.
struct Array {
  const char* name;
  size_t bytes, element, extents[3];
};

enum class Atomic { on_float, on_integer, conditional };  // the last: compare-and-swap, a minimum or a maximum

// Launching. `arguments` ends with an empty item.
void launch(const Configuration&, const Bytes* arguments, void (*thread)(void*), void* closure);
void launch_by_address(const Configuration&, const void* kernel, void** arguments);
void allow_shared_bytes(const void* kernel, size_t bytes);

// Inside a kernel.
void described(const Kernel&);
void ran_to_end();
void* static_shared(const Array&);
void* dynamic_shared();
int barrier(int vote);  // returns the sum of the votes
// Wait for the lanes of `mask`. Returns those that came, and points `values` at what each lane gave.
unsigned meet_lanes(unsigned mask, uint64_t value, const uint64_t** values);
unsigned converged_lanes();
int undefined_byte();  // what a shuffle gets from a lane that takes no part
void before_atomic(void* address, size_t size, Atomic);
void fence();
void trap(const char* reason);
void unsimulated(const char* feature);

// On the host. A tensor is the address of an at::TensorBase.
void name_next_tensor(const char* name);
void* pointer_of(const void* tensor);  // null for one that is not watched
void wrong_type(const char* text);
void left_blank(const void* tensor);
void* allocate(size_t bytes, bool is_managed);
void release(void* memory);
void copy(void* to, const void* from, size_t bytes);
void fill(void* to, int byte, size_t bytes);
void in_parallel(int64_t begin, int64_t end, void (*chunk)(void*, int64_t, int64_t), void* closure);
int worker_count();
int worker_number();

}  // namespace gradcheck
