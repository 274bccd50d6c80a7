#pragma once

#include <cstdlib>

#include "ascend/status.h"
#include "cuda/library.h"

// Loads the transports at run time, so that a program needs only the one that it uses.
namespace cancho::ascend {

// The library that an environment variable names, or else the first of the usual ones that loads.
inline cuda::Library first_library(const char* variable, std::vector<std::string> usual) {
    if (const char* chosen = std::getenv(variable); chosen && *chosen) usual = {chosen};
    return cuda::Library::first_of(usual, cuda::Vendor::kCuda);
}

inline void require_loaded(const cuda::Library& library, const std::string& product,
                           const char* variable) {
    if (library.problem().empty()) return;
    throw Failure(Cause::kUnavailable, "`" + library.path() +
                                           "` cannot be used: " + library.problem() + "; install " +
                                           product + ", or set " + variable + " to its library");
}

}  // namespace cancho::ascend
