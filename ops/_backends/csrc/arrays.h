// What the kernels are handed, and the checks on its contents. Python has checked shapes and dtypes.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

enum Status { OK, NO_MEMORY, BAD_IMAGE, BAD_BIN };
enum Format : int64_t { PLAIN, FLOAT16, BFLOAT16 };  // PLAIN is whatever C++ has a type for

// A tensor of up to four dimensions. Strides count elements.
struct Array {
  int64_t address, item_bytes;
  Format format;
  int64_t size[4], stride[4];

  template <class T>
  T* data() const { return reinterpret_cast<T*>(address); }
  int64_t count() const { return size[0] * size[1] * size[2] * size[3]; }
};

// The pixels from `begin` up to but not including `end`, along one axis.
struct Span {
  int64_t begin, end;

  int64_t length() const { return end - begin; }
};

inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
inline int64_t divide_up(int64_t a, int64_t b) { return a > 0 ? (a + b - 1) / b : a / b; }

// A large result is fresh from the system, and faulting it in 4 KiB at a time can take longer than computing it.
// This is only advice, and covers only the huge pages that lie wholly inside the dense array.
inline void prefer_huge_pages([[maybe_unused]] const Array& result) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t PAGE = 2 << 20;
  const int64_t begin = divide_up(result.address, PAGE) * PAGE;
  const int64_t end = (result.address + result.count() * result.item_bytes) / PAGE * PAGE;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

constexpr int64_t CACHE_LINE = 64;

// Memory that will be needed next, fetched a little at a time while other work keeps the processor busy.
struct Ahead {
  int64_t next, end;

  // The `count` elements from `offset` on. Fetching never faults, so they need not exist.
  Ahead(const Array& array, int64_t offset, int64_t count)
      : next(array.address + offset * array.item_bytes), end(next + count * array.item_bytes) {}

  void fetch(int64_t bytes) {
    for (const int64_t stop = lesser(next + bytes, end); next < stop; next += CACHE_LINE) {
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    }
  }
};

// Zeroed memory that is freed with its scope. `data` is null if there was none to be had.
template <class T>
struct Buffer {
  T* const data;

  explicit Buffer(int64_t count) : data(static_cast<T*>(calloc(greater(count, 1), sizeof(T)))) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { free(data); }
};

// Each image's boxes as a chain in their original order, which fixes the order of every sum.
class BoxesByImage {
 public:
  Status status = OK;

  BoxesByImage(const Array& images, int64_t image_count) : first_(image_count), next_(images.size[0]) {
    if (!first_.data || !next_.data) {
      status = NO_MEMORY;
      return;
    }
    for (int64_t image = 0; image < image_count; ++image) first_.data[image] = -1;
    for (int64_t box = images.size[0] - 1; box >= 0; --box) {
      const int64_t image = images.data<int64_t>()[box];
      if (image < 0 || image >= image_count) {
        status = BAD_IMAGE;
        return;
      }
      next_.data[box] = first_.data[image];
      first_.data[image] = box;
    }
  }

  // Both give -1 when there is no further box.
  int64_t first(int64_t image) const { return first_.data[image]; }
  int64_t next(int64_t box) const { return next_.data[box]; }

 private:
  Buffer<int64_t> first_, next_;
};

// The (K, height, 2) rows and (K, width, 2) columns of the boxes' bins, checked against the maps that they index.
class Bins : public BoxesByImage {
 public:
  const int64_t height, width;

  Bins(const Array& images, const Array& rows, const Array& columns, const Array& maps)
      : BoxesByImage(images, maps.size[0]),
        height(rows.size[1]),
        width(columns.size[1]),
        rows_(rows.data<Span>()),
        columns_(columns.data<Span>()) {
    if (!inside(rows, maps.size[2]) || !inside(columns, maps.size[3])) status = BAD_BIN;
  }

  const Span* rows(int64_t box) const { return rows_ + box * height; }
  const Span* columns(int64_t box) const { return columns_ + box * width; }

 private:
  const Span *rows_, *columns_;

  static bool inside(const Array& spans, int64_t limit) {
    for (int64_t i = 0; i < spans.size[0] * spans.size[1]; ++i) {
      const Span span = spans.data<Span>()[i];
      if (span.begin < 0 || span.end < span.begin || span.end > limit) return false;
    }
    return true;
  }
};
