// The resampling filters and the ways to make grey, for the kernels and the host.
#pragma once

// Those before COPY are OpenCV's, which take both axes at once. Those from BOX on blend in passes.
enum Filter {
  OPENCV, OPENCV_AREA, OPENCV_CUBIC, OPENCV_LANCZOS, COPY,
  PICK_PILLOW, PICK_OPENCV, PICK_FLOOR, PICK_CENTRE, PICK_CENTRE_FUSED, PICK_MIRROR, PICK_REFLECT,
  BOX, BILINEAR, HAMMING, BICUBIC, LANCZOS, ALIASED_BILINEAR, ALIASED_BICUBIC,
};

// These two are in the order of `GREYS` and `CHANNELS` in vispipe/geometry/views.py.
enum Grey { NOT_GREY, GREY_PILLOW, GREY_OPENCV, GREY_TORCHVISION, GREY_TORCHVISION_V1 };
// How the reference would hold a pixel in its memory.
enum Channels { AS_RGB, AS_BGR, AS_ONE };
