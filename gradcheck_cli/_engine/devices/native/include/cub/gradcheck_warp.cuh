// CUB's reductions and scans over a warp, or over a part of one.
#pragma once

namespace cub {

template <class T, int THREADS>
struct WarpCollective {
  struct TempStorage {};
  GRADCHECK_INLINE static unsigned first() { return PowerOfTwo<THREADS>::VALUE ? LaneId() & -THREADS : 0; }
  GRADCHECK_INLINE static unsigned mask() { return WarpMask<THREADS>(first() / THREADS); }
};

template <class T, int THREADS = warpSize, int = 0>
struct WarpReduce : WarpCollective<T, THREADS> {
  WarpReduce(typename WarpReduce::TempStorage&) {}

  // Only the first lane gets the result, as in CUB.
  template <class Combine>
  GRADCHECK_INLINE T Reduce(T value, Combine combine, int valid = THREADS) {
    const T total = gradcheck::fold_lanes(this->mask(), value, combine, this->first() + valid - 1);
    return LaneId() == this->first() ? total : value;
  }

  GRADCHECK_INLINE T Sum(T value, int valid = THREADS) { return Reduce(value, cub::Sum(), valid); }
};

template <class T, int THREADS = warpSize, int = 0>
struct WarpScan : WarpCollective<T, THREADS> {
  WarpScan(typename WarpScan::TempStorage&) {}

  GRADCHECK_INLINE T Broadcast(T value, unsigned lane) {
    return gradcheck::from_lane(this->mask(), value, this->first() + lane);
  }

  template <class Combine>
  GRADCHECK_INLINE void InclusiveScan(T value, T& result, Combine combine, T& total) {
    result = gradcheck::fold_lanes(this->mask(), value, combine, LaneId());
    total = Broadcast(result, THREADS - 1);
  }

  template <class Combine>
  GRADCHECK_INLINE void ExclusiveScan(T value, T& result, T initial, Combine combine, T& total) {
    InclusiveScan(value, value, combine, total);
    const unsigned own = LaneId() - this->first();
    const T before = Broadcast(value, own ? own - 1 : 0);
    result = own ? combine(initial, before) : initial;
  }

  template <class Combine>
  GRADCHECK_INLINE void InclusiveScan(T value, T& result, Combine combine) {
    InclusiveScan(value, result, combine, unused_);
  }
  template <class Combine>
  GRADCHECK_INLINE void ExclusiveScan(T value, T& result, T initial, Combine combine) {
    ExclusiveScan(value, result, initial, combine, unused_);
  }
  GRADCHECK_INLINE void InclusiveSum(T value, T& result, T& total) { InclusiveScan(value, result, cub::Sum(), total); }
  GRADCHECK_INLINE void InclusiveSum(T value, T& result) { InclusiveSum(value, result, unused_); }
  GRADCHECK_INLINE void ExclusiveSum(T value, T& result, T& total) {
    ExclusiveScan(value, result, T{}, cub::Sum(), total);
  }
  GRADCHECK_INLINE void ExclusiveSum(T value, T& result) { ExclusiveSum(value, result, unused_); }

 private:
  T unused_;
};

}  // namespace cub
