#include "ascend/memory.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "acl/acl.h"
#include "ascend/status.h"
#include "ascend/streams.h"
#include "cpu/host_buffer.h"

namespace cancho::ascend {
namespace {

// The allocations of one function, by address.
class Allocations {
  public:
    explicit Allocations(const char* maker) : maker_(maker) {}

    void* add(std::shared_ptr<Buffer> buffer, size_t bytes, AclDevice* device) {
        const uint64_t address = buffer->address();
        const std::lock_guard lock(mutex_);
        ranges_[address] = {std::move(buffer), 0, bytes, device};
        return reinterpret_cast<void*>(address);
    }

    void remove(const void* address) {
        DeviceRange freed;  // after the lock, since a buffer's end may take the GIL
        const std::lock_guard lock(mutex_);
        auto entry = ranges_.extract(reinterpret_cast<uintptr_t>(non_null(address, "address")));
        if (!entry) {
            throw Failure(Cause::kInvalid,
                          "the address is not from `" + maker_ + "`, or was freed");
        }
        freed = std::move(entry.mapped());
    }

    // The range at an address, which has no buffer if the address is in no allocation.
    DeviceRange find(const void* address, size_t bytes, const char* name) const {
        const auto start = reinterpret_cast<uintptr_t>(non_null(address, name));
        const std::lock_guard lock(mutex_);
        auto found = ranges_.upper_bound(start);
        if (found == ranges_.begin()) return {};
        const auto& [base, whole] = *--found;
        const size_t offset = start - base;
        if (offset >= whole.buffer->size()) return {};
        if (const size_t left = whole.bytes - offset; bytes > left) {
            throw Failure(Cause::kInvalid,
                          std::string("`") + name + "` needs " + std::to_string(bytes) +
                              " bytes, but its memory has " + std::to_string(left));
        }
        return {whole.buffer, offset, bytes, whole.device};
    }

  private:
    std::string maker_;
    mutable std::mutex mutex_;
    std::map<uintptr_t, DeviceRange> ranges_;
};

Allocations& on_devices = *new Allocations("aclrtMalloc");
Allocations& on_host = *new Allocations("aclrtMallocHost");

// One end of a copy. The program's own memory is taken on trust.
DeviceRange end_of_copy(const void* address, size_t bytes, bool is_device, const char* name) {
    if (is_device) return device_range(address, bytes, name);
    if (on_devices.find(address, 0, name).buffer) {
        throw Failure(
            Cause::kInvalid,
            std::string("`") + name + "` is device memory, but the copy's kind says the host's");
    }
    DeviceRange range = on_host.find(address, bytes, name);
    if (range.buffer) return range;
    return {std::make_shared<cpu::HostBuffer>(const_cast<void*>(address), bytes), 0, bytes};
}

size_t pitched_bytes(size_t pitch, size_t width, size_t height) {
    size_t bytes = 0;
    require(width <= pitch, "a row is wider than its pitch");
    require(!__builtin_mul_overflow(pitch, height, &bytes), "the rows are too many");
    return bytes - (pitch - width);
}

Task copying(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
             size_t height, aclrtMemcpyKind kind) {
    host();
    const int number = kind;
    require(number >= 0 && number <= ACL_MEMCPY_DEVICE_TO_DEVICE, "the kind of copy is unknown");
    if (width == 0 || height == 0) return [] {};
    const bool to_device = kind == ACL_MEMCPY_HOST_TO_DEVICE || kind == ACL_MEMCPY_DEVICE_TO_DEVICE;
    const bool from_device = number >= ACL_MEMCPY_DEVICE_TO_HOST;
    const DeviceRange target =
        end_of_copy(to, pitched_bytes(to_pitch, width, height), to_device, "to");
    const DeviceRange source =
        end_of_copy(from, pitched_bytes(from_pitch, width, height), from_device, "from");
    if (to == from && to_pitch == from_pitch) return [] {};
    require(height > 1 || !target.overlaps(source), "the two ranges overlap");
    return [=] {
        for (size_t row = 0; row < height; ++row) {
            const size_t to_offset = target.offset + row * to_pitch;
            if (from_device) {
                target.buffer->copy(to_offset, *source.buffer, source.offset + row * from_pitch,
                                    width);
            } else {
                target.buffer->write(to_offset, static_cast<const char*>(from) + row * from_pitch,
                                     width);
            }
        }
    };
}

void require_capacity(size_t capacity, size_t bytes) {
    if (bytes <= capacity) return;
    throw Failure(Cause::kInvalid, std::to_string(bytes) + " bytes do not fit in a capacity of " +
                                       std::to_string(capacity));
}

Task copying(void* to, size_t capacity, const void* from, size_t bytes, aclrtMemcpyKind kind) {
    require_capacity(capacity, bytes);
    return copying(to, bytes, from, bytes, bytes, 1, kind);
}

Task filling(void* to, size_t capacity, int32_t value, size_t bytes) {
    require_capacity(capacity, bytes);
    if (bytes == 0) return [] {};
    DeviceRange target = on_host.find(to, bytes, "to");
    if (!target.buffer) target = device_range(to, bytes, "to");
    return [=] {
        const std::string piece(std::min<size_t>(bytes, 1 << 20), static_cast<char>(value));
        for (size_t done = 0; done < bytes; done += piece.size()) {
            target.buffer->write(target.offset + done, piece.data(),
                                 std::min(piece.size(), bytes - done));
        }
    };
}

}  // namespace

DeviceRange device_range(const void* address, size_t bytes, const char* name) {
    if (bytes == 0) return {};
    DeviceRange range = on_devices.find(address, bytes, name);
    if (!range.buffer) {
        throw Failure(
            Cause::kInvalid,
            std::string("`") + name + "` is not in memory from `aclrtMalloc`, or that was freed");
    }
    return range;
}

}  // namespace cancho::ascend

using namespace cancho::ascend;

aclError aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy /*policy*/) {
    return guarded(__func__, acl_error, [&] {
        non_null(address, "address");
        if (bytes > PTRDIFF_MAX) throw std::bad_alloc();
        AclDevice& device = current_device();
        *address =
            on_devices.add(device.native->allocate(std::max<size_t>(bytes, 1)), bytes, &device);
    });
}

aclError aclrtFree(void* address) {
    return guarded(__func__, acl_error, [&] { on_devices.remove(address); });
}

aclError aclrtMallocHost(void** address, size_t bytes) {
    return guarded(__func__, acl_error, [&] {
        non_null(address, "address");
        if (bytes > PTRDIFF_MAX) throw std::bad_alloc();
        auto buffer = std::make_shared<cancho::cpu::HostBuffer>(std::max<size_t>(bytes, 1));
        *address = on_host.add(std::move(buffer), bytes, nullptr);
    });
}

aclError aclrtFreeHost(void* address) {
    return guarded(__func__, acl_error, [&] { on_host.remove(address); });
}

aclError aclrtMemcpy(void* to, size_t capacity, const void* from, size_t bytes,
                     aclrtMemcpyKind kind) {
    return guarded(__func__, acl_error, [&] { copying(to, capacity, from, bytes, kind)(); });
}

aclError aclrtMemcpyAsync(void* to, size_t capacity, const void* from, size_t bytes,
                          aclrtMemcpyKind kind, aclrtStream stream) {
    return guarded(__func__, acl_error,
                   [&] { submit(stream, copying(to, capacity, from, bytes, kind)); });
}

aclError aclrtMemcpy2d(void* to, size_t toPitch, const void* from, size_t fromPitch, size_t width,
                       size_t height, aclrtMemcpyKind kind) {
    return guarded(__func__, acl_error,
                   [&] { copying(to, toPitch, from, fromPitch, width, height, kind)(); });
}

aclError aclrtMemcpy2dAsync(void* to, size_t toPitch, const void* from, size_t fromPitch,
                            size_t width, size_t height, aclrtMemcpyKind kind, aclrtStream stream) {
    return guarded(__func__, acl_error, [&] {
        submit(stream, copying(to, toPitch, from, fromPitch, width, height, kind));
    });
}

aclError aclrtMemset(void* to, size_t capacity, int32_t value, size_t bytes) {
    return guarded(__func__, acl_error, [&] { filling(to, capacity, value, bytes)(); });
}

aclError aclrtMemsetAsync(void* to, size_t capacity, int32_t value, size_t bytes,
                          aclrtStream stream) {
    return guarded(__func__, acl_error,
                   [&] { submit(stream, filling(to, capacity, value, bytes)); });
}
