// Position-sensitive average pooling and its adjoint. The lanes are neighbouring pixels of a bin's row.
#pragma once

#include "parallel.h"
#include "simd.h"

struct Groups {
  int64_t down, across;
};

// Bins are seldom wider than eight pixels, and a longer vector would only cross more cache lines.
template <class T>
using RowSimd = Simd<T, (VECTOR_BYTES < 8 * sizeof(T) ? VECTOR_BYTES : 8 * sizeof(T))>;

// `room` counts the elements from `map` to the end of what this task may touch.
template <class T>
T bin_sum(const T* map, int64_t room, int64_t width, Span ys, Span xs) {
  using S = RowSimd<T>;
  typename S::Values total{};
  for (int64_t x = xs.begin; x < xs.end; x += S::LANES) {
    typename S::Values strip{};
    for (int64_t at = ys.begin * width + x; at < ys.end * width; at += width) strip += S::load(map + at, room - at);
    total += S::lane_numbers() < typename S::Index(xs.end - x) ? strip : typename S::Values{};
  }
  return S::sum(total);
}

template <class T>
void bin_add(T* map, int64_t room, int64_t width, Span ys, Span xs, T share) {
  using S = RowSimd<T>;
  const typename S::Values zeros{};
  for (int64_t x = xs.begin; x < xs.end; x += S::LANES) {
    const auto shares = S::lane_numbers() < typename S::Index(xs.end - x) ? zeros + share : zeros;
    for (int64_t at = ys.begin * width + x; at < ys.end * width; at += width) {
      S::store(map + at, S::load(map + at, room - at) + shares, room - at);
    }
  }
}

// Averages `maps` into `pooled`, or with ADJOINT spreads `pooled` over `maps`. Both are contiguous.
// A task is one output channel of one image, whose score maps lie together.
template <class T, bool ADJOINT>
Status psroi(const Threads& threads, const Array& maps, const Bins& bins, const Groups& groups, const Array& pooled) {
  const int64_t width = maps.size[3], area = maps.size[2] * width, stack_size = groups.down * groups.across * area;
  const int64_t depth = pooled.size[1], cells = bins.height * bins.width;
  const Buffer<int64_t> map_starts(cells);
  if (!map_starts.data) return NO_MEMORY;
  for (int64_t cell = 0; cell < cells; ++cell) {
    const int64_t down = cell / bins.width * groups.down / bins.height;
    map_starts.data[cell] = (down * groups.across + cell % bins.width * groups.across / bins.width) * area;
  }

  const auto visit_stack = [=, &bins, &map_starts](int64_t task, void*) {
    T* stack = maps.data<T>() + task * stack_size;
    if (ADJOINT) memset(stack, 0, stack_size * sizeof(T));
    for (int64_t box = bins.first(task / depth); box >= 0; box = bins.next(box)) {
      T* value = pooled.data<T>() + (box * depth + task % depth) * cells;
      const int64_t* start = map_starts.data;
      const Span *rows = bins.rows(box), *columns = bins.columns(box);
      for (int64_t i = 0; i < bins.height; ++i) {
        for (int64_t j = 0; j < bins.width; ++j, ++value, ++start) {
          const Span ys = rows[i], xs = columns[j];
          const T pixels = greater(ys.length() * xs.length(), 1);
          if (ADJOINT) {
            bin_add(stack + *start, stack_size - *start, width, ys, xs, *value / pixels);
          } else {
            *value = bin_sum(stack + *start, stack_size - *start, width, ys, xs) / pixels;
          }
        }
      }
    }
  };
  const int64_t elements = pooled.count() * RowSimd<T>::LANES + (ADJOINT ? maps.count() : 0);
  return parallel_for(threads, maps.size[0] * depth, elements, 0, visit_stack);
}
