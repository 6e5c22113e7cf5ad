// The parts of torch's C++ interface that behave differently in a checked build.
#pragma once
#include <deque>

namespace gradcheck {

// Our copy of TensorBase.h sends data_ptr<T> here.
template <class T>
GRADCHECK_INLINE T* typed_pointer_of(const at::TensorBase& tensor) {
  using Element = std::remove_cv_t<T>;
  constexpr auto wanted =
      c10::CppTypeToScalarType<std::conditional_t<std::is_same_v<Element, long long>, int64_t, Element>>::value;
  const auto found = tensor.scalar_type();
  if (found != wanted && !(c10::isQIntType(found) && c10::toUnderlying(found) == wanted))
    wrong_type(
        (std::string("expected scalar type ") + c10::toString(wanted) + " but found " + c10::toString(found)).c_str());
  return static_cast<T*>(tensor.mutable_data_ptr());
}

// The rewriter puts this where an array's own size is no bound: in `&array[i]`, and in `tile[0][i]` for all its rows.
template <class T>
constexpr decltype(auto) unbounded(T&& indexed) {
  if constexpr (std::is_array_v<std::remove_reference_t<T>>) return +indexed;
  else return std::forward<T>(indexed);
}

// The rewriter puts this around at::empty and its like, so that their line is known.
template <class T>
GRADCHECK_INLINE T blank(T made) {
  if constexpr (std::is_base_of_v<at::TensorBase, T>) left_blank(static_cast<const at::TensorBase*>(&made));
  return made;
}

}  // namespace gradcheck

namespace at {

// The rewriter gives these the place of their namesakes.
template <class F>
GRADCHECK_INLINE void gradcheck_parallel_for(int64_t begin, int64_t end, int64_t, const F& body) {
  auto chunk = [](void* body, int64_t first, int64_t last) { (*static_cast<const F*>(body))(first, last); };
  gradcheck::in_parallel(begin, end, chunk, const_cast<F*>(&body));
}

template <class T, class F, class Combine>
GRADCHECK_INLINE T gradcheck_parallel_reduce(int64_t begin, int64_t end, int64_t, T identity, const F& body,
                                             const Combine& combine) {
  std::deque<T> parts(std::max<int64_t>(end - begin, 0), identity);
  gradcheck_parallel_for(begin, end, 1,
                         [&](int64_t first, int64_t last) { parts[first - begin] = body(first, last, identity); });
  for (const T& part : parts) identity = combine(identity, part);
  return identity;
}

inline int gradcheck_get_num_threads() { return gradcheck::worker_count(); }
inline int gradcheck_get_thread_num() { return gradcheck::worker_number(); }

}  // namespace at

// torch declares this for nvcc alone.
namespace torch::headeronly {
template <class T>
struct RestrictPtrTraits {
  using PtrType = T*;
};
}  // namespace torch::headeronly

namespace at {
using torch::headeronly::RestrictPtrTraits;
}

// Many published extensions pass `x.type()` to AT_DISPATCH, which torch once took.
namespace detail {
template <class = void>
at::ScalarType scalar_type(const at::DeprecatedTypeProperties& type) {
  return type.scalarType();
}
}  // namespace detail
