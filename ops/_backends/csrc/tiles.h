// A few planes of a map, interleaved: each pixel is one cache line that holds a value for every plane. A loop over a
// bin's pixels then serves all the planes at once, whatever the bin's shape.
#pragma once

#include "formats.h"
#include "parallel.h"
#include "simd.h"

template <class T>
struct Tile {
  static constexpr int PLANES = CACHE_LINE / sizeof(T), VECTORS = PLANES / Simd<T>::LANES;
};

struct Rectangle {
  Span ys, xs;
};

inline void include(Span& hull, const Span* spans, int64_t count) {
  for (int64_t i = 0; i < count; ++i) hull = {lesser(hull.begin, spans[i].begin), greater(hull.end, spans[i].end)};
}

// The part of an image that its boxes read. It is empty if there are none.
inline Rectangle covered(const Bins& bins, int64_t image) {
  if (bins.first(image) < 0) return {};
  Rectangle hull{{INT64_MAX, 0}, {INT64_MAX, 0}};
  for (int64_t box = bins.first(image); box >= 0; box = bins.next(box)) {
    include(hull.ys, bins.rows(box), bins.height);
    include(hull.xs, bins.columns(box), bins.width);
  }
  return hull;
}

// `target[column * target_step + row] = source[row * source_step + column]`, in blocks of four by four.
template <class E>
__attribute__((noinline)) void transpose(const E* __restrict source, int64_t source_step, E* __restrict target,
                                         int64_t target_step, int64_t rows, int64_t columns) {
  typedef E Four __attribute__((vector_size(4 * sizeof(E))));
  const int64_t whole_rows = sizeof(Four) <= VECTOR_BYTES ? rows / 4 * 4 : 0, whole_columns = columns / 4 * 4;
  for (int64_t row = 0; row < whole_rows; row += 4) {
    for (int64_t column = 0; column < whole_columns; column += 4) {
      Four a, b, c, d;
      const E* from = source + row * source_step + column;
      memcpy(&a, from, sizeof a), memcpy(&b, from + source_step, sizeof b);
      memcpy(&c, from + 2 * source_step, sizeof c), memcpy(&d, from + 3 * source_step, sizeof d);
      const Four ab0 = SHUFFLE(a, b, 0, 4, 1, 5), ab1 = SHUFFLE(a, b, 2, 6, 3, 7);
      const Four cd0 = SHUFFLE(c, d, 0, 4, 1, 5), cd1 = SHUFFLE(c, d, 2, 6, 3, 7);
      a = SHUFFLE(ab0, cd0, 0, 1, 4, 5), b = SHUFFLE(ab0, cd0, 2, 3, 6, 7);
      c = SHUFFLE(ab1, cd1, 0, 1, 4, 5), d = SHUFFLE(ab1, cd1, 2, 3, 6, 7);
      E* to = target + column * target_step + row;
      memcpy(to, &a, sizeof a), memcpy(to + target_step, &b, sizeof b);
      memcpy(to + 2 * target_step, &c, sizeof c), memcpy(to + 3 * target_step, &d, sizeof d);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      target[column * target_step + row] = source[row * source_step + column];
    }
  }
}

// The pixels that go through the first-level cache at a time, and the spare elements that they take there.
constexpr int64_t RUN_PIXELS = 256;
template <class T>
constexpr int64_t RUN_SPARE = Tile<T>::PLANES * RUN_PIXELS;

// `count` planes of a map, the first at `offset` and each `step` further on.
struct Planes {
  int64_t offset, step, count;
};

template <class T>
void interleave_run(const Array& maps, Planes planes, int64_t pixels, T* target, T* spare) {
  const int64_t step = maps.stride[3];
  if (maps.format == PLAIN && step == 1) {
    return transpose(maps.data<T>() + planes.offset, planes.step, target, Tile<T>::PLANES, planes.count, pixels);
  }
  if (planes.step < step) {  // as in a channels-last map
    for (int64_t x = 0; x < pixels; ++x, target += Tile<T>::PLANES) {
      const T* pixel = read_run(maps, planes.offset + x * step, planes.step, planes.count, target);
      if (pixel != target) memcpy(target, pixel, planes.count * sizeof(T));
    }
    return;
  }
  for (int64_t plane = 0; plane < planes.count; ++plane) {
    read_run(maps, planes.offset + plane * planes.step, step, pixels, spare + plane * pixels);
  }
  transpose(spare, pixels, target, Tile<T>::PLANES, planes.count, pixels);
}

// Any strides. The tile's other pixels and planes keep what they held.
template <class T>
void interleave(const Array& maps, Planes planes, Rectangle part, T* tile, T* spare) {
  const int64_t width = maps.size[3];
  if (maps.stride[2] == width * maps.stride[3] && 2 * part.xs.length() > width) {  // whole rows join up
    part = {{part.ys.begin, part.ys.begin + 1}, {0, part.ys.length() * width}};
  }
  for (int64_t y = part.ys.begin; y < part.ys.end; ++y) {
    for (int64_t x = part.xs.begin; x < part.xs.end; x += RUN_PIXELS) {
      const Planes run{planes.offset + y * maps.stride[2] + x * maps.stride[3], planes.step, planes.count};
      interleave_run(maps, run, lesser(RUN_PIXELS, part.xs.end - x), tile + (y * width + x) * Tile<T>::PLANES, spare);
    }
  }
}

// The other way, into planes of `area` elements that lie side by side.
template <class T>
void separate(const T* tile, int64_t area, const Array& maps, Planes planes, T* spare) {
  for (int64_t at = 0; at < area; at += RUN_PIXELS) {
    const int64_t pixels = lesser(RUN_PIXELS, area - at), step = maps.format == PLAIN ? planes.step : pixels;
    T* runs = begin_run(maps, planes.offset + at, spare);
    transpose(tile + at * Tile<T>::PLANES, Tile<T>::PLANES, runs, step, pixels, planes.count);
    if (planes.step == pixels) {
      finish_run(maps, planes.offset, planes.count * pixels, runs);
    } else {
      for (int64_t plane = 0; plane < planes.count; ++plane) {
        finish_run(maps, planes.offset + plane * planes.step + at, pixels, runs + plane * step);
      }
    }
  }
}
