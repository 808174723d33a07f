// The links between AMD GPUs as the kernel driver lists them. Unlike HIP, it also knows the GPUs
// that are hidden from this process.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

namespace jra::platform::kfd {

using Properties = std::map<std::string, uint64_t>;

// Empty if there is no GPU at that PCI address, or if a container keeps us from reading about it.
inline Properties FindGpu(const std::string& address) {
  unsigned domain, bus, device, function;
  if (std::sscanf(address.c_str(), "%x:%x:%x.%x", &domain, &bus, &device, &function) != 4)
    return {};
  const char* elsewhere = std::getenv("JAX_ROCM_AR_KFD_TOPOLOGY");
  const std::filesystem::path root = elsewhere ? elsewhere : "/sys/class/kfd/kfd/topology";
  std::error_code absent;
  for (const auto& node : std::filesystem::directory_iterator(root / "nodes", absent)) {
    std::ifstream file(node.path() / "properties");
    Properties properties;
    for (std::string name; file >> name;) file >> properties[name];
    if (properties["simd_count"] > 0 && properties["domain"] == domain &&
        properties["location_id"] == (bus << 8 | device << 3 | function)) {
      return properties;
    }
  }
  return {};
}

// "xgmi", "pcie", or "" if the driver does not say.
inline std::string Link(const std::string& address, const std::string& peer_address) {
  Properties gpu = FindGpu(address), peer = FindGpu(peer_address);
  if (gpu.empty() || peer.empty()) return "";
  // The GPUs of a hive reach each other over xGMI, and so do the partitions of one GPU.
  const bool one_hive = gpu["hive_id"] != 0 && gpu["hive_id"] == peer["hive_id"];
  const bool one_gpu =
      gpu["domain"] == peer["domain"] && gpu["location_id"] >> 3 == peer["location_id"] >> 3;
  return one_hive || one_gpu ? "xgmi" : "pcie";
}

}  // namespace jra::platform::kfd
