// Shows the first NVIDIA GPU to XLA as $JRA_TEST_DEVICES devices, so that one process can run
// several ranks on it. Preload it; tools/one_gpu_tests.sh shows how.
//
// XLA's plugin looks the driver's functions up with dlsym, and gets some of ours. Every other
// library sees the real driver, and nothing changes on the GPU.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int DeviceCount(void) { return atoi(getenv("JRA_TEST_DEVICES")); }

static int GetCount(int* count) {
  *count = DeviceCount();
  return 0;
}

static _Thread_local int ordinal_of_thread;

static int GetDevice(int* device, int ordinal) {
  ordinal_of_thread = ordinal;
  *device = 0;
  return 0;
}

// XLA starts its devices side by side. It files their one context under the first to retain it, and
// later looks for it under device 0, so the others hold back.
static int (*real_retain_context)(void**, int);

static int RetainContext(void** context, int device) {
  static atomic_bool is_retained;
  if (ordinal_of_thread != 0) {
    for (int waited_ms = 0; !is_retained && waited_ms < 20000; ++waited_ms) usleep(1000);
    usleep(100 * 1000);  // The filing follows the return.
  }
  const int status = real_retain_context(context, device);
  is_retained = 1;
  return status;
}

static int CanAccessPeer(int* can, int device, int peer) {
  *can = 1;
  return 0;
}

struct MemoryAccess {
  int location_type, device, flags;
};
static int (*real_set_access)(uint64_t, size_t, const struct MemoryAccess*, size_t);

static int SetAccess(uint64_t address, size_t bytes, const struct MemoryAccess* list, size_t n) {
  const struct MemoryAccess only = {list->location_type, 0, list->flags};
  return real_set_access(address, bytes, &only, 1);
}

// XLA uses its own all-reduce kernel only on GPUs with NVLink, which it asks NVML about.
struct NvmlField {
  unsigned id, scope;
  int64_t time, latency;
  int type, status;
  uint64_t value;
};

static int GetLinkCount(void* gpu, int fields, struct NvmlField* field) {
  enum { kUnsignedInt = 1, kLinksOfHopper = 18 };
  field->type = kUnsignedInt;
  field->status = 0;
  field->value = kLinksOfHopper;
  return 0;
}

static int GetLinkState(void* gpu, unsigned link, unsigned* is_active) {
  *is_active = 1;
  return 0;
}

static int GetLinkCapability(void* gpu, unsigned link, int capability, unsigned* has_it) {
  return GetLinkState(gpu, link, has_it);
}

// The GPU has 32 queues, and XLA starts each device with 18 streams. One that waited for a rank in
// the queue of that rank's peer would deadlock, so each device's 18 are one stream.
static int (*real_create_stream)(void**, unsigned, int);

static int CreateStreamWithPriority(void** stream, unsigned flags, int priority) {
  enum { kStreamsOfADevice = 18, kNonBlocking = 1 };
  static atomic_int created;
  static void* shared;
  const int index = created++;
  if (index >= DeviceCount() * kStreamsOfADevice)
    return real_create_stream(stream, flags, priority);
  const int status = index % kStreamsOfADevice ? 0 : real_create_stream(&shared, kNonBlocking, 0);
  *stream = shared;
  return status;
}

static int CreateStream(void** stream, unsigned flags) {
  return CreateStreamWithPriority(stream, flags, 0);
}

static int KeepStream(void* stream) { return 0; }

static const struct {
  const char* name;
  void* ours;
  const char* needs;  // the real function that ours calls, and where it goes
  void* real;
} kReplacements[] = {
    {"cuDeviceGetCount", GetCount},
    {"cudaGetDeviceCount", GetCount},
    {"cuDeviceGet", GetDevice},
    {"cuDevicePrimaryCtxRetain", RetainContext, "cuDevicePrimaryCtxRetain", &real_retain_context},
    {"cuDeviceCanAccessPeer", CanAccessPeer},
    {"cuMemSetAccess", SetAccess, "cuMemSetAccess", &real_set_access},
    {"nvmlDeviceGetFieldValues", GetLinkCount},
    {"nvmlDeviceGetNvLinkState", GetLinkState},
    {"nvmlDeviceGetNvLinkCapability", GetLinkCapability},
    {"cuStreamCreate", CreateStream, "cuStreamCreateWithPriority", &real_create_stream},
    {"cuStreamCreateWithPriority", CreateStreamWithPriority, "cuStreamCreateWithPriority",
     &real_create_stream},
    {"cuStreamDestroy_v2", KeepStream},
};

static void* (*real_dlsym)(void*, const char*);

static __attribute__((noinline)) void* Replacement(void* caller, void* library, const char* name) {
  Dl_info file;
  if (!dladdr(caller, &file) || !strstr(file.dli_fname, "xla_cuda_plugin")) return NULL;
  for (size_t i = 0; i < sizeof(kReplacements) / sizeof(*kReplacements); ++i) {
    if (strcmp(name, kReplacements[i].name) != 0) continue;
    if (kReplacements[i].needs) {
      *(void**)kReplacements[i].real = real_dlsym(library, kReplacements[i].needs);
    }
    return kReplacements[i].ours;
  }
  return NULL;
}

// Compile with -O2: RTLD_NEXT goes by the caller's address, so the last call must be a jump.
void* dlsym(void* library, const char* name) {
  if (!real_dlsym) real_dlsym = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
  void* ours = Replacement(__builtin_return_address(0), library, name);
  if (ours) return ours;
  return real_dlsym(library, name);
}
