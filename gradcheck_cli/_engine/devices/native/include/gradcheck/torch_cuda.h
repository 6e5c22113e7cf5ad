// What the host's code uses of torch's CUDA headers: streams, guards and error checks.
#pragma once
#include "cuda_runtime.h"

#define C10_CUDA_CHECK(call) static_cast<void>(call)
#define C10_CUDA_CHECK_WARN(call) static_cast<void>(call)
#define AT_CUDA_CHECK(call) static_cast<void>(call)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() static_cast<void>(0)

namespace c10::cuda {

struct CUDAStream {
  operator cudaStream_t() const { return nullptr; }
  cudaStream_t stream() const { return nullptr; }
  void synchronize() const {}
  bool query() const { return true; }
  DeviceIndex device_index() const { return 0; }
  Device device() const { return {kPrivateUse1, 0}; }
  bool operator==(const CUDAStream&) const = default;
};

inline CUDAStream getCurrentCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getStreamFromPool(bool = false, DeviceIndex = -1) { return {}; }
inline void setCurrentCUDAStream(CUDAStream) {}
inline DeviceIndex current_device() { return 0; }
inline DeviceIndex device_count() { return 1; }
inline void set_device(DeviceIndex) {}
inline void device_synchronize() {}
inline void stream_synchronize(cudaStream_t) {}
inline cudaError_t SetDevice(DeviceIndex) { return cudaSuccess; }
inline cudaError_t MaybeSetDevice(DeviceIndex) { return cudaSuccess; }

struct CUDAGuard {
  CUDAGuard(DeviceIndex) {}
  CUDAGuard(Device device) { set_device(device); }
  void set_device(Device device) { TORCH_CHECK(device.is_cuda(), "a CUDAGuard was given the device ", device); }
  void set_index(DeviceIndex) {}
};

struct OptionalCUDAGuard : CUDAGuard {
  OptionalCUDAGuard() : CUDAGuard(0) {}
  OptionalCUDAGuard(std::optional<DeviceIndex>) : CUDAGuard(0) {}
  OptionalCUDAGuard(std::optional<Device> device) : CUDAGuard(device.value_or(Device(kPrivateUse1))) {}
};

struct CUDAStreamGuard {
  CUDAStreamGuard(CUDAStream) {}
};

}  // namespace c10::cuda

namespace at::cuda {

using namespace c10::cuda;

struct CUDAEvent {
  CUDAEvent(unsigned = 0) {}
  void record(CUDAStream = {}) {}
  void block(CUDAStream) {}
  void synchronize() const {}
  bool query() const { return true; }
};

inline cudaDeviceProp* getDeviceProperties(c10::DeviceIndex) {
  static cudaDeviceProp properties;
  return &properties;
}

inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }
inline int warp_size() { return 32; }
inline bool is_available() { return true; }
inline int64_t getNumGPUs() { return 1; }

template <class T>
T ATenCeilDiv(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace at::cuda
