// ROI max pooling, in which the first maximum wins. The lanes are channels.
#pragma once

#include <float.h>

#include "tiles.h"

// As in torchvision, the running maximum starts at -FLT_MAX in every dtype, so NaN and -inf never win.
template <class T>
void first_maximum(const T* tile, int64_t width, Rectangle bin, T* values, int32_t* positions) {
  using S = Simd<T>;
  constexpr int VECTORS = Tile<T>::VECTORS;
  typename S::Values best[VECTORS];
  typename S::Indices winner[VECTORS];
  for (int v = 0; v < VECTORS; ++v) {
    best[v] = typename S::Values{} + T(bin.ys.length() && bin.xs.length() ? -FLT_MAX : 0);
    winner[v] = ~typename S::Indices{};
  }
  for (int64_t row = bin.ys.begin * width; row < bin.ys.end * width; row += width) {
    auto position = typename S::Indices{} + typename S::Index(row + bin.xs.begin);
    for (int64_t at = row + bin.xs.begin; at < row + bin.xs.end; ++at, position += 1) {
      for (int v = 0; v < VECTORS; ++v) {
        const auto pixel = S::load(tile + at * Tile<T>::PLANES + v * S::LANES);
        winner[v] = pixel > best[v] ? position : winner[v];
        best[v] = S::greater(pixel, best[v]);
      }
    }
  }
  for (int v = 0; v < VECTORS; ++v) {
    S::store(values + v * S::LANES, best[v], S::LANES);
    S::store(positions + v * S::LANES, S::narrow(winner[v]), S::LANES);
  }
}

// Any input strides, contiguous results.
template <class T>
Status roi_forward(const Threads& threads, const Array& input, const Bins& bins, const Array& output,
                   const Array& winners) {
  constexpr int PLANES = Tile<T>::PLANES;
  const int64_t channels = input.size[1], width = input.size[3], area = input.size[2] * width;
  const int64_t blocks = divide_up(channels, PLANES), cells = bins.height * bins.width;

  const auto pool_block = [&](int64_t task, void* scratch) {
    const int64_t image = task / blocks, c = task % blocks * PLANES, count = lesser(PLANES, channels - c);
    T *tile = static_cast<T*>(scratch), *values = tile + area * PLANES, *spare = values + cells * PLANES;
    int32_t* positions = reinterpret_cast<int32_t*>(spare + RUN_SPARE<T>);
    const Planes planes{image * input.stride[0] + c * input.stride[1], input.stride[1], count};
    interleave(input, planes, covered(bins, image), tile, spare);
    for (int64_t box = bins.first(image); box >= 0; box = bins.next(box)) {
      const Span *rows = bins.rows(box), *columns = bins.columns(box);
      const int64_t offset = (box * channels + c) * cells;
      Ahead own_values(output, offset, count * cells), own_positions(winners, offset, count * cells);
      for (int64_t i = 0, at = 0; i < bins.height; ++i) {
        for (int64_t j = 0; j < bins.width; ++j, at += PLANES) {
          first_maximum(tile, width, {rows[i], columns[j]}, values + at, positions + at);
          own_values.fetch(CACHE_LINE), own_positions.fetch(CACHE_LINE);
        }
      }
      separate(values, cells, output, {offset, cells, count}, spare);
      transpose(positions, PLANES, winners.data<int32_t>() + offset, cells, cells, count);
    }
  };
  const int64_t scratch_bytes = (area + 2 * cells + RUN_PIXELS) * CACHE_LINE;
  return parallel_for(threads, input.size[0] * blocks, output.count(), scratch_bytes, pool_block);
}
