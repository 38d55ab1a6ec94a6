// A stand-in for NVIDIA's driver, libcuda.so.1, that runs kernels on the CPU. It is built against the real cuda.h.
//
// There is a GPU only while the variable EMULATED_GPU names its architecture, such as sm_90. EMULATED_MEMORY may give
// its bytes, and EMULATED_NO_GRAPHS makes it refuse graphs. A module is a fatbin, which is checked for that architecture, followed by its source, which is compiled
// with device.h and run.
//
// Device addresses point at nothing, so the host crashes if it follows one. Fresh memory is full of NaNs, each
// allocation ends at a guard page, and a kernel's failure shows only at the next call that waits for it.
#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "threads.h"

namespace {

constexpr size_t kPage = 4096, kAlignment = 256;

struct Allocation {
  char *mapping, *bytes;
  size_t size;
};

std::recursive_mutex mutex;
std::map<CUdeviceptr, Allocation> allocations;
size_t used, uploaded, downloads, launches, graph_launches;
CUresult pending;
thread_local int contexts;

#define ENTER                                        \
  std::lock_guard<std::recursive_mutex> lock(mutex); \
  if (!contexts) return CUDA_ERROR_INVALID_CONTEXT

size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

int architecture() {
  const char *name = getenv("EMULATED_GPU");
  return name ? atoi(name + strlen("sm_")) : 0;
}

size_t memory() {
  const char *bytes = getenv("EMULATED_MEMORY");
  return bytes ? atoll(bytes) : size_t{1} << 32;
}

// Where some bytes of device memory really are, or null if they are not within one allocation.
char *locate(CUdeviceptr address, size_t size) {
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return nullptr;
  --found;
  return address + size <= found->first + found->second.size ? found->second.bytes + (address - found->first) : nullptr;
}

CUresult wait() {
  CUresult status = pending;
  pending = CUDA_SUCCESS;
  return status;
}

CUresult copy(void *to, const void *from, size_t size) {
  if (!to || !from) return CUDA_ERROR_INVALID_VALUE;
  memcpy(to, from, size);
  return wait();
}

template <class T> T field(const char *bytes, size_t offset) {
  T value;
  memcpy(&value, bytes + offset, sizeof value);
  return value;
}

// Machine code runs within its own generation, and PTX on anything as new. A fatbin without entries runs anywhere.
bool has_code_for_gpu(const char *entry, const char *end) {
  if (entry == end) return true;
  for (; entry < end; entry += field<uint32_t>(entry, 4) + field<uint64_t>(entry, 8)) {
    int is_ptx = field<uint16_t>(entry, 0) == 1, built_for = field<uint32_t>(entry, 28);
    if (built_for <= architecture() && (is_ptx || built_for / 10 == architecture() / 10)) return true;
  }
  return false;
}

void *compile(const char *source) {
  const char *scratch = getenv("TMPDIR");
  std::string path = std::string(scratch ? scratch : "/tmp") + "/emulated-XXXXXX";
  close(mkstemp(path.data()));
  std::string command = "g++ -std=c++17 -O1 -ffp-contract=off -fno-strict-aliasing -w -shared -fPIC";
  command += " -I'" HEADERS "' -include device.h -x c++ - -o '" + path + "'";
  FILE *compiler = popen(command.c_str(), "w");
  fputs(source, compiler);
  void *library = pclose(compiler) == 0 ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
  unlink(path.c_str());
  return library;
}

}  // namespace

// For tests.
extern "C" size_t emulated_bytes_in_use() { return used; }
extern "C" size_t emulated_bytes_uploaded() { return uploaded; }
extern "C" size_t emulated_downloads() { return downloads; }
extern "C" size_t emulated_launches() { return launches; }
extern "C" size_t emulated_graph_launches() { return graph_launches; }

CUresult cuInit(unsigned) { return architecture() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }

CUresult cuGetErrorName(CUresult error, const char **name) {
#define NAME(code) if (error == code) return *name = #code, CUDA_SUCCESS
  NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
  NAME(CUDA_ERROR_INVALID_CONTEXT);
  NAME(CUDA_ERROR_INVALID_IMAGE);
  NAME(CUDA_ERROR_INVALID_VALUE);
  NAME(CUDA_ERROR_LAUNCH_FAILED);
  NAME(CUDA_ERROR_NOT_FOUND);
  NAME(CUDA_ERROR_NO_BINARY_FOR_GPU);
  NAME(CUDA_ERROR_NO_DEVICE);
  NAME(CUDA_ERROR_OUT_OF_MEMORY);
  return *name = nullptr, CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = 0;
  return ordinal == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice) { return snprintf(name, length, "emulator"), CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = architecture() / 10, CUDA_SUCCESS;
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *value = architecture() % 10, CUDA_SUCCESS;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) { return *context = (CUcontext)&mutex, CUDA_SUCCESS; }

CUresult cuCtxPushCurrent(CUcontext context) {
  return context == (CUcontext)&mutex ? (contexts++, CUDA_SUCCESS) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPopCurrent(CUcontext *) { return contexts ? (contexts--, CUDA_SUCCESS) : CUDA_ERROR_INVALID_CONTEXT; }

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  ENTER;
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  if (size + used > memory()) return CUDA_ERROR_OUT_OF_MEMORY;
  // The first half is what the host is shown. The bytes come after it, and then one more page that none may touch.
  size_t span = round_up(size, kPage);
  char *mapping = (char *)mmap(nullptr, 2 * span + kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED || mprotect(mapping + span, span, PROT_READ | PROT_WRITE)) return CUDA_ERROR_OUT_OF_MEMORY;
  memset(mapping + span, 0xFF, span);
  allocations[*address = (CUdeviceptr)mapping] = {mapping, mapping + 2 * span - round_up(size, kAlignment), size};
  used += size;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER;
  auto found = allocations.find(address);
  if (found == allocations.end()) abort();  // nobody would see a status
  munmap(found->second.mapping, 2 * round_up(found->second.size, kPage) + kPage);
  used -= found->second.size;
  allocations.erase(found);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
  ENTER;
  uploaded += size;
  return copy(locate(to, size), from, size);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
  ENTER;
  downloads++;
  return copy(to, locate(from, size), size);
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
  ENTER;
  return copy(locate(to, size), locate(from, size), size);
}

CUresult cuStreamSynchronize(CUstream) {
  ENTER;
  return wait();
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  ENTER;
  const char *bytes = (const char *)image;
  if ((uintptr_t)image % 8 || field<uint32_t>(bytes, 0) != 0xBA55ED50) return CUDA_ERROR_INVALID_IMAGE;
  const char *entries = bytes + field<uint16_t>(bytes, 6), *source = entries + field<uint64_t>(bytes, 8);
  if (!has_code_for_gpu(entries, source)) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  return (*module = (CUmodule)compile(source)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleUnload(CUmodule module) {
  ENTER;
  return dlclose(module) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  ENTER;
  *function = (CUfunction)dlsym(module, (std::string("entry_") + name).c_str());
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction) {
  ENTER;
  return attribute == CU_FUNC_ATTRIBUTE_PTX_VERSION ? (*value = architecture(), CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned, CUstream, void **parameters, void **) {
  ENTER;
  const Entry &entry = *(const Entry *)function;
  if (blocks == 0 || blocks > INT32_MAX) return CUDA_ERROR_INVALID_VALUE;
  if (threads == 0 || threads % kWarp || threads > entry.most_threads) return CUDA_ERROR_INVALID_VALUE;
  if (blocks_y * blocks_z * threads_y * threads_z != 1) return CUDA_ERROR_INVALID_VALUE;
  launches++;
  std::vector<uint64_t> words;
  for (const char *kind = entry.parameters; *kind; kind++) {
    uint64_t word = *(const uint64_t *)parameters[words.size()];
    if (*kind == 'p' && !(word = (uint64_t)locate(word, 0))) pending = CUDA_ERROR_ILLEGAL_ADDRESS;
    words.push_back(word);
  }
  for (unsigned block = blocks; block-- && !pending;) {
    if (!run_block(entry, words.data(), block, threads)) pending = CUDA_ERROR_LAUNCH_FAILED;
  }
  return CUDA_SUCCESS;
}

#include "graphs.h"
