// Runs of elements, read and written in the type that the kernels compute in. That is float32 for the 16-bit formats,
// so each kernel exists only for float and double, and a sum is rounded once.
#pragma once

#include <string.h>

#include "arrays.h"

template <class To, class From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct BFloat16 {
  static float widen(uint16_t bits) { return same_bits<float>(uint32_t(bits) << 16); }

  static uint16_t narrow(float value) {
    const uint32_t bits = same_bits<uint32_t>(value), rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (value != value ? 0x7fc00000 : rounded) >> 16;
  }
};

struct Float16 {
  // 112 is the difference of the exponents' biases. No subnormal float32 comes up, since a processor may flush those.
  static float widen(uint16_t bits) {
    const uint32_t magnitude = bits & 0x7fff;
    const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224u : 112u) << 23);
    const uint32_t subnormal = same_bits<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f);
    return same_bits<float>((magnitude < 0x400 ? subnormal : normal) | uint32_t(bits & 0x8000) << 16);
  }

  static uint16_t narrow(float value) {
    const uint32_t bits = same_bits<uint32_t>(value), magnitude = bits & 0x7fffffff;
    const uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // The last place of 0.5 is 2^-24, so this addition does the rounding.
    const uint32_t subnormal = same_bits<uint32_t>(same_bits<float>(magnitude) + 0.5f) - same_bits<uint32_t>(0.5f);
    const uint32_t beyond = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    return (magnitude >= 143u << 23 ? beyond : magnitude < 113u << 23 ? subnormal : normal) | (bits >> 16 & 0x8000);
  }
};

typedef uint16_t EightHalves __attribute__((vector_size(16)));
typedef float EightFloats __attribute__((vector_size(32)));

template <class Narrow>
void widen_run(const uint16_t* __restrict source, int64_t step, int64_t count, float* __restrict target) {
  if (step == 1) {
    for (int64_t i = 0; i < count; ++i) target[i] = Narrow::widen(source[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) target[i] = Narrow::widen(source[i * step]);
  }
}

template <class Narrow>
void narrow_run(const float* __restrict source, int64_t count, uint16_t* __restrict target) {
  for (int64_t i = 0; i < count; ++i) target[i] = Narrow::narrow(source[i]);
}

// The two instructions are spelled out, since their header would take as long to compile as a kernel.
__attribute__((noinline)) inline void widen(Format format, const uint16_t* source, int64_t step, int64_t count,
                                            float* target) {
  if (format == BFLOAT16) return widen_run<BFloat16>(source, step, count, target);
#ifdef __F16C__
  for (; step == 1 && count >= 8; source += 8, target += 8, count -= 8) {
    EightHalves halves;
    EightFloats floats;
    memcpy(&halves, source, sizeof halves);
    asm("vcvtph2ps %1, %0" : "=x"(floats) : "x"(halves));
    memcpy(target, &floats, sizeof floats);
  }
#endif
  widen_run<Float16>(source, step, count, target);
}

__attribute__((noinline)) inline void narrow(Format format, const float* source, int64_t count, uint16_t* target) {
  if (format == BFLOAT16) return narrow_run<BFloat16>(source, count, target);
#ifdef __F16C__
  for (; count >= 8; source += 8, target += 8, count -= 8) {
    EightHalves halves;
    EightFloats floats;
    memcpy(&floats, source, sizeof floats);
    asm("vcvtps2ph $0, %1, %0" : "=x"(halves) : "x"(floats));
    memcpy(target, &halves, sizeof halves);
  }
#endif
  narrow_run<Float16>(source, count, target);
}

// `count` elements from `offset` on, `step` apart, side by side: in the array if they lie so, or else in `spare`.
template <class T>
const T* read_run(const Array& array, int64_t offset, int64_t step, int64_t count, T* spare) {
  if constexpr (sizeof(T) == sizeof(float)) {
    if (array.format != PLAIN) return widen(array.format, array.data<uint16_t>() + offset, step, count, spare), spare;
  }
  const T* source = array.data<T>() + offset;
  if (step == 1) return source;
  for (int64_t i = 0; i < count; ++i) spare[i] = source[i * step];
  return spare;
}

// Where to compute a run that `finish_run` then completes.
template <class T>
T* begin_run(const Array& array, int64_t offset, T* spare) {
  return array.format == PLAIN ? array.data<T>() + offset : spare;
}

template <class T>
void finish_run(const Array& array, int64_t offset, int64_t count, const T* run) {
  if constexpr (sizeof(T) == sizeof(float)) {
    if (array.format != PLAIN) narrow(array.format, run, count, array.data<uint16_t>() + offset);
  }
}

// The elements of `spare` that a run of this length needs.
inline int64_t spare_for(const Array& array, int64_t count) { return array.format == PLAIN ? 0 : count; }
