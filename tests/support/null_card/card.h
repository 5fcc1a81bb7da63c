// The state of a card that accepts work and computes nothing. driver.cpp and runtime.cpp put CUDA's API in front of it.
#pragma once
#include <cstddef>
#include <string>

namespace card {

// The driver and the runtime number these alike.
enum Status {
  ok = 0,
  invalid_value = 1,
  out_of_memory = 2,
  not_ready = 600,
  illegal_address = 700,
  out_of_resources = 701,
  already_registered = 712,
  not_registered = 713,
  capture_unsupported = 900,
  capture_invalidated = 901,
  capture_unmatched = 903,
  capture_unjoined = 904,
  capture_isolation = 905,
  captured_event = 907,
};
enum CaptureMode { global, thread_only, relaxed };
enum CaptureStatus { not_capturing, capturing, invalidated };

using Handle = void*;  // a stream, an event or a graph

// card.cpp
constexpr int cuda_version = 13000;
int sm();
size_t total_bytes();
int attribute(int which);
Handle new_handle();
bool recording();
void record(const char* kind, const std::string& name, size_t amount = 0);

// memory.cpp
void* reserve(size_t bytes);
bool on_device(const void* address);
bool is_pinned(const void* address);
Status pin(void* address, size_t bytes);
Status unpin(void* address);
Status allocate_pinned(void** address, size_t bytes);
Status free_pinned(void* address);
Status allocate(void** address, size_t bytes);
Status allocate_on(Handle stream, void** address, size_t bytes);
Status release(void* address);
Status release_on(Handle stream, void* address);
Status page_in(size_t bytes);
void page_out(size_t bytes);
size_t allocated_bytes();
size_t free_bytes();
Status copy(Handle stream, void* to, const void* from, size_t bytes);
Status fill(Handle stream, void* to, int value, size_t bytes);

// streams.cpp
Status health();
Status launch(Handle stream, const char* kernel);
Status enqueue(Handle stream, const char* kind, const std::string& name, size_t amount);
Status refuse_during_capture();
Status wait_for_device();
Status wait_for_stream(Handle stream);
Status wait_for_event(Handle event);
Status query_stream(Handle stream);
Status query_event(Handle event);
Status record_event(Handle event, Handle stream);
Status order_after(Handle stream, Handle event);
void destroy_event(Handle event);
CaptureMode exchange_capture_mode(CaptureMode mode);
Status begin_capture(Handle stream, CaptureMode mode);
Status end_capture(Handle stream, Handle* graph);
CaptureStatus capture_status(Handle stream, Handle* graph = nullptr);
size_t graph_size(Handle graph);
Status launch_graph(Handle graph, Handle stream);

// One lock for all state. State is never destroyed, as torch calls CUDA while the process exits.
struct Lock {
  Lock();
  ~Lock();
};

template <class T>
T& lasting() {
  static T* state = new T;
  return *state;
}

}  // namespace card

#define API extern "C" __attribute__((visibility("default")))
