// The module's functions for video: what a packet is for, and a frame's RGB.
#include <nanobind/stl/string_view.h>

#include "cpu/planes.h"
#include "cpu/tone_map.h"
#include "formats/packets.h"
#include "python/bindings.h"

namespace vispipe {
namespace {

// It keeps the GIL, which would take longer to win back than a packet takes.
nb::tuple inspect_packet(nb::handle packet, std::string_view codec, i64 prefix) {
  const Buffer data(packet, PyBUF_SIMPLE);
  const auto findings =
      packets::inspect({static_cast<char*>(data.buf), size_t(data.len)}, codec, prefix);
  return nb::make_tuple(findings.traits, nb::bytes(findings.format.data(), findings.format.size()));
}

nb::object planes_to_rgb(nb::handle record) {
  const planes::Frame frame = Array<planes::Frame>(record, 1)[0];
  std::unique_ptr<u8[]> memory;
  Image image;
  {
    const WithoutGil unlocked;
    image = planes::to_rgb(frame, memory);
  }
  return array_of(image, std::move(memory));
}

template <class T, nb::ssize_t... Sizes>
using Dense = nb::ndarray<T, nb::shape<Sizes...>, nb::c_contig, nb::device::cpu>;

void map_tones(Dense<const u16, -1, -1, 3> signal,
               Dense<const float, tone_map::SIGNALS> light, Dense<const float, 3, 3> matrix,
               Dense<const u8, tone_map::LEVELS> levels, float knee, Dense<u8, -1, -1, 3> rgb) {
  if (signal.size() != rgb.size()) throw std::invalid_argument("the two frames differ in size");
  const WithoutGil unlocked;
  const tone_map::Tables tables{light.data(), matrix.data(), levels.data(), knee};
  tone_map::apply(tables, signal.data(), rgb.data(), i64(rgb.size() / 3));
}

}  // namespace

void bind_video(nb::module_& module) {
#define VISPIPE_ADD_TRAIT(name, value) module.attr("PACKET_" #name) = value;
  VISPIPE_TRAITS(VISPIPE_ADD_TRAIT)
  module.def("inspect_packet", inspect_packet, "packet"_a, "codec"_a, "prefix"_a);
  module.def("planes_to_rgb", planes_to_rgb, "record"_a);
  module.def("map_tones", map_tones, "signal"_a, "light"_a, "matrix"_a, "levels"_a, "knee"_a,
             "rgb"_a.noconvert());
}

}  // namespace vispipe
