#pragma once

#include <memory>
#include <string>

#include "core/buffer.h"
#include "core/pipeline.h"
#include "cuda/address_range.h"
#include "cuda/context.h"

namespace cancho::cuda {

// A buffer in a GPU's memory.
class CudaBuffer : public Buffer {
  public:
    CudaBuffer(std::shared_ptr<Context> context, size_t bytes);
    // Borrows memory that another library owns.
    CudaBuffer(std::shared_ptr<Context> context, Address address, size_t bytes);
    CudaBuffer(const CudaBuffer&) = delete;
    ~CudaBuffer() override;

    uint64_t address() const override { return address_; }
    size_t size() const override { return size_; }
    void write(size_t offset, const void* from, size_t bytes) override;
    void read(size_t offset, void* to, size_t bytes) const override;
    void copy(size_t offset, const Buffer& from, size_t from_offset, size_t bytes) override;
    std::shared_ptr<Buffer> slice(size_t offset, size_t bytes) override;
    void grow(size_t bytes) override;
    bool grows_by_copying() const override { return context_->driver.page_bytes == 0; }
    void expect_host_writes() override;
    void expect_host_reads() override;

    // The rest is for replays, which call it within a `Context::Guard`.

    const Driver& driver() const { return context_->driver; }
    bool is_in_arena() const { return placement_ == Placement::kArena; }
    // Moves it to a block of `bytes` from the pool, keeping the contents.
    void move_to_pool(size_t bytes);
    // The steps of a run whose kernels write it: before its launches, after them, and after the
    // wait for them. The last two fill the host's copy, if it has one.
    void begin_kernel_writes();
    void start_read_back();
    void finish_read_back();

  private:
    // Where the memory comes from: the context's pool, an `AddressRange`, the context's
    // `InputArena`, or another library.
    enum class Placement { kPool, kRange, kArena, kBorrowed };
    enum class HostCopyState { kStale, kUnderWay, kCurrent };

    bool move_to_range(size_t bytes);
    bool move_to_arena(size_t bytes);
    void copy_to(Address to) const;
    void replace_memory(Placement placement, Address address, size_t bytes) noexcept;
    void release_memory() noexcept;

    std::shared_ptr<Context> context_;
    size_t size_;
    Address address_;
    Placement placement_ = Placement::kPool;
    std::unique_ptr<AddressRange> range_;
    void* host_copy_ = nullptr;  // pinned memory, for the first `host_copy_bytes_`
    size_t host_copy_bytes_ = 0;
    HostCopyState host_copy_state_ = HostCopyState::kStale;
};

// A kernel in a loaded module.
class CudaPipeline : public Pipeline {
  public:
    CudaPipeline(std::shared_ptr<Context> context, Signature signature, const std::string& code);
    CudaPipeline(const CudaPipeline&) = delete;
    ~CudaPipeline() override;

    const Driver& driver() const { return context_->driver; }
    Function function() const { return function_; }

  private:
    void prepare();

    std::shared_ptr<Context> context_;
    Module module_ = nullptr;
    Function function_ = nullptr;
};

}  // namespace cancho::cuda
