// Matmul on packed weights, ragged paged attention and the gated recurrence, as XLA FFI handlers.
//
// Each output is summed in an order that does not depend on the batch or the thread count.

#include "attention.h"
#include "matmul.h"
#include "recurrent.h"

namespace {

using Floats = ffi::Buffer<ffi::F32>;
using Indices = ffi::Buffer<ffi::S32>;

// An optional argument that is absent is empty.
const float* data_or_null(const Floats& buffer) { return buffer.element_count() ? buffer.typed_data() : nullptr; }

// `weights` has the matrices of all layers, and of all experts. Tokens that are in no group get zeros.
ffi::Error matmul(ffi::ThreadPool pool, Floats x, ffi::AnyBuffer weights, Indices first_matrix, Indices group_sizes,
                  ffi::Result<Floats> out, int32_t type, bool may_round) {
  auto blocks = cut_into_blocks(*first_matrix.typed_data(), group_sizes.typed_data(), group_sizes.element_count());
  int64_t tokens = blocks.empty() ? 0 : blocks.back().start + blocks.back().tokens;
  int64_t depth = x.dimensions()[1];
  int64_t width = out->dimensions()[1];
  auto run = [&](auto element) {
    using T = decltype(element);
    const T* stack = static_cast<const T*>(weights.untyped_data());
    if constexpr (std::is_same_v<T, BFloat>) {
      if (may_round) {
        return multiply_rounded(&pool, x.typed_data(), stack, out->typed_data(), blocks, tokens, depth, width);
      }
    }
    multiply(&pool, x.typed_data(), stack, out->typed_data(), blocks, depth, width);
  };
  if (type == kInt8) {
    run(int8_t{});
  } else {
    with_type(type, run);
  }
  float* padding = out->typed_data() + tokens * width;
  std::fill(padding, out->typed_data() + out->element_count(), 0.f);
  return ffi::Error::Success();
}

// The unnamed argument is the cache, which is the same buffer as the result `cache`.
ffi::Error attention(ffi::ThreadPool pool, Floats q, Floats k, Floats v, ffi::AnyBuffer, Indices page_table,
                     Indices kv_lens, Indices query_starts, Indices last_visible, Indices layer, Indices window,
                     Floats sinks, ffi::Result<Floats> out, ffi::Result<ffi::AnyBuffer> cache, int32_t type,
                     int32_t page_size, float scale, float soft_cap) {
  auto cache_shape = cache->dimensions();
  int64_t layers = cache_shape[0];
  int64_t kv_heads = cache_shape[2];
  int64_t page_slots = cache_shape[4];
  int64_t padded_dim = cache_shape[5];
  int64_t layer_size = cache->element_count() / layers;
  int64_t seqs = kv_lens.element_count();
  int64_t max_pages = page_table.dimensions()[1];
  int64_t heads = q.dimensions()[1];
  int64_t dim = q.dimensions()[2];

  with_type(type, [&](auto element) {
    using T = decltype(element);
    T* layer_cache = static_cast<T*>(cache->untyped_data()) + *layer.typed_data() * layer_size;
    Attention<T> call{
        q.typed_data(), k.typed_data(), v.typed_data(),
        page_table.typed_data(), kv_lens.typed_data(), query_starts.typed_data(), last_visible.typed_data(),
        layer_cache,
        out->typed_data(),
        seqs, max_pages, heads, kv_heads, dim, padded_dim, page_size, page_slots, *window.typed_data(),
        scale, soft_cap, data_or_null(sinks),
    };
    call.run(&pool);
  });

  int64_t live_tokens = query_starts.typed_data()[seqs];
  float* padding = out->typed_data() + live_tokens * heads * dim;
  std::fill(padding, out->typed_data() + out->element_count(), 0.f);
  return ffi::Error::Success();
}

// The unnamed argument is the pool of states, which is the same buffer as the result `states`.
ffi::Error recurrence(ffi::ThreadPool pool, Floats q, Floats k, Floats v, Floats log_decay, Floats beta, Floats,
                      Indices query_starts, Indices reads, Indices writes, Indices layer, ffi::Result<Floats> out,
                      ffi::Result<Floats> states) {
  int64_t seqs = reads.element_count();
  int64_t heads = v.dimensions()[1];
  int64_t value_dim = v.dimensions()[2];
  int64_t layer_size = states->element_count() / states->dimensions()[0];
  Recurrence call{
      q.typed_data(), k.typed_data(), v.typed_data(), log_decay.typed_data(), data_or_null(beta),
      query_starts.typed_data(), reads.typed_data(), writes.typed_data(),
      states->typed_data() + *layer.typed_data() * layer_size,
      out->typed_data(),
      seqs, heads, k.dimensions()[1], k.dimensions()[2], value_dim,
  };
  call.run(&pool);

  float* padding = out->typed_data() + query_starts.typed_data()[seqs] * heads * value_dim;
  std::fill(padding, out->typed_data() + out->element_count(), 0.f);
  return ffi::Error::Success();
}

// Leaves its result unwritten, so that a page of the cache takes physical memory only once it is used.
ffi::Error reserve(ffi::Result<ffi::AnyBuffer>) { return ffi::Error::Success(); }

}  // namespace

extern "C" int intarsia_lanes() { return kLanes; }
extern "C" int intarsia_panel_width() { return kPanel; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_matmul, matmul,
    ffi::Ffi::Bind()
        .Ctx<ffi::ThreadPool>()
        .Arg<Floats>()          // x
        .Arg<ffi::AnyBuffer>()  // weights
        .Arg<Indices>()         // first_matrix
        .Arg<Indices>()         // group_sizes
        .Ret<Floats>()          // out
        .Attr<int32_t>("type")
        .Attr<bool>("may_round"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_attention, attention,
    ffi::Ffi::Bind()
        .Ctx<ffi::ThreadPool>()
        .Arg<Floats>()          // q
        .Arg<Floats>()          // k
        .Arg<Floats>()          // v
        .Arg<ffi::AnyBuffer>()  // cache
        .Arg<Indices>()         // page_table
        .Arg<Indices>()         // kv_lens
        .Arg<Indices>()         // query_starts
        .Arg<Indices>()         // last_visible
        .Arg<Indices>()         // layer
        .Arg<Indices>()         // window
        .Arg<Floats>()          // sinks
        .Ret<Floats>()          // out
        .Ret<ffi::AnyBuffer>()  // cache
        .Attr<int32_t>("type")
        .Attr<int32_t>("page_size")
        .Attr<float>("scale")
        .Attr<float>("soft_cap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_recurrence, recurrence,
    ffi::Ffi::Bind()
        .Ctx<ffi::ThreadPool>()
        .Arg<Floats>()          // q
        .Arg<Floats>()          // k
        .Arg<Floats>()          // v
        .Arg<Floats>()          // log_decay
        .Arg<Floats>()          // beta
        .Arg<Floats>()          // states
        .Arg<Indices>()         // query_starts
        .Arg<Indices>()         // reads
        .Arg<Indices>()         // writes
        .Arg<Indices>()         // layer
        .Ret<Floats>()          // out
        .Ret<Floats>());        // states

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_reserve, reserve, ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());
