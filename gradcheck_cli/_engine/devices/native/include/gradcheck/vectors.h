// CUDA's vector types, with their alignments.
#pragma once
#include "abi.h"

#define GRADCHECK_VECTOR3(name, T) \
  struct name##3 { T x, y, z; };

#define GRADCHECK_VECTORS(name, T)                                              \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  GRADCHECK_INLINE name##1 make_##name##1(T x) { return {x}; }                  \
  GRADCHECK_INLINE name##2 make_##name##2(T x, T y) { return {x, y}; }          \
  GRADCHECK_INLINE name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }  \
  GRADCHECK_INLINE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

#define GRADCHECK_ALL_VECTORS(name, T) \
  GRADCHECK_VECTOR3(name, T)           \
  GRADCHECK_VECTORS(name, T)

GRADCHECK_VECTORS(uint, unsigned)
GRADCHECK_ALL_VECTORS(char, signed char)
GRADCHECK_ALL_VECTORS(uchar, unsigned char)
GRADCHECK_ALL_VECTORS(short, short)
GRADCHECK_ALL_VECTORS(ushort, unsigned short)
GRADCHECK_ALL_VECTORS(int, int)
GRADCHECK_ALL_VECTORS(long, long)
GRADCHECK_ALL_VECTORS(ulong, unsigned long)
GRADCHECK_ALL_VECTORS(longlong, long long)
GRADCHECK_ALL_VECTORS(ulonglong, unsigned long long)
GRADCHECK_ALL_VECTORS(float, float)
GRADCHECK_ALL_VECTORS(double, double)
