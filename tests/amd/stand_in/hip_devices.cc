// HIP's calls for devices, their links and errors.
#include <cstdio>

#include "stand_in/mi300.h"
#include "stand_in/process.h"

using namespace stand_in;

namespace {

bool AreLinked(const Process& process, int gpu, int peer) {
  return gpu != peer && !process.machine.unlinked.contains(std::minmax(gpu, peer));
}

}  // namespace

hipError_t hipGetLastError() { return std::exchange(Process::last_error, hipSuccess); }

const char* hipGetErrorString(hipError_t error) {
  static thread_local std::string text;
  text = error == hipErrorOutOfMemory ? "out of memory" : "error " + std::to_string(error);
  return text.c_str();
}

hipError_t hipGetDeviceCount(int* count) {
  return Call(__func__, [&](Process& process) {
    *count = process.machine.visible.size();
    return hipSuccess;
  });
}

hipError_t hipGetDevice(int* device) {
  *device = Process::current_device;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  return Call(__func__, [&](Process& process) {
    process.GpuOf(device);
    Process::current_device = device;
    return hipSuccess;
  });
}

hipError_t hipDeviceGetName(char* name, int length, hipDevice_t device) {
  return Call(__func__, [&](Process& process) {
    process.GpuOf(device);
    std::snprintf(name, length, "Stand-in %s", process.machine.architecture.c_str());
    return hipSuccess;
  });
}

hipError_t hipDeviceGetPCIBusId(char* address, int length, int device) {
  return Call(__func__, [&](Process& process) {
    std::snprintf(address, length, "0000:%02X:00.0", 0xa0 + process.GpuOf(device));
    return hipSuccess;
  });
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
  return Call(__func__, [&](Process& process) {
    process.GpuOf(device);
    const std::map<hipDeviceAttribute_t, int> known = {
        {hipDeviceAttributeMultiprocessorCount, process.machine.compute_units},
        {hipDeviceAttributeWallClockRate, kClockKilohertz}};
    return Give(value, known.contains(attribute) ? known.at(attribute) : Mi300Attribute(attribute));
  });
}

hipError_t hipExtGetLinkTypeAndHopCount(int device, int peer, uint32_t* type, uint32_t* hops) {
  return Call(__func__, [&](Process& process) {
    constexpr uint32_t kPcie = 2, kXgmi = 4;
    Require(device != peer, hipErrorInvalidValue, "a device has no link to itself");
    const int from = process.GpuOf(device), to = process.GpuOf(peer);
    if (!AreLinked(process, from, to)) return hipErrorInvalidHandle;
    *type = process.machine.on_pcie.contains(std::minmax(from, to)) ? kPcie : kXgmi;
    *hops = *type == kXgmi ? 1 : 2;
    return hipSuccess;
  });
}

hipError_t hipDeviceCanAccessPeer(int* possible, int device, int peer) {
  return Call(__func__, [&](Process& process) {
    *possible = AreLinked(process, process.GpuOf(device), process.GpuOf(peer));
    return hipSuccess;
  });
}

hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  return Call(__func__, [&](Process& process) {
    const int from = process.CurrentGpu(), to = process.GpuOf(peer);
    Require(flags == 0, hipErrorInvalidValue, "the flags must be zero");
    Require(AreLinked(process, from, to), hipErrorInvalidDevice, "that is not a peer");
    const bool is_new = process.machine.peer_access.insert({from, to}).second;
    return is_new ? hipSuccess : hipErrorPeerAccessAlreadyEnabled;
  });
}
