#include "cpu/host_buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#include "core/error.h"

namespace cancho::cpu {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMinSlabBytes = size_t{128} << 10;
constexpr size_t kSlab = 8 * kHugePage;

std::shared_ptr<void> map(size_t bytes, bool on_huge_pages) {
    const size_t length = std::max<size_t>(bytes + (on_huge_pages ? kHugePage : 0), 1);
    void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) {
        throw system_error("memory", "cannot allocate " + std::to_string(bytes) + " bytes");
    }
    auto* data = static_cast<std::byte*>(mapping);
    if (on_huge_pages) {
        data += -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
#if defined(MADV_HUGEPAGE)
        madvise(data, bytes - bytes % kHugePage, MADV_HUGEPAGE);
#endif
    }
    return {data, [mapping, length](void*) { munmap(mapping, length); }};
}

// Allocates from a slab of huge pages, which buffers smaller than one page share. No range is
// handed out twice, so each is zeros.
std::shared_ptr<void> allocate_from_slab(size_t bytes) {
    static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    thread_local std::weak_ptr<void> latest;
    thread_local size_t used = 0;
    const size_t length = (bytes + page - 1) / page * page;
    std::shared_ptr<void> slab = latest.lock();
    if (!slab || used + length > kSlab) {
        slab = map(kSlab, true);
        latest = slab;
        used = 0;
    }
    return {static_cast<std::byte*>(slab.get()) + std::exchange(used, used + length),
            [slab, length](void* start) { madvise(start, length, MADV_DONTNEED); }};
}

}  // namespace

HostBuffer::HostBuffer(size_t bytes, bool is_sparse) : size_(bytes) {
    const bool is_large = bytes >= kMinSlabBytes && !is_sparse;
    if (is_large && bytes < kHugePage) {
        mapping_ = allocate_from_slab(bytes);
    } else {
        mapping_ = map(bytes, is_large);
    }
    data_ = static_cast<std::byte*>(mapping_.get());
}

HostBuffer::HostBuffer(void* data, size_t bytes)
    : data_(static_cast<std::byte*>(data)), size_(bytes) {}

void HostBuffer::write(size_t offset, const void* from, size_t bytes) {
    require_range(offset, bytes);
    if (bytes) std::memcpy(data_ + offset, from, bytes);
}

void HostBuffer::read(size_t offset, void* to, size_t bytes) const {
    require_range(offset, bytes);
    if (bytes) std::memcpy(to, data_ + offset, bytes);
}

void HostBuffer::copy(size_t offset, const Buffer& from, size_t from_offset, size_t bytes) {
    require_range(offset, bytes);
    from.read(from_offset, data_ + offset, bytes);
}

std::shared_ptr<Buffer> HostBuffer::slice(size_t offset, size_t bytes) {
    require_range(offset, bytes);
    return std::make_shared<HostBuffer>(data_ + offset, bytes);
}

void HostBuffer::grow(size_t bytes) {
    if (bytes <= size_) return;
    if (!mapping_) throw Error("usage", "a borrowed buffer cannot grow");
    HostBuffer larger(bytes);
    // Each piece is given back as soon as it is copied, so there are never two copies.
    for (size_t done = 0; done < size_; done += kHugePage) {
        const size_t piece = std::min(kHugePage, size_ - done);
        std::memcpy(larger.data_ + done, data_ + done, piece);
        madvise(data_ + done, piece, MADV_DONTNEED);
    }
    *this = std::move(larger);
}

}  // namespace cancho::cpu
