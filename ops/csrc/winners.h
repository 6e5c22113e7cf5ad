// The backward of both max pools: each upstream value is added to the pixel that won.
#pragma once

#include <string.h>

#include "parallel.h"

// A task's planes should fit the first-level cache together.
constexpr int64_t PLANAR_BLOCK_BYTES = 32 << 10;

// `upstream` and `winners` are (K, C, cells) with any strides. A winner outside the plane, such as -1, gets nothing.
template <class T>
Status scatter_planar(const Threads& threads, const Array& upstream, const BoxesByImage& boxes, const Array& winners,
                      const Array& gradient) {
  const int64_t channels = gradient.size[1], area = gradient.size[2] * gradient.size[3], cells = upstream.size[2];
  const int64_t block = greater(1, PLANAR_BLOCK_BYTES / (area * sizeof(T))), blocks = divide_up(channels, block);
  const int64_t value_step = upstream.stride[2], winner_step = winners.stride[2];

  const auto fill_block = [=, &boxes](int64_t task, void*) {
    const int64_t image = task / blocks, first = task % blocks * block, stop = lesser(first + block, channels);
    T* planes = gradient.data<T>() + image * channels * area;
    memset(planes + first * area, 0, (stop - first) * area * sizeof(T));
    for (int64_t box = boxes.first(image); box >= 0; box = boxes.next(box)) {
      for (int64_t c = first; c < stop; ++c) {
        const T* values = upstream.data<T>() + box * upstream.stride[0] + c * upstream.stride[1];
        const int32_t* positions = winners.data<int32_t>() + box * winners.stride[0] + c * winners.stride[1];
        for (int64_t cell = 0; cell < cells; ++cell) {
          const int64_t position = positions[cell * winner_step];
          if (uint64_t(position) < uint64_t(area)) planes[c * area + position] += values[cell * value_step];
        }
      }
    }
  };
  return parallel_for(threads, gradient.size[0] * blocks, gradient.count() + upstream.count(), 0, fill_block);
}

// The same into a dense channels-last gradient. Channels are split only as far as it takes to feed every thread.
template <class T>
Status scatter_channels_last(const Threads& threads, const Array& upstream, const BoxesByImage& boxes,
                             const Array& winners, const Array& gradient) {
  const int64_t channels = gradient.size[1], area = gradient.size[2] * gradient.size[3], cells = upstream.size[2];
  const int64_t line = CACHE_LINE / sizeof(T), parts = divide_up(threads.count, gradient.size[0]);
  const int64_t block = divide_up(channels, parts * line) * line, blocks = divide_up(channels, block);
  const int64_t value_step = upstream.stride[1], winner_step = winners.stride[1];

  const auto fill_block = [=, &boxes](int64_t task, void*) {
    const int64_t image = task / blocks, first = task % blocks * block, stop = lesser(first + block, channels);
    T* pixels = gradient.data<T>() + image * area * channels;
    if (blocks == 1) {
      memset(pixels, 0, area * channels * sizeof(T));
    } else {
      for (int64_t i = 0; i < area; ++i) memset(pixels + i * channels + first, 0, (stop - first) * sizeof(T));
    }
    for (int64_t box = boxes.first(image); box >= 0; box = boxes.next(box)) {
      for (int64_t cell = 0; cell < cells; ++cell) {
        const T* values = upstream.data<T>() + box * upstream.stride[0] + cell * upstream.stride[2];
        const int32_t* positions = winners.data<int32_t>() + box * winners.stride[0] + cell * winners.stride[2];
        for (int64_t c = first; c < stop; ++c) {
          const int64_t position = positions[c * winner_step];
          if (uint64_t(position) < uint64_t(area)) pixels[position * channels + c] += values[c * value_step];
        }
      }
    }
  };
  return parallel_for(threads, gradient.size[0] * blocks, gradient.count() + upstream.count(), 0, fill_block);
}
