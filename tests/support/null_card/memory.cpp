// Device memory is address space that nothing writes to, so a full-size model takes no RAM.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <unordered_map>
#include <vector>

#include "card.h"

namespace card {
namespace {

constexpr size_t real_bytes = 4096;  // copies up to this size are made, so that sigmas and shapes arrive
constexpr size_t chunk = 32 << 20;
constexpr size_t span = size_t(1) << 44;
char* const base = reinterpret_cast<char*>(0x200000000000);

struct Block {
  size_t bytes;
  bool in_graph;
};

struct Memory {
  size_t reserved = 0, allocated = 0, paged = 0;
  char *next = nullptr, *end = nullptr;  // what is left of the last chunk
  std::unordered_map<void*, Block> blocks;
  std::unordered_map<size_t, std::vector<void*>> spare;
  std::map<const char*, size_t> pinned;
};

Memory& memory() { return lasting<Memory>(); }

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

void* find_room(size_t bytes) {
  Memory& m = memory();
  if (auto& spare = m.spare[bytes]; !spare.empty()) {
    void* address = spare.back();
    spare.pop_back();
    return address;
  }
  if (bytes > chunk / 32) return reserve(bytes);
  if (bytes > size_t(m.end - m.next)) {
    m.next = static_cast<char*>(reserve(chunk));
    m.end = m.next + chunk;
  }
  return (m.next += bytes) - bytes;
}

Status take(void** address, size_t bytes, bool in_graph) {
  Lock lock;
  if (Status status = health()) return status;
  bytes = round_up(bytes ? bytes : 1, 512);
  if (bytes > free_bytes()) return out_of_memory;
  *address = find_room(bytes);
  memory().blocks[*address] = {bytes, in_graph};
  memory().allocated += bytes;
  record("allocate", "", bytes);
  return ok;
}

Status give_back(void* address, bool in_graph) {
  Lock lock;
  Memory& m = memory();
  auto found = m.blocks.find(address);
  if (found == m.blocks.end()) return address ? invalid_value : ok;
  if (in_graph && !found->second.in_graph) return invalid_value;  // a graph can free only what a graph allocated
  m.allocated -= found->second.bytes;
  m.spare[found->second.bytes].push_back(address);
  m.blocks.erase(found);
  return ok;
}

const char* place(const void* address) {
  return on_device(address) ? "device" : is_pinned(address) ? "pinned" : "pageable";
}

}  // namespace

void* reserve(size_t bytes) {
  Lock lock;
  bytes = round_up(bytes, chunk);
  char* start = base + memory().reserved;
  memory().reserved += bytes;
  return mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
}

bool on_device(const void* address) { return address >= base && address < base + span; }

bool is_pinned(const void* address) {
  Lock lock;
  auto after = memory().pinned.upper_bound(static_cast<const char*>(address));
  return after != memory().pinned.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

Status pin(void* address, size_t bytes) {
  Lock lock;
  if (Status status = refuse_during_capture()) return status;
  if (is_pinned(address)) return already_registered;
  memory().pinned[static_cast<char*>(address)] = bytes;
  return ok;
}

Status unpin(void* address) {
  Lock lock;
  return memory().pinned.erase(static_cast<char*>(address)) ? ok : not_registered;
}

Status allocate_pinned(void** address, size_t bytes) {
  if (Status status = refuse_during_capture()) return status;
  bytes = round_up(bytes ? bytes : 1, 4096);
  *address = std::aligned_alloc(4096, bytes);
  return *address ? pin(*address, bytes) : out_of_memory;
}

Status free_pinned(void* address) {
  if (unpin(address) == ok) std::free(address);
  return ok;
}

Status allocate(void** address, size_t bytes) {
  if (Status status = refuse_during_capture()) return status;
  return take(address, bytes, false);
}

Status allocate_on(Handle stream, void** address, size_t bytes) {
  return take(address, bytes, capture_status(stream) != not_capturing);
}

Status release(void* address) {
  if (Status status = refuse_during_capture()) return status;
  return give_back(address, false);
}

Status release_on(Handle stream, void* address) { return give_back(address, capture_status(stream) != not_capturing); }

Status page_in(size_t bytes) {
  Lock lock;
  if (bytes > free_bytes()) return out_of_memory;
  memory().paged += bytes;
  return ok;
}

void page_out(size_t bytes) {
  Lock lock;
  memory().paged -= bytes;
}

size_t allocated_bytes() { return memory().allocated; }

size_t free_bytes() { return total_bytes() - memory().allocated - memory().paged; }

Status copy(Handle stream, void* to, const void* from, size_t bytes) {
  if (Status status = enqueue(stream, "copy", std::string(place(from)) + " to " + place(to), bytes)) return status;
  if (bytes <= real_bytes && capture_status(stream) == not_capturing) std::memmove(to, from, bytes);
  return ok;
}

Status fill(Handle stream, void* to, int value, size_t bytes) {
  if (Status status = launch(stream, "memset")) return status;
  if (bytes <= real_bytes && capture_status(stream) == not_capturing) std::memset(to, value, bytes);
  return ok;
}

API size_t null_allocated_bytes() { return allocated_bytes(); }

API size_t null_paged_bytes() { return memory().paged; }

API size_t null_pinned_bytes() {
  Lock lock;
  size_t sum = 0;
  for (auto [address, bytes] : memory().pinned) sum += bytes;
  return sum;
}

}  // namespace card
