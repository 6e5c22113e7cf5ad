// Max pooling in which the last maximum, or the last NaN, wins.
#pragma once

#include "parallel.h"
#include "simd.h"

struct Axis {
  int64_t kernel, stride, padding, dilation;

  int64_t reach() const { return (kernel - 1) * dilation + 1; }

  // The window reads every `dilation`th pixel of the span.
  Span pixels(int64_t window, int64_t size) const {
    const int64_t start = window * stride - padding;
    return {start < 0 ? start + divide_up(-start, dilation) * dilation : start, lesser(start + reach(), size)};
  }
};

struct Window {
  Axis down, across;
};

template <class T>
struct LastMaximum {
  using S = Simd<T>;
  typename S::Values best = typename S::Values{} - T(__builtin_inf());
  typename S::Indices winner = ~typename S::Indices{};

  template <class Mask>
  void offer(typename S::Values values, typename S::Indices positions, Mask real) {
    const auto wins = ((values >= best) | (values != values)) & real;
    best = wins ? values : best;
    winner = wins ? positions : winner;
  }

  void store(T* output, int32_t* winners, int64_t room) const {
    S::store(output, best, room);
    S::store(winners, S::narrow(winner), room);
  }
};

// One column of the kernel. Window `i` of `windows` reads pixel `i * stride + shift`, at `i + offset` in a dealt row.
struct Tap {
  Span windows;
  int64_t shift, offset;
};

// Deals a row's pixels into `stride` piles, so that neighbouring windows find a tap's pixels side by side.
template <class T>
void deal_row(const T* __restrict row, int64_t step, int64_t width, int64_t stride, T* __restrict dealt) {
  if (step == 1 && stride == 1) {
    memcpy(dealt, row, width * sizeof(T));
  } else if (step == 1 && stride == 2) {
    T* __restrict odd = dealt + (width + 1) / 2;
    for (int64_t i = 0; i < width / 2; ++i) dealt[i] = row[2 * i], odd[i] = row[2 * i + 1];
    if (width % 2) dealt[width / 2] = row[width - 1];
  } else {
    for (int64_t pile = 0; pile < lesser(stride, width); ++pile) {
      for (int64_t x = pile; x < width; x += stride) *dealt++ = row[x * step];
    }
  }
}

// The kernel's columns that can land on a pixel for some window.
inline Span useful_columns(const Axis& axis, int64_t width, int64_t windows) {
  const int64_t first = greater(0, divide_up(axis.padding - (windows - 1) * axis.stride, axis.dilation));
  return {first, lesser(axis.kernel, divide_up(width + axis.padding, axis.dilation))};
}

inline int64_t list_taps(const Axis& axis, int64_t width, int64_t windows, Tap* taps) {
  const Span columns = useful_columns(axis, width, windows);
  int64_t count = 0;
  for (int64_t column = columns.begin; column < columns.end; ++column) {
    const int64_t shift = column * axis.dilation - axis.padding, lead = divide_up(-shift, axis.stride);
    const int64_t pile = shift + lead * axis.stride;
    const int64_t pile_start = pile * (width / axis.stride) + lesser(pile, width % axis.stride);
    const Span served{greater(lead, 0), lesser(divide_up(width - shift, axis.stride), windows)};
    if (served.length() > 0) taps[count++] = {served, shift, pile_start - lead};
  }
  return count;
}

// The output rows of one task. Their dealt input stays in the cache, and one large plane still feeds every thread.
constexpr int64_t BAND_ROWS = 32;

// Any input strides, contiguous results. The lanes are neighbouring windows of a row.
template <class T>
Status maxpool_planar(const Threads& threads, const Array& input, const Window& window, const Array& output,
                      const Array& winners) {
  using S = Simd<T>;
  using Index = typename S::Index;
  const Axis down = window.down, across = window.across;
  const int64_t channels = input.size[1], height = input.size[2], width = input.size[3];
  const int64_t rows = output.size[2], columns = output.size[3], bands = divide_up(rows, BAND_ROWS);
  const Buffer<Tap> tap_list(useful_columns(across, width, columns).length());
  if (!tap_list.data) return NO_MEMORY;
  const Tap *taps = tap_list.data, *taps_end = taps + list_taps(across, width, columns, tap_list.data);
  // A vector with one real lane may hang over either end of the dealt rows.
  const int64_t scratch_size = lesser(height, (BAND_ROWS - 1) * down.stride + down.reach()) * width + 2 * S::LANES;

  const auto pool_band = [=](int64_t task, void* scratch) {
    const int64_t plane = task / bands, first = task % bands * BAND_ROWS, stop = lesser(first + BAND_ROWS, rows);
    const T* source = input.data<T>() + plane / channels * input.stride[0] + plane % channels * input.stride[1];
    const int64_t top = greater(first * down.stride - down.padding, 0), bottom = down.pixels(stop - 1, height).end;
    T* dealt = static_cast<T*>(scratch) + S::LANES;
    for (int64_t y = top; y < bottom; ++y) {
      deal_row(source + y * input.stride[2], input.stride[3], width, across.stride, dealt + (y - top) * width);
    }
    const int64_t band_end = (plane * rows + stop) * columns;
    for (int64_t i = first; i < stop; ++i) {
      const Span ys = down.pixels(i, height);
      for (int64_t j = 0; j < columns; j += S::LANES) {
        const auto windows = S::lane_numbers() + Index(j), xs = windows * Index(across.stride);
        LastMaximum<T> maximum;
        for (int64_t y = ys.begin; y < ys.end; y += down.dilation) {
          for (const Tap* tap = taps; tap != taps_end; ++tap) {
            if (j >= tap->windows.end || j + S::LANES <= tap->windows.begin) continue;
            maximum.offer(S::load(dealt + ((y - top) * width + tap->offset + j)), xs + Index(y * width + tap->shift),
                          windows - Index(tap->windows.begin) < Index(tap->windows.length()));
          }
        }
        // Lanes beyond the row spill into the band's next rows, which are written later.
        const int64_t at = (plane * rows + i) * columns + j;
        maximum.store(output.data<T>() + at, winners.data<int32_t>() + at, band_end - at);
      }
    }
  };
  return parallel_for(threads, input.size[0] * channels * bands, input.count(), scratch_size * sizeof(T), pool_band);
}

// Dense channels-last input and results. The lanes are channels.
template <class T>
Status maxpool_channels_last(const Threads& threads, const Array& input, const Window& window, const Array& output,
                             const Array& winners) {
  using S = Simd<T>;
  const Axis down = window.down, across = window.across;
  const int64_t channels = input.size[1], height = input.size[2], width = input.size[3];
  const int64_t rows = output.size[2], columns = output.size[3], input_end = input.count();

  const auto pool_row = [=](int64_t row, void*) {
    const int64_t image_start = row / rows * height * width * channels, row_end = (row + 1) * columns * channels;
    const Span ys = down.pixels(row % rows, height);
    for (int64_t j = 0; j < columns; ++j) {
      const Span xs = across.pixels(j, width);
      for (int64_t c = 0; c < channels; c += S::LANES) {
        LastMaximum<T> maximum;
        for (int64_t y = ys.begin; y < ys.end; y += down.dilation) {
          for (int64_t x = xs.begin; x < xs.end; x += across.dilation) {
            const int64_t position = y * width + x, from = image_start + position * channels + c;
            maximum.offer(S::load(input.data<T>() + from, input_end - from),
                          typename S::Indices{} + typename S::Index(position), -1);
          }
        }
        // Lanes beyond the last channel spill into the row's next pixels, which are written later.
        const int64_t at = (row * columns + j) * channels + c;
        maximum.store(output.data<T>() + at, winners.data<int32_t>() + at, row_end - at);
      }
    }
  };
  return parallel_for(threads, input.size[0] * rows, input.count(), 0, pool_row);
}
