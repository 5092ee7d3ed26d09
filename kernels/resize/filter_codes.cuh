// The resampling filters, for the kernels and the host. Those from BOX on blend several samples.
#pragma once

enum Filter {
  OPENCV, COPY,
  PICK_PILLOW, PICK_FLOOR, PICK_CENTRE, PICK_CENTRE_FUSED, PICK_MIRROR, PICK_REFLECT,
  BOX, BILINEAR, HAMMING, BICUBIC, LANCZOS, ALIASED_BILINEAR, ALIASED_BICUBIC,
};
