// Places in an extension's code, by number. Python turns them into lines.
#pragma once
#include <link.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <string>
#include <vector>

namespace gradcheck {

// The memory of the loaded libraries.
class Images {
 public:
  // Look again. The libraries below `folder` are the ones that were built with checks.
  void refresh(const std::string& folder) {
    auto* found = new Found{folder};  // the old one is kept, since another thread may be reading it
    dl_iterate_phdr(add, found);
    std::sort(found->spans.begin(), found->spans.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
    found_ = found;
  }

  bool contains(const void* at) const { return find(at) != nullptr; }

  bool is_checked(const void* at) const {
    const Span* span = find(at);
    return span && span->is_checked;
  }

 private:
  struct Span {
    uintptr_t begin, end;
    bool is_checked;
    bool holds(uintptr_t at) const { return begin <= at && at < end; }
  };
  struct Found {
    std::string folder;
    std::vector<Span> spans;
  };

  static int add(dl_phdr_info* image, size_t, void* data) {
    auto* found = static_cast<Found*>(data);
    Span span{UINTPTR_MAX, 0, std::string(image->dlpi_name).starts_with(found->folder)};
    for (int i = 0; i < image->dlpi_phnum; ++i) {
      const auto& segment = image->dlpi_phdr[i];
      if (segment.p_type != PT_LOAD) continue;
      span.begin = std::min(span.begin, image->dlpi_addr + segment.p_vaddr);
      span.end = std::max(span.end, image->dlpi_addr + segment.p_vaddr + segment.p_memsz);
    }
    found->spans.push_back(span);
    return 0;
  }

  const Span* find(const void* address) const {
    const auto at = uintptr_t(address);
    if (const Span* last = last_.load(std::memory_order_relaxed); last && last->holds(at)) return last;
    const auto& spans = found_.load()->spans;
    auto after = std::upper_bound(spans.begin(), spans.end(), at, [](auto at, auto& span) { return at < span.begin; });
    if (after == spans.begin() || !after[-1].holds(at)) return nullptr;
    last_.store(&after[-1], std::memory_order_relaxed);
    return &after[-1];
  }

  std::atomic<Found*> found_ = new Found;
  mutable std::atomic<const Span*> last_ = nullptr;
};

inline Images images;

// An instruction, and the frame pointer of its function.
struct Place {
  const char* instruction;
  void* const* frame;

  Place caller() const { return {static_cast<const char*>(frame[1]) - 1, static_cast<void* const*>(frame[0])}; }
};

// The place from which the running function of the runtime was called.
#define GRADCHECK_CALLER (::gradcheck::Place{nullptr, static_cast<void* const*>(__builtin_frame_address(0))}.caller())

constexpr int SITE_DEPTH = 6;  // an access may be that deep in functions of torch's or the standard library's
using SiteNumber = uint16_t;   // 0 is no site

struct Site {
  const char* calls[SITE_DEPTH];  // the innermost first
  std::atomic<bool> is_taken;
  bool is_marked;  // it stores NaNs, to show where its values go
  bool is_peek;    // its load is what a conditional atomic starts from
  uint64_t wrote;  // the launch and the slot of its last store that was reported
};

class Sites {
 public:
  Site& operator[](SiteNumber number) { return sites_[number]; }

  // `is_outer` says where to stop going up the stack.
  template <class Stop>
  SiteNumber number_of(Place place, Stop is_outer) {
    const char* calls[SITE_DEPTH] = {};
    uint64_t hash = 0;
    for (int depth = 0; depth < SITE_DEPTH && !is_outer(place); ++depth, place = place.caller()) {
      calls[depth] = place.instruction;
      hash = (hash + uintptr_t(place.instruction)) * 0x9E3779B97F4A7C15;
    }
    SiteNumber number = hash >> 48;
    for (int tried = 0; tried < LONGEST_SEARCH; ++tried, ++number) {
      Site& site = sites_[number];
      if (!number) continue;
      if (!site.is_taken.load(std::memory_order_acquire)) take(site, calls);
      if (std::equal(calls, calls + SITE_DEPTH, site.calls, [](auto a, auto b) { return a == b; })) return number;
    }
    return 0;
  }

 private:
  static constexpr int LONGEST_SEARCH = 256;

  void take(Site& site, const char* const* calls) {
    std::lock_guard lock(mutex_);
    if (site.is_taken) return;
    std::copy(calls, calls + SITE_DEPTH, site.calls);
    site.is_taken = true;
  }

  Site sites_[1 << 16] = {};
  std::mutex mutex_;
};

inline Sites sites;

}  // namespace gradcheck
