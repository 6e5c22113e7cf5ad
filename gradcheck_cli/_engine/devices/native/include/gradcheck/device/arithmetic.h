// CUDA's functions of numbers that the C library lacks. The fast ones are computed at full precision.
#pragma once

#define CUDART_INF_F __builtin_inff()
#define CUDART_INF __builtin_inf()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_NAN __builtin_nan("")
#define CUDART_PI_F 3.141592654f
#define CUDART_PI 3.1415926535897931

#define GRADCHECK_FUNCTION(Result, name, parameters, ...) \
  GRADCHECK_INLINE Result name parameters { return __VA_ARGS__; }

#define GRADCHECK_EXTREMES(Result, A, B)                                     \
  GRADCHECK_FUNCTION(Result, min, (A a, B b), (Result)a < (Result)b ? a : b) \
  GRADCHECK_FUNCTION(Result, max, (A a, B b), (Result)a > (Result)b ? a : b)
#define GRADCHECK_INTEGER_EXTREMES(T)                    \
  GRADCHECK_EXTREMES(T, T, T)                            \
  GRADCHECK_EXTREMES(unsigned T, unsigned T, unsigned T) \
  GRADCHECK_EXTREMES(unsigned T, T, unsigned T)          \
  GRADCHECK_EXTREMES(unsigned T, unsigned T, T)
#define GRADCHECK_FLOAT_EXTREMES(Result, A, B)                 \
  GRADCHECK_FUNCTION(Result, min, (A a, B b), std::fmin(a, b)) \
  GRADCHECK_FUNCTION(Result, max, (A a, B b), std::fmax(a, b))

GRADCHECK_INTEGER_EXTREMES(int)
GRADCHECK_INTEGER_EXTREMES(long)
GRADCHECK_INTEGER_EXTREMES(long long)
GRADCHECK_FLOAT_EXTREMES(float, float, float)
GRADCHECK_FLOAT_EXTREMES(double, double, double)
GRADCHECK_FLOAT_EXTREMES(double, float, double)
GRADCHECK_FLOAT_EXTREMES(double, double, float)
GRADCHECK_FUNCTION(unsigned, umin, (unsigned a, unsigned b), min(a, b))
GRADCHECK_FUNCTION(unsigned, umax, (unsigned a, unsigned b), max(a, b))

// For double, and for float both as an overload and with an f.
#define GRADCHECK_REAL(name, ...)                             \
  GRADCHECK_FUNCTION(double, name, (double x), __VA_ARGS__)   \
  GRADCHECK_FUNCTION(float, name, (float x), name(double(x))) \
  GRADCHECK_FUNCTION(float, name##f, (float x), name(double(x)))

GRADCHECK_REAL(rsqrt, 1 / std::sqrt(x))
GRADCHECK_REAL(rcbrt, 1 / std::cbrt(x))
GRADCHECK_REAL(normcdf, std::erfc(-x* M_SQRT1_2) / 2)
#if !__GLIBC_PREREQ(2, 41)
GRADCHECK_REAL(sinpi, std::sin(M_PI* x))
GRADCHECK_REAL(cospi, std::cos(M_PI* x))
#endif
GRADCHECK_FUNCTION(float, norm3df, (float x, float y, float z), std::hypot(x, y, z))
GRADCHECK_FUNCTION(float, rnorm3df, (float x, float y, float z), 1 / std::hypot(x, y, z))
GRADCHECK_FUNCTION(float, rhypotf, (float x, float y), 1 / std::hypot(x, y))
GRADCHECK_FUNCTION(float, fdividef, (float x, float y), x / y)
GRADCHECK_FUNCTION(float, __fdividef, (float x, float y), x / y)
GRADCHECK_FUNCTION(float, __saturatef, (float x), std::fmin(std::fmax(x, 0.f), 1.f))
GRADCHECK_FUNCTION(void, sincos, (float x, float* sine, float* cosine), sincosf(x, sine, cosine))

// The C library declares these names for its own use.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf

// Rounding to nearest alone is simulated.
#define GRADCHECK_ROUNDED(T, letter)                           \
  GRADCHECK_FUNCTION(T, __##letter##add_rn, (T a, T b), a + b) \
  GRADCHECK_FUNCTION(T, __##letter##sub_rn, (T a, T b), a - b) \
  GRADCHECK_FUNCTION(T, __##letter##mul_rn, (T a, T b), a* b)  \
  GRADCHECK_FUNCTION(T, __##letter##div_rn, (T a, T b), a / b) \
  GRADCHECK_FUNCTION(T, __##letter##rcp_rn, (T a), 1 / a)      \
  GRADCHECK_FUNCTION(T, __##letter##sqrt_rn, (T a), std::sqrt(a))

GRADCHECK_ROUNDED(float, f)
GRADCHECK_ROUNDED(double, d)
GRADCHECK_FUNCTION(float, __fmaf_rn, (float a, float b, float c), std::fma(a, b, c))
GRADCHECK_FUNCTION(double, __fma_rn, (double a, double b, double c), std::fma(a, b, c))
GRADCHECK_FUNCTION(float, __frsqrt_rn, (float a), rsqrt(a))

#define GRADCHECK_CONVERSIONS(Real, Integer, word)                                 \
  GRADCHECK_FUNCTION(Integer, __##Real##2##word##_rn, (Real a), std::nearbyint(a)) \
  GRADCHECK_FUNCTION(Integer, __##Real##2##word##_rz, (Real a), std::trunc(a))     \
  GRADCHECK_FUNCTION(Integer, __##Real##2##word##_rd, (Real a), std::floor(a))     \
  GRADCHECK_FUNCTION(Integer, __##Real##2##word##_ru, (Real a), std::ceil(a))      \
  GRADCHECK_FUNCTION(Real, __##word##2##Real##_rn, (Integer a), a)

GRADCHECK_CONVERSIONS(float, int, int)
GRADCHECK_CONVERSIONS(float, unsigned, uint)
GRADCHECK_CONVERSIONS(float, long long, ll)
GRADCHECK_CONVERSIONS(double, int, int)
GRADCHECK_CONVERSIONS(double, long long, ll)
GRADCHECK_FUNCTION(float, __double2float_rn, (double a), a)

#define GRADCHECK_BIT_CASTS(Real, Integer, word)                                              \
  GRADCHECK_FUNCTION(Integer, __##Real##_as_##word, (Real a), __builtin_bit_cast(Integer, a)) \
  GRADCHECK_FUNCTION(Real, __##word##_as_##Real, (Integer a), __builtin_bit_cast(Real, a))

GRADCHECK_BIT_CASTS(float, int, int)
GRADCHECK_BIT_CASTS(float, unsigned, uint)
GRADCHECK_BIT_CASTS(double, long long, longlong)

GRADCHECK_FUNCTION(int, __popc, (unsigned a), __builtin_popcount(a))
GRADCHECK_FUNCTION(int, __popcll, (unsigned long long a), __builtin_popcountll(a))
GRADCHECK_FUNCTION(int, __clz, (int a), a ? __builtin_clz(a) : 32)
GRADCHECK_FUNCTION(int, __clzll, (long long a), a ? __builtin_clzll(a) : 64)
GRADCHECK_FUNCTION(int, __ffs, (int a), __builtin_ffs(a))
GRADCHECK_FUNCTION(int, __ffsll, (long long a), __builtin_ffsll(a))
GRADCHECK_FUNCTION(int, __mul24, (int a, int b), (a << 8 >> 8) * (b << 8 >> 8))
GRADCHECK_FUNCTION(unsigned, __umul24, (unsigned a, unsigned b), (a & 0xFFFFFF) * (b & 0xFFFFFF))
GRADCHECK_FUNCTION(int, __mulhi, (int a, int b), int64_t(a) * b >> 32)
GRADCHECK_FUNCTION(unsigned, __umulhi, (unsigned a, unsigned b), uint64_t(a) * b >> 32)
GRADCHECK_FUNCTION(unsigned long long, __umul64hi, (uint64_t a, uint64_t b), (unsigned __int128)a* b >> 64)

GRADCHECK_INLINE unsigned __brev(unsigned a) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (a >> bit & 1) << (31 - bit);
  return reversed;
}

GRADCHECK_INLINE unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned chosen = 0;
  for (int i = 0; i < 4; ++i) chosen |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return chosen;
}

// Of 16-bit floats, one at a time and in pairs.
#define GRADCHECK_NARROW_UNARY(T, name, pair, ...) \
  GRADCHECK_INLINE T name(T given) {               \
    const float a = given;                         \
    return __VA_ARGS__;                            \
  }                                                \
  GRADCHECK_FUNCTION(T##2, pair, (T##2 a), {name(a.x), name(a.y)})
#define GRADCHECK_NARROW_BINARY(T, name, ...)  \
  GRADCHECK_INLINE T name(T first, T second) { \
    const float a = first, b = second;         \
    return __VA_ARGS__;                        \
  }                                            \
  GRADCHECK_FUNCTION(T##2, name##2, (T##2 a, T##2 b), {name(a.x, b.x), name(a.y, b.y)})
#define GRADCHECK_NARROW_MATH(T, name) GRADCHECK_NARROW_UNARY(T, h##name, h2##name, name##f(a))
#define GRADCHECK_NARROW_TEST(T, name, op)                         \
  GRADCHECK_FUNCTION(bool, name, (T a, T b), float(a) op float(b)) \
  GRADCHECK_FUNCTION(T##2, name##2, (T##2 a, T##2 b), {name(a.x, b.x), name(a.y, b.y)})

#define GRADCHECK_NARROW_ARITHMETIC(T)                                                   \
  GRADCHECK_NARROW_BINARY(T, __hadd, a + b)                                              \
  GRADCHECK_NARROW_BINARY(T, __hsub, a - b)                                              \
  GRADCHECK_NARROW_BINARY(T, __hmul, a* b)                                               \
  GRADCHECK_NARROW_BINARY(T, __hdiv, a / b)                                              \
  GRADCHECK_NARROW_BINARY(T, __hmax, std::fmax(a, b))                                    \
  GRADCHECK_NARROW_BINARY(T, __hmin, std::fmin(a, b))                                    \
  GRADCHECK_NARROW_UNARY(T, __hneg, __hneg2, -a)                                         \
  GRADCHECK_NARROW_UNARY(T, __habs, __habs2, std::fabs(a))                               \
  GRADCHECK_NARROW_UNARY(T, hrcp, h2rcp, 1 / a)                                          \
  GRADCHECK_NARROW_MATH(T, sqrt)                                                         \
  GRADCHECK_NARROW_MATH(T, rsqrt)                                                        \
  GRADCHECK_NARROW_MATH(T, exp)                                                          \
  GRADCHECK_NARROW_MATH(T, exp2)                                                         \
  GRADCHECK_NARROW_MATH(T, log)                                                          \
  GRADCHECK_NARROW_MATH(T, log2)                                                         \
  GRADCHECK_NARROW_MATH(T, sin)                                                          \
  GRADCHECK_NARROW_MATH(T, cos)                                                          \
  GRADCHECK_NARROW_MATH(T, tanh)                                                         \
  GRADCHECK_NARROW_MATH(T, floor)                                                        \
  GRADCHECK_NARROW_MATH(T, ceil)                                                         \
  GRADCHECK_NARROW_TEST(T, __heq, ==)                                                    \
  GRADCHECK_NARROW_TEST(T, __hne, !=)                                                    \
  GRADCHECK_NARROW_TEST(T, __hlt, <)                                                     \
  GRADCHECK_NARROW_TEST(T, __hle, <=)                                                    \
  GRADCHECK_NARROW_TEST(T, __hgt, >)                                                     \
  GRADCHECK_NARROW_TEST(T, __hge, >=)                                                    \
  GRADCHECK_FUNCTION(int, __hisinf, (T a), __builtin_isinf_sign(float(a)))               \
  GRADCHECK_FUNCTION(bool, __hisnan, (T a), std::isnan(float(a)))                        \
  GRADCHECK_FUNCTION(T##2, __h2div, (T##2 a, T##2 b), __hdiv2(a, b))                     \
  GRADCHECK_FUNCTION(T, __hfma, (T a, T b, T c), std::fma(float(a), float(b), float(c))) \
  GRADCHECK_FUNCTION(T##2, __hfma2, (T##2 a, T##2 b, T##2 c), {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)})

GRADCHECK_NARROW_ARITHMETIC(__half)
GRADCHECK_NARROW_ARITHMETIC(__nv_bfloat16)
