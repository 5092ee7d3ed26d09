// Inflates a batch's PNGs for the GPU, and writes the records of kernels/png.cu.
#include "gpu.h"
#include "orientation.h"
#include "png.h"

namespace vispipe::gpu {
namespace {

using namespace png;

const File& file_of(const Row& row) { return *reinterpret_cast<const File*>(row.details); }

i64 pitch_of(const Layout& layout) {
  const i64 step = step_bytes(layout.channels);
  return blocks_for(layout.row_bytes, step) * step;
}

i64 sample_bytes(const Layout& layout) { return aligned(pitch_of(layout) * layout.height); }

i64 pixels_to_expand(const Layout& layout) {
  return needs_expanding(layout) ? i64(layout.height) * layout.width : 0;
}

i64 scratch_bytes(const Row& row) {
  const Layout& layout = file_of(row).layout;
  return sample_bytes(layout) + aligned(4 * pixels_to_expand(layout));
}

i64 upload_bytes(const Row& row) {
  return aligned(PALETTE_BYTES + file_of(row).inflated_bytes() + SLACK_BYTES);
}

Packed pack(const Rows& rows, const i64* uploads, i64 scratch, Place* places,
            const Reserve& reserve) {
  const i64 count = rows.size();
  const auto [on_host, on_device] = reserve(count * sizeof(Picture));
  i64 blocks = 0;
  for (i64 i = 0; i < count; i++) {
    const Layout& layout = file_of(*rows[i]).layout;
    const i64 pitch = pitch_of(layout), rgb = scratch + sample_bytes(layout);
    reinterpret_cast<Picture*>(on_host)[i] = {
        blocks, u64(uploads[i]), u64(scratch), u64(rgb), u32(pitch), layout};
    const Place plain{scratch, {pitch, layout.channels, layout.channels > 2}};
    const Place coloured{rgb, {4 * i64(layout.width), 4, 1}};
    places[i] = Turn(*rows[i]).upright(needs_expanding(layout) ? coloured : plain);
    blocks += blocks_for(pixels_to_expand(layout), THREADS * EXPAND_PIXELS);
    scratch += scratch_bytes(*rows[i]);
  }
  return {bytes_of(Unfiltering{u64(on_device), i32(count)}), {count, blocks}, scratch, 0};
}

}  // namespace

const Decoder PNG_DECODER{
    {{"png_unfilter", THREADS}, {"png_expand", THREADS}}, {}, upload_bytes, scratch_bytes, pack};

std::vector<i64> inflate(const Rows& rows, u8* staged, i64 threads, const Send& send) {
  std::vector<i64> edges{0}, is_whole(rows.size()), failed;
  for (const Row* row : rows) edges.push_back(edges.back() + upload_bytes(*row));
  const auto make = [&](i64 i) {
    u8* own = staged + edges[i];
    is_whole[i] = file_of(*rows[i]).inflate(reinterpret_cast<u32*>(own), own + PALETTE_BYTES);
  };
  stage(edges, threads, make, send);
  for (size_t i = 0; i < rows.size(); i++) {
    if (!is_whole[i]) failed.push_back(i);
  }
  return failed;
}

}  // namespace vispipe::gpu
