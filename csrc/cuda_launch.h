// The one entry to the CUDA kernels. No CUDA type appears here, so the bindings compile without the toolkit.
#pragma once

#include "job.h"

namespace dsx::cuda {

// Enqueues one kernel on `stream` of the current device. Returns null, or CUDA's message if the launch failed.
const char* launch(const Job<Table>& job, void* stream);
const char* launch(const Job<Period>& job, void* stream);

}  // namespace dsx::cuda
