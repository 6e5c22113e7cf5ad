// CUDA's atomics, and torch's wrappers of them. They are templates, so that an extension's own overload comes first.
#pragma once

namespace gradcheck {

// Threads run one at a time, so any update is atomic. It is one access of its own sort, and not a load and a store.
template <class T, class Update>
GRADCHECK_UNWATCHED T update(T* at, Atomic sort, Update result) {
  before_atomic(at, sizeof(T), sort);
  const T old = *at;
  *at = result(old);
  return old;
}

template <class T>
constexpr Atomic plain_atomic = std::is_integral_v<T> ? Atomic::on_integer : Atomic::on_float;

}  // namespace gradcheck

#define GRADCHECK_ATOMIC(name, sort, result)                                  \
  template <class T>                                                          \
  GRADCHECK_INLINE T name(T* at, std::type_identity_t<T> value) {             \
    return gradcheck::update(at, sort, [value](T old) { return T(result); }); \
  }
#define GRADCHECK_ATOMICS(name, sort, result)  \
  GRADCHECK_ATOMIC(name, sort, result)         \
  GRADCHECK_ATOMIC(name##_block, sort, result) \
  GRADCHECK_ATOMIC(name##_system, sort, result)

GRADCHECK_ATOMICS(atomicAdd, gradcheck::plain_atomic<T>, old + value)
GRADCHECK_ATOMICS(atomicSub, gradcheck::plain_atomic<T>, old - value)
GRADCHECK_ATOMICS(atomicExch, gradcheck::plain_atomic<T>, value)
GRADCHECK_ATOMICS(atomicAnd, gradcheck::plain_atomic<T>, old& value)
GRADCHECK_ATOMICS(atomicOr, gradcheck::plain_atomic<T>, old | value)
GRADCHECK_ATOMICS(atomicXor, gradcheck::plain_atomic<T>, old ^ value)
GRADCHECK_ATOMICS(atomicInc, gradcheck::plain_atomic<T>, old >= value ? 0 : old + 1)
GRADCHECK_ATOMICS(atomicDec, gradcheck::plain_atomic<T>, old == 0 || old > value ? value : old - 1)
GRADCHECK_ATOMICS(atomicMin, gradcheck::Atomic::conditional, value < old ? value : old)
GRADCHECK_ATOMICS(atomicMax, gradcheck::Atomic::conditional, value > old ? value : old)
GRADCHECK_ATOMIC(gpuAtomicAdd, gradcheck::plain_atomic<T>, old + value)
GRADCHECK_ATOMIC(gpuAtomicAddNoReturn, gradcheck::plain_atomic<T>, old + value)
GRADCHECK_ATOMIC(gpuAtomicMul, gradcheck::plain_atomic<T>, old* value)
GRADCHECK_ATOMIC(gpuAtomicMin, gradcheck::Atomic::conditional, value != value || value < old ? value : old)
GRADCHECK_ATOMIC(gpuAtomicMax, gradcheck::Atomic::conditional, value != value || value > old ? value : old)

template <class T>
GRADCHECK_INLINE T atomicCAS(T* at, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return gradcheck::update(at, gradcheck::Atomic::conditional, [=](T old) { return old == expected ? value : old; });
}

#define atomicCAS_block atomicCAS
#define atomicCAS_system atomicCAS

namespace at::native {

template <class T, class Index>
GRADCHECK_INLINE void fastAtomicAdd(T* start, Index index, std::type_identity_t<Index>, std::type_identity_t<T> value,
                                    bool) {
  atomicAdd(start + index, value);
}

}  // namespace at::native
