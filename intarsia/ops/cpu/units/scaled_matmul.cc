// Multiplies by a quantized checkpoint's weights, whose codes have the type that the build gives as TYPE.

#include "../dispatch.h"
#include "handlers.h"

namespace {

using Codes = CodesOf<TypeCode{TYPE}>;

ffi::Error scaled_matmul(Floats x, Packed panels, Indices first_matrix, Indices group_sizes, ffi::Result<Floats> out,
                         int32_t group_size, int32_t scale_type, bool has_zero_points, bool has_output_scales,
                         bool may_round) {
  Grouping grouping{group_size, scale_type, has_zero_points, has_output_scales};
  ScaledStack stack{panels.typed_data(), x.dimensions()[1], out->dimensions()[1], grouping};
  Batch batch{*first_matrix.typed_data(), group_sizes.typed_data(), int64_t(group_sizes.element_count())};
  multiply_scaled<Codes>(stack, may_round, x.typed_data(), batch, out->typed_data());
  clear_from(out, batch.tokens());
  return ffi::Error::Success();
}

}  // namespace

extern "C" {

// The codes are one to a byte. `zero_points` and `output_scales` may be null.
void intarsia_pack_scaled(int32_t scale_type, int64_t width, int64_t depth, int64_t group_size,
                          const uint8_t* codes, const uint8_t* scales, const uint8_t* zero_points,
                          const float* output_scales, uint8_t* panels) {
  Grouping grouping{group_size, scale_type, zero_points != nullptr, output_scales != nullptr};
  pack_scaled<Codes>({codes, width, depth}, grouping, scales, zero_points, output_scales, panels);
}

}  // extern "C"

XLA_FFI_DEFINE_HANDLER_SYMBOL(intarsia_scaled_matmul, scaled_matmul,
    ffi::Ffi::Bind()
        .Arg<Floats>()          // x
        .Arg<Packed>()          // panels
        .Arg<Indices>()         // first_matrix
        .Arg<Indices>()         // group_sizes
        .Ret<Floats>()          // out
        .Attr<int32_t>("group_size")
        .Attr<int32_t>("scale_type")
        .Attr<bool>("has_zero_points")
        .Attr<bool>("has_output_scales")
        .Attr<bool>("may_round"));
