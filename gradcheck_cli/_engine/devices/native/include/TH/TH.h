// The little of torch's former TH and THC libraries that published extensions still name.
#pragma once

#define THError(...) TORCH_CHECK(false, __VA_ARGS__)
#define THArgCheck(condition, number, ...) TORCH_CHECK(condition, __VA_ARGS__)
#define THCudaCheck(call) static_cast<void>(call)

// c = alpha * a * b + beta * c, in column-major order. 't' transposes an operand.
GRADCHECK_INLINE void THFloatBlas_gemm(char a_mode, char b_mode, int64_t m, int64_t n, int64_t k, float alpha,
                                       const float* a, int64_t a_step, const float* b, int64_t b_step, float beta,
                                       float* c, int64_t c_step) {
  for (int64_t column = 0; column < n; ++column) {
    for (int64_t row = 0; row < m; ++row) {
      double sum = 0;
      for (int64_t i = 0; i < k; ++i) {
        const float left = tolower(a_mode) == 't' ? a[row * a_step + i] : a[i * a_step + row];
        sum += left * (tolower(b_mode) == 't' ? b[i * b_step + column] : b[column * b_step + i]);
      }
      float& result = c[column * c_step + row];
      result = alpha * sum + (beta ? beta * result : 0);
    }
  }
}

GRADCHECK_INLINE void THFloatBlas_gemv(char mode, int64_t m, int64_t n, float alpha, const float* a, int64_t a_step,
                                       const float* x, int64_t x_step, float beta, float* y, int64_t y_step) {
  if (tolower(mode) == 't') std::swap(m, n);
  // y as a matrix of one row, which is x times the transpose.
  THFloatBlas_gemm('n', tolower(mode) == 't' ? 'n' : 't', 1, m, n, alpha, x, x_step, a, a_step, beta, y, y_step);
}

template <class T>
T THCCeilDiv(T a, T b) {
  return (a + b - 1) / b;
}
