// The resampling filters, for the kernels and the host. Those from BOX on blend several samples.
#pragma once

enum Filter {
  OPENCV, COPY,
  PICK_PILLOW, PICK_FLOOR, PICK_CENTRE, PICK_CENTRE_FUSED,
  BOX, BILINEAR, HAMMING, BICUBIC, LANCZOS,
};
