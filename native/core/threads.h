// Spreads short tasks over threads that know nothing of Python.
#pragma once

#include <functional>

#include "core/image.h"

namespace vispipe {

// Calls task(0) .. task(count - 1), beginning them in order, on this thread and up to
// `threads` - 1 others. If tasks throw, all still run, and the first's exception is rethrown.
void in_parallel(i64 count, i64 threads, const std::function<void(i64)>& task);

}  // namespace vispipe
