// What nvcc gives a .cu file with no include.
#pragma once
#define __CUDACC__ 1
#define __NVCC__ 1
#define __CUDA_ARCH__ 900
#define __CUDACC_VER_MAJOR__ (CUDA_VERSION / 1000)
#define __CUDACC_VER_MINOR__ (CUDA_VERSION % 1000 / 10)
#define __CUDACC_VER_BUILD__ 0
#define __noinline__

// They are constant for the life of a thread, so reading them costs no callback.
extern "C" const uint3 threadIdx, blockIdx;
extern "C" const dim3 blockDim, gridDim;
extern "C" const bool gradcheck_is_describing;
constexpr int warpSize = 32;

using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

namespace gradcheck {

template <class Function>
struct Signature;

template <class... Parameters>
struct Signature<void(Parameters...)> {
  static constexpr size_t sizes[] = {sizeof(Parameters)..., 0};

  template <size_t... I>
  GRADCHECK_UNWATCHED static void call_with(const void* kernel, void** arguments, std::index_sequence<I...>) {
    ((void (*)(Parameters...))kernel)(*static_cast<std::remove_reference_t<Parameters>*>(arguments[I])...);
  }

  static void call(const void* kernel, void** arguments) {
    call_with(kernel, arguments, std::index_sequence_for<Parameters...>());
  }
};

// The rewriter makes this the first statement of every kernel. The numbers are its __launch_bounds__.
template <class Function>
GRADCHECK_INLINE void describe(const char* name, const char* parameters, int most_threads = 0, int = 0, int = 0) {
  described({name, parameters, most_threads, Signature<Function>::sizes, Signature<Function>::call});
}

template <class T>
GRADCHECK_INLINE T& shared(const char* name) {
  const size_t element = sizeof(std::remove_all_extents_t<T>);
  const Array array{name, sizeof(T), element, {std::extent_v<T, 0>, std::extent_v<T, 1>, std::extent_v<T, 2>}};
  return *static_cast<T*>(static_shared(array));
}

template <class T>
GRADCHECK_INLINE T& extern_shared(const char*) {
  return *static_cast<T*>(dynamic_shared());
}

GRADCHECK_INLINE unsigned thread_rank() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
GRADCHECK_INLINE unsigned block_size() { return blockDim.x * blockDim.y * blockDim.z; }
GRADCHECK_INLINE unsigned lane() { return thread_rank() % warpSize; }

}  // namespace gradcheck

#include "arithmetic.h"
#include "atomics.h"
#include "warps.h"

GRADCHECK_INLINE void __syncthreads() { gradcheck::barrier(0); }
GRADCHECK_INLINE int __syncthreads_count(int vote) { return gradcheck::barrier(vote != 0); }
GRADCHECK_INLINE int __syncthreads_or(int vote) { return gradcheck::barrier(vote != 0) > 0; }
GRADCHECK_INLINE int __syncthreads_and(int vote) { return gradcheck::barrier(vote == 0) == 0; }
GRADCHECK_INLINE void __threadfence() { gradcheck::fence(); }
GRADCHECK_INLINE void __threadfence_block() { gradcheck::fence(); }
GRADCHECK_INLINE void __threadfence_system() { gradcheck::fence(); }
GRADCHECK_INLINE void __trap() { gradcheck::trap("calls __trap()"); }
GRADCHECK_INLINE void __nanosleep(unsigned) {}
GRADCHECK_INLINE void __builtin_assume(bool) {}

// The hints for the caches change no value.
#define GRADCHECK_LOAD(name)             \
  template <class T>                     \
  GRADCHECK_INLINE T name(const T* at) { \
    return *at;                          \
  }
#define GRADCHECK_STORE(name)                                        \
  template <class T>                                                 \
  GRADCHECK_INLINE void name(T* at, std::type_identity_t<T> value) { \
    *at = value;                                                     \
  }
GRADCHECK_LOAD(__ldg)
GRADCHECK_LOAD(__ldca)
GRADCHECK_LOAD(__ldcg)
GRADCHECK_LOAD(__ldcs)
GRADCHECK_LOAD(__ldlu)
GRADCHECK_LOAD(__ldcv)
GRADCHECK_STORE(__stwb)
GRADCHECK_STORE(__stcg)
GRADCHECK_STORE(__stcs)
GRADCHECK_STORE(__stwt)

// torch defines these for nvcc alone.
#undef CUDA_KERNEL_ASSERT
#undef CUDA_KERNEL_ASSERT_MSG
#define CUDA_KERNEL_ASSERT(condition) ((condition) ? void() : ::gradcheck::trap("fails assert(" #condition ")"))
#define CUDA_KERNEL_ASSERT_MSG(condition, message) CUDA_KERNEL_ASSERT(condition)
#define C10_MAX_THREADS_PER_BLOCK(threads) ((threads) <= 1024 ? (threads) : 256)
#define C10_LAUNCH_BOUNDS_0 __launch_bounds__(256)
#define C10_LAUNCH_BOUNDS_1(threads) __launch_bounds__(C10_MAX_THREADS_PER_BLOCK(threads))
#define C10_LAUNCH_BOUNDS_2(threads, blocks) C10_LAUNCH_BOUNDS_1(threads)

template <>
struct at::AccumulateTypeDevice<half, c10::DeviceType::CUDA> {
  using type = float;
};
