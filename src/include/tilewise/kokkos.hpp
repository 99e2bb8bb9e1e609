// Tilewise on Kokkos Views, in any layout. Header-only.
//
//   tilewise::attention(space, q, k, v, out, options);
//   tilewise::attention_backward(space, q, k, v, out, gradients, options);
//   tilewise::cache_append(space, k, v, k_cache, v_cache, kv_lengths, append_options);
//
// Like a Kokkos kernel, a call is ordered on `space`. A View also stands wherever a Tensor does:
//
//   options.lse = lse;
//   options.kv_lengths = lengths;
//   const tilewise::Gradients gradients{d_out, d_q, d_k, d_v};
#ifndef TILEWISE_KOKKOS_HPP
#define TILEWISE_KOKKOS_HPP

#include <Kokkos_Core.hpp>
#include <map>
#include <mutex>
#include <tilewise/tilewise.hpp>
#include <type_traits>
#include <utility>

namespace tilewise {
namespace detail {

template <class Space>
inline constexpr bool kHasHostMemory =
    Kokkos::SpaceAccessibility<Kokkos::DefaultHostExecutionSpace,
                               typename Space::memory_space>::accessible;

// GPU spaces are told apart by their members, so this header needs no vendor's macros or types.
template <class Space, class = void>
struct SpaceTraits {
  static_assert(kHasHostMemory<Space>,
                "Tilewise runs on host, CUDA and HIP execution spaces. For another, such as SYCL, "
                "pass Kokkos::DefaultHostExecutionSpace() and Views that the host can reach");
  static constexpr bool kIsHost = true;
  static Device device(const Space& /*space*/) { return cpu(); }
  static void* stream(const Space& /*space*/) { return nullptr; }
};

template <class Space>
struct SpaceTraits<Space, decltype(void(std::declval<Space>().cuda_stream()))> {
  static constexpr bool kIsHost = false;
  static Device device(const Space& space) { return cuda(space.cuda_device()); }
  static void* stream(const Space& space) { return space.cuda_stream(); }
};

template <class Space>
struct SpaceTraits<Space, decltype(void(std::declval<Space>().hip_stream()))> {
  static constexpr bool kIsHost = false;
  static Device device(const Space& space) { return hip(space.hip_device()); }
  static void* stream(const Space& space) { return space.hip_stream(); }
};

// Kokkos's half_t and bhalf_t are float where a build has no such type, and need no entry then.
template <class T>
constexpr tw_dtype element_dtype() {
#if KOKKOS_VERSION >= 30700
  if (sizeof(T) == 2 && std::is_same_v<T, Kokkos::Experimental::half_t>) return TW_FLOAT16;
  if (sizeof(T) == 2 && std::is_same_v<T, Kokkos::Experimental::bhalf_t>) return TW_BFLOAT16;
#endif
  return dtype_of<T>;
}

template <class Space>
Context context_of(const Space& space) {
  // Where the only host space is Serial, that is no wish for one thread.
  const bool every_core =
      !SpaceTraits<Space>::kIsHost || Kokkos::DefaultHostExecutionSpace().concurrency() == 1;
  const int threads = every_core ? 0 : space.concurrency();
  const Device device = SpaceTraits<Space>::device(space);
  static std::mutex mutex;
  static std::map<std::pair<int, int>, Context> contexts;
  const std::scoped_lock lock(mutex);
  return contexts.try_emplace({device.index, threads}, device, threads).first->second;
}

// Makes `workspace` large enough for a plan, and orders the call after the space's earlier work.
template <class Space, class Workspace>
Launch launch_on(const Space& space, const Plan& plan, Workspace& workspace) {
  if (plan.workspace_bytes > workspace.size()) {
    workspace = Workspace(Kokkos::view_alloc(Kokkos::WithoutInitializing, "tilewise::workspace"),
                          plan.workspace_bytes);
  }
  if (SpaceTraits<Space>::kIsHost) space.fence();
  return {SpaceTraits<Space>::stream(space), workspace.data(), workspace.size()};
}

}  // namespace detail

// A View as a Tensor on this space's device. A View that is given bare is taken to be on the
// default device of its own execution space.
template <class Space, class View>
Tensor tensor(const Space& space, const View& view) {
  using Element = typename View::non_const_value_type;
  constexpr int kRank = View::rank;
  static_assert(Kokkos::SpaceAccessibility<Space, typename View::memory_space>::accessible,
                "the execution space cannot reach this View");
  static_assert(kRank <= TW_MAX_RANK, "a Tensor has at most four axes");
  static_assert(detail::element_dtype<Element>() != TW_ABSENT,
                "specialise tilewise::dtype_of for this type");
  Tensor result;
  result.data = const_cast<Element*>(view.data());
  result.device = detail::SpaceTraits<Space>::device(space);
  result.dtype = detail::element_dtype<Element>();
  result.rank = kRank;
  for (int axis = 0; axis < kRank; ++axis) {
    result.shape[axis] = static_cast<std::int64_t>(view.extent(axis));
    result.strides[axis] = static_cast<std::int64_t>(view.stride(axis));
  }
  return result;
}

template <class View>
struct ArrayTraits<View, std::enable_if_t<Kokkos::is_view<View>::value>> {
  static tw_tensor describe(const View& view) {
    return tensor(typename View::execution_space(), view);
  }
};

// q (B, Sq, H, D), k (B, Sk, Hk, D), v (B, Sk, Hk, Dv) -> out (B, Sq, H, Dv).
//
// `workspace` is grown when the call needs more. Keep it between calls: freeing a View fences.
template <class Space, class Q, class K, class V, class Out>
void attention(const Space& space, const Q& q, const K& k, const V& v, const Out& out,
               const Options& options,
               Kokkos::View<char*, typename Space::memory_space>& workspace) {
  static_assert(!std::is_const_v<typename Out::value_type>, "out must be writable");
  const Context context = detail::context_of(space);
  const Tensor tq = tensor(space, q);
  const Tensor tk = tensor(space, k);
  const Tensor tv = tensor(space, v);
  const Tensor tout = tensor(space, out);
  const Plan plan = context.plan(tq, tk, tv, tout, options);
  context.attention(tq, tk, tv, tout, options, detail::launch_on(space, plan, workspace));
}

template <class Space, class Q, class K, class V, class Out>
void attention(const Space& space, const Q& q, const K& k, const V& v, const Out& out,
               const Options& options = {}) {
  Kokkos::View<char*, typename Space::memory_space> workspace;
  attention(space, q, k, v, out, options, workspace);
  if (workspace.size() != 0) space.fence();
}

// `out` and `options`, with options.lse, are those of the forward call. One workspace can serve
// both.
template <class Space, class Q, class K, class V, class Out>
void attention_backward(const Space& space, const Q& q, const K& k, const V& v, const Out& out,
                        const Gradients& gradients, const Options& options,
                        Kokkos::View<char*, typename Space::memory_space>& workspace) {
  const Context context = detail::context_of(space);
  const Tensor tq = tensor(space, q);
  const Tensor tk = tensor(space, k);
  const Tensor tv = tensor(space, v);
  const Tensor tout = tensor(space, out);
  const Plan plan = context.plan_backward(tq, tk, tv, tout, gradients, options);
  context.attention_backward(tq, tk, tv, tout, gradients, options,
                             detail::launch_on(space, plan, workspace));
}

template <class Space, class Q, class K, class V, class Out>
void attention_backward(const Space& space, const Q& q, const K& k, const V& v, const Out& out,
                        const Gradients& gradients, const Options& options) {
  Kokkos::View<char*, typename Space::memory_space> workspace;
  attention_backward(space, q, k, v, out, gradients, options, workspace);
  if (workspace.size() != 0) space.fence();
}

// Makes k and v the last keys and values of each sequence. kv_lengths already counts them.
template <class Space, class K, class V, class KCache, class VCache, class Lengths>
void cache_append(const Space& space, const K& k, const V& v, const KCache& k_cache,
                  const VCache& v_cache, const Lengths& kv_lengths,
                  const AppendOptions& options = {}) {
  static_assert(!std::is_const_v<typename KCache::value_type> &&
                    !std::is_const_v<typename VCache::value_type>,
                "the cache must be writable");
  if (detail::SpaceTraits<Space>::kIsHost) space.fence();
  detail::context_of(space).cache_append(tensor(space, k), tensor(space, v), tensor(space, k_cache),
                                         tensor(space, v_cache), tensor(space, kv_lengths), options,
                                         detail::SpaceTraits<Space>::stream(space));
}

template <class Space>
void build_block_mask(const Space& space, const BlockMask& mask, const MaskSource& source) {
  if (detail::SpaceTraits<Space>::kIsHost) space.fence();
  detail::context_of(space).build_block_mask(mask, source,
                                             detail::SpaceTraits<Space>::stream(space));
}

}  // namespace tilewise

#endif  // TILEWISE_KOKKOS_HPP
