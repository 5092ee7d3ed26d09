// Reads each file's modes and tokens, with a warp for each of the two. The tokens of a row need
// its modes, which are fewer and so stay ahead.
//
// All of a warp's threads do the same work and store the same values. The compiler can tell, and
// so spends no instruction on bringing them together after a branch.

DEVICE void pause_briefly() {
#if __CUDA_ARCH__ >= 700
  __nanosleep(1000);
#endif
}

// Gives whether the stream held the whole row.
DEVICE bool read_row_of_modes(Booleans& bits, const ModeShares& shares, const Picture& picture,
                              i32 row) {
  u32 left = OUTSIDE;
  for (i32 column = 0; column < picture.columns; column++) {
    const u32 above = row ? macroblock_at(picture, row - 1, column)->luma_modes[3] : OUTSIDE;
    Macroblock& macroblock = *macroblock_at(picture, row, column);
    left = read_modes(bits, header_of(picture), shares, above, left, macroblock);
    if (bits.has_run_out()) return false;
  }
  return true;
}

KERNEL(STREAM_THREADS) webp_streams(const Decoding args) {
  __shared__ TokenTrees trees[BLOCK_FILES];
  __shared__ ModeShares mode_shares;
  __shared__ volatile i32 rows_with_modes[BLOCK_FILES];
  for (i32 i = threadIdx.x; i < MODES * MODES * MODE_NODES; i += STREAM_THREADS) {
    reinterpret_cast<f32*>(mode_shares)[i] = share_of(MODE_PROBABILITIES[i]);
  }
  if (threadIdx.x < BLOCK_FILES) rows_with_modes[threadIdx.x] = 0;
  __syncthreads();

  const i32 warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  const i32 file = warp % BLOCK_FILES, index = blockIdx.x * BLOCK_FILES + file;
  if (index >= args.count) return;
  Picture& stored = reinterpret_cast<Picture*>(args.pictures)[index];
  const Picture picture = stored;
  if (picture.status) return;
  const Header& header = header_of(picture);
  bool is_whole = true;
  if (warp < BLOCK_FILES) {
    make_token_trees(header, trees[file]);
    __syncwarp();
    for (i32 row = 0; row < picture.rows && is_whole; row++) {
      while (__shfl_sync(WHOLE_WARP, rows_with_modes[file], 0) <= row) pause_briefly();
      __threadfence_block();
      is_whole = read_row_of_tokens(trees[file], picture, row);
    }
  } else {
    Booleans bits(picture, header.modes);
    for (i32 row = 0; row < picture.rows && is_whole; row++) {
      is_whole = read_row_of_modes(bits, mode_shares, picture, row);
      __threadfence_block();
      __syncwarp();
      rows_with_modes[file] = is_whole ? row + 1 : picture.rows;
    }
  }
  if (!is_whole) stored.status = DAMAGED;
}
