#include "ascend/handles.h"

#include <atomic>

namespace cancho::ascend {

uintptr_t next_handle() {
    constexpr uintptr_t kAlignment = 16;  // as callers may expect of any pointer
    static std::atomic<uintptr_t> latest = 0xac10000;
    return latest += kAlignment;
}

}  // namespace cancho::ascend
