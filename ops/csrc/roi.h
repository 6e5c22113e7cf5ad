// ROI max pooling, in which the first maximum wins. The lanes are channels.
#pragma once

#include <float.h>

#include "parallel.h"
#include "simd.h"

struct Rectangle {
  Span ys, xs;
};

inline void include(Span& hull, const Span* spans, int64_t count) {
  for (int64_t i = 0; i < count; ++i) hull = {lesser(hull.begin, spans[i].begin), greater(hull.end, spans[i].end)};
}

// The part of an image that its boxes read.
inline Rectangle covered(const Bins& bins, int64_t image) {
  Rectangle hull{{INT64_MAX, 0}, {INT64_MAX, 0}};
  for (int64_t box = bins.first(image); box >= 0; box = bins.next(box)) {
    include(hull.ys, bins.rows(box), bins.height);
    include(hull.xs, bins.columns(box), bins.width);
  }
  return hull;
}

// Copies `lanes` channels into a tile that holds one vector for each pixel.
template <class T>
void interleave(const Array& input, const T* source, int64_t lanes, Rectangle part, T* tile) {
  const int64_t width = input.size[3], step = input.stride[3];
  for (int64_t y = part.ys.begin; y < part.ys.end; ++y) {
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const T* row = source + lane * input.stride[1] + y * input.stride[2];
      T* target = tile + y * width * Simd<T>::LANES + lane;
      for (int64_t x = part.xs.begin; x < part.xs.end; ++x) target[x * Simd<T>::LANES] = row[x * step];
    }
  }
}

// As in torchvision, the running maximum starts at -FLT_MAX in every dtype, so NaN and -inf never win.
template <class T>
void first_maximum(const T* tile, int64_t width, Rectangle bin, T* values, int32_t* positions) {
  using S = Simd<T>;
  auto best = typename S::Values{} + T(bin.ys.length() && bin.xs.length() ? -FLT_MAX : 0);
  auto winner = ~typename S::Indices{};
  for (int64_t y = bin.ys.begin; y < bin.ys.end; ++y) {
    for (int64_t position = y * width + bin.xs.begin; position < y * width + bin.xs.end; ++position) {
      const auto pixel = S::load(tile + position * S::LANES);
      const auto wins = pixel > best;
      best = wins ? pixel : best;
      winner = wins ? typename S::Indices{} + typename S::Index(position) : winner;
    }
  }
  S::store(values, best, S::LANES);
  S::store(positions, S::narrow(winner), S::LANES);
}

template <int LANES, class Element>
void separate(const Element* __restrict vectors, int64_t cells, int64_t lanes, Element* __restrict planes) {
  for (int64_t lane = 0; lane < lanes; ++lane) {
    for (int64_t cell = 0; cell < cells; ++cell) planes[lane * cells + cell] = vectors[cell * LANES + lane];
  }
}

// Any input strides, contiguous results.
template <class T>
Status roi_forward(const Threads& threads, const Array& input, const Bins& bins, const Array& output,
                   const Array& winners) {
  constexpr int LANES = Simd<T>::LANES;
  const int64_t channels = input.size[1], width = input.size[3], area = input.size[2] * width;
  const int64_t blocks = divide_up(channels, LANES), cells = bins.height * bins.width;

  const auto pool_block = [&](int64_t task, void* scratch) {
    const int64_t image = task / blocks, c = task % blocks * LANES, lanes = lesser(LANES, channels - c);
    T *tile = static_cast<T*>(scratch), *values = tile + area * LANES;
    int32_t* positions = reinterpret_cast<int32_t*>(values + cells * LANES);
    const T* source = input.data<T>() + image * input.stride[0] + c * input.stride[1];
    interleave(input, source, lanes, covered(bins, image), tile);
    for (int64_t box = bins.first(image); box >= 0; box = bins.next(box)) {
      for (int64_t i = 0, at = 0; i < bins.height; ++i) {
        for (int64_t j = 0; j < bins.width; ++j, at += LANES) {
          first_maximum(tile, width, {bins.rows(box)[i], bins.columns(box)[j]}, values + at, positions + at);
        }
      }
      separate<LANES>(values, cells, lanes, output.data<T>() + (box * channels + c) * cells);
      separate<LANES>(positions, cells, lanes, winners.data<int32_t>() + (box * channels + c) * cells);
    }
  };
  const int64_t scratch_bytes = ((area + cells) * sizeof(T) + cells * sizeof(int32_t)) * LANES;
  return parallel_for(threads, input.size[0] * blocks, output.count(), scratch_bytes, pool_block);
}
