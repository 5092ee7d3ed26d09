// The module's functions for video: what a packet is for, and the RGB of a frame's planes.
#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "packets.h"
#include "planes.h"

namespace vispipe {
namespace {

// It keeps the interpreter's lock, which would take longer to win back than a packet takes.
nb::tuple inspect_packet(nb::handle packet, std::string_view codec, i64 prefix) {
  const Buffer data(packet, PyBUF_SIMPLE);
  const auto found = packets::inspect({static_cast<char*>(data.buf), size_t(data.len)}, codec, prefix);
  return nb::make_tuple(found.traits, nb::bytes(found.format.data(), found.format.size()));
}

nb::object planes_to_rgb(nb::handle record) {
  const planes::Frame frame = Array<planes::Frame>(record, 1)[0];
  std::unique_ptr<u8[]> memory;
  Image image;
  {
    const nb::gil_scoped_release unlocked;
    image = planes::to_rgb(frame, memory);
  }
  return array_of(image, std::move(memory));
}

}  // namespace

void bind_video(nb::module_& module) {
#define VISPIPE_ADD_TRAIT(name, value) module.attr("PACKET_" #name) = value;
  VISPIPE_TRAITS(VISPIPE_ADD_TRAIT)
  module.def("inspect_packet", inspect_packet, "packet"_a, "codec"_a, "prefix"_a);
  module.def("planes_to_rgb", planes_to_rgb, "record"_a);
}

}  // namespace vispipe
