#include "core/buffer.h"

#include <algorithm>
#include <string>
#include <vector>

#include "core/error.h"

namespace cancho {

void Buffer::copy(size_t offset, const Buffer& from, size_t from_offset, size_t bytes) {
    std::vector<std::byte> contents(bytes);
    from.read(from_offset, contents.data(), bytes);
    write(offset, contents.data(), bytes);
}

bool Buffer::overlaps(const Buffer& other) const {
    return this == &other || std::max(address(), other.address()) <
                                 std::min(address() + size(), other.address() + other.size());
}

void Buffer::require_range(size_t offset, size_t bytes) const {
    if (offset > size() || bytes > size() - offset) {
        throw Error("bounds", std::to_string(bytes) + " bytes at " + std::to_string(offset) +
                                  " do not fit in a buffer of " + std::to_string(size()));
    }
}

}  // namespace cancho
