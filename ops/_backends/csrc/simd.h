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

// The given lanes of two vectors, numbered on from the first's.
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a < b){__VA_ARGS__})
#endif

template <class T> struct SameWidth;
template <> struct SameWidth<float> { using Unsigned = uint32_t; };
template <> struct SameWidth<double> { using Unsigned = uint64_t; };

template <class T>
struct Simd {
  static constexpr int LANES = VECTOR_BYTES / sizeof(T);
  // Unsigned, so that lanes which are masked out may wrap around, and one comparison tests both ends of a range.
  using Index = typename SameWidth<T>::Unsigned;
  typedef T Values __attribute__((vector_size(VECTOR_BYTES)));
  typedef Index Indices __attribute__((vector_size(VECTOR_BYTES)));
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

  // `b` if either is NaN. Beside another use of the comparison, a compiler would blend, which takes twice as long.
  static Values greater(Values a, Values b) {
#ifdef __AVX__
    Values result;
    if constexpr (sizeof(T) == sizeof(float)) {
      asm("vmaxps %2, %1, %0" : "=x"(result) : "x"(a), "x"(b));
    } else {
      asm("vmaxpd %2, %1, %0" : "=x"(result) : "x"(a), "x"(b));
    }
    return result;
#else
    return a > b ? a : b;
#endif
  }
};
