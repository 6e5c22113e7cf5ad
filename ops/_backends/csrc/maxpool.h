// Max pooling in which the last maximum, or the last NaN, wins.
#pragma once

#include "formats.h"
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

  // A NaN is passed over. Of two zeros the first stays, as in torch, although the last is the winner.
  void offer_number(typename S::Values values, typename S::Indices positions) {
    winner = values >= best ? positions : winner;
    best = S::greater(values, best);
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
void deal_row(const T* __restrict row, int64_t width, int64_t stride, T* __restrict dealt) {
  if (stride == 1) {
    memcpy(dealt, row, width * sizeof(T));
  } else if (stride == 2) {
    T* __restrict odd = dealt + (width + 1) / 2;
    for (int64_t i = 0; i < width / 2; ++i) dealt[i] = row[2 * i], odd[i] = row[2 * i + 1];
    if (width % 2) dealt[width / 2] = row[width - 1];
  } else {
    for (int64_t pile = 0; pile < lesser(stride, width); ++pile) {
      for (int64_t x = pile; x < width; x += stride) *dealt++ = row[x];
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

// One band of a plane, with its input rows dealt.
template <class T>
struct Band {
  const T* dealt;
  int64_t top;   // the input row that `dealt` begins with
  Span windows;  // its output rows
  T* output;
  int32_t* winners;
};

struct PlanarPool {
  Window window;
  int64_t height, width, columns;
  const Tap* taps;
  int64_t tap_count;

  // Any window over any values.
  template <class T>
  void pool(const Band<T>& band) const {
    using S = Simd<T>;
    using Index = typename S::Index;
    for (int64_t i = band.windows.begin; i < band.windows.end; ++i) {
      const Span ys = window.down.pixels(i, height);
      for (int64_t j = 0; j < columns; j += S::LANES) {
        const auto windows = S::lane_numbers() + Index(j), xs = windows * Index(window.across.stride);
        LastMaximum<T> maximum;
        for (int64_t y = ys.begin; y < ys.end; y += window.down.dilation) {
          for (const Tap* tap = taps; tap != taps + tap_count; ++tap) {
            if (j >= tap->windows.end || j + S::LANES <= tap->windows.begin) continue;
            maximum.offer(S::load(band.dealt + ((y - band.top) * width + tap->offset + j)), xs + Index(y * width + tap->shift),
                          windows - Index(tap->windows.begin) < Index(tap->windows.length()));
          }
        }
        // Lanes beyond the row spill into the band's next rows, which are written later.
        const int64_t at = (i - band.windows.begin) * columns + j;
        maximum.store(band.output + at, band.winners + at, band.windows.length() * columns - at);
      }
    }
  }

  // The same for the usual few taps and no NaN. A strip of windows is taken down the band, so that what depends on the
  // column stays in registers. Padding is made NaN, which then loses every comparison.
  template <class T, int TAPS>
  void pool_numbers(const Band<T>& band, Ahead ahead) const {
    using S = Simd<T>;
    using Index = typename S::Index;
    const Axis down = window.down;
    const int64_t pitch = width, length = columns, top = band.top;
    for (int64_t start = 0; start < length; start += S::LANES) {
      const int64_t j = lesser(start, length - S::LANES);  // the last strip overlaps the one before
      const auto windows = S::lane_numbers() + Index(j);
      typename S::Indices padding[TAPS], xs[TAPS];
      const T* sources[TAPS];
      for (int t = 0; t < TAPS; ++t) {
        const Tap tap = taps[t];
        padding[t] = typename S::Indices(windows - Index(tap.windows.begin) >= Index(tap.windows.length()));
        xs[t] = windows * Index(window.across.stride) + Index(tap.shift);
        sources[t] = band.dealt + (j < tap.windows.end && j + S::LANES > tap.windows.begin ? tap.offset + j : 0);
      }
      for (int64_t i = band.windows.begin, at = j; i < band.windows.end; ++i, at += length) {
        const Span ys = down.pixels(i, height);
        LastMaximum<T> maximum;
        for (int64_t y = ys.begin; y < ys.end; y += down.dilation) {
          for (int t = 0; t < TAPS; ++t) {
            const auto bits = typename S::Indices(S::load(sources[t] + (y - top) * pitch)) | padding[t];
            maximum.offer_number(typename S::Values(bits), xs[t] + Index(y * pitch));
          }
        }
        maximum.store(band.output + at, band.winners + at, S::LANES);
        ahead.fetch(4 * VECTOR_BYTES);
      }
    }
  }
};

template <class T>
bool has_nan(const T* values, int64_t count) {
  using S = Simd<T>;
  typename S::Indices found{};
  for (int64_t i = 0; i < count; i += S::LANES) {
    const auto vector = S::load(values + i, count - i);
    found |= typename S::Indices(vector != vector);
  }
  typename S::Index any = 0;
  for (int lane = 0; lane < S::LANES; ++lane) any |= found[lane];
  return any;
}

// Any input strides, contiguous results. The lanes are neighbouring windows of a row.
template <class T>
Status maxpool_planar(const Threads& threads, const Array& input, const Window& window, const Array& output,
                      const Array& winners) {
  constexpr int LANES = Simd<T>::LANES;
  const Axis down = window.down, across = window.across;
  const int64_t channels = input.size[1], height = input.size[2], width = input.size[3];
  const int64_t rows = output.size[2], columns = output.size[3], bands = divide_up(rows, BAND_ROWS);
  const Buffer<Tap> taps(useful_columns(across, width, columns).length());
  if (!taps.data) return NO_MEMORY;
  const PlanarPool pool{window, height, width, columns, taps.data, list_taps(across, width, columns, taps.data)};
  // A vector with one real lane may hang over either end of the dealt rows.
  const int64_t dealt_size = lesser(height, (BAND_ROWS - 1) * down.stride + down.reach()) * width + 2 * LANES;

  const auto pool_band = [=](int64_t task, void* scratch) {
    const int64_t plane = task / bands, first = task % bands * BAND_ROWS, stop = lesser(first + BAND_ROWS, rows);
    const int64_t source = plane / channels * input.stride[0] + plane % channels * input.stride[1];
    const int64_t top = greater(first * down.stride - down.padding, 0), bottom = down.pixels(stop - 1, height).end;
    T *dealt = static_cast<T*>(scratch) + LANES, *spare = static_cast<T*>(scratch) + dealt_size;
    for (int64_t y = top; y < bottom; ++y) {
      const T* row = read_run(input, source + y * input.stride[2], input.stride[3], width, spare);
      deal_row(row, width, across.stride, dealt + (y - top) * width);
    }
    const int64_t offset = (plane * rows + first) * columns;
    const Band<T> band{dealt, top, {first, stop}, begin_run(output, offset, spare), winners.data<int32_t>() + offset};
    // The next task most likely reads on from here.
    const Ahead ahead(input, source + bottom * input.stride[2], input.stride[3] == 1 ? dealt_size : 0);
    const bool is_usual = (pool.tap_count == 2 || pool.tap_count == 3) && columns >= LANES;
    if (!is_usual || has_nan(dealt, (bottom - top) * width)) {
      pool.pool(band);
    } else if (pool.tap_count == 2) {
      pool.pool_numbers<T, 2>(band, ahead);
    } else {
      pool.pool_numbers<T, 3>(band, ahead);
    }
    finish_run(output, offset, (stop - first) * columns, band.output);
  };
  const int64_t scratch_size = dealt_size + greater(width, spare_for(output, BAND_ROWS * columns));
  return parallel_for(threads, input.size[0] * channels * bands, input.count(), scratch_size * sizeof(T), pool_band);
}

// Dense channels-last input and results. The lanes are channels.
template <class T>
Status maxpool_channels_last(const Threads& threads, const Array& input, const Window& window, const Array& output,
                             const Array& winners) {
  using S = Simd<T>;
  const Axis down = window.down, across = window.across;
  const int64_t channels = input.size[1], height = input.size[2], width = input.size[3];
  const int64_t rows = output.size[2], columns = output.size[3], line = width * channels, length = columns * channels;
  const int64_t taps = lesser(down.kernel, divide_up(height, down.dilation));

  const auto pool_row = [=](int64_t row, void* scratch) {
    const Span ys = down.pixels(row % rows, height);
    const T** lines = static_cast<const T**>(scratch);
    T* spare = reinterpret_cast<T*>(lines + taps);
    for (int64_t y = ys.begin, tap = 0; y < ys.end; y += down.dilation, ++tap) {
      lines[tap] = read_run(input, (row / rows * height + y) * line, 1, line, spare);
      spare += spare_for(input, line);
    }
    T* values = begin_run(output, row * length, spare);
    for (int64_t j = 0; j < columns; ++j) {
      const Span xs = across.pixels(j, width);
      for (int64_t c = 0; c < channels; c += S::LANES) {
        LastMaximum<T> maximum;
        for (int64_t y = ys.begin, tap = 0; y < ys.end; y += down.dilation, ++tap) {
          for (int64_t x = xs.begin; x < xs.end; x += across.dilation) {
            const int64_t from = x * channels + c;
            maximum.offer(S::load(lines[tap] + from, line - from),
                          typename S::Indices{} + typename S::Index(y * width + x), -1);
          }
        }
        // Lanes beyond the last channel spill into the row's next pixels, which are written later.
        const int64_t at = j * channels + c;
        maximum.store(values + at, winners.data<int32_t>() + row * length + at, length - at);
      }
    }
    finish_run(output, row * length, length, values);
  };
  const int64_t scratch_bytes = taps * sizeof(T*) + spare_for(input, taps * line + length) * sizeof(T);
  return parallel_for(threads, input.size[0] * rows, input.count(), scratch_bytes, pool_row);
}
