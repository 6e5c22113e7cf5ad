// Position-sensitive average pooling and its adjoint. The lanes are output channels, which share their bins.
#pragma once

#include "tiles.h"

struct Groups {
  int64_t down, across;
};

// The bins along one axis that read group `group` of `groups`.
inline Span bins_of_group(int64_t group, int64_t groups, int64_t count) {
  return {divide_up(group * count, groups), divide_up((group + 1) * count, groups)};
}

// Averages a bin of the tile into `line`, or with ADJOINT spreads `line` over the bin.
template <class T, bool ADJOINT>
void visit_bin(T* tile, int64_t width, Rectangle bin, T* line) {
  using S = Simd<T>;
  constexpr int PLANES = Tile<T>::PLANES, VECTORS = Tile<T>::VECTORS;
  const T pixels = greater(bin.ys.length() * bin.xs.length(), 1);
  typename S::Values held[VECTORS] = {};
  for (int v = 0; ADJOINT && v < VECTORS; ++v) held[v] = S::load(line + v * S::LANES) / pixels;
  for (int64_t row = bin.ys.begin * width; row < bin.ys.end * width; row += width) {
    for (T* at = tile + (row + bin.xs.begin) * PLANES; at < tile + (row + bin.xs.end) * PLANES; at += PLANES) {
      for (int v = 0; v < VECTORS; ++v) {
        const auto sum = S::load(at + v * S::LANES) + held[v];
        if (ADJOINT) {
          S::store(at + v * S::LANES, sum, S::LANES);
        } else {
          held[v] = sum;
        }
      }
    }
  }
  for (int v = 0; !ADJOINT && v < VECTORS; ++v) S::store(line + v * S::LANES, held[v] / pixels, S::LANES);
}

// Averages `maps` into `pooled`, or with ADJOINT spreads `pooled` over `maps`. What is written is contiguous, and so
// is `pooled`. A task is one row of the grid of maps, for a block of output channels of one image.
template <class T, bool ADJOINT>
Status psroi(const Threads& threads, const Array& maps, const Bins& bins, const Groups& groups, const Array& pooled) {
  constexpr int PLANES = Tile<T>::PLANES;
  const int64_t width = maps.size[3], area = maps.size[2] * width, stack = groups.down * groups.across;
  const int64_t depth = pooled.size[1], blocks = divide_up(depth, PLANES), cells = bins.height * bins.width;
  const int64_t most_cells = divide_up(bins.height, groups.down) * bins.width;

  const auto visit_row = [&](int64_t task, void* scratch) {
    const int64_t image = task / blocks / groups.down, gi = task % groups.down, c = task / groups.down % blocks * PLANES;
    const int64_t count = lesser(PLANES, depth - c);
    const Span is = bins_of_group(gi, groups.down, bins.height);
    const int64_t own_cells = is.length() * bins.width;
    // `lines` holds this row's bins of all the image's boxes, so that each box is one run of `pooled` for a channel.
    T *tile = static_cast<T*>(scratch), *spare = tile + area * PLANES, *lines = spare + RUN_SPARE<T>;
    const auto exchange_lines = [&] {
      T* line = lines;
      for (int64_t box = bins.first(image); box >= 0; box = bins.next(box), line += own_cells * PLANES) {
        const Planes runs{(box * depth + c) * cells + is.begin * bins.width, cells, count};
        if (ADJOINT) {
          interleave(pooled, runs, {{0, is.length()}, {0, bins.width}}, line, spare);
        } else {
          separate(line, own_cells, pooled, runs, spare);
        }
      }
    };
    if (ADJOINT) exchange_lines();
    const Rectangle part = ADJOINT ? Rectangle{} : covered(bins, image);
    for (int64_t gj = 0; gj < groups.across; ++gj) {
      const int64_t channel = c * stack + gi * groups.across + gj;
      const Planes planes{image * maps.stride[0] + channel * maps.stride[1], stack * maps.stride[1], count};
      const Span js = bins_of_group(gj, groups.across, bins.width);
      if (ADJOINT) {
        memset(tile, 0, area * CACHE_LINE);
      } else {
        interleave(maps, planes, part, tile, spare);
      }
      T* line = lines;
      for (int64_t box = bins.first(image); box >= 0; box = bins.next(box)) {
        for (int64_t i = is.begin; i < is.end; ++i, line += bins.width * PLANES) {
          for (int64_t j = js.begin; j < js.end; ++j) {
            visit_bin<T, ADJOINT>(tile, width, {bins.rows(box)[i], bins.columns(box)[j]}, line + j * PLANES);
          }
        }
      }
      if (ADJOINT) separate(tile, area, maps, planes, spare);
    }
    if (!ADJOINT) exchange_lines();
  };
  const int64_t scratch_bytes = (area + RUN_PIXELS + pooled.size[0] * most_cells) * CACHE_LINE;
  const int64_t tasks = maps.size[0] * blocks * groups.down;
  return parallel_for(threads, tasks, pooled.count() + maps.count(), scratch_bytes, visit_row);
}
