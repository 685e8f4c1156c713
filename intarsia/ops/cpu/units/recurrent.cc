// Runs the layers that keep a state in place of keys and values.

#include "../convolution.h"
#include "../recurrent.h"
#include "handlers.h"

namespace {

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

}  // namespace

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
