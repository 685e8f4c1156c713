// The kernels as XLA FFI handlers, and the few functions that Python calls directly.
//
// Each output is summed in an order that does not depend on the batch or the thread count.

#include "convolution.h"
#include "dispatch.h"
#include "recurrent.h"
#include "tokenwise.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

using Floats = ffi::Buffer<ffi::F32>;
using Indices = ffi::Buffer<ffi::S32>;
using Packed = ffi::Buffer<ffi::U8>;

// An optional argument that is absent is empty.
const float* data_or_null(const Floats& buffer) { return buffer.element_count() ? buffer.typed_data() : nullptr; }

// Padding is zeros, so that it is finite.
void clear_from(ffi::Result<Floats>& out, int64_t first_token) {
  int64_t tokens = out->dimensions()[0];
  int64_t width = out->element_count() / std::max<int64_t>(tokens, 1);
  for_each_line(tokens - first_token, width,
                [&](int64_t i) { std::fill_n(out->typed_data() + (first_token + i) * width, width, 0.f); });
}

// The panels are those of all layers, and of all experts.
ffi::Error matmul(Floats x, Packed panels, Packed sides, Indices first_matrix, Indices group_sizes,
                  ffi::Result<Floats> out, int32_t type, bool may_round) {
  Weights weights{type, panels.typed_data(), sides.typed_data(), x.dimensions()[1], out->dimensions()[1]};
  Batch batch{*first_matrix.typed_data(), group_sizes.typed_data(), int64_t(group_sizes.element_count())};
  multiply(weights, may_round, x.typed_data(), batch, out->typed_data());
  clear_from(out, batch.tokens());
  return ffi::Error::Success();
}

ffi::Error scaled_matmul(Floats x, Packed panels, Indices first_matrix, Indices group_sizes, ffi::Result<Floats> out,
                         int32_t type, int32_t group_size, int32_t scale_type, bool has_zero_points,
                         bool has_output_scales, bool may_round) {
  Grouping grouping{group_size, scale_type, has_zero_points, has_output_scales};
  ScaledStack stack{panels.typed_data(), x.dimensions()[1], out->dimensions()[1], grouping};
  Batch batch{*first_matrix.typed_data(), group_sizes.typed_data(), int64_t(group_sizes.element_count())};
  multiply_scaled(type, stack, may_round, x.typed_data(), batch, out->typed_data());
  clear_from(out, batch.tokens());
  return ffi::Error::Success();
}

ffi::Error take(Indices ids, Packed panels, Packed sides, ffi::Result<Floats> out, int32_t type, int32_t outputs) {
  Weights weights{type, panels.typed_data(), sides.typed_data(), out->dimensions()[1], outputs};
  take_rows(weights, ids.typed_data(), ids.element_count(), out->typed_data());
  return ffi::Error::Success();
}

// The unnamed argument is the cache, which is the same buffer as the result `cache`.
ffi::Error attention(Floats q, Floats k, Floats v, ffi::AnyBuffer, Indices page_table, Indices kv_lens,
                     Indices query_starts, Indices last_visible, Indices layer, Indices window, Floats sinks,
                     ffi::Result<Floats> out, ffi::Result<ffi::AnyBuffer> cache, int32_t type, int32_t page_size,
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
  attend(type, call);
  clear_from(out, query_starts.typed_data()[seqs]);
  return ffi::Error::Success();
}

// The unnamed argument is the pool of states, which is the same buffer as the result `states`.
ffi::Error recurrence(Floats q, Floats k, Floats v, Floats log_decay, Floats beta, Floats,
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
  call.run();
  clear_from(out, query_starts.typed_data()[seqs]);
  return ffi::Error::Success();
}

// The unnamed argument is the pool of inputs, which is the same buffer as the result `pool`.
ffi::Error convolution(Floats x, Floats filters, Floats, Indices query_starts, Indices reads, Indices writes,
                       Indices layer, ffi::Result<Floats> out, ffi::Result<Floats> pool) {
  int64_t seqs = reads.element_count();
  int64_t layer_size = pool->element_count() / pool->dimensions()[0];
  Convolution call{
      x.typed_data(), filters.typed_data(),
      query_starts.typed_data(), reads.typed_data(), writes.typed_data(),
      pool->typed_data() + *layer.typed_data() * layer_size,
      out->typed_data(),
      seqs, filters.dimensions()[0], filters.dimensions()[1],
  };
  call.run();
  clear_from(out, query_starts.typed_data()[seqs]);
  return ffi::Error::Success();
}

// Calls f(index, line, size, result) for each line along the last axis of `x`, and the same line of `out`.
template <class F> ffi::Error map_lines(const Floats& x, ffi::Result<Floats>& out, F f) {
  int64_t size = x.dimensions().back();
  int64_t out_size = out->dimensions().back();
  for_each_line(out->element_count() / out_size, size,
                [&](int64_t i) { f(i, x.typed_data() + i * size, size, out->typed_data() + i * out_size); });
  return ffi::Error::Success();
}

ffi::Error total(Floats x, ffi::Result<Floats> out) {
  return map_lines(x, out, [](int64_t, const float* line, int64_t size, float* result) {
    *result = sum_line(line, size, [](Vec v) { return v; });
  });
}

ffi::Error argmax(Floats x, ffi::Result<Indices> out) {
  int64_t size = x.dimensions().back();
  for_each_line(out->element_count(), size,
                [&](int64_t i) { out->typed_data()[i] = argmax_line(x.typed_data() + i * size, size); });
  return ffi::Error::Success();
}

ffi::Error rms_norm(Floats x, Floats scale, ffi::Result<Floats> out, float eps) {
  const float* scales = data_or_null(scale);
  return map_lines(x, out, [=](int64_t, const float* line, int64_t size, float* result) {
    rms_norm_line(line, size, eps, scales, result);
  });
}

ffi::Error rotate(Floats x, Floats table, ffi::Result<Floats> out) {
  int64_t tokens = x.dimensions()[0];
  int64_t heads = x.dimensions()[1];
  int64_t pairs = table.dimensions()[2];
  return map_lines(x, out, [&](int64_t index, const float* line, int64_t size, float* result) {
    const float* cosines = table.typed_data() + index / heads * pairs;
    rotate_line(line, size, cosines, cosines + tokens * pairs, pairs, result);
  });
}

ffi::Error activate(Floats x, ffi::Result<Floats> out, int32_t function, bool is_gated) {
  return map_lines(x, out, [=](int64_t, const float* line, int64_t size, float* result) {
    const float* ups = is_gated ? line + size / 2 : nullptr;
    activate_line(line, ups, is_gated ? size / 2 : size, Activation{function}, result);
  });
}

// The unnamed argument is the same buffer as the result `y`. A token whose slot is negative has no adapter.
ffi::Error add_lora(Floats x, Floats, Floats a, Floats b, Floats gains, Indices slot_of_token, Indices layer,
                    ffi::Result<Floats> y) {
  constexpr int kRanks = 4;  // these lines of the factors stay in L1 while a task's tokens pass
  constexpr int64_t kTaskTokens = 8;
  int64_t tokens = x.dimensions()[0];
  int64_t inputs = x.dimensions()[1];
  int64_t outputs = y->dimensions()[1];
  int64_t layers = a.dimensions()[1];
  int64_t rank = a.dimensions()[2];
  parallel_for(ceil_div(tokens, kTaskTokens), [&](int64_t task) {
    auto for_each_adapted = [&](auto f) {
      for (int64_t token = task * kTaskTokens; token < std::min(tokens, (task + 1) * kTaskTokens); ++token)
        if (int64_t slot = slot_of_token.typed_data()[token]; slot >= 0) f(token, slot * layers + *layer.typed_data());
    };
    for (int64_t first = 0; first < rank; first += kRanks)
      for_each_adapted([&](int64_t token, int64_t place) {
        int64_t line = place * rank + first;
        with_constant<kRanks>(rank - first, [&](auto ranks) {
          add_lora_line<ranks.value>(x.typed_data() + token * inputs, inputs, a.typed_data() + line * inputs,
                                     b.typed_data() + line * outputs, outputs, y->typed_data() + token * outputs);
        });
      });
    for_each_adapted([&](int64_t token, int64_t place) {
      gain_line(gains.typed_data() + place * outputs, outputs, y->typed_data() + token * outputs);
    });
  });
  return ffi::Error::Success();
}

// Leaves its result unwritten, so that a page of the cache takes physical memory only once it is used.
ffi::Error reserve(ffi::Result<ffi::AnyBuffer>) { return ffi::Error::Success(); }

}  // namespace

extern "C" {

int intarsia_lanes() { return kLanes; }
int intarsia_panel_width() { return kPanel; }
int intarsia_has_bfloat16_dots() { return kHasBFloatDots; }
void intarsia_start(int threads) { thread_pool = new ThreadPool(threads); }

// Of one panel, and of its side array.
void intarsia_panel_bytes(int32_t type, int64_t depth, int64_t* bytes) {
  with_panel(type, [=](auto kind) {
    bytes[0] = decltype(kind)::Type::bytes(ceil_div(depth, 2));
    bytes[1] = decltype(kind)::Type::side_bytes(ceil_div(depth, 2));
  });
}

void intarsia_pack(int32_t type, const void* matrix, int64_t width, int64_t depth, uint8_t* panels, uint8_t* sides) {
  pack(type, matrix, width, depth, panels, sides);
}

void intarsia_unpack(int32_t type, const uint8_t* panels, const uint8_t* sides, int64_t width, int64_t depth,
                     float* matrix) {
  Weights weights{type, panels, sides, depth, width};
  for (int32_t output = 0; output < width; ++output) take_rows(weights, &output, 1, matrix + output * depth);
}

// The codes are one to a byte. `zero_points` and `output_scales` may be null.
void intarsia_pack_scaled(int32_t type, int32_t scale_type, int64_t width, int64_t depth, int64_t group_size,
                          const uint8_t* codes, const uint8_t* scales, const uint8_t* zero_points,
                          const float* output_scales, uint8_t* panels) {
  Grouping grouping{group_size, scale_type, zero_points != nullptr, output_scales != nullptr};
  pack_scaled(type, {codes, width, depth}, grouping, scales, zero_points, output_scales, panels);
}

}  // extern "C"

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_matmul, matmul,
    ffi::Ffi::Bind()
        .Arg<Floats>()          // x
        .Arg<Packed>()          // panels
        .Arg<Packed>()          // sides
        .Arg<Indices>()         // first_matrix
        .Arg<Indices>()         // group_sizes
        .Ret<Floats>()          // out
        .Attr<int32_t>("type")
        .Attr<bool>("may_round"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_scaled_matmul, scaled_matmul,
    ffi::Ffi::Bind()
        .Arg<Floats>()          // x
        .Arg<Packed>()          // panels
        .Arg<Indices>()         // first_matrix
        .Arg<Indices>()         // group_sizes
        .Ret<Floats>()          // out
        .Attr<int32_t>("type")
        .Attr<int32_t>("group_size")
        .Attr<int32_t>("scale_type")
        .Attr<bool>("has_zero_points")
        .Attr<bool>("has_output_scales")
        .Attr<bool>("may_round"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_take, take,
    ffi::Ffi::Bind()
        .Arg<Indices>()         // ids
        .Arg<Packed>()          // panels
        .Arg<Packed>()          // sides
        .Ret<Floats>()          // out
        .Attr<int32_t>("type")
        .Attr<int32_t>("outputs"));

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
        .Attr<int32_t>("type")
        .Attr<int32_t>("page_size")
        .Attr<int32_t>("first_key")
        .Attr<float>("scale")
        .Attr<float>("soft_cap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_recurrence, recurrence,
    ffi::Ffi::Bind()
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

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_convolution, convolution,
    ffi::Ffi::Bind()
        .Arg<Floats>()          // x
        .Arg<Floats>()          // filters
        .Arg<Floats>()          // pool
        .Arg<Indices>()         // query_starts
        .Arg<Indices>()         // reads
        .Arg<Indices>()         // writes
        .Arg<Indices>()         // layer
        .Ret<Floats>()          // out
        .Ret<Floats>());        // pool

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_add_lora, add_lora,
    ffi::Ffi::Bind()
        .Arg<Floats>()          // x
        .Arg<Floats>()          // y
        .Arg<Floats>()          // a
        .Arg<Floats>()          // b
        .Arg<Floats>()          // gains
        .Arg<Indices>()         // slot_of_token
        .Arg<Indices>()         // layer
        .Ret<Floats>());        // y

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_total, total, ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_argmax, argmax, ffi::Ffi::Bind().Arg<Floats>().Ret<Indices>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_rms_norm, rms_norm,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Ret<Floats>().Attr<float>("eps"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_rotate, rotate, ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_activate, activate,
    ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>().Attr<int32_t>("function").Attr<bool>("is_gated"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_reserve, reserve, ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());
