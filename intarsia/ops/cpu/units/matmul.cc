// Multiplies by, and looks rows up in, weights of the type whose code the build gives as TYPE.

#include "../dispatch.h"
#include "handlers.h"

namespace {

using Panel = PanelOf<TypeCode{TYPE}>;

// The panels are those of all layers, and of all experts.
ffi::Error matmul(Floats x, Packed panels, Packed sides, Indices first_matrix, Indices group_sizes,
                  ffi::Result<Floats> out, bool may_round) {
  Stack<Panel> weights{panels.typed_data(), sides.typed_data(), x.dimensions()[1], out->dimensions()[1]};
  Batch batch{*first_matrix.typed_data(), group_sizes.typed_data(), int64_t(group_sizes.element_count())};
  multiply(weights, may_round, x.typed_data(), batch, out->typed_data());
  clear_from(out, batch.tokens());
  return ffi::Error::Success();
}

ffi::Error take(Indices ids, Packed panels, Packed sides, ffi::Result<Floats> out, int32_t outputs) {
  Stack<Panel> weights{panels.typed_data(), sides.typed_data(), out->dimensions()[1], outputs};
  take_rows(weights, ids.typed_data(), ids.element_count(), out->typed_data());
  return ffi::Error::Success();
}

}  // namespace

extern "C" {

void intarsia_pack(const void* matrix, int64_t width, int64_t depth, uint8_t* panels, uint8_t* sides) {
  pack<Panel>(matrix, width, depth, panels, sides);
}

void intarsia_unpack(const uint8_t* panels, const uint8_t* sides, int64_t width, int64_t depth, float* matrix) {
  Stack<Panel> weights{panels, sides, depth, width};
  for (int32_t output = 0; output < width; ++output) take_rows(weights, &output, 1, matrix + output * depth);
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
        .Attr<bool>("may_round"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_take, take,
    ffi::Ffi::Bind()
        .Arg<Indices>()         // ids
        .Arg<Packed>()          // panels
        .Arg<Packed>()          // sides
        .Ret<Floats>()          // out
        .Attr<int32_t>("outputs"));
