#pragma once

#include <memory>
#include <vector>

#include "ascend/communicator.h"
#include "ascend/memory.h"
#include "ascend/objects.h"

namespace cancho::ascend {

// A recipe with the memory and the numbers of one call.
struct Executor {
    AclDevice* device = nullptr;
    std::shared_ptr<const Recipe> recipe;
    std::vector<DeviceRange> tensors;
    std::vector<Number> numbers;
    std::shared_ptr<Communicator> communicator;

    void run() const;
};

}  // namespace cancho::ascend
