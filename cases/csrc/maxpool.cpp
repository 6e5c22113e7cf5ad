// Max pooling on the CPU in which the last of equal maxima wins, with a right backward and three wrong ones.
#include <ATen/Parallel.h>
#include <torch/extension.h>

// Returns the maxima, and where each lies in the whole input.
std::vector<at::Tensor> forward(at::Tensor input, int64_t window, int64_t stride) {
  TORCH_CHECK(input.is_cpu() && input.dim() == 4, "expected a batch of images on the CPU");
  const int64_t height = input.size(2), width = input.size(3);
  TORCH_CHECK(stride > 0 && window > 0 && window <= std::min(height, width), "the window does not fit");
  const int64_t rows = (height - window) / stride + 1, columns = (width - window) / stride + 1;
  input = input.contiguous();
  at::Tensor indices = at::empty({input.size(0), input.size(1), rows, columns}, at::kLong);
  int64_t* winners = indices.data_ptr<int64_t>();
  AT_DISPATCH_FLOATING_TYPES(input.scalar_type(), "maxpool_forward", [&] {
    const scalar_t* values = input.data_ptr<scalar_t>();
    at::parallel_for(0, indices.numel(), 256, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t corner =
            (i / (rows * columns) * height + i / columns % rows * stride) * width + i % columns * stride;
        int64_t best = corner;
        for (int64_t k = 1; k < window * window; ++k) {
          const int64_t candidate = corner + k / window * width + k % window;
          if (values[candidate] >= values[best]) best = candidate;
        }
        winners[i] = best;
      }
    });
  });
  return {input.take(indices), indices};
}

// Each task takes whole planes, so no two of them add to one element.
at::Tensor backward(at::Tensor upstream, const at::Tensor& indices, at::IntArrayRef shape) {
  upstream = upstream.contiguous();
  at::Tensor gradient = at::zeros(shape, upstream.options());
  const int64_t* winners = indices.data_ptr<int64_t>();
  const int64_t plane = indices.size(2) * indices.size(3);
  AT_DISPATCH_FLOATING_TYPES(upstream.scalar_type(), "maxpool_backward", [&] {
    const scalar_t* from = upstream.data_ptr<scalar_t>();
    scalar_t* to = gradient.data_ptr<scalar_t>();
    at::parallel_for(0, shape[0] * shape[1], 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin * plane; i < end * plane; ++i) to[winners[i]] += from[i];
    });
  });
  return gradient;
}

// The wrong ones are for float32 alone, to keep them short.

// Windows overlap, so two outputs can have one winner.
at::Tensor backward_by_outputs(at::Tensor upstream, const at::Tensor& indices, at::IntArrayRef shape) {
  upstream = upstream.contiguous();
  at::Tensor gradient = at::zeros(shape, upstream.options());
  const int64_t* winners = indices.data_ptr<int64_t>();
  const float* from = upstream.data_ptr<float>();
  float* to = gradient.data_ptr<float>();
  at::parallel_for(0, indices.numel(), 256, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) to[winners[i]] += from[i];  // <- by_outputs
  });
  return gradient;
}

// The gradient has the input's shape, and not the output's.
at::Tensor backward_sized_like_the_indices(at::Tensor upstream, const at::Tensor& indices, at::IntArrayRef) {
  upstream = upstream.contiguous();
  at::Tensor gradient = at::zeros(indices.sizes(), upstream.options());
  const int64_t* winners = indices.data_ptr<int64_t>();
  const float* from = upstream.data_ptr<float>();
  float* to = gradient.data_ptr<float>();
  for (int64_t i = 0; i < indices.numel(); ++i) to[winners[i]] += from[i];  // <- sized_like_the_indices
  return gradient;
}

// The indices were kept in a tensor of floats, and a cast of the pointer converts nothing.
at::Tensor backward_with_float_indices(at::Tensor upstream, const at::Tensor& indices, at::IntArrayRef shape) {
  upstream = upstream.contiguous();
  at::Tensor gradient = at::zeros(shape, upstream.options());
  const at::Tensor kept = indices.to(at::kFloat);
  const int64_t* winners = static_cast<int64_t*>(kept.data_ptr());  // <- with_float_indices
  const float* from = upstream.data_ptr<float>();
  float* to = gradient.data_ptr<float>();
  for (int64_t i = 0; i < indices.numel(); ++i) to[winners[i]] += from[i];
  return gradient;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("forward", forward);
  module.def("backward", backward);
  module.def("backward_by_outputs", backward_by_outputs);
  module.def("backward_sized_like_the_indices", backward_sized_like_the_indices);
  module.def("backward_with_float_indices", backward_with_float_indices);
}
