// CUB's operators and small types.
#pragma once

namespace cub {

struct NullType {};

template <class K, class V>
struct KeyValuePair {
  using Key = K;
  using Value = V;
  K key;
  V value;
  KeyValuePair() = default;
  KeyValuePair(const K& key, const V& value) : key(key), value(value) {}
};

#define GRADCHECK_CUB_OPERATOR(name, result)     \
  struct name {                                  \
    template <class T>                           \
    T operator()(const T& a, const T& b) const { \
      return result;                             \
    }                                            \
  };
GRADCHECK_CUB_OPERATOR(Sum, a + b)
GRADCHECK_CUB_OPERATOR(Max, b > a ? b : a)
GRADCHECK_CUB_OPERATOR(Min, b < a ? b : a)
GRADCHECK_CUB_OPERATOR(ArgMax, b.value > a.value || (b.value == a.value && b.key < a.key) ? b : a)
GRADCHECK_CUB_OPERATOR(ArgMin, b.value < a.value || (b.value == a.value && b.key < a.key) ? b : a)

// Room for a T that runs no constructor, as shared memory needs.
template <class T>
struct Uninitialized {
  alignas(T) char storage[sizeof(T)];
  GRADCHECK_INLINE T& Alias() { return reinterpret_cast<T&>(*this); }
};

template <int N>
struct Log2 {
  static constexpr int VALUE = N <= 1 ? 0 : 32 - __builtin_clz(N > 1 ? N - 1 : 1);
};

template <int N>
struct PowerOfTwo {
  static constexpr bool VALUE = (N & (N - 1)) == 0;
};

GRADCHECK_INLINE unsigned LaneId() { return gradcheck::lane(); }
GRADCHECK_INLINE int RowMajorTid(int, int, int) { return gradcheck::thread_rank(); }
GRADCHECK_INLINE void CTA_SYNC() { __syncthreads(); }
GRADCHECK_INLINE void WARP_SYNC(unsigned mask) { __syncwarp(mask); }

template <int THREADS>
GRADCHECK_INLINE unsigned WarpMask(unsigned warp) {
  return THREADS == warpSize ? ~0u
                             : ((1u << THREADS % warpSize) - 1) << (PowerOfTwo<THREADS>::VALUE ? warp * THREADS : 0);
}

template <int THREADS, class T>
GRADCHECK_INLINE T ShuffleIndex(T value, int lane, unsigned mask) {
  return __shfl_sync(mask, value, lane, THREADS);
}

template <int THREADS, class T>
GRADCHECK_INLINE T ShuffleUp(T value, int step, int first, unsigned mask) {
  return __shfl_up_sync(mask, value, int(LaneId() % THREADS) - step >= first ? step : 0, THREADS);
}

template <int THREADS, class T>
GRADCHECK_INLINE T ShuffleDown(T value, int step, int last, unsigned mask) {
  return __shfl_down_sync(mask, value, int(LaneId() % THREADS) + step <= last ? step : 0, THREADS);
}

}  // namespace cub
