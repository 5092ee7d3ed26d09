// Reads the common PNGs: 8 bits or fewer, and not interlaced. Any other is left to Pillow, and so
// is one that is at all out of order, since only Pillow can repeat its own leniency.
#pragma once

#include "core/bytes.h"
#include "core/table.h"
#include "formats/orientation.h"

namespace vispipe::png {

#define DEVICE inline
#include "png/arithmetic.cuh"
#include "png/records.cuh"
#undef DEVICE

// The functions of libdeflate, which comes from a wheel. Only the CPU inflates with them: without
// them it leaves PNGs to Pillow, and the GPU decodes them all the same.
struct Libdeflate {
  void* (*allocate)();
  int (*inflate)(void* state, const void* from, size_t length, void* to, size_t size, size_t*);
  void (*free)(void* state);
};
extern Libdeflate libdeflate;

// Gives whether a zlib stream is valid, and fills exactly `size` bytes.
bool inflate(Bytes stream, u8* to, i64 size) noexcept;

// Gives whether a chunk's body is followed by its checksum.
bool has_checksum(Bytes body);

// A colour as a word, or DROPPED if alpha is ignored. KEYS_DECLINED is the same, but leaves a file
// with a tRNS chunk to Python.
using Background = i64;
constexpr Background DROPPED = -1, KEYS_DECLINED = -2;

class File {
 public:
  File(Bytes file, Background background);

  // Gives whether the file is common and its orientation plain. If so, the row points to this.
  bool describe(Metadata counted, Row& row) const;
  void make_palette(u32* palette) const;
  // Writes the filtered rows. Gives whether they are whole and valid.
  bool inflate(u8* rows) const noexcept;
  i64 inflated_bytes() const { return i64(layout.height) * (layout.row_bytes + 1); }

  // Calls visit(body, place) for each chunk of pixel data, with its place in the stream.
  template <class Visit> void each_chunk(Visit visit) const {
    const char* chunk = stream.data.data() - 8;
    for (i64 done = 0; done < stream_bytes;) {
      const i64 length = Bytes{{chunk, 4}}.number(0, 4);
      visit(std::string_view(chunk + 8, length), done);
      done += length, chunk += 12 + length;
    }
  }

  bool is_common = false;
  Layout layout{};
  i64 stream_bytes = 0, pieces = 0;  // the GPU joins the stream from so many

 private:
  bool read_header(Bytes header);
  bool read_chunk(std::string_view name, Bytes body);
  bool has_valid_colours() const;
  bool is_whole_frame(Bytes control) const;

  Bytes file;
  Background background;
  std::string_view exif, xmp;
  bool has_other_metadata = false;  // which may hold an orientation, and which Python reads
  bool is_grey = false;
  Bytes colours, alphas;
  Bytes stream;  // the first IDAT's body; the others follow it
};

// Gives the pixels as they are stored, in `memory`, or no data if the file cannot be read here.
Image decode(const File& file, std::unique_ptr<u8[]>& memory);

}  // namespace vispipe::png
