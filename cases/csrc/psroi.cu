// Position-sensitive ROI average pooling in CUDA, with a right backward and four wrong ones.
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

constexpr int THREADS = 64;

struct Shape {
  int channels, height, width;  // of the scores
  int size, outputs;            // bins along a side, and elements of the result
};

struct Bin {
  int plane, top, bottom, left, right;

  __device__ int area() const { return max(bottom - top, 0) * max(right - left, 0); }
};

// The edge that lies `steps` bins into a box, which has whole pixels from `first` to `last`.
__device__ double edge(float first, float last, int steps, int size) {
  return roundf(first) + fmax(roundf(last) + 1. - roundf(first), 0.1) / size * steps;
}

// The pixels that one output averages. A box is (image, left, top, right, bottom).
__device__ Bin bin_of(int output, const float* boxes, Shape shape, bool clips = true) {
  const int column = output % shape.size, row = output / shape.size % shape.size;
  const float* box = boxes + 5 * (output / shape.channels);
  Bin bin{int(box[0]) * shape.channels + output % shape.channels, int(floor(edge(box[2], box[4], row, shape.size))),
          int(ceil(edge(box[2], box[4], row + 1, shape.size))), int(floor(edge(box[1], box[3], column, shape.size))),
          int(ceil(edge(box[1], box[3], column + 1, shape.size)))};
  if (!clips) return bin;
  return {bin.plane, max(bin.top, 0), min(bin.bottom, shape.height), max(bin.left, 0), min(bin.right, shape.width)};
}

__device__ int pixel(Bin bin, int y, int x, Shape shape) { return (bin.plane * shape.height + y) * shape.width + x; }

template <class T>
__global__ void pool(const T* scores, const float* boxes, Shape shape, T* pooled) {
  const int output = blockIdx.x * blockDim.x + threadIdx.x;
  if (output >= shape.outputs) return;
  const Bin bin = bin_of(output, boxes, shape);
  T sum = 0;
  for (int y = bin.top; y < bin.bottom; ++y)
    for (int x = bin.left; x < bin.right; ++x) sum += scores[pixel(bin, y, x, shape)];
  pooled[output] = sum / max(bin.area(), 1);
}

template <class T>
__global__ void spread(const T* upstream, const float* boxes, Shape shape, T* gradient) {
  const int output = blockIdx.x * blockDim.x + threadIdx.x;
  if (output >= shape.outputs) return;
  const Bin bin = bin_of(output, boxes, shape);
  for (int y = bin.top; y < bin.bottom; ++y)
    for (int x = bin.left; x < bin.right; ++x)
      atomicAdd(gradient + pixel(bin, y, x, shape), upstream[output] / bin.area());
}

// Boxes overlap, so several threads add to one pixel.
template <class T>
__global__ void spread_without_atomics(const T* upstream, const float* boxes, Shape shape, T* gradient) {
  const int output = blockIdx.x * blockDim.x + threadIdx.x;
  if (output >= shape.outputs) return;
  const Bin bin = bin_of(output, boxes, shape);
  for (int y = bin.top; y < bin.bottom; ++y)
    for (int x = bin.left; x < bin.right; ++x)
      gradient[pixel(bin, y, x, shape)] += upstream[output] / bin.area();  // <- without_atomics
}

// A box may reach beyond the image.
template <class T>
__global__ void spread_unclipped(const T* upstream, const float* boxes, Shape shape, T* gradient) {
  const int output = blockIdx.x * blockDim.x + threadIdx.x;
  if (output >= shape.outputs) return;
  const Bin bin = bin_of(output, boxes, shape, false);
  for (int y = bin.top; y < bin.bottom; ++y)
    for (int x = bin.left; x < bin.right; ++x)
      atomicAdd(gradient + pixel(bin, y, x, shape), upstream[output] / bin.area());  // <- unclipped
}

// Forward takes a mean, and this is the gradient of a sum.
template <class T>
__global__ void spread_undivided(const T* upstream, const float* boxes, Shape shape, T* gradient) {
  const int output = blockIdx.x * blockDim.x + threadIdx.x;
  if (output >= shape.outputs) return;
  const Bin bin = bin_of(output, boxes, shape);
  for (int y = bin.top; y < bin.bottom; ++y)
    for (int x = bin.left; x < bin.right; ++x)
      atomicAdd(gradient + pixel(bin, y, x, shape), upstream[output]);  // <- undivided
}

Shape shape_of(const at::Tensor& scores, const at::Tensor& boxes, int size) {
  TORCH_CHECK(scores.is_cuda() && boxes.is_cuda(), "the scores and the boxes must be on a GPU");
  TORCH_CHECK(scores.dim() == 4 && size > 0 && scores.size(1) % (size * size) == 0,
              "expected size² maps for each class");
  TORCH_CHECK(boxes.dim() == 2 && boxes.size(1) == 5, "expected five numbers for each box");
  const int channels = scores.size(1);
  return {channels, int(scores.size(2)), int(scores.size(3)), size, int(boxes.size(0)) * channels};
}

template <class Kernel, class T>
void launch(Kernel kernel, const T* from, const at::Tensor& boxes, Shape shape, T* to) {
  if (shape.outputs == 0) return;
  const c10::cuda::CUDAGuard guard(boxes.device());
  const at::Tensor corners = boxes.to(at::kFloat).contiguous();
  const int blocks = (shape.outputs + THREADS - 1) / THREADS;
  kernel<<<blocks, THREADS, 0, at::cuda::getCurrentCUDAStream()>>>(from, corners.data_ptr<float>(), shape, to);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

at::Tensor forward(at::Tensor scores, const at::Tensor& boxes, int size) {
  const Shape shape = shape_of(scores, boxes, size);
  scores = scores.contiguous();
  at::Tensor pooled = at::empty({boxes.size(0), shape.channels / (size * size), size, size}, scores.options());
  AT_DISPATCH_FLOATING_TYPES(scores.scalar_type(), "psroi_forward", [&] {
    launch(pool<scalar_t>, scores.const_data_ptr<scalar_t>(), boxes, shape, pooled.data_ptr<scalar_t>());
  });
  return pooled;
}

at::Tensor backward(at::Tensor upstream, const at::Tensor& scores, const at::Tensor& boxes, const std::string& fault) {
  const Shape shape = shape_of(scores, boxes, upstream.size(3));
  upstream = upstream.contiguous();
  at::Tensor gradient = at::empty(scores.sizes(), upstream.options());  // <- not_zeroed
  if (fault != "not_zeroed") gradient.zero_();
  AT_DISPATCH_FLOATING_TYPES(upstream.scalar_type(), "psroi_backward", [&] {
    auto kernel = spread<scalar_t>;
    if (fault == "without_atomics") kernel = spread_without_atomics<scalar_t>;
    if (fault == "unclipped") kernel = spread_unclipped<scalar_t>;
    if (fault == "undivided") kernel = spread_undivided<scalar_t>;
    launch(kernel, upstream.const_data_ptr<scalar_t>(), boxes, shape, gradient.data_ptr<scalar_t>());
  });
  return gradient;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("forward", forward);
  module.def("backward", backward);
}
