#pragma once

#include <memory>
#include <string>

#include "ascend/recipe.h"

namespace cancho::ascend {

// The Python half of the library, which opens devices and compiles. Its methods take the GIL, and
// throw a `Failure`.
class Host {
  public:
    struct OpenDevice {
        std::string name;
        std::shared_ptr<Device> device;
    };

    virtual ~Host() = default;

    virtual int32_t device_count() = 0;
    virtual OpenDevice open(int32_t id) = 0;
    // A bit for each parameter of an operator, set if its value is given at run time.
    virtual uint64_t run_time_parameters(const std::string& name) = 0;
    // `signature` is as `Call` writes it.
    virtual Recipe compile(const std::string& device, const std::string& signature) = 0;
    // The count of ranks that a JSON file lists.
    virtual uint32_t ranks_in_table(const std::string& path) = 0;
};

// The function of the embedding module that gives the host. It starts the Python `executable`,
// unless that is null because the process runs Python already.
using StartHost = Host*(const char* executable);

// Finds Python, loads it, and starts it.
Host& start_host();

}  // namespace cancho::ascend
