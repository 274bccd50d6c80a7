#pragma once

#include <span>

#include "ascend/communicator.h"

namespace cancho::ascend {

// A communicator over MPI, whose data passes through the host's memory.
class MpiGroup : public Communicator {
  public:
    // Every process of the MPI job makes one at once, and those of one `color` form a group.
    MpiGroup(AclDevice& on, int own_rank, int count, int color);
    ~MpiGroup() override;

    void run(const Transfer& transfer) override;
    // Gives every rank the bytes of rank 0.
    void broadcast(std::span<char> bytes);

  private:
    uintptr_t comm_ = 0;
};

}  // namespace cancho::ascend
