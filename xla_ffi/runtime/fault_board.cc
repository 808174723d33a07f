#include "runtime/fault_board.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <system_error>

namespace jra {
namespace {

void Check(bool succeeded, const char* call) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), call);
}

}  // namespace

std::shared_ptr<FaultBoard::Page> FaultBoard::Map(int descriptor, int protection) {
  void* address = mmap(nullptr, sizeof(Page), protection, MAP_SHARED, descriptor, 0);
  Check(address != MAP_FAILED, "mmap");
  return {static_cast<Page*>(address), [](Page* page) { munmap(page, sizeof(Page)); }};
}

void FaultBoard::Clear() {
  pages_.resize(1);
  for (auto& fault : pages_[0]->faults) fault = 0;
}

int FaultBoard::Export() {
  if (descriptor_ >= 0) return descriptor_;
  const int descriptor = memfd_create("jax_rocm_ar_faults", MFD_CLOEXEC);
  Check(descriptor >= 0, "memfd_create");
  try {
    Check(fchmod(descriptor, S_IRUSR | S_IWUSR) == 0, "fchmod");
    Check(ftruncate(descriptor, sizeof(Page)) == 0, "ftruncate");
    pages_[0] = Map(descriptor, PROT_READ | PROT_WRITE);
  } catch (const std::system_error&) {
    close(descriptor);
    throw;
  }
  return descriptor_ = descriptor;
}

void FaultBoard::Import(int descriptor) { pages_.push_back(Map(descriptor, PROT_READ)); }

void FaultBoard::Post(uint32_t slot, Fault fault) {
  pages_[0]->faults[slot] = std::bit_cast<uint64_t>(fault);
}

std::optional<Fault> FaultBoard::Of(uint32_t slot) const {
  for (const auto& page : pages_) {
    if (const uint64_t word = page->faults[slot % kMaxSlots]) return std::bit_cast<Fault>(word);
  }
  return std::nullopt;
}

}  // namespace jra
