// Resizes with the filters that blend, in two passes with 8-bit pixels between them.
#pragma once

#include "core/view.h"

namespace vispipe {

// Resizes `outer`, the axis of the rows, and then `inner`. Only `inner` may be a COPY.
// `source` starts at the axes' origins, and `target` is the kept part alone.
void blend(const Image& source, const Axis& outer, const Axis& inner, const Image& target);

// Lets tests choose the portable code. Returns whether the vector code runs from now on.
bool use_vectors(bool wanted);
bool uses_vectors();

}  // namespace vispipe
