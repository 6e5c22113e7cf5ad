// The kernel that benchmarks/extensions.py builds and launches.
#include <torch/extension.h>

__global__ void multiply(const float* a, const float* b, float factor, int count, float* product) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) product[i] = factor * a[i] * b[i];
}

torch::Tensor product(torch::Tensor a, torch::Tensor b, float factor) {
  a = a.contiguous(), b = b.contiguous();
  auto result = torch::empty_like(a);
  const int count = a.numel(), threads = 256;
  multiply<<<(count + threads - 1) / threads, threads>>>(a.data_ptr<float>(), b.data_ptr<float>(), factor, count,
                                                         result.data_ptr<float>());
  return result;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("product", &product); }
