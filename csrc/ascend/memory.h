#pragma once

#include <memory>

#include "ascend/session.h"

namespace cancho::ascend {

// A range of an allocation of device memory, which it keeps alive.
struct DeviceRange {
    std::shared_ptr<Buffer> buffer;  // null if the range is empty
    size_t offset = 0, bytes = 0;
    AclDevice* device = nullptr;

    bool operator==(const DeviceRange&) const = default;
    bool overlaps(const DeviceRange& other) const {
        return buffer == other.buffer && offset < other.offset + other.bytes &&
               other.offset < offset + bytes;
    }
};

// The range at an address that comes from `aclrtMalloc`. `name` is for the refusal of any other.
ACL_FUNC_VISIBILITY DeviceRange device_range(const void* address, size_t bytes, const char* name);

}  // namespace cancho::ascend
