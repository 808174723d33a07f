// HIP's calls for streams and kernels.
#include <filesystem>
#include <thread>

#include "stand_in/process.h"

using namespace stand_in;

namespace {

Function& FunctionOf(Process& process, const void* entry) {
  const auto found = process.functions.find(entry);
  Require(found != process.functions.end(), hipErrorInvalidDeviceFunction, "that is no kernel");
  return found->second;
}

std::string ListingOf(const Process& process, const Function& function) {
  return process.machine.listings + "/" + process.machine.architecture + "/" + function.symbol;
}

const interpreter::Program& ProgramOf(const Process& process, Function& function) {
  if (!function.program) {
    function.program = std::make_unique<interpreter::Program>(
        ListingOf(process, function), process.machine.architecture == "gfx90a");
  }
  return *function.program;
}

}  // namespace

Stream& Process::StreamOf(hipStream_t handle) {
  if (!handle) return null_streams.try_emplace(CurrentGpu(), CurrentGpu()).first->second;
  Require(streams.contains(handle), hipErrorInvalidHandle, "that is no stream");
  return *streams[handle];
}

void Process::Submit(Stream& stream, Work work) {
  if (stream.capture) return stream.capture->nodes.push_back({std::move(work)});
  if (const auto* launch = std::get_if<Launch>(&work)) {
    log.push_back("launch " + launch->symbol + " " + std::to_string(stream.gpu) + " " +
                  std::to_string(launch->blocks) + " " + std::to_string(launch->threads));
  }
  scheduler.Submit(stream, std::move(work));
}

void Process::Progress() {
  try {
    if (scheduler.Step()) return;
  } catch (const std::exception& fault) {
    log.push_back(std::string("violation ") + fault.what());
    kernel_fault = hipErrorIllegalAddress;
    return scheduler.Abandon();
  }
  mutex.unlock();
  std::this_thread::sleep_for(kPause);
  mutex.lock();
}

hipError_t Process::Finish(Stream& stream) {
  Require(!stream.capture, hipErrorStreamCaptureUnsupported, "that stream is capturing");
  while (!stream.idle()) Progress();
  return kernel_fault;
}

// What the compiler's code calls when the extension is loaded.
extern "C" {

const void* __hipRegisterFatBinary(const void* module) { return module; }
void __hipUnregisterFatBinary(const void*) {}

void __hipRegisterFunction(const void* module, const void* entry, char*, const char* symbol,
                           unsigned, void*, void*, void*, void*, int*) {
  Process::Get().functions[entry] = {module, symbol};
}

}  // extern "C"

hipError_t __hipPopCallConfiguration(dim3*, dim3*, size_t*, hipStream_t*) {
  return hipErrorNotSupported;  // Only launches with <<<...>>> use it.
}

hipError_t hipDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return Give(lowest, kLowestPriority) ?: Give(highest, -1);
}

hipError_t hipStreamCreateWithFlags(hipStream_t* handle, unsigned flags) {
  return hipStreamCreateWithPriority(handle, flags, 0);
}

hipError_t hipStreamCreateWithPriority(hipStream_t* handle, unsigned, int priority) {
  return Call(__func__, [&](Process& process) {
    auto stream = std::make_unique<Stream>(process.CurrentGpu(), priority);
    *handle = reinterpret_cast<hipStream_t>(stream.get());
    process.streams[*handle] = std::move(stream);
    return hipSuccess;
  });
}

hipError_t hipStreamDestroy(hipStream_t handle) {
  return Call(__func__, [&](Process& process) {
    const hipError_t error = process.Finish(process.StreamOf(handle));
    process.streams.erase(handle);
    return error;
  });
}

hipError_t hipStreamSynchronize(hipStream_t handle) {
  return Call(__func__, [&](Process& process) { return process.Finish(process.StreamOf(handle)); });
}

hipError_t hipStreamQuery(hipStream_t handle) {
  return Call(__func__, [&](Process& process) {
    return process.StreamOf(handle).idle() ? hipSuccess : hipErrorNotReady;
  });
}

// As in HIP, this loads the kernel's whole module, on the current device alone.
hipError_t hipFuncGetAttributes(hipFuncAttributes* attributes, const void* entry) {
  return Call(__func__, [&](Process& process) {
    const Function& function = FunctionOf(process, entry);
    if (!std::filesystem::exists(ListingOf(process, function)))
      return hipErrorInvalidDeviceFunction;
    process.loaded.insert({function.module, process.CurrentGpu()});
    *attributes = {};
    return hipSuccess;
  });
}

hipError_t hipLaunchKernel(const void* entry, dim3 grid, dim3 block, void** arguments,
                           size_t lds_bytes, hipStream_t handle) {
  return Call(__func__, [&](Process& process) {
    Stream& stream = process.StreamOf(handle);
    Require(stream.gpu == process.CurrentGpu(), hipErrorInvalidHandle,
            "the stream belongs to another device than the current one");
    Function& function = FunctionOf(process, entry);
    Require(process.loaded.contains({function.module, stream.gpu}), hipErrorNotReady,
            "the launch would load its kernel, which can wait for running ones");
    const interpreter::Program& program = ProgramOf(process, function);
    Require(grid.x > 0 && block.x > 0 && block.x <= program.Property("max_flat_workgroup_size") &&
                grid.y * grid.z * block.y * block.z == 1 && lds_bytes == 0,
            hipErrorInvalidConfiguration, "the grid does not suit the kernel");
    Require(int(grid.x) <= process.machine.compute_units, hipErrorInvalidConfiguration,
            "not all blocks are sure to be resident");
    if (process.kernel_fault != hipSuccess) return process.kernel_fault;

    process.Submit(stream, Launch{function.symbol, &program, grid.x, block.x,
                                  program.PackArguments(arguments, grid.x, block.x)});
    return hipSuccess;
  });
}
