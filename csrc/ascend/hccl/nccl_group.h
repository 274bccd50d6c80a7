#pragma once

#include "ascend/communicator.h"

namespace cancho::ascend {

// What the ranks of one NCCL communicator share in order to find each other.
struct NcclId {
    char bytes[128];

    static NcclId make();
};

// A communicator over NCCL, whose work goes on the device's own stream.
class NcclGroup : public Communicator {
  public:
    NcclGroup(AclDevice& on, int own_rank, int count, const NcclId& id);
    ~NcclGroup() override;

    void run(const Transfer& transfer) override;

  private:
    void enqueue(const Transfer& transfer);

    void* comm_ = nullptr;
};

}  // namespace cancho::ascend
