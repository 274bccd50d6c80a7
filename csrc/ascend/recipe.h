#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "acl/acl_base.h"
#include "core/plan.h"

namespace cancho::ascend {

// `ascend/effects.py` has the first four.
enum class CollectiveKind {
    kAllReduce,
    kAllGather,
    kReduceScatter,
    kAllToAll,
    kBroadcast,
    kSend,
    kReceive
};

// What one signature of an operator was compiled to: steps over numbered slots of memory. The first
// slots are the call's tensors in order, and the rest are scratch. `ascend/recipes.py` writes them.
struct Recipe {
    // Writes one of the call's run-time numbers to a slot.
    struct SetNumber {
        size_t slot, number;
        aclDataType type;  // ACL_FLOAT, ACL_DOUBLE or ACL_INT64
    };
    // Fills a slot with the call's run-time numbers from `first` on, as 64-bit integers.
    struct SetIntegers {
        size_t slot, first;
    };
    // Fills a slot from a part of another.
    struct Copy {
        size_t source, offset, target;
    };
    // Runs a plan on its inputs and then its outputs, which may be the same memory. `places` has
    // each output's position among the plan's buffers. At an input's, the plan updates it in place.
    struct Run {
        std::shared_ptr<Plan> plan;
        std::vector<int32_t> parameters;
        std::vector<size_t> inputs, outputs, places;
    };
    // Refuses the call unless the i32 in a slot is 0. Any other counts the messages from 1.
    struct Check {
        size_t slot;
        std::vector<std::string> messages;
    };
    // A collective over the call's communicator. A reduction is a sum.
    struct Exchange {
        CollectiveKind kind;
        size_t send, receive;
        aclDataType type;
    };

    std::vector<size_t> scratch_bytes;
    std::vector<std::variant<SetNumber, SetIntegers, Copy, Run, Check, Exchange>> steps;
};

}  // namespace cancho::ascend
