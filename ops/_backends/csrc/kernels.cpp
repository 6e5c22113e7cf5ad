// The entry points that Python calls through ctypes. Nothing here depends on torch or on the C++ standard library,
// so the build is quick and outlives an upgrade of either. Each returns a Status.
#include "maxpool.h"
#include "psroi.h"
#include "roi.h"
#include "winners.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// Calls `kernel` with a zero of the type to compute in, unless there is nothing to write.
template <class Kernel>
static Status fill(const Array& result, Status checked, const Kernel& kernel) {
  if (checked != OK || result.count() == 0) return checked;
  prefer_huge_pages(result);
  return result.item_bytes == sizeof(double) ? kernel(0.0) : kernel(0.0f);
}

EXPORT int maxpool(const Threads& threads, const Array& input, const Window& window, int channels_last,
                   const Array& output, const Array& winners) {
  return fill(output, OK, [&](auto zero) {
    using T = decltype(zero);
    prefer_huge_pages(winners);
    return (channels_last ? maxpool_channels_last<T> : maxpool_planar<T>)(threads, input, window, output, winners);
  });
}

EXPORT int roi_pool(const Threads& threads, const Array& input, const Array& images, const Array& rows,
                    const Array& columns, const Array& output, const Array& winners) {
  const Bins bins(images, rows, columns, input);
  return fill(output, bins.status, [&](auto zero) {
    prefer_huge_pages(winners);
    return roi_forward<decltype(zero)>(threads, input, bins, output, winners);
  });
}

EXPORT int scatter_to_winners(const Threads& threads, const Array& upstream, const Array& images, const Array& winners,
                              int channels_last, const Array& gradient) {
  const BoxesByImage boxes(images, gradient.size[0]);
  return fill(gradient, boxes.status, [&](auto zero) {
    using T = decltype(zero);
    return (channels_last ? scatter_channels_last<T> : scatter_planar<T>)(threads, upstream, boxes, winners, gradient);
  });
}

EXPORT int psroi_pool(const Threads& threads, const Array& input, const Array& images, const Array& rows,
                      const Array& columns, const Groups& groups, const Array& output) {
  const Bins bins(images, rows, columns, input);
  return fill(output, bins.status, [&](auto zero) {
    return psroi<decltype(zero), false>(threads, input, bins, groups, output);
  });
}

EXPORT int psroi_spread(const Threads& threads, const Array& upstream, const Array& images, const Array& rows,
                        const Array& columns, const Groups& groups, const Array& gradient) {
  const Bins bins(images, rows, columns, gradient);
  return fill(gradient, bins.status, [&](auto zero) {
    return psroi<decltype(zero), true>(threads, gradient, bins, groups, upstream);
  });
}
