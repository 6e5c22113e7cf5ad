// CUDA's runtime, for one GPU of compute capability 9.0 whose streams do all their work at once.
#pragma once
#include <cstdlib>
#include <tuple>
#include <utility>

#include "abi.h"

#define CUDART_VERSION CUDA_VERSION  // headers.py defines that

// A failed launch raises at once, so no error is ever left for later.
enum cudaError { cudaSuccess, cudaErrorInvalidValue, cudaErrorMemoryAllocation, cudaErrorInvalidConfiguration = 9 };
using cudaError_t = cudaError;
using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
constexpr cudaStream_t cudaStreamLegacy = nullptr, cudaStreamPerThread = nullptr;
enum { cudaStreamDefault, cudaStreamNonBlocking, cudaEventDefault = 0, cudaEventDisableTiming = 2 };

enum cudaMemcpyKind {
  cudaMemcpyHostToHost,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize = 8,
  cudaFuncAttributePreferredSharedMemoryCarveout
};
enum cudaSharedCarveout {
  cudaSharedmemCarveoutDefault = -1,
  cudaSharedmemCarveoutMaxL1,
  cudaSharedmemCarveoutMaxShared = 100
};
enum cudaFuncCache {
  cudaFuncCachePreferNone,
  cudaFuncCachePreferShared,
  cudaFuncCachePreferL1,
  cudaFuncCachePreferEqual
};

// The same device as torch.cuda describes. It has few multiprocessors, since kernels size their grids by that.
struct cudaDeviceProp {
  char name[256] = "simulated device";
  int major = 9, minor = 0, multiProcessorCount = 4, warpSize = 32, regsPerBlock = 1 << 16, l2CacheSize = 50 << 20;
  int maxThreadsPerBlock = 1024, maxThreadsPerMultiProcessor = 2048, maxBlocksPerMultiProcessor = 32;
  int maxThreadsDim[3] = {1024, 1024, 64}, maxGridSize[3] = {2147483647, 65535, 65535};
  size_t sharedMemPerBlock = 48 << 10, sharedMemPerBlockOptin = 227 << 10, sharedMemPerMultiprocessor = 228 << 10;
  size_t totalGlobalMem = size_t(80) << 30;
};

// Each has its answer as its value.
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMinor = 0,
  cudaDevAttrMultiProcessorCount = 4,
  cudaDevAttrComputeCapabilityMajor = 9,
  cudaDevAttrWarpSize = 32,
  cudaDevAttrMaxThreadsPerBlock = 1024,
  cudaDevAttrMaxThreadsPerMultiProcessor = 2048,
  cudaDevAttrMaxGridDimY = 65535,
  cudaDevAttrMaxGridDimZ = 65535,
  cudaDevAttrMaxSharedMemoryPerBlock = 48 << 10,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = 227 << 10,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor = 228 << 10,
  cudaDevAttrMaxGridDimX = 2147483647,
};

#define GRADCHECK_DOES(name, parameters, ...)    \
  GRADCHECK_INLINE cudaError_t name parameters { \
    __VA_ARGS__;                                 \
    return cudaSuccess;                          \
  }

GRADCHECK_DOES(cudaGetLastError, ())
GRADCHECK_DOES(cudaPeekAtLastError, ())
GRADCHECK_DOES(cudaDeviceSynchronize, ())
GRADCHECK_DOES(cudaDeviceReset, ())
GRADCHECK_DOES(cudaSetDevice, (int))
GRADCHECK_DOES(cudaGetDevice, (int* device), *device = 0)
GRADCHECK_DOES(cudaGetDeviceCount, (int* count), *count = 1)
GRADCHECK_DOES(cudaRuntimeGetVersion, (int* version), *version = CUDART_VERSION)
GRADCHECK_DOES(cudaGetDeviceProperties, (cudaDeviceProp * properties, int), *properties = {})
GRADCHECK_DOES(cudaDeviceGetAttribute, (int* value, cudaDeviceAttr attribute, int), *value = attribute)
inline const char* cudaGetErrorString(cudaError_t error) { return error ? "an error" : "no error"; }
inline const char* cudaGetErrorName(cudaError_t error) { return error ? "cudaErrorUnknown" : "cudaSuccess"; }

GRADCHECK_DOES(cudaStreamCreate, (cudaStream_t * stream), *stream = nullptr)
GRADCHECK_DOES(cudaStreamCreateWithFlags, (cudaStream_t * stream, unsigned), *stream = nullptr)
GRADCHECK_DOES(cudaStreamDestroy, (cudaStream_t))
GRADCHECK_DOES(cudaStreamSynchronize, (cudaStream_t))
GRADCHECK_DOES(cudaStreamWaitEvent, (cudaStream_t, cudaEvent_t, unsigned = 0))
GRADCHECK_DOES(cudaEventCreate, (cudaEvent_t * event), *event = nullptr)
GRADCHECK_DOES(cudaEventCreateWithFlags, (cudaEvent_t * event, unsigned), *event = nullptr)
GRADCHECK_DOES(cudaEventDestroy, (cudaEvent_t))
GRADCHECK_DOES(cudaEventRecord, (cudaEvent_t, cudaStream_t = nullptr))
GRADCHECK_DOES(cudaEventSynchronize, (cudaEvent_t))
GRADCHECK_DOES(cudaEventElapsedTime, (float* milliseconds, cudaEvent_t, cudaEvent_t), *milliseconds = 0)

template <class T>
GRADCHECK_DOES(cudaMalloc, (T * *memory, size_t bytes), *memory = static_cast<T*>(gradcheck::allocate(bytes, false)))
template <class T>
GRADCHECK_DOES(cudaMallocAsync, (T * *memory, size_t bytes, cudaStream_t), cudaMalloc(memory, bytes))
template <class T>
GRADCHECK_DOES(cudaMallocManaged, (T * *memory, size_t bytes, unsigned = 1),
               *memory = (T*)gradcheck::allocate(bytes, true))
template <class T>
GRADCHECK_DOES(cudaMallocHost, (T * *memory, size_t bytes), cudaMallocManaged(memory, bytes))
GRADCHECK_DOES(cudaFree, (void* memory), gradcheck::release(memory))
GRADCHECK_DOES(cudaFreeAsync, (void* memory, cudaStream_t), cudaFree(memory))
GRADCHECK_DOES(cudaFreeHost, (void* memory), cudaFree(memory))
GRADCHECK_DOES(cudaMemset, (void* to, int byte, size_t bytes), gradcheck::fill(to, byte, bytes))
GRADCHECK_DOES(cudaMemsetAsync, (void* to, int byte, size_t bytes, cudaStream_t = nullptr), cudaMemset(to, byte, bytes))
GRADCHECK_DOES(cudaMemcpy, (void* to, const void* from, size_t bytes, cudaMemcpyKind), gradcheck::copy(to, from, bytes))
GRADCHECK_DOES(cudaMemcpyAsync, (void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t = nullptr),
               gradcheck::copy(to, from, bytes))

template <class T>
GRADCHECK_DOES(cudaMemcpyToSymbol,
               (const T& symbol, const void* from, size_t bytes, size_t offset = 0, cudaMemcpyKind = {},
                cudaStream_t = {}),
               gradcheck::copy((char*)&symbol + offset, from, bytes))
template <class T>
GRADCHECK_DOES(cudaMemcpyFromSymbol,
               (void* to, const T& symbol, size_t bytes, size_t offset = 0, cudaMemcpyKind = {}, cudaStream_t = {}),
               gradcheck::copy(to, (const char*)&symbol + offset, bytes))
template <class T>
GRADCHECK_DOES(cudaGetSymbolAddress, (void** address, const T& symbol), *address = (void*)&symbol)
#define cudaMemcpyToSymbolAsync cudaMemcpyToSymbol
#define cudaMemcpyFromSymbolAsync cudaMemcpyFromSymbol

template <class F>
GRADCHECK_DOES(cudaFuncSetAttribute, (F * kernel, cudaFuncAttribute attribute, int value),
               if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize)
                   gradcheck::allow_shared_bytes((const void*)kernel, value))
template <class F>
GRADCHECK_DOES(cudaFuncSetCacheConfig, (F*, cudaFuncCache))
template <class F>
GRADCHECK_DOES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, (int* blocks, F, int, size_t), *blocks = 2)
template <class F>
GRADCHECK_DOES(cudaOccupancyMaxPotentialBlockSize, (int* grid, int* block, F, size_t = 0, int most = 0), *grid = 8,
               *block = most && most < 256 ? most : 256)
template <class F>
GRADCHECK_DOES(cudaLaunchKernel,
               (F * kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes = 0, cudaStream_t = nullptr),
               gradcheck::launch_by_address({grid, block, shared_bytes}, (const void*)kernel, arguments))

// The rewriter turns `kernel<<<grid, block>>>(a, b)` into `launcher(a lambda that calls it)(grid, block)(a, b)`.
namespace gradcheck {

template <class Call>
struct Launcher {
  Call call;
  Configuration configuration;

  struct Configured {
    Launcher launcher;

    template <class... Arguments>
    GRADCHECK_INLINE void operator()(Arguments... arguments) {
      const Bytes bytes[] = {{&arguments, sizeof arguments}..., {}};
      auto thread = [&]() GRADCHECK_UNWATCHED { launcher.call(arguments...); };
      auto start = [](void* closure) GRADCHECK_UNWATCHED { (*static_cast<decltype(thread)*>(closure))(); };
      launch(launcher.configuration, bytes, start, &thread);
    }
  };

  GRADCHECK_INLINE Configured operator()(dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t = nullptr) {
    return {{call, {grid, block, shared_bytes}}};
  }
};

template <class Call>
GRADCHECK_INLINE Launcher<Call> launcher(Call call) {
  return {call};
}

}  // namespace gradcheck
