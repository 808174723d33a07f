// Adds to each rank's array that of the rank before it, in one kernel of one block.
#include <jax_rocm_ar.h>

#include <limits>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using jax_rocm_ar::ThreadCount;
using jax_rocm_ar::ThreadIndex;

constexpr uint32_t kArrived = 0, kRead = 1;
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

JRA_DEVICE bool Exchange(const jax_rocm_ar::Peers& peers, const float* x, float* y, size_t count) {
  if (!peers.ok() || count > peers.bytes() / sizeof(float)) return false;
  const uint32_t next = (peers.rank() + 1) % peers.size();
  const uint32_t previous = (peers.rank() + peers.size() - 1) % peers.size();

  float* outbox = peers.Data<float>(next);
  for (size_t i = ThreadIndex(); i < count; i += ThreadCount()) outbox[i] = x[i];
  if (!peers.Add(next, kArrived) || !peers.Wait(kArrived)) return false;

  const float* inbox = peers.Data<float>(peers.rank());
  for (size_t i = ThreadIndex(); i < count; i += ThreadCount()) y[i] = x[i] + inbox[i];
  // The next call overwrites the outbox, so this one ends only when that has been read.
  return peers.Add(previous, kRead) && peers.Wait(kRead);
}

#if defined(__CUDACC__) || defined(__HIP__)
__global__
#endif
    void AddNeighbour(const void* table, const float* x, float* y, size_t count) {
  if (Exchange(jax_rocm_ar::Peers(table), x, y, count)) return;
  for (size_t i = ThreadIndex(); i < count; i += ThreadCount()) y[i] = kNaN;
}

using Table = ffi::Buffer<ffi::U32>;
using Floats = ffi::Buffer<ffi::F32>;

#if defined(__CUDACC__) || defined(__HIP__)

#if defined(__HIP__)
using Stream = hipStream_t;
bool Launched() { return hipGetLastError() == hipSuccess; }
#else
using Stream = cudaStream_t;
bool Launched() { return cudaGetLastError() == cudaSuccess; }
#endif

ffi::Error Call(Stream stream, Table table, Floats x, ffi::Result<Floats> y) {
  AddNeighbour<<<1, 256, 0, stream>>>(table.typed_data(), x.typed_data(), y->typed_data(),
                                      x.element_count());
  return Launched() ? ffi::Error::Success() : ffi::Error::Internal("the launch failed");
}

auto Binding() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>(); }

#else

ffi::Error Call(Table table, Floats x, ffi::Result<Floats> y) {
  AddNeighbour(table.typed_data(), x.typed_data(), y->typed_data(), x.element_count());
  return ffi::Error::Success();
}

auto Binding() { return ffi::Ffi::Bind(); }

#endif

XLA_FFI_DEFINE_HANDLER_SYMBOL(add_neighbour, Call,
                              Binding().Arg<Table>().Arg<Floats>().Ret<Floats>());
