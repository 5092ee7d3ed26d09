#include "samples/on_gpu.h"

#include <map>

namespace vispipe::samples {
namespace {

// Gives the addresses of a table's reaches and weights on the GPU, and sends it there if need be.
std::pair<i64, i64> located(const FilterTable& table, ResidentTables& resident,
                            const gpu::Reserve& reserve) {
  const i64 reach_bytes = table.reaches.size() * sizeof(Reach);
  auto known = resident.addresses.find(table.number);
  if (known == resident.addresses.end()) {
    const auto [on_host, on_gpu] = reserve(reach_bytes + table.weights.size() * sizeof(f64));
    std::memcpy(reinterpret_cast<void*>(on_host), table.reaches.data(), reach_bytes);
    std::copy(table.weights.begin(), table.weights.end(),
              reinterpret_cast<f64*>(on_host + reach_bytes));
    known = resident.addresses.emplace(table.number, on_gpu).first;
  }
  return {known->second, known->second + reach_bytes};
}

// Gives the address on the GPU of the numbers of a row's bands. Most rows share theirs.
i64 picks_of(const Row& row, std::map<i64, i64>& sent, const gpu::Reserve& reserve) {
  if (!row.picks) return 0;
  i64& address = sent[row.picks];
  if (!address) {
    const i64 bytes = row.bands * sizeof(i64);
    const auto [on_host, on_gpu] = reserve(bytes);
    std::memcpy(reinterpret_cast<void*>(on_host), reinterpret_cast<const void*>(row.picks), bytes);
    address = on_gpu;
  }
  return address;
}

i64 blocks_of(const Pass& pass) {
  if (pass.is_fused()) {
    const auto [bands, columns, rows, rows_at_once] = pass.tile;
    return blocks_for(pass.bands, bands) * blocks_for(pass.along.kept, columns) *
           blocks_for(pass.across.kept, rows);
  }
  const i64 lines = blocks_for(pass.across.extent, THREAD_LINES) * pass.bands;
  return blocks_for(lines * pass.along.extent, SAMPLE_THREADS);
}

}  // namespace

std::vector<Launch> pack(const gpu::Rows& rows, const Place* places, i64 scratch, bool interleaves,
                         const std::vector<Place*>& targets, const gpu::Reserve& reserve,
                         const std::function<i64(i64)>& take, ResidentTables& resident,
                         const gpu::Reserve& reserve_table) {
  i64 resized_bytes = 0;
  for (const Row* row : rows) resized_bytes += needs_of(*row, true).resized;
  i64 resized = take(resized_bytes);

  Memory memory;
  memory.is_on_gpu = true, memory.interleaves = interleaves;
  memory.scratch = [&](i64 bytes) { return std::exchange(scratch, scratch + bytes); };
  memory.resized = [&](i64 bytes) { return std::exchange(resized, resized + bytes); };
  memory.locate = [&](const std::shared_ptr<const FilterTable>& table) {
    return located(*table, resident, reserve_table);
  };

  // These are the passes of each launch, by their place in a chain and whether they are fused.
  std::map<std::pair<size_t, bool>, std::vector<Pass>> groups;
  std::vector<Pass> chain;
  std::map<i64, i64> sent_picks;
  for (size_t i = 0; i < rows.size(); i++) {
    const Row& row = *rows[i];
    const Raster source{places[i], row.height, row.width, row.bands, SampleType(row.sample_type),
                        picks_of(row, sent_picks, reserve)};
    const Views views(row);
    Place* target = targets[i];
    for (const ViewRecord* first = views.first; first < views.last; first += first->depth + 1) {
      chain.clear();
      *target++ = add_passes(row, source, first, memory, chain).place;
      for (size_t level = 0; level < chain.size(); level++) {
        groups[{level, chain[level].is_fused()}].push_back(chain[level]);
      }
    }
  }

  std::vector<Launch> launches;
  for (auto& [key, passes] : groups) {
    i64 blocks = 0;
    for (Pass& pass : passes) pass.first_block = std::exchange(blocks, blocks + blocks_of(pass));
    const auto [on_host, on_gpu] = reserve(passes.size() * sizeof(Pass));
    std::copy(passes.begin(), passes.end(), reinterpret_cast<Pass*>(on_host));
    launches.push_back({{u64(on_gpu), i32(passes.size())}, key.second, blocks});
  }
  return launches;
}

}  // namespace vispipe::samples
