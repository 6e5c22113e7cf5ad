"""An autograd Function in C++, from load_inline."""

import torch
from torch.utils.cpp_extension import load_inline

KERNELS = """
template <class T>
__global__ void scale(torch::PackedTensorAccessor32<T, 1, torch::RestrictPtrTraits> values, float factor) {
  values[threadIdx.x] = values[threadIdx.x] * factor;  // <- factor
}

torch::Tensor scaled(torch::Tensor x, double factor) {
  x = x.clone();
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "scaled", [&] {
    scale<<<1, x.numel()>>>(x.packed_accessor32<scalar_t, 1, torch::RestrictPtrTraits>(), factor);
  });
  return x;
}
"""
FUNCTION = """
torch::Tensor scaled(torch::Tensor x, double factor);

using namespace torch::autograd;

struct Double : Function<Double> {
  static torch::Tensor forward(AutogradContext* ctx, torch::Tensor x, double slope) {
    ctx->saved_data["slope"] = slope;
    return scaled(x, 2);
  }
  static variable_list backward(AutogradContext* ctx, variable_list up) {
    return {scaled(up[0], ctx->saved_data["slope"].toDouble()), {}};
  }
};

torch::Tensor doubled(torch::Tensor x, double slope) { return Double::apply(x, slope); }
"""
extension = load_inline("doubling", FUNCTION, KERNELS, functions="doubled")


def case_wrong():
    return extension.doubled, (torch.randn(5, requires_grad=True), 3.0)


def case_sound():
    return extension.doubled, (torch.randn(5, requires_grad=True), 2.0)


def case_sound_in_16_bits():
    return extension.doubled, (torch.randn(5, dtype=torch.float16, requires_grad=True), 2.0)
