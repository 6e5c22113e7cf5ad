// Many ways to sum the rows of a matrix. `// <- name` marks the line to report when that one's `bug` is set.
// It needs nothing of torch, so that nvcc can check it quickly.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cassert>
#include <cub/cub.cuh>
#include <string>

namespace cg = cooperative_groups;

constexpr int THREADS = 64;
constexpr unsigned FULL = 0xffffffff;
__constant__ float one;

#define ROW_SUM(name) __global__ void name(const float* in, float* out, int columns, bool bug)

// 64 threads take one row of up to 64 columns.
__device__ float own(const float* in, int columns) {
  return threadIdx.x < columns ? in[blockIdx.x * columns + threadIdx.x] : 0;
}

ROW_SUM(no_guard) {
  if (bug || threadIdx.x < columns) atomicAdd(out + blockIdx.x, in[blockIdx.x * columns + threadIdx.x]);  // <- no_guard
}

ROW_SUM(wild_index) {
  atomicAdd(out + blockIdx.x + (bug ? 1l << 50 : 0), own(in, columns));  // <- wild_index
}

ROW_SUM(no_atomic) {
  if (bug) out[blockIdx.x] += own(in, columns);  // <- no_atomic
  else atomicAdd(out + blockIdx.x, own(in, columns));
}

ROW_SUM(tree) {
  __shared__ float sums[THREADS];
  sums[threadIdx.x] = own(in, columns);
  __syncthreads();
  for (int step = THREADS / 2; step; step /= 2) {
    if (threadIdx.x < step) sums[threadIdx.x] += sums[threadIdx.x + step];  // <- tree
    if (!bug) __syncthreads();
  }
  if (threadIdx.x == 0) out[blockIdx.x] = sums[0];
}

ROW_SUM(barrier_in_a_condition) {
  __shared__ float sums[THREADS];
  sums[threadIdx.x] = own(in, columns);
  __syncthreads();
  for (int step = THREADS / 2; step; step /= 2) {
    if (threadIdx.x < step) sums[threadIdx.x] += sums[threadIdx.x + step];
    if (!bug || threadIdx.x < step) __syncthreads();  // <- barrier_in_a_condition
  }
  if (threadIdx.x == 0) out[blockIdx.x] = sums[0];
}

// Threads may return before a barrier, but then their elements stay unwritten.
ROW_SUM(unwritten_shared) {
  __shared__ __align__(16) float values[2][THREADS / 2], total;
  if (threadIdx.x >= columns) return;
  values[threadIdx.x / 32][threadIdx.x % 32] = own(in, columns);
  __syncthreads();
  if (threadIdx.x) return;
  total = 0;
  for (int i = 0; i < (bug ? THREADS : columns); ++i) total += values[i / 32][i % 32];  // <- unwritten_shared
  out[blockIdx.x] = total;
}

ROW_SUM(dynamic_shared) {
  extern __shared__ float staged[];
  if (threadIdx.x < columns + bug) staged[threadIdx.x] = own(in, columns);  // <- dynamic_shared
  __syncthreads();
  if (threadIdx.x < columns) atomicAdd(out + blockIdx.x, staged[columns - 1 - threadIdx.x]);
}

ROW_SUM(zeroed_in_the_kernel) {
  if (threadIdx.x == 0) out[blockIdx.x] = 0;  // <- zeroed_in_the_kernel
  if (!bug) __syncthreads();
  atomicAdd(out + blockIdx.x, own(in, columns));
}

ROW_SUM(shuffles) {
  float sum = own(in, columns);
  for (int step = bug ? 8 : 16; step; step /= 2) sum += __shfl_down_sync(FULL, sum, step);
  if (threadIdx.x % warpSize == 0) atomicAdd(out + blockIdx.x, sum);  // <- shuffles
}

ROW_SUM(absent_lanes) {
  float sum = own(in, columns);
  const bool takes_part = threadIdx.x < columns;
  const unsigned mask = __ballot_sync(FULL, takes_part);
  if (takes_part) sum = __shfl_sync(bug ? FULL : mask, sum, threadIdx.x);  // <- absent_lanes
  __syncthreads();
  atomicAdd(out + blockIdx.x, sum);
}

ROW_SUM(undefined_lanes) {
  if (bug && threadIdx.x >= columns) return;
  float sum = own(in, columns);
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(FULL, sum, step);  // <- undefined_lanes
  if (threadIdx.x % warpSize == 0) atomicAdd(out + blockIdx.x, sum);
}

ROW_SUM(lockstep) {
  __shared__ volatile float sums[THREADS];
  sums[threadIdx.x] = own(in, columns);
  __syncthreads();
  for (int step = THREADS / 2; step; step /= 2) {
    if (threadIdx.x < step) sums[threadIdx.x] = sums[threadIdx.x] + sums[threadIdx.x + step];  // <- lockstep
    if (!bug) __syncwarp();
  }
  if (threadIdx.x == 0) out[blockIdx.x] = sums[0];
}

// An atomic made of compare-and-swap begins with a plain load, which is no race. Reading its result early is one.
ROW_SUM(compare_and_swap) {
  __shared__ int bits;
  bits = 0;
  __syncthreads();
  int old = bits, assumed;
  do {
    assumed = old;
    old = atomicCAS(&bits, assumed, __float_as_int(__int_as_float(assumed) + own(in, columns)));
  } while (old != assumed);
  if (!bug) __syncthreads();
  if (threadIdx.x == 0) out[blockIdx.x] = __int_as_float(bits);  // <- compare_and_swap
}

ROW_SUM(lock) {
  __shared__ int is_taken;
  if (threadIdx.x == 0) is_taken = 0;
  __syncthreads();
  while (!bug && atomicCAS(&is_taken, 0, 1)) {
  }
  __threadfence();
  out[blockIdx.x] += own(in, columns);  // <- lock
  __threadfence();
  atomicExch(&is_taken, 0);
}

ROW_SUM(pairs) {
  const float* row = in + blockIdx.x * columns;
  const int first = bug ? 0 : reinterpret_cast<size_t>(row) / 4 % 2, at = first + 2 * threadIdx.x;
  if (threadIdx.x == 0 && first) atomicAdd(out + blockIdx.x, row[0]);
  if (at + 1 == columns) atomicAdd(out + blockIdx.x, row[at]);
  if (at + 1 >= columns) return;
  const float2 pair = *reinterpret_cast<const float2*>(row + at);  // <- pairs
  atomicAdd(out + blockIdx.x, pair.x + pair.y);
}

ROW_SUM(asserting) {
  assert(columns <= (bug ? 32 : THREADS));  // <- asserting
  atomicAdd(out + blockIdx.x, own(in, columns) * one);
}

ROW_SUM(dividing) {
  const int share = 1 / int(!bug);  // <- dividing
  atomicAdd(out + blockIdx.x, own(in, columns) * share);
}

ROW_SUM(assembly) {
  float value = own(in, columns);
  if (bug) asm volatile("mov.f32 %0, %0;" : "+f"(value));  // <- assembly
  atomicAdd(out + blockIdx.x, value);
}

ROW_SUM(groups) {
  const cg::thread_block_tile<16> tile = cg::tiled_partition<16>(cg::this_thread_block());
  const float value = own(in, columns), sum = cg::reduce(tile, value, cg::plus<float>());
  const float scanned = tile.shfl(cg::exclusive_scan(tile, value) + value, bug ? 14 : 15);
  if (tile.thread_rank() == 0) atomicAdd(out + blockIdx.x, (sum + scanned) / 2);  // <- groups
}

// Its storage is used twice, with a barrier between or none.
ROW_SUM(block_reduce) {
  using Reduce = cub::BlockReduce<float, THREADS>;
  __shared__ typename Reduce::TempStorage storage;
  const float first = Reduce(storage).Sum(own(in, columns));
  if (!bug) __syncthreads();
  const float second = Reduce(storage).Sum(own(in, columns) * 3, columns);  // <- block_reduce
  if (threadIdx.x == 0) out[blockIdx.x] = (first + second) / 4;
}

ROW_SUM(block_scan) {
  using Load = cub::BlockLoad<float, THREADS, 2, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Scan = cub::BlockScan<float, THREADS>;
  __shared__ union {
    Load::TempStorage load;
    Scan::TempStorage scan;
  } storage;
  float items[2], before[2], total;
  Load(storage.load).Load(in + blockIdx.x * columns, items, bug ? 2 * THREADS : columns, 0.f);  // <- block_scan
  __syncthreads();
  Scan(storage.scan).ExclusiveSum(items, before, total);
  if (threadIdx.x == THREADS - 1) out[blockIdx.x] = (before[1] + total) / 2;
}

ROW_SUM(warp_classes) {
  __shared__ cub::WarpReduce<float, 8>::TempStorage reducing[THREADS / 8];
  __shared__ cub::WarpScan<float, 8>::TempStorage scanning[THREADS / 8];
  float scanned;
  const float sum = cub::WarpReduce<float, 8>(reducing[threadIdx.x / 8]).Sum(own(in, columns));
  cub::WarpScan<float, 8>(scanning[threadIdx.x / 8]).InclusiveSum(own(in, columns), scanned);
  const float share = (threadIdx.x % 8 == (bug ? 1 : 0) ? sum : 0) + (threadIdx.x % 8 == 7 ? scanned : 0);
  atomicAdd(out + blockIdx.x, share / 2);  // <- warp_classes
}

ROW_SUM(short_array) {
  float values[32];
  const int at = bug ? threadIdx.x : threadIdx.x % 32;
  values[at] = own(in, columns);  // <- short_array
  atomicAdd(out + blockIdx.x, values[threadIdx.x % 32]);
}

__device__ float partial[64];
__device__ unsigned finished;

// The last block to finish moves every sum to its place, and resets the counter. Only the fence orders that.
ROW_SUM(last_block) {
  __shared__ float flat[2][THREADS / 2];
  flat[0][threadIdx.x] = own(in, columns);
  __syncthreads();
  if (threadIdx.x) return;
  float sum = 0;
  for (int i = 0; i < THREADS; ++i) sum += flat[0][i];
  partial[blockIdx.x] = sum;  // <- last_block
  if (!bug) __threadfence();
  if (atomicAdd(&finished, 1) != gridDim.x - 1) return;
  for (int row = 0; row < gridDim.x; ++row) out[row] = partial[row];
  for (int row = 0; row < gridDim.x; ++row) partial[row] = 0;
  finished = 0;
}

ROW_SUM(accumulate) {
  atomicAdd(out + blockIdx.x, own(in, columns));  // <- not_cleared
}

struct Factors {
  const float* first;
};

__global__ void __launch_bounds__(THREADS) scaled(const float* in, float* out, int columns, Factors factors) {
  atomicAdd(out + blockIdx.x, own(in, columns) * (factors.first ? *factors.first : 1));  // <- host_pointer
}

void sum_rows(const std::string& way, const float* in, float* out, int rows, int columns, bool bug) {
  const float factor = 1;
  cudaMemcpyToSymbol(one, &factor, sizeof factor);
#define WAY(name) \
  if (way == #name) name<<<rows, THREADS, columns * sizeof(float)>>>(in, out, columns, bug);
  WAY(no_guard) WAY(wild_index) WAY(no_atomic) WAY(tree) WAY(barrier_in_a_condition) WAY(unwritten_shared)
  WAY(dynamic_shared) WAY(zeroed_in_the_kernel) WAY(shuffles) WAY(absent_lanes) WAY(undefined_lanes) WAY(lockstep)
  WAY(compare_and_swap) WAY(lock) WAY(pairs) WAY(asserting) WAY(dividing) WAY(assembly) WAY(groups) WAY(block_reduce)
  WAY(block_scan) WAY(warp_classes) WAY(short_array) WAY(last_block)
  if (way == "empty_grid") no_atomic<<<rows * !bug, THREADS>>>(in, out, columns, false);  // <- empty_grid
  if (way == "not_cleared") {
    float* sums;
    cudaMalloc(&sums, rows * sizeof(float));
    if (!bug) cudaMemset(sums, 0, rows * sizeof(float));
    accumulate<<<rows, THREADS>>>(in, sums, columns, bug);
    cudaMemcpy(out, sums, rows * sizeof(float), cudaMemcpyDeviceToDevice);
    cudaFree(sums);
  }
  if (way == "host_pointer") scaled<<<rows, THREADS>>>(in, out, columns, Factors{bug ? &factor : nullptr});
  if (way == "over_its_bounds") {
    Factors none{};
    void* arguments[] = {&in, &out, &columns, &none};
    cudaLaunchKernel((void*)scaled, rows, THREADS << bug, arguments, 0, nullptr);  // <- over_its_bounds
  }
  if (way == "much_shared_memory") {
    cudaFuncSetAttribute(bug ? tree : groups, cudaFuncAttributeMaxDynamicSharedMemorySize, 1 << 16);
    (bug ? no_atomic : groups)<<<rows, THREADS, 1 << 16>>>(in, out, columns, false);  // <- much_shared_memory
  }
  if (way == "one_block") no_atomic<<<rows, 32>>>(in, out, columns, false);  // right for up to 32 columns
}

// Sorts the values with their places, and then sums them up to each.
void sort_and_scan(const float* values, const int* places, float* sums, int* order, int count) {
  float* sorted;
  void* storage = nullptr;
  size_t sorting = 0, scanning = 0;
  cudaMalloc(&sorted, count * sizeof(float));
  cub::DeviceRadixSort::SortPairs(storage, sorting, values, sorted, places, order, count);
  cub::DeviceScan::InclusiveSum(storage, scanning, sorted, sums, count);
  cudaMalloc(&storage, sorting + scanning);
  cub::DeviceRadixSort::SortPairs(storage, sorting, values, sorted, places, order, count);
  cub::DeviceScan::InclusiveSum(storage, scanning, sorted, sums, count);
  cudaFree(storage);
  cudaFree(sorted);
}

__global__ void round_to_16_bits(const float* in, float* out) {
  const float value = in[threadIdx.x];
  out[2 * threadIdx.x] = __high2float(__hmul2(__float2half2_rn(value), __floats2half2_rn(0, 3)));
  out[2 * threadIdx.x + 1] = __bfloat162float(__hadd(__float2bfloat16(value), __float2bfloat16(1)));
}

void narrow(const float* in, float* out, int count) { round_to_16_bits<<<1, count>>>(in, out); }
