// Cooperative groups: the grid, the block, tiles of a warp, and the lanes that run together.
#pragma once

namespace cooperative_groups {

struct grid_group {
  static GRADCHECK_INLINE uint64_t block_rank() {
    return blockIdx.x + gridDim.x * (blockIdx.y + uint64_t(gridDim.y) * blockIdx.z);
  }
  static GRADCHECK_INLINE uint64_t num_blocks() { return uint64_t(gridDim.x) * gridDim.y * gridDim.z; }
  static GRADCHECK_INLINE unsigned long long thread_rank() {
    return block_rank() * gradcheck::block_size() + gradcheck::thread_rank();
  }
  static GRADCHECK_INLINE unsigned long long num_threads() { return num_blocks() * gradcheck::block_size(); }
  static GRADCHECK_INLINE unsigned long long size() { return num_threads(); }
  static GRADCHECK_INLINE dim3 block_index() { return blockIdx; }
  static GRADCHECK_INLINE dim3 dim_blocks() { return gridDim; }
  static GRADCHECK_INLINE dim3 group_dim() { return gridDim; }
  static GRADCHECK_INLINE void sync() { gradcheck::unsimulated("a barrier for the whole grid"); }
};

// Some lanes of one warp, or with no lanes the whole block.
struct thread_group {
  unsigned lanes = 0;

  GRADCHECK_INLINE unsigned num_threads() const { return lanes ? __popc(lanes) : gradcheck::block_size(); }
  GRADCHECK_INLINE unsigned size() const { return num_threads(); }
  GRADCHECK_INLINE unsigned thread_rank() const {
    return lanes ? __popc(lanes & ((1u << gradcheck::lane()) - 1)) : gradcheck::thread_rank();
  }
  GRADCHECK_INLINE void sync() const { lanes ? __syncwarp(lanes) : __syncthreads(); }
};

struct thread_block : thread_group {
  static GRADCHECK_INLINE dim3 group_index() { return blockIdx; }
  static GRADCHECK_INLINE dim3 thread_index() { return threadIdx; }
  static GRADCHECK_INLINE dim3 group_dim() { return blockDim; }
  static GRADCHECK_INLINE dim3 dim_threads() { return blockDim; }
};

struct coalesced_group : thread_group {
  GRADCHECK_INLINE unsigned lane_of(unsigned rank) const {
    unsigned left = lanes;
    while (rank--) left &= left - 1;
    return left ? __builtin_ctz(left) : gradcheck::lane();
  }

  template <class T>
  GRADCHECK_INLINE T shfl(T value, unsigned rank) const {
    return gradcheck::from_lane(lanes, value, lane_of(rank % size()));
  }
  template <class T>
  GRADCHECK_INLINE T shfl_down(T value, unsigned step) const {
    return gradcheck::from_lane(lanes, value, lane_of(thread_rank() + step));
  }
  template <class T>
  GRADCHECK_INLINE T shfl_up(T value, unsigned step) const {
    return shfl(value, thread_rank() - (thread_rank() >= step ? step : 0));
  }
  template <class T>
  GRADCHECK_INLINE T shfl_xor(T value, unsigned bits) const {
    return gradcheck::from_lane(lanes, value, lane_of(thread_rank() ^ bits));
  }

  GRADCHECK_INLINE int any(int vote) const { return __any_sync(lanes, vote); }
  GRADCHECK_INLINE int all(int vote) const { return __all_sync(lanes, vote); }
  GRADCHECK_INLINE unsigned ballot(int vote) const {
    const unsigned votes = __ballot_sync(lanes, vote);
    unsigned by_rank = 0;
    for (unsigned rank = 0; rank < size(); ++rank) by_rank |= (votes >> lane_of(rank) & 1) << rank;
    return by_rank;
  }
};

GRADCHECK_INLINE unsigned lanes_of_tile(unsigned size) {
  if (size > warpSize) gradcheck::unsimulated("a tile of more than 32 threads");
  return (size == warpSize ? ~0u : (1u << size) - 1) << (gradcheck::lane() & -size);
}

template <unsigned SIZE, class Parent = void>
struct thread_block_tile : coalesced_group {
  unsigned rank_in_parent, parent_size;

  template <class Other>
  GRADCHECK_INLINE operator thread_block_tile<SIZE, Other>() const {
    return {{{lanes}}, rank_in_parent, parent_size};
  }

  static constexpr unsigned size() { return SIZE; }
  static constexpr unsigned num_threads() { return SIZE; }
  GRADCHECK_INLINE unsigned meta_group_rank() const { return rank_in_parent / SIZE; }
  GRADCHECK_INLINE unsigned meta_group_size() const { return (parent_size + SIZE - 1) / SIZE; }
};

GRADCHECK_INLINE grid_group this_grid() { return {}; }
GRADCHECK_INLINE thread_block this_thread_block() { return {}; }
GRADCHECK_INLINE coalesced_group coalesced_threads() { return {{__activemask()}}; }
GRADCHECK_INLINE thread_group tiled_partition(const thread_group&, unsigned size) { return {lanes_of_tile(size)}; }

template <unsigned SIZE, class Parent>
GRADCHECK_INLINE thread_block_tile<SIZE, Parent> tiled_partition(const Parent& parent) {
  return {{{lanes_of_tile(SIZE)}}, parent.thread_rank(), parent.size()};
}

template <class Group>
GRADCHECK_INLINE void sync(const Group& group) {
  group.sync();
}

#define GRADCHECK_OPERATION(name, result)                         \
  template <class T>                                              \
  struct name {                                                   \
    T operator()(const T& a, const T& b) const { return result; } \
  };
GRADCHECK_OPERATION(plus, a + b)
GRADCHECK_OPERATION(less, b < a ? b : a)
GRADCHECK_OPERATION(greater, a < b ? b : a)
GRADCHECK_OPERATION(bit_and, a& b)
GRADCHECK_OPERATION(bit_or, a | b)
GRADCHECK_OPERATION(bit_xor, a ^ b)

template <class T, class Combine>
GRADCHECK_INLINE T reduce(const coalesced_group& group, T value, Combine combine) {
  return gradcheck::fold_lanes(group.lanes, value, combine);
}

template <class T, class Combine = plus<T>>
GRADCHECK_INLINE T inclusive_scan(const coalesced_group& group, T value, Combine combine = {}) {
  return gradcheck::fold_lanes(group.lanes, value, combine, gradcheck::lane());
}

template <class T, class Combine = plus<T>>
GRADCHECK_INLINE T exclusive_scan(const coalesced_group& group, T value, Combine combine = {}) {
  const T before = group.shfl_up(inclusive_scan(group, value, combine), 1);
  return group.thread_rank() ? before : T{};
}

}  // namespace cooperative_groups
