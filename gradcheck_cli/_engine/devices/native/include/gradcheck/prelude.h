// What is precompiled, and put before every source.
//
// It holds far less than torch/extension.h, whose templates would cost as much again in every file.
#pragma once
#include "abi.h"
#include "vectors.h"
#include "halves.h"

#include <ATen/AccumulateType.h>
#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/ceil_div.h>
#include <assert.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/types.h>

#include <iostream>

#include "cuda_runtime.h"
#include "torch.h"
#include "torch_cuda.h"

// The rewriter looks for the first two.
#define __global__ __global__
#define __shared__ __shared__
#define __host__
#define __device__
#define __constant__
#define __managed__
#define __grid_constant__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
