// CUDA's 16-bit floats. They compute in float32 and round, as the hardware does.
#pragma once
#include <concepts>
#include <type_traits>

#include "vectors.h"

struct __half;
struct __nv_bfloat16;

// Our copies of these declare the conversions to and from CUDA's types, as they do under nvcc.
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

// Operators are templates, so that an extension's own come first.
#define GRADCHECK_NARROW_OPERATOR(T, op)                               \
  template <std::same_as<T> U>                                         \
  GRADCHECK_INLINE T operator op(U a, U b) {                           \
    return float(a) op float(b);                                       \
  }                                                                    \
  template <class U>                                                   \
  GRADCHECK_INLINE T& operator op## = (T & a, const U& b) {            \
    return a = T(float(a) op float(b));                                \
  }                                                                    \
  template <class = void>                                              \
  GRADCHECK_INLINE T##2 operator op(T##2 a, T##2 b) {                  \
    return {T(float(a.x) op float(b.x)), T(float(a.y) op float(b.y))}; \
  }                                                                    \
  template <class = void>                                              \
  GRADCHECK_INLINE T##2 & operator op## = (T##2 & a, T##2 b) {         \
    return a = a op b;                                                 \
  }

#define GRADCHECK_NARROW_TYPE(T, Torch, word)                                                  \
  struct alignas(2) T {                                                                        \
    unsigned short bits;                                                                       \
    T() = default;                                                                             \
    template <class U, class = std::enable_if_t<std::is_arithmetic_v<U>>>                      \
    GRADCHECK_INLINE T(U value) : bits(Torch(float(value)).x) {}                               \
    GRADCHECK_INLINE operator float() const { return Torch(bits, Torch::from_bits()); }        \
  };                                                                                           \
  struct alignas(4) T##2 { T x, y; };                                                          \
  template <std::same_as<T> U>                                                                 \
  GRADCHECK_INLINE T operator-(U a) {                                                          \
    return -float(a);                                                                          \
  }                                                                                            \
  template <class = void>                                                                      \
  GRADCHECK_INLINE T##2 operator-(T##2 a) {                                                    \
    return {-a.x, -a.y};                                                                       \
  }                                                                                            \
  GRADCHECK_NARROW_OPERATOR(T, +)                                                              \
  GRADCHECK_NARROW_OPERATOR(T, -)                                                              \
  GRADCHECK_NARROW_OPERATOR(T, *)                                                              \
  GRADCHECK_NARROW_OPERATOR(T, /)                                                              \
  GRADCHECK_INLINE float __##word##2float(T a) { return a; }                                   \
  GRADCHECK_INLINE T __float2##word(float a) { return a; }                                     \
  GRADCHECK_INLINE T __float2##word##_rn(float a) { return a; }                                \
  GRADCHECK_INLINE T __double2##word(double a) { return a; }                                   \
  GRADCHECK_INLINE T __int2##word##_rn(int a) { return a; }                                    \
  GRADCHECK_INLINE int __##word##2int_rz(T a) { return float(a); }                             \
  GRADCHECK_INLINE unsigned short __##word##_as_ushort(T a) { return a.bits; }                 \
  GRADCHECK_INLINE short __##word##_as_short(T a) { return a.bits; }                           \
  GRADCHECK_INLINE T __ushort_as_##word(unsigned short a) { return __builtin_bit_cast(T, a); } \
  GRADCHECK_INLINE T __short_as_##word(short a) { return __builtin_bit_cast(T, a); }           \
  GRADCHECK_INLINE float2 __##word##22float2(T##2 a) { return {a.x, a.y}; }                    \
  GRADCHECK_INLINE T##2 __floats2##word##2_rn(float a, float b) { return {a, b}; }             \
  GRADCHECK_INLINE T##2 __float22##word##2_rn(float2 a) { return {a.x, a.y}; }                 \
  GRADCHECK_INLINE T##2 __float2##word##2_rn(float a) { return {a, a}; }                       \
  GRADCHECK_INLINE T##2 __##word##2##word##2(T a) { return {a, a}; }                           \
  GRADCHECK_INLINE T##2 __halves2##word##2(T a, T b) { return {a, b}; }                        \
  GRADCHECK_INLINE T##2 make_##word##2(T a, T b) { return {a, b}; }                            \
  GRADCHECK_INLINE T __low2##word(T##2 a) { return a.x; }                                      \
  GRADCHECK_INLINE T __high2##word(T##2 a) { return a.y; }                                     \
  GRADCHECK_INLINE float __low2float(T##2 a) { return a.x; }                                   \
  GRADCHECK_INLINE float __high2float(T##2 a) { return a.y; }

GRADCHECK_NARROW_TYPE(__half, c10::Half, half)
GRADCHECK_NARROW_TYPE(__nv_bfloat16, c10::BFloat16, bfloat16)

inline c10::Half::Half(const __half& value) : x(value.bits) {}
inline c10::Half::operator __half() const { return __ushort_as_half(x); }
inline c10::BFloat16::BFloat16(const __nv_bfloat16& value) : x(value.bits) {}
inline c10::BFloat16::operator __nv_bfloat16() const { return __ushort_as_bfloat16(x); }

struct __half_raw {
  unsigned short x;
  __half_raw() = default;
  __half_raw(__half value) : x(value.bits) {}
  operator __half() const { return __ushort_as_half(x); }
};
