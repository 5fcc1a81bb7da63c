// Launches, waits and graph capture, with the rules of CUDA's "Prohibited and Unhandled Operations".
#include <algorithm>
#include <cstring>
#include <map>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "card.h"

namespace card {
namespace {

struct Node {
  const char* kind;
  std::string name;
  size_t amount;
};

using Progress = std::map<Handle, size_t>;  // how many nodes of each stream lie before a point of a capture

struct Capture {
  Handle origin;
  CaptureMode mode;
  std::thread::id thread;
  bool valid = true;
  std::map<Handle, Progress> streams;
};

struct Event {
  size_t time;
  Handle graph;  // the capture that it was recorded in, if any
  Progress progress;
};

struct State {
  std::map<Handle, Capture> captures;  // those under way, by their graph
  std::unordered_map<Handle, std::vector<Node>> graphs;
  std::unordered_map<Handle, Event> events;
  size_t now = 0, waited_until = 0;
  bool busy = false;
  std::string failing;  // part of a kernel's name
  bool sticky = false, lost = false;
};

State& state() { return lasting<State>(); }

thread_local CaptureMode thread_mode = global;

std::pair<Handle, Capture*> capture_of(Handle stream) {
  for (auto& [graph, capture] : state().captures)
    if (capture.streams.count(stream)) return {graph, &capture};
  return {nullptr, nullptr};
}

Status invalidate(Capture& capture, Status why) {
  capture.valid = false;
  return why;
}

// Why the host may not ask about this stream.
Status stream_refusal(Handle stream) {
  if (Capture* capture = capture_of(stream).second) return invalidate(*capture, capture_unsupported);
  if (Status status = refuse_during_capture()) return status;
  return health();
}

Status event_refusal(Handle event) {
  auto found = state().events.find(event);
  if (found != state().events.end() && found->second.graph) {
    auto capture = state().captures.find(found->second.graph);
    return capture == state().captures.end() ? invalid_value : invalidate(capture->second, captured_event);
  }
  if (Status status = refuse_during_capture()) return status;
  return health();
}

size_t time_of(Handle event) {
  auto found = state().events.find(event);
  return found == state().events.end() ? 0 : found->second.time;
}

Status wait_until(size_t time, const char* what) {
  state().waited_until = std::max(state().waited_until, time);
  record("wait", what);
  return ok;
}

Status reached(size_t time) { return state().busy && time > state().waited_until ? not_ready : ok; }

}  // namespace

Status health() { return state().lost ? illegal_address : ok; }

Status enqueue(Handle stream, const char* kind, const std::string& name, size_t amount) {
  Lock lock;
  if (Status status = health()) return status;
  if (auto [graph, capture] = capture_of(stream); capture) {
    if (!capture->valid) return capture_invalidated;
    capture->streams[stream][stream]++;
    state().graphs[graph].push_back({kind, name, amount});
  } else {
    state().now++;
    record(kind, name, amount);
  }
  return ok;
}

Status launch(Handle stream, const char* kernel) {
  Lock lock;
  State& s = state();
  bool fails = !s.failing.empty() && std::strstr(kernel, s.failing.c_str());
  if (fails && !s.sticky) return out_of_resources;
  Status status = enqueue(stream, "launch", kernel, 0);
  s.lost |= fails;  // a fault inside a kernel shows only at a later call
  return status;
}

// For what CUDA calls potentially unsafe, such as cudaMalloc.
Status refuse_during_capture() {
  Lock lock;
  for (auto& [graph, capture] : state().captures) {
    bool own = capture.thread == std::this_thread::get_id();
    bool binds = own ? capture.mode != relaxed : capture.mode == global && thread_mode == global;
    if (binds && thread_mode != relaxed) return invalidate(capture, capture_unsupported);
  }
  return ok;
}

Status wait_for_device() {
  Lock lock;
  for (auto& [graph, capture] : state().captures) return invalidate(capture, capture_unsupported);
  if (Status status = health()) return status;
  return wait_until(state().now, "device");
}

Status wait_for_stream(Handle stream) {
  Lock lock;
  if (Status status = stream_refusal(stream)) return status;
  return wait_until(state().now, "stream");
}

Status wait_for_event(Handle event) {
  Lock lock;
  if (Status status = event_refusal(event)) return status;
  return wait_until(time_of(event), "event");
}

Status query_stream(Handle stream) {
  Lock lock;
  if (Status status = stream_refusal(stream)) return status;
  return reached(state().now);
}

Status query_event(Handle event) {
  Lock lock;
  if (Status status = event_refusal(event)) return status;
  return reached(time_of(event));
}

Status record_event(Handle event, Handle stream) {
  Lock lock;
  auto [graph, capture] = capture_of(stream);
  state().events[event] = {++state().now, graph, capture ? capture->streams[stream] : Progress()};
  return ok;
}

// A stream joins a capture by waiting for one of its events.
Status order_after(Handle stream, Handle event) {
  Lock lock;
  auto found = state().events.find(event);
  if (found == state().events.end()) return ok;
  auto [graph, capture] = capture_of(stream);
  if (capture && graph != found->second.graph) return invalidate(*capture, capture_isolation);
  if (auto joined = state().captures.find(found->second.graph); joined != state().captures.end()) {
    Progress& progress = joined->second.streams[stream];
    for (auto [other, nodes] : found->second.progress) progress[other] = std::max(progress[other], nodes);
  }
  record("order", "");
  return ok;
}

void destroy_event(Handle event) {
  Lock lock;
  state().events.erase(event);
}

CaptureMode exchange_capture_mode(CaptureMode mode) { return std::exchange(thread_mode, mode); }

Status begin_capture(Handle stream, CaptureMode mode) {
  Lock lock;
  if (Status status = health()) return status;
  if (!stream || capture_of(stream).second) return capture_unsupported;
  state().captures[new_handle()] = {stream, mode, std::this_thread::get_id(), true, {{stream, {}}}};
  return ok;
}

Status end_capture(Handle stream, Handle* result) {
  Lock lock;
  *result = nullptr;
  auto [graph, capture] = capture_of(stream);
  if (!capture || capture->origin != stream) return capture_unmatched;
  Status status = capture->valid ? ok : capture_invalidated;
  for (auto& [other, progress] : capture->streams)
    if (status == ok && progress[other] > capture->streams[stream][other]) status = capture_unjoined;
  state().captures.erase(graph);
  if (status) return status;
  *result = graph;
  record("capture", "", graph_size(graph));
  return ok;
}

CaptureStatus capture_status(Handle stream, Handle* result) {
  Lock lock;
  auto [graph, capture] = capture_of(stream);
  if (result) *result = graph;
  return !capture ? not_capturing : capture->valid ? capturing : invalidated;
}

size_t graph_size(Handle graph) {
  Lock lock;
  return state().graphs[graph].size();
}

Status launch_graph(Handle graph, Handle stream) {
  Lock lock;
  if (Capture* capture = capture_of(stream).second) return invalidate(*capture, capture_unsupported);
  if (Status status = enqueue(stream, "graph", "", graph_size(graph))) return status;
  if (recording())
    for (const Node& node : state().graphs[graph])
      record(std::strcmp(node.kind, "launch") ? node.kind : "replay", node.name, node.amount);
  return ok;
}

API void null_set_busy(int busy) { state().busy = busy; }

API void null_set_failing(const char* kernel, int sticky) {
  Lock lock;
  state().failing = kernel;
  state().sticky = sticky;
  state().lost = false;
}

API int null_launch(Handle stream, const char* kernel) { return launch(stream, kernel); }

}  // namespace card
