// What the units share. A unit is a few kernels as XLA FFI handlers, and is built only if a model needs it.
//
// Each output is summed in an order that does not depend on the batch or the thread count.

#pragma once

#include "../threads.h"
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

}  // namespace

// The first unit that is loaded makes the pool of threads, and each later one is given it.
extern "C" void* intarsia_start(void* pool, int threads) {
  return thread_pool = pool ? static_cast<ThreadPool*>(pool) : new ThreadPool(threads);
}
