// cuBLAS is not simulated. These let a file build, so that only a case that reaches one is inconclusive.
#pragma once

using cublasHandle_t = struct cublasContext*;
enum cublasStatus_t { CUBLAS_STATUS_SUCCESS };
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C };

#define GRADCHECK_CUBLAS(name)                                 \
  template <class... Arguments>                                \
  GRADCHECK_INLINE cublasStatus_t cublas##name(Arguments...) { \
    gradcheck::unsimulated("cuBLAS");                          \
    return CUBLAS_STATUS_SUCCESS;                              \
  }
#define GRADCHECK_CUBLAS_REAL(name) \
  GRADCHECK_CUBLAS(S##name)         \
  GRADCHECK_CUBLAS(D##name)         \
  GRADCHECK_CUBLAS(H##name)

GRADCHECK_CUBLAS(Create)
GRADCHECK_CUBLAS(Destroy)
GRADCHECK_CUBLAS(SetStream)
GRADCHECK_CUBLAS_REAL(gemm)
GRADCHECK_CUBLAS_REAL(gemmBatched)
GRADCHECK_CUBLAS_REAL(gemmStridedBatched)
GRADCHECK_CUBLAS_REAL(gemv)
GRADCHECK_CUBLAS_REAL(axpy)
GRADCHECK_CUBLAS_REAL(dot)
GRADCHECK_CUBLAS_REAL(scal)

#define TORCH_CUDABLAS_CHECK(call) static_cast<void>(call)

namespace at::cuda {
inline cublasHandle_t getCurrentCUDABlasHandle() { return nullptr; }
}  // namespace at::cuda
