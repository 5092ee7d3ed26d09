// Reads the macroblocks' coefficients. This is most of a file's time.
#pragma once

// The probabilities of one token, which a single load fetches. Those of the tree's first four
// nodes are the upper halves of their shares, whose lower halves are zero. The others are bytes.
struct alignas(16) TokenTree {
  u32 words[4];

  DEVICE f32 share(i32 node) const {
    if (node >= 4) return share_of(byte_of(words[1 + node / 4], node % 4));
    return bit_cast<f32>(node % 2 ? words[node / 2] & 0xFFFF0000 : words[node / 2] << 16);
  }
};

// By block type, position and context. A 17th position ends the block, and reads nothing.
constexpr i32 POSITIONS = 17;
using TokenTrees = TokenTree[BLOCK_TYPES][POSITIONS][CONTEXTS];

// A warp calls this.
DEVICE void make_token_trees(const Header& header, TokenTrees& trees) {
  const auto half = [](f32 share) { return bit_cast<u32>(share) >> 16; };
  for (i32 i = threadIdx.x % 32; i < BLOCK_TYPES * POSITIONS * CONTEXTS; i += 32) {
    const i32 context = i % CONTEXTS, position = i / CONTEXTS % POSITIONS;
    const i32 type = i / CONTEXTS / POSITIONS;
    TokenTree tree{{half(1)}};
    if (position < 16) {
      const u8* given = probabilities_of(header, type, position, context);
      tree = {};
      for (i32 n = 0; n < 4; n++) tree.words[n / 2] |= half(share_of(given[n])) << n % 2 * 16;
      for (i32 n = 4; n < TOKEN_NODES; n++) tree.words[1 + n / 4] |= u32(given[n]) << n % 4 * 8;
    }
    trees[type][position][context] = tree;
  }
}

// Reads the rest of a magnitude that is above one.
DEVICE i32 read_large(Booleans& bits, const TokenTree& tree) {
  if (!bits.read(tree.share(3))) {
    if (!bits.decide(tree.share(4))) return 2;
    return 3 + bits.decide(tree.share(5));
  }
  if (!bits.decide(tree.share(6))) {
    if (!bits.decide(tree.share(7))) return 5 + bits.read(share_of(159));
    const i32 upper = bits.read(share_of(165));
    return 7 + 2 * upper + bits.decide(share_of(145));
  }
  const bool upper = bits.decide(tree.share(8));
  const i32 category = 2 * upper + bits.read(upper ? tree.share(10) : tree.share(9));
  const u8* probabilities = EXTRA_BIT_PROBABILITIES[category];
  i32 extra = 0;
#pragma unroll 1
  for (u32 probability = *probabilities; probability;) {
    const f32 share = share_of(probability);
    probability = *++probabilities;
    extra = 2 * extra + bits.read(share);
  }
  return 3 + (8 << category) + extra;
}

// Reads a block that is known to have a token at `position`, whose tree is given.
DEVICE void read_block(Booleans& bits, TokenTree tree, const TokenTree (*trees)[CONTEXTS],
                       i32 position, i16* levels) {
  do {
    if (!bits.decide(tree.share(1))) {
      do {
        if (++position == 16) return;
        tree = trees[position][0];
      } while (!bits.read(tree.share(1)));
    }
    i32 magnitude = 1;
    if (bits.decide(tree.share(2))) {
      magnitude = read_large(bits, tree);
      tree = trees[position + 1][2];
    } else {
      tree = trees[position + 1][1];
    }
    levels[position++] = bits.read() ? -magnitude : magnitude;
  } while (bits.decide(tree.share(0)));
}

// Gives the contexts that the macroblock leaves. Its planes are Y2, luma and chroma.
DEVICE u32 read_macroblock(Booleans& bits, const TokenTrees& trees, u32 contexts, bool is_split,
                           Macroblock& macroblock) {
  i16* levels = macroblock.levels[is_split ? FIRST_LUMA : Y2_BLOCK];
  const u32* masks = NEIGHBOURS + (is_split ? FIRST_LUMA + 1 : Y2_BLOCK);
  u32 with_tokens = 0;
#pragma unroll 1
  for (i32 plane = is_split; plane < PLANES; plane++) {
    const i32 luma_type = is_split ? LUMA_WITH_DC : LUMA_WITHOUT_DC;
    const i32 type = plane == 0 ? Y2 : plane == 2 ? CHROMA : luma_type;
    const i32 position = type == LUMA_WITHOUT_DC;
    const TokenTree* first = trees[type][position];
    // With these at hand, a block's first two decisions wait for no load.
    const u32 if_none = first[0].words[0], if_one = first[1].words[0], if_both = first[2].words[0];
    u32 mask = *masks++;
#pragma unroll 1
    do {
      const u32 next_mask = *masks++, coded = contexts & mask;
      TokenTree tree = first[(coded == mask) + (coded != 0)];
      tree.words[0] = coded == mask ? if_both : coded ? if_one : if_none;
      contexts &= ~mask;
      if (bits.read(tree.share(0))) {
        contexts |= mask;
        with_tokens |= mask;
        read_block(bits, tree, trees[type], position, levels);
      }
      levels += 16;
      mask = next_mask;
    } while (mask);
  }
  macroblock.has_inner_edges = with_tokens & ~Y2_NEIGHBOURS;  // `webp_predict` has more to say
  return contexts;
}

// Gives whether the stream held the whole row. The rows take turns through the partitions.
DEVICE bool read_row_of_tokens(const TokenTrees& trees, const Picture& picture, i32 row) {
  Stream* starts = reinterpret_cast<Stream*>(picture.row_starts);
  Booleans bits(picture, starts[row]);
  Macroblock* macroblock = macroblock_at(picture, row, 0);
  u32 contexts = 0;
  for (i32 column = 0; column < picture.columns; column++, macroblock++) {
    const bool is_split = macroblock->is_split, is_skipped = macroblock->is_skipped;
    const Macroblock* above = row ? macroblock - picture.columns : macroblock;
    contexts = (contexts & LEFT) | (row ? above->contexts & ABOVE : 0);
    prefetch(macroblock + 1);
    prefetch(above + 1);
    bits.prefetch_ahead();
    if (is_skipped) {
      contexts &= is_split ? Y2_NEIGHBOURS : 0;
    } else {
      contexts = read_macroblock(bits, trees, contexts, is_split, *macroblock);
    }
    macroblock->contexts = contexts;
    if (bits.has_run_out()) return false;
  }
  starts[row + header_of(picture).partitions] = bits.state();
  return true;
}
