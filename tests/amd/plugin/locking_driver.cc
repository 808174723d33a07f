// HIP with the harshest locking that a driver could have, for JAX's real ROCm plugin to run on.
//
// No kernel runs, so results mean nothing. A kernel of ours that waits for its peers counts as
// running until every device has launched as many. Loading, allocating, freeing and instantiating
// wait for those, under the one lock that launches need too. Where that would last for ever, the
// call gives up and is put on a list. A kernel's first launch loads it, as a library's does. A
// graph that is launched into a full queue holds the lock too, which an instantiating peer needs.
#include <hip/hip_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "stand_in/mi300.h"
#include "stand_in/results.h"

using stand_in::Give;
using stand_in::kMemoryBytes;
using Kernels = std::vector<std::string>;

struct ihipGraph {
  Kernels kernels;
};
struct hipGraphExec {
  Kernels kernels;
};
struct ihipModuleSymbol_t {
  std::string name;
};
struct ihipStream_t {
  int device;
  ihipGraph* capture = nullptr;
};

namespace {

using namespace std::chrono_literals;

constexpr auto kLag = 3ms;
constexpr int kQueuedCollectives = 150;

struct Driver {
  int devices = 0;
  std::atomic<int> groups = 1;  // Devices are dealt to them in turn.
  std::atomic<int> slow_device = -1;
  std::atomic<bool> shares_one_gpu = false;

  std::mutex lock;
  std::array<std::atomic<int>, 8> collectives = {};
  std::set<std::pair<int, std::string>> loaded;
  std::map<const void*, ihipModuleSymbol_t> registered;
  std::string deadlocks;
  int graph_launches = 0;

  bool IsWaiting(int device) const {
    for (int peer = device % groups; peer < devices; peer += groups) {
      if (collectives[peer] < collectives[device]) return true;
    }
    return false;
  }
};

// Never destroyed: XLA calls HIP while the process exits.
Driver& driver = *new Driver;
thread_local int current = 0;

template <typename T>
hipError_t GiveHandle(T** to) {
  return Give(to, static_cast<void*>(new char));
}

// One device is always late, so that whatever can go wrong does so in every run.
void Lag() {
  if (current == driver.slow_device) std::this_thread::sleep_for(kLag);
}

// With the lock held, no launch can end the wait.
void WaitForKernels(const std::string& call) {
  for (int device = 0; device < driver.devices; ++device) {
    if ((device == current || driver.shares_one_gpu) && driver.IsWaiting(device)) {
      driver.deadlocks += call + " on device " + std::to_string(current) + "\n";
      return;
    }
  }
}

hipError_t BlockingCall(const char* call) {
  Lag();
  const std::scoped_lock lock(driver.lock);
  WaitForKernels(call);
  return hipSuccess;
}

bool IsOurs(const std::string& kernel) { return kernel.starts_with("_ZN3jra"); }

bool WaitsForPeers(const std::string& kernel) {
  const auto is_named = [&](const char* part) { return kernel.find(part) != kernel.npos; };
  return IsOurs(kernel) &&
         std::ranges::none_of(std::array{"WriteWord", "CheckPlacement", "3Put"}, is_named);
}

hipError_t Launch(const Kernels& kernels, hipStream_t stream, bool is_graph = false) {
  if (stream && stream->capture) {
    stream->capture->kernels.insert(stream->capture->kernels.end(), kernels.begin(), kernels.end());
    return hipSuccess;
  }
  Lag();
  const std::scoped_lock lock(driver.lock);
  driver.graph_launches += is_graph;
  for (const std::string& kernel : kernels) {
    if (!is_graph && !IsOurs(kernel) && driver.loaded.emplace(current, kernel).second) {
      WaitForKernels("the first launch of " + kernel);
    }
    driver.collectives[current] += WaitsForPeers(kernel);
  }
  return hipSuccess;
}

hipError_t Allocate(const char* call, void** memory, size_t bytes) {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  return *memory == MAP_FAILED ? hipErrorOutOfMemory : BlockingCall(call);
}

hipError_t Copy(void* to, const void* from, size_t bytes) {
  std::memmove(to, from, bytes);
  return hipSuccess;
}

hipError_t AddNode(hipGraphNode_t* node, hipGraph_t graph, const Kernels& kernels) {
  graph->kernels.insert(graph->kernels.end(), kernels.begin(), kernels.end());
  return GiveHandle(node);
}

}  // namespace

extern "C" {

// What tests call.

void DriverSetUp(int devices) { driver.devices = devices; }

void DriverSetGroups(int groups) { driver.groups = groups; }

void DriverBehave(int slow_device, bool shares_one_gpu) {
  driver.groups = 1;
  driver.slow_device = slow_device;
  driver.shares_one_gpu = shares_one_gpu;
  for (auto& count : driver.collectives) count = 0;
}

const char* DriverTakeDeadlocks() {
  static std::string taken;
  const std::scoped_lock lock(driver.lock);
  taken = std::exchange(driver.deadlocks, "");
  return taken.c_str();
}

int DriverCollectives(int device) { return driver.collectives[device]; }
int DriverTakeGraphLaunches() { return std::exchange(driver.graph_launches, 0); }

// Devices.

const char* hipGetErrorString(hipError_t) { return "an error of the locking driver"; }
hipError_t hipRuntimeGetVersion(int* version) { return Give(version, HIP_VERSION); }
hipError_t hipDriverGetVersion(int* version) { return Give(version, HIP_VERSION); }
hipError_t hipGetDeviceCount(int* count) { return Give(count, driver.devices); }
hipError_t hipDeviceGet(hipDevice_t* device, int ordinal) { return Give(device, ordinal); }
hipError_t hipGetDevice(int* device) { return Give(device, current); }
hipError_t hipSetDevice(int device) { return Give(&current, device); }
hipError_t hipDeviceTotalMem(size_t* bytes, hipDevice_t) { return Give(bytes, kMemoryBytes); }
hipError_t hipDeviceCanAccessPeer(int* can, int from, int to) { return Give(can, from != to); }

hipError_t hipMemGetInfo(size_t* free, size_t* total) { return Give(free, *total = kMemoryBytes); }

hipError_t hipDeviceGetName(char* name, int length, hipDevice_t) {
  std::snprintf(name, length, "Locking gfx942");
  return hipSuccess;
}

hipError_t hipDeviceGetPCIBusId(char* address, int length, int device) {
  std::snprintf(address, length, "0000:%02x:00.0", 0xa0 + device);
  return hipSuccess;
}

hipError_t hipExtGetLinkTypeAndHopCount(int, int, uint32_t* type, uint32_t* hops) {
  constexpr uint32_t kXgmi = 4;
  *hops = 1;
  return Give(type, kXgmi);
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* to, int) { return Give(to, stand_in::Mi300()); }

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
  return Give(value, stand_in::Mi300Attribute(attribute));
}

// Memory, which is the host's.

hipError_t hipMalloc(void** memory, size_t bytes) { return Allocate(__func__, memory, bytes); }
hipError_t hipFree(void*) { return BlockingCall(__func__); }
hipError_t hipHostFree(void*) { return BlockingCall(__func__); }
hipError_t hipHostGetDevicePointer(void** to, void* host, unsigned) { return Give(to, host); }

hipError_t hipExtMallocWithFlags(void** memory, size_t bytes, unsigned) {
  return Allocate(__func__, memory, bytes);
}

hipError_t hipHostMalloc(void** memory, size_t bytes, unsigned) {
  return Allocate(__func__, memory, bytes);
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind, hipStream_t) {
  return Copy(to, from, bytes);
}

hipError_t hipMemcpyHtoDAsync(void* to, const void* from, size_t bytes, hipStream_t) {
  return Copy(to, from, bytes);
}

hipError_t hipMemcpyDtoHAsync(void* to, void* from, size_t bytes, hipStream_t) {
  return Copy(to, from, bytes);
}

hipError_t hipMemcpyDtoDAsync(void* to, void* from, size_t bytes, hipStream_t) {
  return Copy(to, from, bytes);
}

// Streams.

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) {
  return Give(stream, new ihipStream_t{current});
}

hipError_t hipStreamCreateWithPriority(hipStream_t* stream, unsigned flags, int) {
  return hipStreamCreateWithFlags(stream, flags);
}

hipError_t hipDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  if (lowest) *lowest = 1;
  return Give(highest, -1);
}

int hipGetStreamDeviceId(hipStream_t stream) { return stream ? stream->device : current; }
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) { return GiveHandle(event); }

hipError_t hipStreamQuery(hipStream_t stream) {
  return driver.IsWaiting(hipGetStreamDeviceId(stream)) ? hipErrorNotReady : hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  while (hipStreamQuery(stream) != hipSuccess) std::this_thread::sleep_for(100us);
  return hipSuccess;
}

hipError_t hipLaunchHostFunc(hipStream_t, hipHostFn_t function, void* data) {
  function(data);
  return hipSuccess;
}

// Kernels.

const void* __hipRegisterFatBinary(const void* module) { return module; }

void __hipRegisterFunction(const void*, const void* entry, char*, const char* name) {
  const std::scoped_lock lock(driver.lock);
  driver.registered[entry] = {name};
}

hipError_t hipGetFuncBySymbol(hipFunction_t* function, const void* entry) {
  return Give(function, &driver.registered.at(entry));
}

hipError_t hipModuleLoadData(hipModule_t* module, const void*) {
  return GiveHandle(module) ?: BlockingCall(__func__);
}

hipError_t hipModuleUnload(hipModule_t) { return BlockingCall(__func__); }

// Each module has kernels of its own, whatever their names.
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  const auto number = reinterpret_cast<uintptr_t>(module);
  return Give(function, new ihipModuleSymbol_t{name + (" of module " + std::to_string(number))});
}

hipError_t hipModuleGetGlobal(void** memory, size_t* bytes, hipModule_t, const char*) {
  return Give(bytes, 1 << 20) ?: Allocate(__func__, memory, 1 << 20);
}

hipError_t hipFuncGetAttribute(int* value, hipFunction_attribute, hipFunction_t) {
  return Give(value, 0);
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned, unsigned, unsigned, unsigned,
                                 unsigned, unsigned, unsigned, hipStream_t stream, void**, void**) {
  return Launch({function->name}, stream);
}

hipError_t hipLaunchKernel(const void* entry, dim3, dim3, void** arguments, size_t,
                           hipStream_t stream) {
  const std::string& name = driver.registered.at(entry).name;
  if (name.find("WriteWord") != name.npos) {  // init tests each pair with it.
    const auto [address, word] = *static_cast<std::pair<uint64_t*, uint64_t>*>(arguments[0]);
    *address = word;
  }
  return Launch({name}, stream);
}

// Graphs.

hipError_t hipGraphCreate(hipGraph_t* graph, unsigned) { return Give(graph, new ihipGraph); }

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode) {
  return hipGraphCreate(&stream->capture, 0);
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  return Give(graph, std::exchange(stream->capture, nullptr));
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  return Give(status, stream && stream->capture);
}

hipError_t hipStreamGetCaptureInfo(hipStream_t stream, hipStreamCaptureStatus* status,
                                   unsigned long long*) {
  return hipStreamIsCapturing(stream, status);
}

hipError_t hipGraphGetNodes(hipGraph_t graph, hipGraphNode_t*, size_t* count) {
  return Give(count, graph->kernels.size());
}

hipError_t hipGraphGetRootNodes(hipGraph_t graph, hipGraphNode_t*, size_t* count) {
  return Give(count, !graph->kernels.empty());
}

hipError_t hipGraphAddChildGraphNode(hipGraphNode_t* node, hipGraph_t graph, const hipGraphNode_t*,
                                     size_t, hipGraph_t child) {
  return AddNode(node, graph, child->kernels);
}

hipError_t hipGraphAddKernelNode(hipGraphNode_t* node, hipGraph_t graph, const hipGraphNode_t*,
                                 size_t, const hipKernelNodeParams* launch) {
  return AddNode(node, graph, {static_cast<hipFunction_t>(launch->func)->name});
}

hipError_t hipGraphInstantiate(hipGraphExec_t* executable, hipGraph_t graph, hipGraphNode_t*, char*,
                               size_t) {
  *executable = new hipGraphExec{graph->kernels};
  // Long enough for a peer to fill its queue, if nothing holds it back.
  for (int turn = 0; turn < 10; ++turn) Lag();
  const hipError_t status = BlockingCall(__func__);
  const std::scoped_lock lock(driver.lock);
  for (int peer = 0; peer < driver.devices; ++peer) {
    if (driver.collectives[peer] > driver.collectives[current] + kQueuedCollectives) {
      driver.deadlocks += "the queue of device " + std::to_string(peer) + " is full\n";
    }
  }
  for (const std::string& kernel : graph->kernels) driver.loaded.emplace(current, kernel);
  return status;
}

hipError_t hipGraphExecDestroy(hipGraphExec_t) { return BlockingCall(__func__); }

hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) {
  return Launch(executable->kernels, stream, /*is_graph=*/true);
}

}  // extern "C"
