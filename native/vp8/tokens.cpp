#include "vp8/decoder.h"

#ifdef VISPIPE_VP8
#include "vp8/tokens.h"

namespace vispipe::vp8 {
namespace {

constexpr u16 NEGATIVE = 0x8000;

// An edge is one word, so that one instruction chooses it. It adds to a level and leads to a node.
// It also describes that node, since a load would delay the next decision.
struct Edge {
  u64 word = 0;  // this one ends the block

  u16 node() const { return u16(word); }       // where the node's two edges are
  u8 place() const { return u8(word >> 32); }  // of the node's level, from the block's first
  u64 shifted_share() const { return word & u64(255) << Booleans::SHARE_SHIFT; }
  u16 addend() const { return u16(word >> 16); }

  Edge adding(u64 addend) const { return {word | addend << 16}; }
};

// Builds the graph from its end, so that each node's successors are known.
struct GraphBuilder {
  std::vector<u64>& edges;
  u64 place = 0;

  // Gives an edge to a new node.
  Edge node(Share share, Edge if_zero, Edge if_one) {
    const Edge to_it{edges.size() | place << 32 | u64(share) << Booleans::SHARE_SHIFT};
    edges.push_back(if_zero.word);
    edges.push_back(if_one.word);
    return to_it;
  }

  Edge sign(Edge after) { return node(128, after, after.adding(NEGATIVE)); }

  // Gives an edge to a level of at least `least`, whose further bits have these probabilities.
  Edge extra_bits(const u8* probabilities, i32 least, Edge after) {
    const i32 count = i32(std::strlen(reinterpret_cast<const char*>(probabilities)));
    for (i32 bit = 0; bit < count; bit++) {
      after = node(probabilities[count - 1 - bit], after, after.adding(1 << bit));
    }
    return after.adding(least);
  }

  // Fills in the edge with which a block of this type starts, for each context.
  AVX2 void add_block(const Header& header, i32 type, u64 (&starts)[CONTEXTS]) {
    constexpr u8 OF_FIVE[] = {159, 0}, OF_SEVEN[] = {165, 145, 0};
    Edge tokens[CONTEXTS], after_zero;  // these lead to the next position
    for (i32 position = 15; position >= (type == LUMA_WITHOUT_DC); position--) {
      place = raster_place(position) * (type == Y2 ? 1 : 16);
      const Edge zero = after_zero, one = sign(tokens[1]).adding(1), more = sign(tokens[2]);
      const Edge five = extra_bits(OF_FIVE, 5, more), seven = extra_bits(OF_SEVEN, 7, more);
      Edge largest[4];
      for (i32 i = 0; i < 4; i++) {
        largest[i] = extra_bits(EXTRA_BIT_PROBABILITIES[i], 3 + (8 << i), more);
      }
      for (i32 context = 0; context < CONTEXTS; context++) {
        const u8* p = probabilities_of(header, type, position, context);
        const Edge three_or_four = node(p[5], more.adding(3), more.adding(4));
        const Edge two_to_four = node(p[4], more.adding(2), three_or_four);
        const Edge five_to_ten = node(p[7], five, seven);
        const Edge lower = node(p[9], largest[0], largest[1]);
        const Edge upper = node(p[10], largest[2], largest[3]);
        const Edge above_four = node(p[6], five_to_ten, node(p[8], lower, upper));
        const Edge not_zero = node(p[2], one, node(p[3], two_to_four, above_four));
        const Edge any = node(p[1], zero, not_zero);
        tokens[context] = node(p[0], {}, any);
        if (context == 0) after_zero = any;  // a block cannot end with a zero
      }
    }
    for (i32 context = 0; context < CONTEXTS; context++) starts[context] = tokens[context].word;
  }
};

// Where each block's first level is among those of its plane, in the order of NEIGHBOURS.
constexpr u8 LUMA_LANES[] = {lane_of(0, 0), lane_of(0, 1), lane_of(0, 2), lane_of(0, 3),
                             lane_of(1, 0), lane_of(1, 1), lane_of(1, 2), lane_of(1, 3),
                             lane_of(2, 0), lane_of(2, 1), lane_of(2, 2), lane_of(2, 3),
                             lane_of(3, 0), lane_of(3, 1), lane_of(3, 2), lane_of(3, 3)};
constexpr u8 CHROMA_LANES[] = {lane_of(0, 0), lane_of(0, 2), lane_of(1, 0), lane_of(1, 2),
                               lane_of(0, 1), lane_of(0, 3), lane_of(1, 1), lane_of(1, 3)};

DEVICE Edge start_of(const u64 (&starts)[CONTEXTS], u32 contexts, u32 mask) {
  const u32 coded = contexts & mask;
  return {starts[(coded == mask) + (coded != 0)]};
}

// Reads the blocks of Y2, of luma or of chroma. Gives whether any of them has tokens.
DEVICE bool read_plane(Booleans& bits, const u64* edges, const u64 (&starts)[CONTEXTS],
                       const u32* masks, const u8* lanes, u32& contexts, u16* plane) {
  bool has_tokens = false;
  Edge start = start_of(starts, contexts, *masks);
  for (u32 mask; (mask = *masks++); lanes++) {
    Edge edge{bits.choose(start.shifted_share(), 0, edges[start.node() + 1])};
    if (!edge.word) {
      contexts &= ~mask;
      start = start_of(starts, contexts, *masks);
      continue;
    }
    contexts |= mask;
    // The next block's start is fetched now, or it would add to the stall at this one's end.
    // The empty statement keeps the compiler from putting that off.
    start = start_of(starts, contexts, *masks);
    asm volatile("" : "+r"(start.word));
    has_tokens = true;
    u16* const levels = plane + *lanes;
    do {
      const u64* const next = edges + edge.node();
      u16& level = levels[edge.place()];
      edge.word = bits.choose(edge.shifted_share(), next[0], next[1]);
      level += edge.addend();
    } while (edge.node());
  }
  return has_tokens;
}

}  // namespace

TokenReader::TokenReader(const Header& header, std::vector<Booleans> partitions, i64 columns)
    : edges_(2), partitions_(std::move(partitions)), above_(columns) {
  edges_.reserve(1 << 13);
  for (i32 type = 0; type < BLOCK_TYPES; type++) {
    GraphBuilder{edges_}.add_block(header, type, starts_[type]);
  }
}

bool TokenReader::read_row(const Modes* modes, Levels* levels) {
  Booleans& partition = partitions_[row_++ % partitions_.size()];
  Booleans bits = partition;  // a copy can stay in registers
  const u64* const edges = edges_.data();
  u32 contexts = 0;
  for (u32& above : above_) {
    const bool is_split = modes->is_split;
    Levels& found = *levels++;
    found = {};
    contexts = (contexts & LEFT) | (above & ABOVE);
    if (modes++->is_skipped) {
      contexts &= is_split ? Y2_NEIGHBOURS : 0;
    } else {
      if (!is_split) {
        found.has_y2 =
            read_plane(bits, edges, starts_[Y2], NEIGHBOURS, LUMA_LANES, contexts, found.y2);
      }
      found.has_luma = read_plane(bits, edges, starts_[is_split ? LUMA_WITH_DC : LUMA_WITHOUT_DC],
                                  NEIGHBOURS + FIRST_LUMA + 1, LUMA_LANES, contexts,
                                  reinterpret_cast<u16*>(found.luma));
      found.has_chroma = read_plane(bits, edges, starts_[CHROMA], NEIGHBOURS + FIRST_CHROMA + 2,
                                    CHROMA_LANES, contexts, reinterpret_cast<u16*>(found.chroma));
    }
    above = contexts;
  }
  partition = bits;
  return !bits.has_run_out();
}

}  // namespace vispipe::vp8
#endif
