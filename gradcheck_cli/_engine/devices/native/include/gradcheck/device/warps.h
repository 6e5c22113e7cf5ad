// What the lanes of a warp do together: shuffles, votes and reductions.
#pragma once

namespace gradcheck {

// The value that lane `source` gives. If it takes no part, the result is undefined.
template <class T>
GRADCHECK_UNWATCHED T from_lane(unsigned mask, T value, unsigned source) {
  for (size_t done = 0; done < sizeof(T); done += 8) {
    char* piece = (char*)&value + done;
    const size_t size = sizeof(T) - done < 8 ? sizeof(T) - done : 8;
    uint64_t own = 0;
    const uint64_t* values;
    __builtin_memcpy(&own, piece, size);
    if (meet_lanes(mask, own, &values) >> source & 1) __builtin_memcpy(piece, values + source, size);
    else __builtin_memset(piece, undefined_byte(), size);
  }
  return value;
}

// The lanes that gave `wanted`.
GRADCHECK_UNWATCHED inline unsigned lanes_with(unsigned mask, uint64_t own, uint64_t wanted) {
  const uint64_t* values;
  unsigned found = 0;
  for (unsigned left = meet_lanes(mask, own, &values); left; left &= left - 1)
    found |= unsigned(values[__builtin_ctz(left)] == wanted) << __builtin_ctz(left);
  return found;
}

// Combine the values of the lanes of `mask` up to `last`, in their order.
template <class T, class Combine>
GRADCHECK_INLINE T fold_lanes(unsigned mask, T own, Combine combine, unsigned last = warpSize) {
  T total = own;
  bool is_first = true;
  for (unsigned left = meet_lanes(mask, 0, nullptr); left; left &= left - 1) {
    const T next = from_lane(mask, own, __builtin_ctz(left));
    if (unsigned(__builtin_ctz(left)) <= last) total = std::exchange(is_first, false) ? next : T(combine(total, next));
  }
  return total;
}

template <class T>
GRADCHECK_INLINE uint64_t bits_of(T value) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  return bits;
}

}  // namespace gradcheck

// `source` is the lane to read, from `lane`, the `first` of its group, and `step`.
#define GRADCHECK_SHUFFLE(name, source)                                                    \
  template <class T>                                                                       \
  GRADCHECK_INLINE T name##_sync(unsigned mask, T value, int step, int width = warpSize) { \
    const int lane = gradcheck::lane(), first = lane & -width;                             \
    return gradcheck::from_lane(mask, value, source);                                      \
  }                                                                                        \
  template <class T>                                                                       \
  GRADCHECK_INLINE T name(T value, int step, int width = warpSize) {                       \
    return name##_sync(gradcheck::converged_lanes(), value, step, width);                  \
  }

GRADCHECK_SHUFFLE(__shfl, first + (step & (width - 1)))
GRADCHECK_SHUFFLE(__shfl_up, lane - (step & 31) >= first ? lane - (step & 31) : lane)
GRADCHECK_SHUFFLE(__shfl_down, lane + (step & 31) < first + width ? lane + (step & 31) : lane)
GRADCHECK_SHUFFLE(__shfl_xor, (lane ^ (step & 31)) < first + width ? lane ^ (step & 31) : lane)

GRADCHECK_INLINE void __syncwarp(unsigned mask = ~0u) { gradcheck::meet_lanes(mask, 0, nullptr); }
GRADCHECK_INLINE unsigned __activemask() { return gradcheck::converged_lanes(); }
GRADCHECK_INLINE unsigned __ballot_sync(unsigned mask, int vote) {
  return gradcheck::lanes_with(mask, vote != 0, true);
}
GRADCHECK_INLINE int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
GRADCHECK_INLINE int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T>
GRADCHECK_INLINE unsigned __match_any_sync(unsigned mask, T value) {
  return gradcheck::lanes_with(mask, gradcheck::bits_of(value), gradcheck::bits_of(value));
}

#define GRADCHECK_REDUCE(name, result)                                          \
  template <class T>                                                            \
  GRADCHECK_INLINE T __reduce_##name##_sync(unsigned mask, T value) {           \
    return gradcheck::fold_lanes(mask, value, [](T a, T b) { return result; }); \
  }

GRADCHECK_REDUCE(add, a + b)
GRADCHECK_REDUCE(min, a < b ? a : b)
GRADCHECK_REDUCE(max, a > b ? a : b)
GRADCHECK_REDUCE(and, a& b)
GRADCHECK_REDUCE(or, a | b)
GRADCHECK_REDUCE(xor, a ^ b)
