// libcudart and cuBLAS, as torch uses them. What is not here does nothing and succeeds (see build.py).
#include <cuda.h>
#include <driver_types.h>
#include <vector_types.h>

#include <cstring>
#include <unordered_map>
#include <utility>

#include "card.h"

using card::Handle;

namespace {

using KernelNames = std::unordered_map<const void*, const char*>;

thread_local int last_error = 0;
thread_local Handle launch_stream = nullptr, blas_stream = nullptr;

int result(int status) {
  if (status && status != card::not_ready) last_error = status;
  return status;
}

template <class T, class V>
int answer(T* out, V value) {
  if (out) *out = T(value);
  return 0;
}

int launch(Handle stream, const void* function) {
  card::Lock lock;
  const char* name = card::lasting<KernelNames>()[function];
  return result(card::launch(stream, name ? name : "unnamed"));
}

int blas_launch(Handle stream, const char* name) {
  constexpr int execution_failed = 13;
  return card::launch(stream, name) ? execution_failed : 0;
}

}  // namespace

// A real card repeats a sticky error here too. Under cudaMallocAsync, torch then aborts when it next frees a tensor.
API int cudaPeekAtLastError() { return last_error; }
API int cudaGetLastError() { return std::exchange(last_error, 0); }

API const char* cudaGetErrorString(CUresult error) {
  const char* text;
  cuGetErrorString(error, &text);
  return text;
}

API const char* cudaGetErrorName(CUresult error) { return cudaGetErrorString(error); }

API int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version, unsigned long long flags,
                                         CUdriverProcAddressQueryResult* status) {
  return cuGetProcAddress(name, function, version, flags, status);
}

// The device

API int cudaDriverGetVersion(int* version) { return answer(version, card::cuda_version); }
API int cudaRuntimeGetVersion(int* version) { return answer(version, card::cuda_version); }
API int cudaGetDeviceCount(int* count) { return answer(count, 1); }
API int cudaGetDevice(int* device) { return answer(device, 0); }
API int cudaDeviceGetAttribute(int* value, int which, int) { return answer(value, card::attribute(which)); }

API int cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  *p = {};
  cuDeviceGetName(p->name, sizeof p->name, 0);
  p->totalGlobalMem = card::total_bytes();
  p->major = card::attribute(cudaDevAttrComputeCapabilityMajor);
  p->minor = card::attribute(cudaDevAttrComputeCapabilityMinor);
  p->multiProcessorCount = card::attribute(cudaDevAttrMultiProcessorCount);
  p->warpSize = card::attribute(cudaDevAttrWarpSize);
  p->maxThreadsPerBlock = card::attribute(cudaDevAttrMaxThreadsPerBlock);
  p->maxThreadsPerMultiProcessor = card::attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p->maxBlocksPerMultiProcessor = card::attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p->regsPerBlock = card::attribute(cudaDevAttrMaxRegistersPerBlock);
  p->regsPerMultiprocessor = card::attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  p->sharedMemPerBlock = card::attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p->sharedMemPerBlockOptin = card::attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p->sharedMemPerMultiprocessor = card::attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p->l2CacheSize = card::attribute(cudaDevAttrL2CacheSize);
  p->memoryBusWidth = card::attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    p->maxThreadsDim[axis] = card::attribute(cudaDevAttrMaxBlockDimX + axis);
    p->maxGridSize[axis] = card::attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return 0;
}

// Memory. Allocations go through the driver, where comfy-aimdo sees them.

API int cudaMalloc(CUdeviceptr* address, size_t bytes) { return result(cuMemAlloc(address, bytes)); }
API int cudaFree(CUdeviceptr address) { return address ? result(cuMemFree(address)) : 0; }
API int cudaMallocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
  return result(cuMemAllocAsync(address, bytes, stream));
}
API int cudaFreeAsync(CUdeviceptr address, CUstream stream) { return result(cuMemFreeAsync(address, stream)); }
API int cudaMemGetInfo(size_t* free, size_t* total) { return cuMemGetInfo(free, total); }
API int cudaMemPoolGetAttribute(Handle, int, size_t* bytes) { return answer(bytes, card::allocated_bytes()); }
API int cudaDeviceGetGraphMemAttribute(int, int, size_t* bytes) { return answer(bytes, 0); }
API int cudaHostAlloc(void** address, size_t bytes, unsigned) { return result(card::allocate_pinned(address, bytes)); }
API int cudaFreeHost(void* address) { return result(card::free_pinned(address)); }
API int cudaHostRegister(void* address, size_t bytes, unsigned) { return result(card::pin(address, bytes)); }
API int cudaHostUnregister(void* address) { return result(card::unpin(address)); }
API int cudaMemsetAsync(void* to, int value, size_t bytes, Handle stream) {
  return result(card::fill(stream, to, value, bytes));
}
API int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, Handle stream) {
  return result(card::copy(stream, to, from, bytes));
}

API int cudaMemcpy(void* to, const void* from, size_t bytes, int) {
  if (int status = card::copy(nullptr, to, from, bytes)) return result(status);
  return result(card::wait_for_stream(nullptr));
}

API int cudaPointerGetAttributes(cudaPointerAttributes* facts, void* address) {
  *facts = {};
  if (card::is_pinned(address)) {
    facts->type = cudaMemoryTypeHost;
    facts->hostPointer = facts->devicePointer = address;
  } else if (card::on_device(address)) {
    facts->type = cudaMemoryTypeDevice;
    facts->devicePointer = address;
  }
  return 0;
}

// Streams and events

API int cudaStreamCreate(Handle* stream) { return answer(stream, card::new_handle()); }
API int cudaStreamCreateWithFlags(Handle* stream, unsigned) { return answer(stream, card::new_handle()); }
API int cudaStreamCreateWithPriority(Handle* stream, unsigned, int) { return answer(stream, card::new_handle()); }
API int cudaStreamGetPriority(Handle, int* priority) { return answer(priority, 0); }
API int cudaDeviceGetStreamPriorityRange(int* least, int* most) { return answer(least, 0) | answer(most, -5); }
API int cudaDeviceSynchronize() { return result(card::wait_for_device()); }
API int cudaStreamSynchronize(Handle stream) { return result(card::wait_for_stream(stream)); }
API int cudaStreamQuery(Handle stream) { return result(card::query_stream(stream)); }
API int cudaStreamWaitEvent(Handle stream, Handle event, unsigned) { return result(card::order_after(stream, event)); }
API int cudaEventCreate(Handle* event) { return answer(event, card::new_handle()); }
API int cudaEventCreateWithFlags(Handle* event, unsigned) { return answer(event, card::new_handle()); }
API int cudaEventRecord(Handle event, Handle stream) { return result(card::record_event(event, stream)); }
API int cudaEventRecordWithFlags(Handle event, Handle stream, unsigned) { return cudaEventRecord(event, stream); }
API int cudaEventSynchronize(Handle event) { return result(card::wait_for_event(event)); }
API int cudaEventQuery(Handle event) { return result(card::query_event(event)); }
API int cudaEventElapsedTime(float* milliseconds, Handle, Handle) { return answer(milliseconds, 5); }

API int cudaEventDestroy(Handle event) {
  card::destroy_event(event);
  return 0;
}

// Graphs. A graph and its executable form share a handle.

API int cudaStreamBeginCapture(Handle stream, card::CaptureMode mode) {
  return result(card::begin_capture(stream, mode));
}
API int cudaStreamEndCapture(Handle stream, Handle* graph) { return result(card::end_capture(stream, graph)); }
API int cudaStreamIsCapturing(Handle stream, int* status) { return answer(status, card::capture_status(stream)); }
API int cudaThreadExchangeStreamCaptureMode(card::CaptureMode* mode) {
  return answer(mode, card::exchange_capture_mode(*mode));
}
API int cudaGraphGetNodes(Handle graph, Handle*, size_t* count) { return answer(count, card::graph_size(graph)); }
API int cudaGraphInstantiateWithFlags(Handle* executable, Handle graph, unsigned long long) {
  return answer(executable, graph);
}
API int cudaGraphLaunch(Handle graph, Handle stream) { return result(card::launch_graph(graph, stream)); }

API int cudaStreamGetCaptureInfo(Handle stream, int* status, unsigned long long* id, Handle* graph, void*, void*,
                                 size_t* dependencies) {
  Handle found;
  answer(status, card::capture_status(stream, &found));
  return answer(id, found) | answer(graph, found) | answer(dependencies, 0);
}

// torch's own kernels

API Handle* __cudaRegisterFatBinary(void*) {
  static Handle binary;
  return &binary;
}

API void __cudaRegisterFunction(Handle*, const void* function, char*, const char* name) {
  card::Lock lock;
  card::lasting<KernelNames>()[function] = name;
}

API int __cudaPushCallConfiguration(dim3, dim3, size_t, Handle stream) { return answer(&launch_stream, stream); }
API int __cudaPopCallConfiguration(dim3*, dim3*, size_t*, Handle* stream) { return answer(stream, launch_stream); }
API int __cudaGetKernel(const void** kernel, const void* function) { return answer(kernel, function); }
API int __cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, Handle stream) {
  return launch(stream, kernel);
}
API int cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, Handle stream) {
  return launch(stream, kernel);
}
API int cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* kernel, void**) {
  return launch(c->stream, kernel);
}
API int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return answer(blocks, 2); }

API int cudaFuncGetAttributes(cudaFuncAttributes* facts, const void*) {
  *facts = {};
  facts->maxThreadsPerBlock = 1024;
  facts->numRegs = 32;
  facts->ptxVersion = facts->binaryVersion = card::sm();
  facts->maxDynamicSharedSizeBytes = card::attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  return 0;
}

// cuBLAS

API int cublasCreate_v2(Handle* handle) {
  constexpr int not_initialized = 1;
  return card::refuse_during_capture() ? not_initialized : answer(handle, card::new_handle());  // it allocates
}

API int cublasLtCreate(Handle* handle) { return answer(handle, card::new_handle()); }
API int cublasSetStream_v2(Handle, Handle stream) { return answer(&blas_stream, stream); }
API int cublasLtMatmulAlgoGetHeuristic(Handle, Handle, Handle, Handle, Handle, Handle, Handle, int, void*, int* found) {
  return answer(found, 1);
}
API int cublasLtMatmul(Handle, Handle, void*, void*, Handle, void*, Handle, void*, void*, Handle, void*, Handle, void*,
                       void*, size_t, Handle stream) {
  return blas_launch(stream, __func__);
}

#define MATMUL(name) \
  API int name() { return blas_launch(blas_stream, #name); }
MATMUL(cublasGemmEx)
MATMUL(cublasGemmStridedBatchedEx)
MATMUL(cublasSgemm_v2)
MATMUL(cublasSgemmEx)
MATMUL(cublasSgemmStridedBatched)
MATMUL(cublasSgemv_v2)
MATMUL(cublasDgemm_v2)
MATMUL(cublasDgemmStridedBatched)
