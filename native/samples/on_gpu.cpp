#include "samples/on_gpu.h"

#include <map>

namespace vispipe::samples {
namespace {

// The tables that a group of images reads, each once, laid out for one upload.
class Uploads {
 public:
  // Gives the offset of some memory in the upload. None is zero, which a Pass takes for no table.
  i64 add(const void* data, i64 bytes) {
    const auto [entry, is_new] = parts_.try_emplace(data, Part{size, bytes});
    if (is_new) size += aligned(bytes);
    return entry->second.offset;
  }

  void write(i64 address) const {
    for (const auto& [data, part] : parts_) {
      std::copy_n(static_cast<const u8*>(data), part.bytes,
                  reinterpret_cast<u8*>(address + part.offset));
    }
  }

  i64 size = 16;

 private:
  struct Part {
    i64 offset, bytes;
  };
  std::map<const void*, Part> parts_;
};

i64 blocks_of(const Pass& pass) {
  if (pass.is_fused()) {
    return blocks_for(pass.bands, pass.tile.bands) * blocks_for(pass.along.kept, pass.tile.columns) *
           blocks_for(pass.across.kept, pass.tile.rows);
  }
  const i64 lines = blocks_for(pass.across.extent, THREAD_LINES) * pass.bands;
  return blocks_for(lines * pass.along.extent, SAMPLE_THREADS);
}

}  // namespace

std::vector<Launch> pack(const gpu::Rows& rows, const Place* places, i64 scratch, bool interleaves,
                         const std::vector<Place*>& targets, const gpu::Reserve& reserve,
                         const std::function<i64(i64)>& take) {
  i64 resized_bytes = 0;
  for (const Row* row : rows) resized_bytes += needs_of(*row, true).resized;
  i64 resized = take(resized_bytes);

  Uploads uploads;
  std::vector<std::shared_ptr<const FilterTable>> tables;
  Memory memory;
  memory.is_on_gpu = true, memory.interleaves = interleaves;
  memory.scratch = [&](i64 bytes) { return std::exchange(scratch, scratch + bytes); };
  memory.resized = [&](i64 bytes) { return std::exchange(resized, resized + bytes); };
  memory.locate = [&](const std::shared_ptr<const FilterTable>& table) {
    tables.push_back(table);
    const auto& reaches = table->reaches;
    const auto& weights = table->weights;
    const i64 first = uploads.add(reaches.data(), reaches.size() * sizeof(Reach));
    return std::pair(first, uploads.add(weights.data(), weights.size() * sizeof(f64)));
  };

  // These are the passes of each launch, by their place in a chain and whether they are fused.
  std::map<std::pair<size_t, bool>, std::vector<Pass>> groups;
  std::vector<Pass> chain;
  i64 count = 0;
  for (size_t i = 0; i < rows.size(); i++) {
    const Row& row = *rows[i];
    const auto* picks = reinterpret_cast<const i64*>(row.picks);
    const Raster source{places[i], row.height, row.width, row.bands, SampleType(row.sample_type),
                        picks ? uploads.add(picks, row.bands * sizeof(i64)) : 0};
    const Views views(row);
    Place* target = targets[i];
    for (const ViewRecord* first = views.first; first < views.last; first += first->depth + 1) {
      chain.clear();
      *target++ = add_passes(row, source, first, memory, chain).place;
      for (size_t level = 0; level < chain.size(); level++) {
        groups[{level, chain[level].is_fused()}].push_back(chain[level]);
      }
      count += chain.size();
    }
  }

  const auto [on_host, on_gpu] = reserve(uploads.size + count * sizeof(Pass));
  uploads.write(on_host);
  std::vector<Launch> launches;
  i64 offset = uploads.size;
  for (auto& [key, passes] : groups) {
    const Passes argument{u64(on_gpu + offset), i32(passes.size())};
    Launch& launch = launches.emplace_back(Launch{argument, key.second, 0});
    for (Pass& pass : passes) {
      pass.first_block = std::exchange(launch.blocks, launch.blocks + blocks_of(pass));
      for (i64* address : {&pass.picks, &pass.along.reaches, &pass.along.weights,
                           &pass.across.reaches, &pass.across.weights}) {
        if (*address) *address += on_gpu;
      }
      std::memcpy(reinterpret_cast<void*>(on_host + offset), &pass, sizeof pass);
      offset += sizeof pass;
    }
  }
  return launches;
}

}  // namespace vispipe::samples
