// Vectors as wide as the instruction set of this build, in the vector extensions that GCC and Clang share.
#pragma once

#include <string.h>

#include "arrays.h"

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX2__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif

template <class T> struct SameWidth;
template <> struct SameWidth<float> { using Unsigned = uint32_t; };
template <> struct SameWidth<double> { using Unsigned = uint64_t; };

template <class T, int BYTES = VECTOR_BYTES>
struct Simd {
  static constexpr int LANES = BYTES / sizeof(T);
  // Unsigned, so that lanes which are masked out may wrap around, and one comparison tests both ends of a range.
  using Index = typename SameWidth<T>::Unsigned;
  typedef T Values __attribute__((vector_size(BYTES)));
  typedef Index Indices __attribute__((vector_size(BYTES)));
  typedef int32_t Positions __attribute__((vector_size(LANES * sizeof(int32_t))));

  static Indices lane_numbers() {
    Indices numbers{};
    for (int lane = 0; lane < LANES; ++lane) numbers[lane] = lane;
    return numbers;
  }

  static Values load(const T* source) {
    Values values;
    memcpy(&values, source, sizeof values);
    return values;
  }

  // `room` counts the elements from the address on that may be touched. Only a buffer's last lanes take the slow way.
  static Values load(const T* source, int64_t room) {
    if (__builtin_expect(room >= LANES, 1)) return load(source);
    T padded[LANES] = {};
    memcpy(padded, source, room * sizeof(T));
    return load(padded);
  }

  template <class Element, class Vector>
  static void store(Element* target, Vector vector, int64_t room) {
    if (__builtin_expect(room >= LANES, 1)) {
      memcpy(target, &vector, sizeof vector);
    } else {
      const Vector copy = vector;
      memcpy(target, &copy, room * sizeof(Element));
    }
  }

  static Positions narrow(Indices indices) { return __builtin_convertvector(indices, Positions); }

  static T sum(Values values) {
    if constexpr (LANES == 2) {
      return values[0] + values[1];
    } else {
      using Half = Simd<T, BYTES / 2>;
      typename Half::Values halves[2];
      memcpy(halves, &values, sizeof values);
      return Half::sum(halves[0] + halves[1]);
    }
  }
};
