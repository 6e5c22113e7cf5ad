// CUB's algorithms over a whole array. Each runs as a kernel of one thread, so that its accesses are checked.
#pragma once
#include <algorithm>
#include <numeric>
#include <vector>

namespace cub {

template <class T>
struct DoubleBuffer {
  T* d_buffers[2] = {};
  int selector = 0;
  DoubleBuffer() = default;
  DoubleBuffer(T* current, T* alternate) : d_buffers{current, alternate} {}
  T* Current() { return d_buffers[selector]; }
  T* Alternate() { return d_buffers[selector ^ 1]; }
};

namespace gradcheck_detail {

template <class Work>
void algorithm(const char* name, Work work) {
  if (gradcheck_is_describing) return gradcheck::describe<void()>(name, "");
  work();
}

// With no storage, a call only says how much it needs.
template <class Work>
GRADCHECK_INLINE cudaError_t run(const char* name, void* storage, size_t& bytes, Work work) {
  if (!storage) bytes = 1;
  else gradcheck::launcher([name](Work& work) GRADCHECK_UNWATCHED { algorithm(name, work); })(1, 1)(work);
  return cudaSuccess;
}

template <class Iterator>
using Item = std::remove_cvref_t<decltype(*std::declval<Iterator>())>;

// The key as an unsigned number of the same order, cut to the bits that are sorted on.
template <class Key>
uint64_t radix(Key key, int begin, int end) {
  constexpr uint64_t sign = uint64_t(1) << (8 * sizeof(Key) - 1);
  uint64_t bits = gradcheck::bits_of(key);
  if constexpr (!std::is_integral_v<Key>) bits = bits & sign && bits != sign ? ~bits : bits | sign;
  else if constexpr (std::is_signed_v<Key>) bits ^= sign;
  return end > begin ? bits << (64 - end) >> (64 - end + begin) : 0;
}

template <bool DESCENDS, class Key, class Value>
GRADCHECK_INLINE cudaError_t sort(void* storage, size_t& bytes, const Key* keys, Key* sorted_keys, const Value* values,
                                  Value* sorted_values, int64_t count, int begin, int end) {
  return run("cub::DeviceRadixSort", storage, bytes, [=] {
    std::vector<std::pair<uint64_t, int64_t>> order;
    for (int64_t i = 0; i < count; ++i) order.emplace_back(radix(keys[i], begin, end) ^ -uint64_t(DESCENDS), i);
    std::sort(order.begin(), order.end());
    for (int64_t i = 0; i < count; ++i) {
      sorted_keys[i] = keys[order[i].second];
      if (values) sorted_values[i] = values[order[i].second];
    }
  });
}

}  // namespace gradcheck_detail

#define GRADCHECK_CUB_SORTS(suffix, DESCENDS)                                                                        \
  template <class K, class V>                                                                                        \
  GRADCHECK_INLINE static cudaError_t SortPairs##suffix(void* storage, size_t& bytes, const K* keys, K* sorted_keys, \
                                                        const V* values, V* sorted_values, int64_t count,            \
                                                        int begin = 0, int end = 8 * sizeof(K), cudaStream_t = {}) { \
    return gradcheck_detail::sort<DESCENDS>(storage, bytes, keys, sorted_keys, values, sorted_values, count, begin,  \
                                            end);                                                                    \
  }                                                                                                                  \
  template <class K, class V>                                                                                        \
  GRADCHECK_INLINE static cudaError_t SortPairs##suffix(void* storage, size_t& bytes, DoubleBuffer<K>& keys,         \
                                                        DoubleBuffer<V>& values, int64_t count, int begin = 0,       \
                                                        int end = 8 * sizeof(K), cudaStream_t = {}) {                \
    SortPairs##suffix(storage, bytes, keys.Current(), keys.Alternate(), values.Current(), values.Alternate(), count, \
                      begin, end);                                                                                   \
    keys.selector ^= storage != nullptr;                                                                             \
    values.selector ^= storage != nullptr;                                                                           \
    return cudaSuccess;                                                                                              \
  }                                                                                                                  \
  template <class K>                                                                                                 \
  GRADCHECK_INLINE static cudaError_t SortKeys##suffix(void* storage, size_t& bytes, const K* keys, K* sorted,       \
                                                       int64_t count, int begin = 0, int end = 8 * sizeof(K),        \
                                                       cudaStream_t = {}) {                                          \
    return SortPairs##suffix<K, K>(storage, bytes, keys, sorted, nullptr, nullptr, count, begin, end);               \
  }

struct DeviceRadixSort {
  GRADCHECK_CUB_SORTS(, false)
  GRADCHECK_CUB_SORTS(Descending, true)
};

struct DeviceScan {
  template <class In, class Out, class Combine>
  GRADCHECK_INLINE static cudaError_t InclusiveScan(void* storage, size_t& bytes, In in, Out out, Combine combine,
                                                    int64_t count, cudaStream_t = {}) {
    return gradcheck_detail::run("cub::DeviceScan", storage, bytes,
                                 [=] { std::inclusive_scan(in, in + count, out, combine); });
  }

  template <class In, class Out, class Combine, class T>
  GRADCHECK_INLINE static cudaError_t ExclusiveScan(void* storage, size_t& bytes, In in, Out out, Combine combine,
                                                    T initial, int64_t count, cudaStream_t = {}) {
    return gradcheck_detail::run("cub::DeviceScan", storage, bytes, [=] {
      T running = initial;
      for (int64_t i = 0; i < count; ++i) out[i] = std::exchange(running, combine(running, T(in[i])));
    });
  }

  template <class In, class Out>
  GRADCHECK_INLINE static cudaError_t InclusiveSum(void* storage, size_t& bytes, In in, Out out, int64_t count,
                                                   cudaStream_t = {}) {
    return InclusiveScan(storage, bytes, in, out, Sum(), count);
  }

  template <class In, class Out>
  GRADCHECK_INLINE static cudaError_t ExclusiveSum(void* storage, size_t& bytes, In in, Out out, int64_t count,
                                                   cudaStream_t = {}) {
    return ExclusiveScan(storage, bytes, in, out, Sum(), gradcheck_detail::Item<In>{}, count);
  }
};

struct DeviceReduce {
  template <class In, class Out, class Combine, class T>
  GRADCHECK_INLINE static cudaError_t Reduce(void* storage, size_t& bytes, In in, Out out, int64_t count,
                                             Combine combine, T initial, cudaStream_t = {}) {
    return gradcheck_detail::run("cub::DeviceReduce", storage, bytes, [=] {
      T total = initial;
      for (int64_t i = 0; i < count; ++i) total = combine(total, T(in[i]));
      *out = total;
    });
  }

#define GRADCHECK_CUB_REDUCTION(name, initial)                                                          \
  template <class In, class Out, class T = gradcheck_detail::Item<Out>>                                 \
  GRADCHECK_INLINE static cudaError_t name(void* storage, size_t& bytes, In in, Out out, int64_t count, \
                                           cudaStream_t = {}) {                                         \
    return Reduce(storage, bytes, in, out, count, cub::name(), initial);                                \
  }
  GRADCHECK_CUB_REDUCTION(Sum, T{})
  GRADCHECK_CUB_REDUCTION(Min, std::numeric_limits<T>::max())
  GRADCHECK_CUB_REDUCTION(Max, std::numeric_limits<T>::lowest())
};

struct DeviceSelect {
  template <class In, class Flags, class Out, class Count>
  GRADCHECK_INLINE static cudaError_t Flagged(void* storage, size_t& bytes, In in, Flags flags, Out out, Count selected,
                                              int64_t count, cudaStream_t = {}) {
    return gradcheck_detail::run("cub::DeviceSelect", storage, bytes, [=] {
      int64_t kept = 0;
      for (int64_t i = 0; i < count; ++i)
        if (flags[i]) out[kept++] = in[i];
      *selected = kept;
    });
  }
};

}  // namespace cub
