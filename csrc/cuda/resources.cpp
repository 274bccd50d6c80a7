#include "cuda/resources.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/dispatch.h"
#include "core/error.h"

namespace cancho::cuda {
namespace {

constexpr size_t kMinRangeBytes = size_t{8} << 20;  // a smaller buffer is quicker to copy
constexpr size_t kMaxHostCopyBytes = size_t{64} << 10;

}  // namespace

CudaBuffer::CudaBuffer(std::shared_ptr<Context> context, size_t bytes)
    : context_(std::move(context)), size_(bytes) {
    const Context::Guard guard(*context_);
    address_ = context_->allocate(bytes);
}

CudaBuffer::CudaBuffer(std::shared_ptr<Context> context, Address address, size_t bytes)
    : context_(std::move(context)),
      size_(bytes),
      address_(address),
      placement_(Placement::kBorrowed) {}

CudaBuffer::~CudaBuffer() {
    if (placement_ == Placement::kBorrowed) return;
    const Context::Guard guard(*context_);
    release_memory();
    if (host_copy_) context_->driver.free_pinned(host_copy_);
}

void CudaBuffer::write(size_t offset, const void* from, size_t bytes) {
    const Context::Guard guard(*context_);
    require_range(offset, bytes);
    host_copy_state_ = HostCopyState::kStale;
    if (is_in_arena()) {
        context_->inputs().write(address_ + offset, from, bytes);
    } else {
        context_->upload(address_ + offset, from, bytes);
    }
}

void CudaBuffer::read(size_t offset, void* to, size_t bytes) const {
    const Context::Guard guard(*context_);
    require_range(offset, bytes);
    if (bytes == 0) return;
    if (is_in_arena()) {
        std::memcpy(to, context_->inputs().contents(address_ + offset), bytes);
    } else if (host_copy_state_ == HostCopyState::kCurrent && offset + bytes <= host_copy_bytes_) {
        std::memcpy(to, static_cast<const std::byte*>(host_copy_) + offset, bytes);
    } else {
        context_->download(to, address_ + offset, bytes);
    }
}

void CudaBuffer::copy(size_t offset, const Buffer& from, size_t from_offset, size_t bytes) {
    const auto* source = dynamic_cast<const CudaBuffer*>(&from);
    if (!source || source->context_ != context_ || source->is_in_arena() || is_in_arena()) {
        return Buffer::copy(offset, from, from_offset, bytes);
    }
    const Context::Guard guard(*context_);
    require_range(offset, bytes);
    source->require_range(from_offset, bytes);
    if (bytes == 0) return;
    host_copy_state_ = HostCopyState::kStale;
    driver().check(driver().copy_on_device(address_ + offset, source->address_ + from_offset, bytes,
                                           context_->stream),
                   "copying on the GPU");
}

// What is written through a slice would not reach the host's copy of a buffer that has one.
std::shared_ptr<Buffer> CudaBuffer::slice(size_t offset, size_t bytes) {
    require_range(offset, bytes);
    if (is_in_arena() || host_copy_) return nullptr;
    return std::make_shared<CudaBuffer>(context_, address_ + offset, bytes);
}

// A buffer that grows large moves to a range of addresses, and after that never moves again.
void CudaBuffer::grow(size_t bytes) {
    if (bytes <= size_) return;
    if (placement_ == Placement::kBorrowed) throw Error("usage", "a borrowed buffer cannot grow");
    const Context::Guard guard(*context_);
    if (range_) {
        range_->extend(bytes);
        size_ = bytes;
        return;
    }
    if (is_in_arena() && move_to_arena(bytes)) return;
    if (bytes >= kMinRangeBytes && move_to_range(bytes)) return;
    move_to_pool(bytes);
}

void CudaBuffer::expect_host_writes() {
    const Context::Guard guard(*context_);
    if (placement_ == Placement::kPool) move_to_arena(size_);
}

void CudaBuffer::expect_host_reads() {
    const Context::Guard guard(*context_);
    if (host_copy_ || size_ == 0 || placement_ == Placement::kBorrowed) return;
    const Driver& driver = context_->driver;
    const size_t bytes = std::min(size_, kMaxHostCopyBytes);
    driver.check(driver.allocate_pinned(&host_copy_, bytes, 0), "pinning host memory");
    host_copy_bytes_ = bytes;
}

void CudaBuffer::begin_kernel_writes() {
    if (is_in_arena()) move_to_pool(size_);  // the arena's mirror would overwrite the results
    host_copy_state_ = HostCopyState::kStale;
}

void CudaBuffer::start_read_back() {
    if (!host_copy_ || host_copy_state_ != HostCopyState::kStale) return;
    const Driver& driver = context_->driver;
    driver.check(driver.copy_to_host(host_copy_, address_, host_copy_bytes_, context_->stream),
                 "copying from the GPU");
    host_copy_state_ = HostCopyState::kUnderWay;
}

void CudaBuffer::finish_read_back() {
    if (host_copy_state_ == HostCopyState::kUnderWay) host_copy_state_ = HostCopyState::kCurrent;
}

void CudaBuffer::move_to_pool(size_t bytes) {
    const Address address = context_->allocate(bytes);
    try {
        copy_to(address);
    } catch (const Error&) {
        context_->free(address, bytes);
        throw;
    }
    replace_memory(Placement::kPool, address, bytes);
}

// Returns false, and changes nothing, if no range is to be had.
bool CudaBuffer::move_to_range(size_t bytes) {
    std::unique_ptr<AddressRange> range = AddressRange::reserve(*context_);
    if (!range) return false;
    range->extend(bytes);
    copy_to(range->address());
    replace_memory(Placement::kRange, range->address(), bytes);
    range_ = std::move(range);
    return true;
}

// Returns false, and changes nothing, if the arena has no room.
bool CudaBuffer::move_to_arena(size_t bytes) {
    if (bytes > InputArena::kBytes) return false;
    std::vector<std::byte> contents(size_);
    read(0, contents.data(), size_);
    InputArena& arena = context_->inputs();
    const std::optional<Address> address = arena.allocate(bytes);
    if (!address) return false;
    arena.write(*address, contents.data(), size_);
    replace_memory(Placement::kArena, *address, bytes);
    return true;
}

// Starts a copy of the contents to memory outside the arena.
void CudaBuffer::copy_to(Address to) const {
    if (size_ == 0) return;
    const Driver& driver = context_->driver;
    if (is_in_arena()) {
        context_->upload(to, context_->inputs().contents(address_), size_);
    } else {
        driver.check(driver.copy_on_device(to, address_, size_, context_->stream),
                     "copying on the GPU");
    }
}

void CudaBuffer::replace_memory(Placement placement, Address address, size_t bytes) noexcept {
    release_memory();
    placement_ = placement;
    address_ = address;
    size_ = bytes;
}

void CudaBuffer::release_memory() noexcept {
    if (placement_ == Placement::kPool) context_->free(address_, size_);
    if (placement_ == Placement::kArena) context_->inputs().free(address_);
    range_.reset();
}

CudaPipeline::CudaPipeline(std::shared_ptr<Context> context, Signature signature,
                           const std::string& code)
    : Pipeline(std::move(signature)), context_(std::move(context)) {
    const Context::Guard guard(*context_);
    const Driver& driver = context_->driver;
    driver.check(driver.load_module(&module_, code.data()), "loading ", this->signature().entry);
    try {
        prepare();
    } catch (const Error&) {
        driver.unload_module(module_);
        throw;
    }
}

CudaPipeline::~CudaPipeline() {
    const Context::Guard guard(*context_);
    context_->driver.unload_module(module_);
}

void CudaPipeline::prepare() {
    const Driver& driver = context_->driver;
    const Signature& kernel = signature();
    const auto check = [&](Result result) { driver.check(result, "loading ", kernel.entry); };
    int max_threads = 0, static_shared = 0;
    check(driver.get_function(&function_, module_, kernel.entry.c_str()));
    check(driver.function_attribute(&max_threads, kFunctionMaxThreads, function_));
    check(driver.function_attribute(&static_shared, kFunctionStaticShared, function_));
    require_limits(kernel, static_cast<size_t>(max_threads),
                   static_cast<size_t>(static_shared) + kernel.shared_bytes, driver.shared_bytes);
    if (kernel.shared_bytes) {
        check(driver.allow_shared(function_, static_cast<int>(kernel.shared_bytes)));
    }
}

}  // namespace cancho::cuda
