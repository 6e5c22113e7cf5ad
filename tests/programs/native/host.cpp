// The bindings of kernels.cu, and ways to sum rows on the CPU.
#include <ATen/Parallel.h>
#include <torch/extension.h>

#include <mutex>
#include <thread>

void sum_rows(const std::string& way, const float* in, float* out, int rows, int columns, bool bug);
void sort_and_scan(const float* values, const int* places, float* sums, int* order, int count);
void narrow(const float* in, float* out, int count);

at::Tensor on_the_device(at::Tensor matrix, const std::string& way, bool bug) {
  TORCH_CHECK(matrix.is_cuda() && matrix.dim() == 2 && matrix.size(1) <= 64);
  TORCH_CHECK(way != "checked" || !bug, "it cannot be summed");  // <- checked
  matrix = matrix.contiguous();
  at::Tensor sums = torch::zeros(matrix.size(0), torch::device(torch::kCUDA));
  float* out = sums.data_ptr<float>();
  const float* in = matrix.data_ptr<float>();
  if (way == "read_on_the_host" && bug) out[0] = 0;  // <- read_on_the_host
  if (way == "wrong_type" && bug) matrix.data_ptr<int64_t>();  // <- wrong_type
  const bool is_a_kernel = way != "read_on_the_host" && way != "wrong_type" && way != "checked";
  if (matrix.numel()) sum_rows(is_a_kernel ? way : "no_atomic", in, out, matrix.size(0), matrix.size(1), bug && is_a_kernel);
  return sums;
}

at::Tensor on_the_host(at::Tensor matrix, const std::string& way, bool bug) {
  matrix = matrix.cpu().contiguous();
  const int64_t rows = matrix.size(0), columns = matrix.size(1);
  at::Tensor sums = at::empty(rows, matrix.options());  // <- last_row_left_out
  AT_DISPATCH_FLOATING_TYPES(matrix.scalar_type(), "on_the_host", [&] {
    const scalar_t* in = matrix.data_ptr<scalar_t>();
    scalar_t* out = sums.data_ptr<scalar_t>();
    std::fill_n(out, rows - (bug && way == "last_row_left_out"), 0);
    if (way == "last_row_left_out")
      for (int64_t i = 0; i < (rows - bug) * columns; ++i) out[i / columns] += in[i];
    if (way == "openmp") {
      _Pragma("omp parallel for schedule(dynamic)")
      for (int64_t i = 0; i < rows * columns; ++i) {
        if (bug) {
          out[i / columns] += in[i];  // <- openmp
        } else {
          _Pragma("omp atomic")
          out[i / columns] += in[i];
        }
      }
    }
    if (way == "mutex") {
      std::mutex mutex;
      at::parallel_for(0, rows * columns, 1, [&](int64_t begin, int64_t end) {
        std::unique_lock lock(mutex);
        if (bug) lock.unlock();
        for (int64_t i = begin; i < end; ++i) out[i / columns] += in[i];  // <- mutex
      });
    }
    if (way == "shared_scratch") {
      std::vector<scalar_t> shared(columns);
      at::parallel_for(0, rows, 1, [&](int64_t begin, int64_t end) {
        std::vector<scalar_t> own(columns);
        scalar_t* scratch = bug ? shared.data() : own.data();
        for (int64_t row = begin; row < end; ++row) {
          for (int64_t i = 0; i < columns; ++i) scratch[i] = in[row * columns + i];  // <- shared_scratch
          for (int64_t i = 0; i < columns; ++i) out[row] += scratch[i];
        }
      });
    }
    if (way == "carried_over") {
      at::parallel_for(0, rows, 1, [&](int64_t begin, int64_t end) {
        scalar_t sum = 0;
        for (int64_t row = begin; row < end; ++row) {
          if (!bug) sum = 0;
          for (int64_t i = 0; i < columns; ++i) sum += in[row * columns + i];
          out[row] = sum;  // <- carried_over
        }
      });
    }
    if (way == "own_thread") {
      for (int64_t i = 0; i < rows * columns; ++i) out[i / columns] += in[i];
      std::thread([&] { out[rows - !bug] += 0; }).join();  // <- own_thread
    }
    if (way == "long_copy") {
      std::vector<scalar_t> copy(rows * columns + 1);
      std::memcpy(copy.data(), in, (rows * columns + bug) * sizeof(scalar_t));  // <- long_copy
      for (int64_t i = 0; i < rows * columns; ++i) out[i / columns] += copy[i];
    }
    if (way == "freed") {
      at::Tensor copy = matrix.clone();
      const scalar_t* values = copy.data_ptr<scalar_t>();
      if (bug) copy = matrix;
      for (int64_t i = 0; i < rows * columns; ++i) out[i / columns] += values[i];  // <- freed
    }
  });
  return sums;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("on_the_device", on_the_device);
  module.def("on_the_host", on_the_host);
  module.def("sort_and_scan", [](at::Tensor values, at::Tensor places, at::Tensor sums, at::Tensor order) {
    sort_and_scan(values.data_ptr<float>(), places.data_ptr<int>(), sums.data_ptr<float>(), order.data_ptr<int>(),
                  values.numel());
  });
  module.def("narrow", [](at::Tensor in, at::Tensor out) { narrow(in.data_ptr<float>(), out.data_ptr<float>(), in.numel()); });
}

TORCH_LIBRARY(row_sums, library) { library.def("sum(Tensor matrix, str way, bool bug) -> Tensor"); }
TORCH_LIBRARY_IMPL(row_sums, CUDA, library) { library.impl("sum", on_the_device); }
