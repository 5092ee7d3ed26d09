#include "cuda/jpeg_index.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <stdexcept>

#include "core/threads.h"
#include "formats/jpeg_scan.h"

namespace vispipe::gpu {
namespace {

using namespace jpeg;
constexpr i64 THREAD_TIME = 100'000;  // fewer nanoseconds are not worth waking a thread for
// A scan trails the one before it by so small a share of its blocks. It may sleep once for each.
constexpr u32 STRETCHES = 16;

// Scans that must pass each block in their order: a component's AC scans, or else one DC scan.
// One thread may follow them all in turn, or each may have a thread of its own.
class Chain {
 public:
  explicit Chain(Bytes file) : file(file) {}

  void add(const Header& scan, u8* part) {
    links.push_back({&scan, part});
    time += host_index_time(scan);
  }

  i64 size() const { return links.size(); }

  // Indexes a scan. Some thread must have begun the one before. Gives false if memory ran out:
  // an exception would skip its thread's further scans, for which others may be waiting.
  bool follow(i64 number) {
    i32 status = DECODED;
    bool has_memory = true;
    try {
      status = pass(number);
    } catch (const std::bad_alloc&) {
      has_memory = false;
    }
    std::memcpy(links[number].part, &status, sizeof status);
    const std::lock_guard lock(mutex);
    links[number].has_ended = true;
    if (++ended == size()) masks = std::vector<u64>();
    has_moved.notify_all();
    return has_memory;
  }

  i64 time = 0;

 private:
  struct Link {
    const Header* scan;
    u8* part;
    u32 passed = 0;  // blocks
    bool has_ended = false;
  };

  // Gives the scan's status. If one before it has given up, it is that one which says why.
  i32 pass(i64 number) {
    Link& link = links[number];
    const Header& scan = *link.scan;
    ScanIndexer indexer(file, scan, link.part + INDEX_STATUS_BYTES);
    if (!scan.first) return indexer.pass_to(scan.blocks, nullptr);
    if (number == 0) masks.resize(scan.blocks);
    const u32 stretch = u32(blocks_for(scan.blocks, STRETCHES));
    for (u32 target = 0; target < scan.blocks;) {
      target = least(target + stretch, scan.blocks);
      if (number > 0 && !wait_for(links[number - 1], target)) break;
      if (const i32 status = indexer.pass_to(target, masks.data())) return status;
      const std::lock_guard lock(mutex);
      link.passed = target;
      has_moved.notify_all();
    }
    return DECODED;
  }

  // Gives whether the scan has passed so many blocks, once it has or never will.
  bool wait_for(const Link& link, u32 blocks) {
    std::unique_lock lock(mutex);
    has_moved.wait(lock, [&] { return link.passed >= blocks || link.has_ended; });
    return link.passed >= blocks;
  }

  const Bytes file;
  std::vector<Link> links;
  std::vector<u64> masks;  // from the first scan's start to the last one's end
  i64 ended = 0;
  std::mutex mutex;
  std::condition_variable has_moved;
};

// Some scans of a chain, for one thread.
struct Task {
  Chain* chain;
  i64 from, to;
};

// Adds a file's chains, whose index starts at `part`. Gives the index's end.
u8* add_chains(const Row& row, u8* part, std::deque<Chain>& chains) {
  const Bytes file{{reinterpret_cast<const char*>(row.address), size_t(row.length)}};
  Chain* of_component[3] = {};
  for (const Header& scan : script_of(row).scans) {
    if (scan.first) {
      Chain*& chain = of_component[component_of(scan)];
      if (!chain) chain = &chains.emplace_back(file);
      chain->add(scan, part);
    } else if (!scan.is_refinement) {
      chains.emplace_back(file).add(scan, part);
    }
    part += index_bytes(scan);
  }
  return part;
}

// Gives the longest chains first. One that is longer than `limit` gets a task for each scan.
std::vector<Task> tasks_of(std::deque<Chain>& chains, i64 limit) {
  std::vector<Task> tasks;
  for (Chain& chain : chains) {
    const i64 each = chain.time > limit ? 1 : chain.size();
    for (i64 from = 0; from < chain.size(); from += each) {
      tasks.push_back({&chain, from, from + each});
    }
  }
  // A chain's tasks must keep their order, or a scan could wait for one that has no thread.
  std::stable_sort(tasks.begin(), tasks.end(),
                   [](const Task& a, const Task& b) { return a.chain->time > b.chain->time; });
  return tasks;
}

}  // namespace

i64 index_bytes(const Header& scan) {
  if (!scan.first && scan.is_refinement) return 0;
  return INDEX_STATUS_BYTES + aligned((scan.first ? 4 : 2) * i64(scan.blocks));
}

IndexCosts index_costs(const Row& row) {
  if (row.kind != PROGRESSIVE_JPEG) throw std::invalid_argument("a row is of another kind");
  const Script& script = script_of(row);
  IndexCosts costs{0, longest_index_time(script), gpu_index_time(script), 0};
  for (const Header& scan : script.scans) {
    costs.core_time += host_index_time(scan), costs.bytes += index_bytes(scan);
  }
  return costs;
}

void index_files(const Rows& rows, u8* target, i64 size, i64 threads) {
  i64 time = 0;
  for (const Row* row : rows) {
    const IndexCosts costs = index_costs(*row);
    time += costs.core_time, size -= costs.bytes;
  }
  if (size) throw std::invalid_argument("the target has the wrong size");
  std::deque<Chain> chains;
  for (const Row* row : rows) target = add_chains(*row, target, chains);
  threads = most<i64>(least(threads, time / THREAD_TIME), 1);
  const std::vector<Task> tasks = tasks_of(chains, most(time / threads, 4 * THREAD_TIME));
  std::atomic<bool> has_memory{true};
  in_parallel(tasks.size(), threads, [&](i64 index) {
    const auto [chain, from, to] = tasks[index];
    for (i64 number = from; number < to; number++) {
      if (!chain->follow(number)) has_memory = false;
    }
  });
  if (!has_memory) throw std::bad_alloc();
}

}  // namespace vispipe::gpu
