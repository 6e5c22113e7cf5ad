// CUB's loads, stores, reductions and scans over a block.
//
// Reductions and scans go through their TempStorage, so using it again with no barrier is a race, as it is in CUB.
#pragma once

namespace cub {

enum BlockLoadAlgorithm {
  BLOCK_LOAD_DIRECT,
  BLOCK_LOAD_STRIPED,
  BLOCK_LOAD_VECTORIZE,
  BLOCK_LOAD_TRANSPOSE,
  BLOCK_LOAD_WARP_TRANSPOSE,
  BLOCK_LOAD_WARP_TRANSPOSE_TIMESLICED
};
enum BlockStoreAlgorithm {
  BLOCK_STORE_DIRECT,
  BLOCK_STORE_STRIPED,
  BLOCK_STORE_VECTORIZE,
  BLOCK_STORE_TRANSPOSE,
  BLOCK_STORE_WARP_TRANSPOSE,
  BLOCK_STORE_WARP_TRANSPOSE_TIMESLICED
};
enum BlockReduceAlgorithm { BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY, BLOCK_REDUCE_RAKING, BLOCK_REDUCE_WARP_REDUCTIONS };
enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };

// Where each item of a thread lies. Loads and stores number their algorithms alike.
template <int THREADS, int ITEMS, int ALGORITHM>
struct BlockLayout {
  struct alignas(16) TempStorage {};

  GRADCHECK_INLINE static int index(int item) {
    const int rank = gradcheck::thread_rank();
    return ALGORITHM == BLOCK_LOAD_STRIPED ? item * THREADS + rank : rank * ITEMS + item;
  }

  // The barrier that CUB's exchange between the threads has.
  GRADCHECK_INLINE static void exchange() {
    if (ALGORITHM == BLOCK_LOAD_TRANSPOSE) __syncthreads();
    if (ALGORITHM > BLOCK_LOAD_TRANSPOSE) __syncwarp();
  }
};

template <class T, int X, int ITEMS, BlockLoadAlgorithm ALGORITHM = BLOCK_LOAD_DIRECT, int Y = 1, int Z = 1, int = 0>
struct BlockLoad : BlockLayout<X * Y * Z, ITEMS, ALGORITHM> {
  BlockLoad() = default;
  BlockLoad(typename BlockLoad::TempStorage&) {}

  template <class From>
  GRADCHECK_INLINE void Load(From from, T (&items)[ITEMS], int valid = X * Y * Z * ITEMS) {
    for (int item = 0; item < ITEMS; ++item)
      if (this->index(item) < valid) items[item] = from[this->index(item)];
    this->exchange();
  }

  template <class From, class Default>
  GRADCHECK_INLINE void Load(From from, T (&items)[ITEMS], int valid, Default otherwise) {
    for (T& item : items) item = otherwise;
    Load(from, items, valid);
  }
};

template <class T, int X, int ITEMS, BlockStoreAlgorithm ALGORITHM = BLOCK_STORE_DIRECT, int Y = 1, int Z = 1, int = 0>
struct BlockStore : BlockLayout<X * Y * Z, ITEMS, ALGORITHM> {
  BlockStore() = default;
  BlockStore(typename BlockStore::TempStorage&) {}

  template <class To>
  GRADCHECK_INLINE void Store(To to, T (&items)[ITEMS], int valid = X * Y * Z * ITEMS) {
    this->exchange();
    for (int item = 0; item < ITEMS; ++item)
      if (this->index(item) < valid) to[this->index(item)] = items[item];
  }
};

// The total of each warp in shared memory. `Owner` gives each class that has no TempStorage a private one.
template <class T, int THREADS, class Owner>
class BlockCollective {
 public:
  static constexpr int WARPS = (THREADS + warpSize - 1) / warpSize;
  struct TempStorage {
    Uninitialized<T> totals[WARPS], prefix;
  };

  BlockCollective(TempStorage& storage) : storage_(storage) {}
  BlockCollective() : storage_(private_storage()) {}

 protected:
  // Scan each warp's first values, up to `valid` in the block. Returns this thread's, once all totals are stored.
  template <class Combine>
  GRADCHECK_INLINE T scan_warps(T value, Combine combine, int valid = THREADS) {
    const int rank = gradcheck::thread_rank(), last = (valid < THREADS ? valid : THREADS) - 1;
    for (int step = 1; step < warpSize; step *= 2) {
      const T before = __shfl_up_sync(~0u, value, step);
      if (int(LaneId()) >= step && rank <= last) value = combine(before, value);
    }
    if (rank == last || (rank < last && LaneId() == warpSize - 1)) storage_.totals[rank / warpSize].Alias() = value;
    __syncthreads();
    return value;
  }

  template <class Combine>
  GRADCHECK_INLINE T total_of(int warps, Combine combine) {
    T total = storage_.totals[0].Alias();
    for (int warp = 1; warp < warps; ++warp) total = combine(total, T(storage_.totals[warp].Alias()));
    return total;
  }

  template <int ITEMS, class Combine>
  GRADCHECK_INLINE static T total_of(T (&items)[ITEMS], Combine combine) {
    T total = items[0];
    for (int item = 1; item < ITEMS; ++item) total = combine(total, items[item]);
    return total;
  }

  TempStorage& storage_;

 private:
  static TempStorage& private_storage() {
    static TempStorage& storage = gradcheck::shared<TempStorage>("CUB's own storage");
    return storage;
  }
};

template <class T, int X, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int Y = 1, int Z = 1, int = 0>
struct BlockReduce : BlockCollective<T, X * Y * Z, Sum> {
  using BlockCollective<T, X * Y * Z, cub::Sum>::BlockCollective;

  // Only the first thread gets the result, as in CUB.
  template <class Combine>
  GRADCHECK_INLINE T Reduce(T value, Combine combine, int valid = X * Y * Z) {
    valid = valid < X * Y * Z ? valid : X * Y * Z;
    this->scan_warps(value, combine, valid);
    const T result = gradcheck::thread_rank() ? value : this->total_of((valid + warpSize - 1) / warpSize, combine);
    __syncwarp();  // CUB keeps the first warp's total in a register
    return result;
  }

  template <int ITEMS, class Combine>
  GRADCHECK_INLINE T Reduce(T (&items)[ITEMS], Combine combine) {
    return Reduce(this->total_of(items, combine), combine);
  }
  template <int ITEMS>
  GRADCHECK_INLINE T Sum(T (&items)[ITEMS]) {
    return Reduce(items, cub::Sum());
  }
  GRADCHECK_INLINE T Sum(T value, int valid = X * Y * Z) { return Reduce(value, cub::Sum(), valid); }
};

// Each scan takes one value or an array for each thread. Last may come a T for the total, or a callback for a prefix.
template <class T, int X, BlockScanAlgorithm = BLOCK_SCAN_RAKING, int Y = 1, int Z = 1, int = 0>
struct BlockScan : BlockCollective<T, X * Y * Z, NullType> {
  using BlockCollective<T, X * Y * Z, NullType>::BlockCollective;

  template <class In, class Out, class Combine, class... Last>
  GRADCHECK_INLINE void InclusiveScan(In&& in, Out& out, Combine combine, Last&... last) {
    scan(true, in, out, nullptr, combine, last...);
  }

  template <class In, class Out, class Combine, class... Last, class = std::invoke_result_t<Combine, T, T>>
  GRADCHECK_INLINE void ExclusiveScan(In&& in, Out& out, Combine combine, Last&... last) {
    scan(false, in, out, nullptr, combine, last...);
  }

  template <class In, class Out, class Combine, class... Last, class = std::invoke_result_t<Combine, T, T>>
  GRADCHECK_INLINE void ExclusiveScan(In&& in, Out& out, T initial, Combine combine, Last&... last) {
    scan(false, in, out, &initial, combine, last...);
  }

  template <class In, class Out, class... Last>
  GRADCHECK_INLINE void InclusiveSum(In&& in, Out& out, Last&... last) {
    InclusiveScan(in, out, cub::Sum(), last...);
  }
  template <class In, class Out, class... Last>
  GRADCHECK_INLINE void ExclusiveSum(In&& in, Out& out, Last&... last) {
    ExclusiveScan(in, out, T{}, cub::Sum(), last...);
  }

 private:
  // Returns whether there is a prefix, which is then in the storage.
  GRADCHECK_INLINE bool take_total(const T&) { return false; }

  GRADCHECK_INLINE bool take_total(const T& total, T& wanted) {
    wanted = total;
    return false;
  }

  template <class Callback>
  GRADCHECK_INLINE bool take_total(const T& total, Callback& callback) {
    if (gradcheck::thread_rank() < warpSize) {
      const T prefix = callback(total);
      if (gradcheck::thread_rank() == 0) this->storage_.prefix.Alias() = prefix;
    }
    __syncthreads();
    return true;
  }

  template <class In, class Out, class Combine, class... Last>
  GRADCHECK_INLINE void scan(bool is_inclusive, In& in, Out& out, const T* initial, Combine combine, Last&... last) {
    constexpr int ITEMS = std::is_array_v<Out> ? std::extent_v<Out> : 1;
    T items[ITEMS], running{};
    if constexpr (std::is_array_v<Out>) std::copy_n(in, ITEMS, items);
    else items[0] = in;
    const T in_warp = __shfl_up_sync(~0u, this->scan_warps(this->total_of(items, combine), combine), 1);
    bool has_begun = false;
    auto add = [&](const T& next) { running = std::exchange(has_begun, true) ? T(combine(running, next)) : next; };
    if (take_total(this->total_of(this->WARPS, combine), last...)) add(this->storage_.prefix.Alias());
    else if (initial) add(*initial);
    if (const int warp = gradcheck::thread_rank() / warpSize) add(this->total_of(warp, combine));
    if (LaneId()) add(in_warp);
    for (int item = 0; item < ITEMS; ++item) {
      const T before = running;
      add(items[item]);
      reinterpret_cast<T*>(&out)[item] = is_inclusive ? running : before;
    }
  }
};

}  // namespace cub
