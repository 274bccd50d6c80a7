#pragma once

#include "ascend/handles.h"
#include "ascend/memory.h"
#include "hccl/hccl_types.h"

namespace cancho::ascend {

// One rank's part in a collective, or in a message between two ranks.
struct Transfer {
    CollectiveKind kind;
    DeviceRange send, receive;  // they may overlap, and either may be empty
    aclDataType type;
    HcclReduceOp op = HCCL_REDUCE_SUM;
    int peer = 0;  // or the root
};

// A group of processes. libhccl makes them, and the operators that communicate use them too.
class ACL_FUNC_VISIBILITY Communicator {
  public:
    Communicator(AclDevice& on, int own_rank, int count)
        : device(on), rank(own_rank), size(count) {}
    Communicator(const Communicator&) = delete;
    virtual ~Communicator() = default;

    virtual void run(const Transfer& transfer) = 0;

    AclDevice& device;
    const int rank, size;
};

// What each `HcclComm` stands for.
ACL_FUNC_VISIBILITY Handles<Communicator>& communicators();

}  // namespace cancho::ascend
