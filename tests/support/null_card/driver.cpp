// libcuda, as Triton, Inductor and comfy-aimdo use it. What is not here does nothing and succeeds (see build.py).
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "card.h"

#undef cuGetProcAddress
#define DRIVER API CUresult

namespace {

CUresult result(card::Status status) { return CUresult(status); }

template <class T, class V>
CUresult answer(T* out, V value) {
  *out = T(value);
  return CUDA_SUCCESS;
}

int nothing() { return 0; }

void* entry_point(const std::string& name) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW);
  return dlsym(self, name.c_str());
}

}  // namespace

DRIVER cuGetProcAddress_v2(const char* name, void** function, int, cuuint64_t flags,
                           CUdriverProcAddressQueryResult* status) {
  void* found = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM ? entry_point(name + std::string("_ptsz")) : 0;
  if (!found) found = entry_point(name + std::string("_v2"));
  if (!found) found = entry_point(name);
  if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  return answer(function, found ? found : (void*)nothing);
}

DRIVER cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags) {
  return cuGetProcAddress_v2(name, function, version, flags, nullptr);
}

DRIVER cuGetErrorString(CUresult error, const char** text) {
  switch (card::Status(error)) {
    case card::invalid_value: return answer(text, "invalid argument");
    case card::out_of_memory: return answer(text, "out of memory");
    case card::illegal_address: return answer(text, "an illegal memory access was encountered");
    case card::out_of_resources: return answer(text, "too many resources requested for launch");
    case card::capture_unsupported: return answer(text, "operation not permitted when stream is capturing");
    case card::capture_invalidated: return answer(text, "operation failed due to a previous error during capture");
    case card::capture_unjoined: return answer(text, "capturing stream has unjoined work");
    case card::capture_isolation: return answer(text, "dependency created on uncaptured work in another stream");
    case card::captured_event:
      return answer(text, "operation not permitted on an event last recorded in a capturing stream");
    default: return answer(text, "unknown error");
  }
}

DRIVER cuGetErrorName(CUresult error, const char** name) { return cuGetErrorString(error, name); }
DRIVER cuLogsDumpToMemory(CUlogIterator*, char*, size_t* bytes, unsigned) { return answer(bytes, 0); }

// A library with a CUDA runtime of its own asks for this first, and so fails cleanly.
DRIVER cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

// The device

DRIVER cuDriverGetVersion(int* version) { return answer(version, card::cuda_version); }
DRIVER cuDeviceGetCount(int* count) { return answer(count, 1); }
DRIVER cuDeviceGet(CUdevice* device, int) { return answer(device, 0); }
DRIVER cuCtxGetDevice(CUdevice* device) { return answer(device, 0); }
DRIVER cuCtxGetDevice_v2(CUdevice* device, CUcontext) { return answer(device, 0); }
DRIVER cuCtxGetCurrent(CUcontext* context) { return answer(context, 8); }
DRIVER cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return answer(context, 8); }
DRIVER cuDeviceTotalMem(size_t* bytes, CUdevice) { return answer(bytes, card::total_bytes()); }
DRIVER cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return answer(value, card::attribute(which));
}

DRIVER cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, 1);
}

DRIVER cuDeviceGetName(char* name, int length, CUdevice) {
  std::snprintf(name, length, "NVIDIA Null sm_%d", card::sm());
  return CUDA_SUCCESS;
}

// Memory. comfy-aimdo rewrites the first instructions of the allocators, to make room before they run.

DRIVER cuMemAlloc(CUdeviceptr* address, size_t bytes) { return result(card::allocate((void**)address, bytes)); }
DRIVER cuMemFree(CUdeviceptr address) { return result(card::release((void*)address)); }
DRIVER cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
  return result(card::allocate_on(stream, (void**)address, bytes));
}
DRIVER cuMemAllocAsync_ptsz(CUdeviceptr* address, size_t bytes, CUstream stream) {
  return result(card::allocate_on(stream, (void**)address, bytes));
}
DRIVER cuMemFreeAsync(CUdeviceptr address, CUstream stream) { return result(card::release_on(stream, (void*)address)); }
DRIVER cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream) {
  return result(card::release_on(stream, (void*)address));
}
DRIVER cuMemAllocHost(void** address, size_t bytes) { return result(card::allocate_pinned(address, bytes)); }
DRIVER cuMemFreeHost(void* address) { return result(card::free_pinned(address)); }
DRIVER cuMemHostRegister(void* address, size_t bytes, unsigned) { return result(card::pin(address, bytes)); }
DRIVER cuMemHostUnregister(void* address) { return result(card::unpin(address)); }
DRIVER cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return result(card::copy(stream, (void*)to, from, bytes));
}
DRIVER cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  return answer(address, card::reserve(bytes));
}

DRIVER cuMemGetInfo(size_t* free, size_t* total) {
  *free = card::free_bytes();
  return answer(total, card::total_bytes());
}

DRIVER cuMemCreate(CUmemGenericAllocationHandle* pages, size_t bytes, const CUmemAllocationProp*, unsigned long long) {
  *pages = bytes;
  return result(card::page_in(bytes));
}

DRIVER cuMemRelease(CUmemGenericAllocationHandle pages) {
  card::page_out(pages);
  return CUDA_SUCCESS;
}

DRIVER cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  if (!card::on_device((void*)address) && !card::is_pinned((void*)address)) return CUDA_ERROR_INVALID_VALUE;
  return which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER ? answer((CUdeviceptr*)value, address) : CUDA_SUCCESS;
}

// Events and waits

DRIVER cuEventCreate(CUevent* event, unsigned) { return answer(event, card::new_handle()); }
DRIVER cuEventRecord(CUevent event, CUstream stream) { return result(card::record_event(event, stream)); }
DRIVER cuEventSynchronize(CUevent event) { return result(card::wait_for_event(event)); }
DRIVER cuStreamSynchronize(CUstream stream) { return result(card::wait_for_stream(stream)); }
DRIVER cuCtxSynchronize() { return result(card::wait_for_device()); }

// Kernels. A function's handle is its name.

DRIVER cuModuleLoad(CUmodule* module, const char*) { return answer(module, card::new_handle()); }
DRIVER cuModuleLoadData(CUmodule* module, const void*) { return answer(module, card::new_handle()); }
DRIVER cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) { return answer(function, strdup(name)); }

DRIVER cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return answer(value, 1024);
  return answer(value, which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 64 : 0);
}

DRIVER cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned,
                      unsigned shared, CUstream stream, void**, void**) {
  unsigned most_shared = card::attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  if (!x || !y || !z || y > 65535 || z > 65535 || shared > most_shared) return CUDA_ERROR_INVALID_VALUE;
  return result(card::launch(stream, (const char*)function));
}

DRIVER cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments, void** extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                        c->sharedMemBytes, c->hStream, arguments, extra);
}
