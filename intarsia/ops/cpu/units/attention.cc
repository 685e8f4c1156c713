// Attends over a cache of the type whose code the build gives as TYPE.

#include "../dispatch.h"
#include "handlers.h"

namespace {

// The unnamed argument is the cache, which is the same buffer as the result `cache`.
ffi::Error attention(Floats q, Floats k, Floats v, ffi::AnyBuffer, Indices page_table, Indices kv_lens,
                     Indices query_starts, Indices last_visible, Indices layer, Indices window, Floats sinks,
                     ffi::Result<Floats> out, ffi::Result<ffi::AnyBuffer> cache, int32_t page_size,
                     int32_t first_key, float scale, float soft_cap) {
  auto cache_shape = cache->dimensions();
  int64_t layers = cache_shape[0];
  int64_t kv_heads = cache_shape[2];
  int64_t page_slots = cache_shape[4];
  int64_t seqs = kv_lens.element_count();
  int64_t max_pages = page_table.dimensions()[1];
  int64_t heads = q.dimensions()[1];
  int64_t dim = q.dimensions()[2];
  int64_t padded_dim = round_up(dim, kLanes);
  AttentionCall call{
      q.typed_data(), k.typed_data(), v.typed_data(),
      page_table.typed_data(), kv_lens.typed_data(), query_starts.typed_data(), last_visible.typed_data(),
      static_cast<char*>(cache->untyped_data()) + *layer.typed_data() * (cache->size_bytes() / layers),
      out->typed_data(),
      seqs, max_pages, heads, kv_heads, dim, padded_dim, page_size, page_slots, *window.typed_data(),
      scale, soft_cap, data_or_null(sinks), first_key,
  };
  call.is_latent = dim == 2 * k.dimensions()[2];
  attend<TypeCode{TYPE}>(call);
  clear_from(out, query_starts.typed_data()[seqs]);
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_attention, attention,
    ffi::Ffi::Bind()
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
        .Attr<int32_t>("page_size")
        .Attr<int32_t>("first_key")
        .Attr<float>("scale")
        .Attr<float>("soft_cap"));
