// The backward of both max pools: each upstream value is added to the pixel that won.
#pragma once

#include "formats.h"
#include "parallel.h"

// A task's planes should fit the first-level cache together.
constexpr int64_t PLANAR_BLOCK_BYTES = 32 << 10;
// The upstream values that are converted at a time.
constexpr int64_t SCATTER_RUN = 1024;

constexpr int64_t PLANES_AT_ONCE = 4;

template <class T>
__attribute__((noinline)) void add_in_step(const T* values, const int32_t* positions, int64_t step, int64_t cells,
                                           T* planes, int64_t area) {
  for (int64_t cell = 0; cell < cells; ++cell) {
    for (int64_t c = 0; c < PLANES_AT_ONCE; ++c) {
      const uint32_t position = positions[c * step + cell];
      if (position < uint32_t(area)) planes[c * area + position] += values[c * cells + cell];
    }
  }
}

// `upstream` and `winners` are (K, C, cells) with any strides. A winner outside the plane, such as -1, gets nothing.
template <class T>
Status scatter_planar(const Threads& threads, const Array& upstream, const BoxesByImage& boxes, const Array& winners,
                      const Array& gradient) {
  const int64_t channels = gradient.size[1], area = gradient.size[2] * gradient.size[3], cells = upstream.size[2];
  const int64_t block = greater(1, PLANAR_BLOCK_BYTES / (area * sizeof(T))), blocks = divide_up(channels, block);
  const int64_t value_step = upstream.stride[2], winner_step = winners.stride[2];
  // Where a box's channels join up, short runs are converted together.
  const bool joined = upstream.stride[1] == cells * value_step && block * cells <= SCATTER_RUN;

  const auto fill_block = [=, &boxes](int64_t task, void* scratch) {
    const int64_t image = task / blocks, first = task % blocks * block, count = lesser(block, channels - first);
    const int64_t offset = (image * channels + first) * area;
    T *spare = static_cast<T*>(scratch), *planes = begin_run(gradient, offset, spare + SCATTER_RUN);
    memset(planes, 0, count * area * sizeof(T));
    for (int64_t box = boxes.first(image); box >= 0; box = boxes.next(box)) {
      const int64_t from = box * upstream.stride[0] + first * upstream.stride[1];
      const int64_t later = greater(boxes.next(box), box), near = joined && later != box ? count * cells : 0;
      Ahead next_values(upstream, later * upstream.stride[0] + first * upstream.stride[1], near);
      Ahead next_positions(winners, later * winners.stride[0] + first * winners.stride[1], near);
      const T* all = joined ? read_run(upstream, from, value_step, count * cells, spare) : nullptr;
      int64_t c = 0;
      // Neighbouring bins often share their winner, and the second addition would wait for the first. Planes never do.
      for (; joined && winner_step == 1 && c + PLANES_AT_ONCE <= count; c += PLANES_AT_ONCE) {
        const int32_t* positions = winners.data<int32_t>() + box * winners.stride[0] + (first + c) * winners.stride[1];
        next_values.fetch(PLANES_AT_ONCE * cells * sizeof(T)), next_positions.fetch(PLANES_AT_ONCE * cells * sizeof(T));
        add_in_step(all + c * cells, positions, winners.stride[1], cells, planes + c * area, area);
      }
      for (; c < count; ++c) {
        const int32_t* positions = winners.data<int32_t>() + box * winners.stride[0] + (first + c) * winners.stride[1];
        T* plane = planes + c * area;
        for (int64_t done = 0; done < cells; done += SCATTER_RUN) {
          const int64_t run = lesser(SCATTER_RUN, cells - done), at = from + c * upstream.stride[1] + done * value_step;
          const T* values = joined ? all + c * cells : read_run(upstream, at, value_step, run, spare);
          for (int64_t cell = 0; cell < run; ++cell, positions += winner_step) {
            if (uint32_t(*positions) < uint32_t(area)) plane[uint32_t(*positions)] += values[cell];
          }
        }
      }
    }
    finish_run(gradient, offset, count * area, planes);
  };
  const int64_t scratch_bytes = (SCATTER_RUN + spare_for(gradient, block * area)) * sizeof(T);
  return parallel_for(threads, gradient.size[0] * blocks, gradient.count() + upstream.count(), scratch_bytes, fill_block);
}

// The same into a dense channels-last gradient. Channels are split only as far as it takes to feed every thread.
template <class T>
Status scatter_channels_last(const Threads& threads, const Array& upstream, const BoxesByImage& boxes,
                             const Array& winners, const Array& gradient) {
  const int64_t channels = gradient.size[1], area = gradient.size[2] * gradient.size[3], cells = upstream.size[2];
  const int64_t line = CACHE_LINE / gradient.item_bytes, parts = divide_up(threads.count, gradient.size[0]);
  const int64_t block = lesser(divide_up(channels, parts * line) * line, channels), blocks = divide_up(channels, block);
  const int64_t winner_step = winners.stride[1];

  const auto fill_block = [=, &boxes](int64_t task, void* scratch) {
    const int64_t image = task / blocks, first = task % blocks * block, count = lesser(block, channels - first);
    const int64_t offset = image * area * channels + first, pitch = gradient.format == PLAIN ? channels : count;
    // With every channel in one block, the pixels join up into one run.
    const int64_t runs = blocks == 1 ? 1 : area, length = blocks == 1 ? area * count : count;
    T *spare = static_cast<T*>(scratch), *pixels = begin_run(gradient, offset, spare + block);
    for (int64_t run = 0; run < runs; ++run) memset(pixels + run * pitch, 0, length * sizeof(T));
    for (int64_t box = boxes.first(image); box >= 0; box = boxes.next(box)) {
      for (int64_t cell = 0; cell < cells; ++cell) {
        const int64_t from = box * upstream.stride[0] + first * upstream.stride[1] + cell * upstream.stride[2];
        const T* values = read_run(upstream, from, upstream.stride[1], count, spare);
        const int32_t* positions =
            winners.data<int32_t>() + box * winners.stride[0] + first * winner_step + cell * winners.stride[2];
        for (int64_t c = 0; c < count; ++c, positions += winner_step) {
          if (uint32_t(*positions) < uint32_t(area)) pixels[*positions * pitch + c] += values[c];
        }
      }
    }
    for (int64_t run = 0; run < runs; ++run) finish_run(gradient, offset + run * channels, length, pixels + run * pitch);
  };
  const int64_t scratch_bytes = (block + spare_for(gradient, block * area)) * sizeof(T);
  return parallel_for(threads, gradient.size[0] * blocks, gradient.count() + upstream.count(), scratch_bytes, fill_block);
}
