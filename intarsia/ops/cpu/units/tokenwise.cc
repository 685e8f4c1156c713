// Has the kernels that every model needs, and tells Python how the other units lay their arrays out.

#include "../dispatch.h"
#include "../tokenwise.h"
#include "handlers.h"

namespace {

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

ffi::Error combine(Floats y, Indices places, Floats weights, ffi::Result<Floats> out) {
  int64_t tokens = places.dimensions()[0];
  int64_t top_k = places.dimensions()[1];
  int64_t size = y.dimensions()[1];
  for_each_line(tokens, top_k * size, [&](int64_t token) {
    combine_lines(y.typed_data(), size, places.typed_data() + token * top_k, weights.typed_data() + token * top_k, top_k,
                  out->typed_data() + token * size);
  });
  return ffi::Error::Success();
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

// Of one panel, and of its side array.
void intarsia_panel_bytes(int32_t type, int64_t depth, int64_t* bytes) {
  with_constant<kInt8 + 1>(type + 1, [=](auto number) {
    using Panel = PanelOf<TypeCode{number - 1}>;
    bytes[0] = Panel::bytes(ceil_div(depth, Panel::kDepths));
    bytes[1] = Panel::side_bytes(ceil_div(depth, Panel::kDepths));
  });
}

}  // extern "C"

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

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_combine, combine,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Indices>().Arg<Floats>().Ret<Floats>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_reserve, reserve, ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());
