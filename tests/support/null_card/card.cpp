// What kind of card it is, and its log.
#include "card.h"

#include <cuda.h>

#include <atomic>
#include <cstdlib>
#include <mutex>

namespace card {
namespace {

struct Log {
  std::string text;  // a line for each event: kind, name, amount and the bytes allocated, with tabs between
  int readers = 0;
};

int setting(const char* name) { return std::atoi(std::getenv(name)); }

int processors() { return sm() == 86 ? 28 : sm() == 89 ? 128 : sm() == 90 ? 132 : 170; }

int shared_bytes() { return sm() == 90 || sm() == 100 ? 232448 : sm() == 80 ? 166912 : sm() == 75 ? 65536 : 101376; }

}  // namespace

Lock::Lock() { lasting<std::recursive_mutex>().lock(); }
Lock::~Lock() { lasting<std::recursive_mutex>().unlock(); }

int sm() {
  static const int value = setting("NULL_CARD_SM");
  return value;
}

size_t total_bytes() {
  static const size_t value = size_t(setting("NULL_CARD_MB")) << 20;
  return value;
}

int attribute(int which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 2147483647;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 49152;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return shared_bytes();
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return shared_bytes() + 1024;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return processors();
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 1536;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 16;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 2520000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 10501000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 384;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 1 << 20;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return sm() / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return sm() % 10;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: return 0;
    default: return 1;  // most others ask whether something is supported
  }
}

Handle new_handle() {
  static std::atomic<size_t> last{0x1000};
  return Handle(last += 16);
}

bool recording() { return lasting<Log>().readers > 0; }

void record(const char* kind, const std::string& name, size_t amount) {
  if (!recording()) return;
  Lock lock;
  lasting<Log>().text +=
      kind + ("\t" + name) + "\t" + std::to_string(amount) + "\t" + std::to_string(allocated_bytes()) + "\n";
}

// Recordings may nest: each remembers where it began.
API size_t null_start_recording() {
  Lock lock;
  Log& log = lasting<Log>();
  if (log.readers++ == 0) log.text.clear();
  return log.text.size();
}

API const char* null_stop_recording(size_t start) {
  Lock lock;
  static thread_local std::string part;
  part = lasting<Log>().text.substr(start);
  lasting<Log>().readers--;
  return part.c_str();
}

}  // namespace card
