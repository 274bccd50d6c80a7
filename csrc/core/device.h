#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/buffer.h"
#include "core/error.h"
#include "core/pipeline.h"

namespace cancho {

// The times at which one thread began and ended its part of a launch, in nanoseconds; zeros if it
// had no part.
struct Interval {
    int64_t start, end;
};

// A list of launches in the form that a device runs fastest.
class Replay {
  public:
    virtual ~Replay() = default;

    // Runs the validated launches in order, and waits for them. Their pipelines are the same every
    // time, and so are their buffers until `rebind`; their run-time values and grids need not be.
    virtual void run(std::span<const Launch> launches) = 0;
    // Switches to the launches' current buffers. Which arguments share a written buffer must not
    // have changed.
    virtual void rebind(std::span<const Launch> /*launches*/) {}
    // Runs the launches as `run` does, and fills in an interval for each launch and, within that,
    // each thread.
    virtual void trace(std::span<const Launch> /*launches*/, std::span<Interval> /*intervals*/) {
        throw Error("device", "this device cannot time the launches within a replay");
    }
};

// A kernel that was compiled ahead of time: a library, a cubin, or Metal's source.
struct KernelBinary {
    std::string path;  // absolute
    std::string contents;
};

// A CPU or GPU that holds buffers and runs kernels. Every method may be called from several threads
// at once.
class Device {
  public:
    virtual ~Device() = default;

    virtual std::string description() const = 0;

    // The names of the instruction sets that the device can run.
    virtual std::vector<std::string> features() const { return {}; }
    // The most shared memory that a kernel can have.
    virtual size_t shared_bytes() const { return 0; }
    // A GPU's multiprocessors or compute units, or 0 if it does not say.
    virtual size_t cores() const { return 0; }
    // The most memory that the device can use, or 0 if that is all of the host's.
    virtual size_t memory_bytes() const { return 0; }
    // How much of it could be allocated now, if the device can tell.
    virtual std::optional<size_t> free_bytes() const { return std::nullopt; }

    // Allocates zeroed memory on the device.
    virtual std::shared_ptr<Buffer> allocate(size_t bytes) = 0;
    // Makes a buffer of the caller's memory, without copying; or gives null if the device needs a
    // copy.
    virtual std::shared_ptr<Buffer> borrow(void* /*data*/, size_t /*bytes*/) { return nullptr; }
    // Makes a buffer of part of a mapped file, without copying; or gives null. Kernels only read
    // it, and the mapping outlives the buffer.
    virtual std::shared_ptr<Buffer> adopt(const void* /*data*/, size_t /*bytes*/) {
        return nullptr;
    }
    // Makes a buffer of memory that another library has allocated on this GPU.
    virtual std::shared_ptr<Buffer> wrap(uint64_t /*address*/, size_t /*bytes*/) {
        throw Error("device", "this device cannot use another library's memory");
    }

    // The handle of the device's stream, or 0 if it has none.
    virtual uintptr_t stream() const { return 0; }
    // Calls `work` with this GPU current on the thread, as another library needs in order to use
    // its memory and its stream.
    virtual void run_in_context(const std::function<void()>& work) { work(); }
    // Waits for copies that are still under way.
    virtual void wait() {}
    // Puts a validated launch on the caller's stream, which may be capturing, and does not wait.
    // `workspace` has `workspace_bytes(launch)`, and is not otherwise in use on that stream.
    virtual void enqueue(const Launch& /*launch*/, const Buffer& /*workspace*/,
                         uintptr_t /*stream*/) {
        throw Error("device", "this device has no streams");
    }

    // Compiles `source`, or finds it in the disk cache, and loads it.
    virtual std::shared_ptr<Pipeline> compile(const std::string& source, Signature signature) = 0;
    // Loads a kernel that was compiled ahead of time.
    virtual std::shared_ptr<Pipeline> load(const KernelBinary& code, Signature signature) = 0;
    // Prepares launches to be run, any number of times.
    virtual std::unique_ptr<Replay> record(std::span<const Launch> launches) = 0;
};

// Casts a buffer or pipeline to the type that one kind of device makes, and refuses another's.
template <typename Derived, typename Base>
const Derived& device_cast(const Base& object) {
    const auto* found = dynamic_cast<const Derived*>(&object);
    if (!found) throw Error("device", "a buffer or kernel cannot be used on another device");
    return *found;
}

}  // namespace cancho
