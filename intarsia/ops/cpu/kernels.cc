// Matmul on packed weights and ragged paged attention, as XLA FFI handlers.
//
// Each output is summed in an order that does not depend on the batch or the thread count.

#include "attention.h"
#include "matmul.h"

namespace {

using Floats = ffi::Buffer<ffi::F32>;
using Indices = ffi::Buffer<ffi::S32>;

ffi::Error matmul(ffi::ThreadPool pool, Floats x, ffi::AnyBuffer weights, Indices layer, Indices live,
                  ffi::Result<Floats> out, int32_t type, bool may_round) {
  int64_t rows = *live.typed_data(), depth = x.dimensions()[1], width = out->dimensions()[1];
  auto run = [&](auto element) {
    auto* stack = static_cast<const decltype(element)*>(weights.untyped_data());
    int64_t matrix = ceil_div(width, kPanel) * kPanel * depth;
    auto* own = stack + *layer.typed_data() * matrix;
    if constexpr (std::is_same_v<decltype(element), BFloat>)
      if (may_round) return multiply_rounded(&pool, x.typed_data(), own, out->typed_data(), rows, depth, width);
    multiply(&pool, x.typed_data(), own, out->typed_data(), rows, depth, width);
  };
  type == 3 ? run(int8_t{}) : with_type(type, run);
  std::fill(out->typed_data() + rows * width, out->typed_data() + out->element_count(), 0.f);
  return ffi::Error::Success();
}

ffi::Error attention(ffi::ThreadPool pool, Floats q, Floats k, Floats v, ffi::AnyBuffer, Indices page_table,
                     Indices kv_lens, Indices query_starts, Indices last_visible, Indices layer, Indices window,
                     ffi::Result<Floats> out, ffi::Result<ffi::AnyBuffer> cache, int32_t type, int32_t page_size,
                     float scale, float soft_cap) {
  auto shape = cache->dimensions();  // layers, pages, KV heads, 2, slots, padded_dim
  int64_t seqs = kv_lens.element_count(), heads = q.dimensions()[1], dim = q.dimensions()[2];
  with_type(type, [&](auto element) {
    using T = decltype(element);
    T* pages = static_cast<T*>(cache->untyped_data()) + *layer.typed_data() * (cache->element_count() / shape[0]);
    Attention<T>{q.typed_data(), k.typed_data(), v.typed_data(), page_table.typed_data(), kv_lens.typed_data(),
                 query_starts.typed_data(), last_visible.typed_data(), pages, out->typed_data(), seqs,
                 page_table.dimensions()[1], heads, shape[2], dim, shape[5], page_size, shape[4],
                 *window.typed_data(), scale, soft_cap}.run(&pool);
  });
  float* padding = out->typed_data() + query_starts.typed_data()[seqs] * heads * dim;
  std::fill(padding, out->typed_data() + out->element_count(), 0.f);
  return ffi::Error::Success();
}

// Leaves its result unwritten, so the system backs a page of the cache only once it is used.
ffi::Error reserve(ffi::Result<ffi::AnyBuffer>) { return ffi::Error::Success(); }

}  // namespace

extern "C" int intarsia_lanes() { return kLanes; }
extern "C" int intarsia_panel_width() { return kPanel; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_matmul, matmul,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Indices>().Arg<Indices>()
        .Ret<Floats>().Attr<int32_t>("type").Attr<bool>("may_round"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_attention, attention,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<ffi::AnyBuffer>()
        .Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<Indices>()
        .Ret<Floats>().Ret<ffi::AnyBuffer>()
        .Attr<int32_t>("type").Attr<int32_t>("page_size").Attr<float>("scale").Attr<float>("soft_cap"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_reserve, reserve, ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());
