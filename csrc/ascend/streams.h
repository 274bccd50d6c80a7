#pragma once

#include <functional>

#include "acl/acl_base.h"

namespace cancho::ascend {

// A piece of a stream's work. It owns all that it needs, and may be run any number of times.
using Task = std::function<void()>;

// Runs a task now; or, if the stream is capturing, adds it to the graph.
ACL_FUNC_VISIBILITY void submit(aclrtStream stream, Task task);

}  // namespace cancho::ascend
