#pragma once

#include <memory>

#include "core/buffer.h"

namespace cancho::cpu {

// A buffer in this process's memory.
class HostBuffer : public Buffer {
  public:
    // Allocates zeroed memory, which is resident only where it has been touched. A large buffer is
    // on huge pages, unless it will be touched sparsely.
    explicit HostBuffer(size_t bytes, bool is_sparse = false);
    // Borrows the caller's memory.
    HostBuffer(void* data, size_t bytes);

    std::byte* data() const { return data_; }
    size_t size() const override { return size_; }
    uint64_t address() const override { return reinterpret_cast<uintptr_t>(data_); }
    void write(size_t offset, const void* from, size_t bytes) override;
    void read(size_t offset, void* to, size_t bytes) const override;
    void copy(size_t offset, const Buffer& from, size_t from_offset, size_t bytes) override;
    std::shared_ptr<Buffer> slice(size_t offset, size_t bytes) override;
    void grow(size_t bytes) override;

  private:
    std::shared_ptr<void> mapping_;  // null if the memory is borrowed
    std::byte* data_ = nullptr;
    size_t size_ = 0;
};

}  // namespace cancho::cpu
