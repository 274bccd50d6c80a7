#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace cancho {

// Memory that a device's kernels can use.
class Buffer {
  public:
    virtual ~Buffer() = default;

    virtual size_t size() const = 0;
    // The address of its start: in the GPU's own memory if it has any, else in this process.
    virtual uint64_t address() const = 0;
    virtual void write(size_t offset, const void* from, size_t bytes) = 0;
    virtual void read(size_t offset, void* to, size_t bytes) const = 0;
    // Copies from another buffer, or from another part of this one. By default the bytes go through
    // the host.
    virtual void copy(size_t offset, const Buffer& from, size_t from_offset, size_t bytes);
    // Makes a buffer of a part of this one, which must outlive it and not move; or gives null if
    // the device binds only whole buffers.
    virtual std::shared_ptr<Buffer> slice(size_t /*offset*/, size_t /*bytes*/) { return nullptr; }
    // Grows it to at least `bytes`, keeping the contents and adding zeros. Plans that use the
    // buffer stay valid, though its address may change.
    virtual void grow(size_t bytes) = 0;
    // Whether growing needs room in a GPU's memory for the old contents beside the new.
    virtual bool grows_by_copying() const { return false; }

    // Hints for a small buffer that only plans and `write` ever change. They alter no result,
    // though they may change its address.
    // The host writes it before most runs: such writes may reach the device together.
    virtual void expect_host_writes() {}
    // The host reads it after most runs: a plan that writes it may bring it back before it waits.
    virtual void expect_host_reads() {}

    bool overlaps(const Buffer& other) const;

  protected:
    void require_range(size_t offset, size_t bytes) const;
};

}  // namespace cancho
