#pragma once

#include "ascend/handles.h"
#include "ascend/memory.h"

namespace cancho::ascend {

// A group of processes, as the operators that communicate see it. libhccl makes them.
class ACL_FUNC_VISIBILITY Communicator {
  public:
    virtual ~Communicator() = default;

    virtual uint32_t rank() const = 0;
    virtual uint32_t size() const = 0;
    // Runs a collective, whose reduction is a sum. `count` is that of the elements of `send`.
    virtual void exchange(Recipe::Exchange::Kind kind, const DeviceRange& send,
                          const DeviceRange& receive, size_t count, aclDataType type) = 0;
};

// What each `HcclComm` stands for.
ACL_FUNC_VISIBILITY Handles<Communicator>& communicators();

}  // namespace cancho::ascend
