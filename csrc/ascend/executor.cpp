#include "ascend/executor.h"

#include <algorithm>

namespace cancho::ascend {
namespace {

constexpr size_t kAlignment = 16;  // that kernels may assume of a tensor

// One run of an executor's steps. It holds the device.
class Execution {
  public:
    explicit Execution(const Executor& executor)
        : executor_(executor), device_(*executor.device), lock_(device_.running) {
        slots_.reserve(executor.tensors.size() + executor.recipe->scratch_bytes.size());
        slots_ = executor.tensors;
        for (const size_t bytes : executor.recipe->scratch_bytes) slots_.push_back(scratch(bytes));
    }

    void operator()(const Recipe::SetNumber& step) {
        const Number& number = executor_.numbers[step.number];
        const auto write = [&](auto value) {
            slots_[step.slot].buffer->write(0, &value, sizeof value);
        };
        if (step.type == ACL_FLOAT) return write(static_cast<float>(number.real));
        return step.type == ACL_DOUBLE ? write(number.real) : write(number.integer);
    }

    void operator()(const Recipe::SetIntegers& step) {
        const DeviceRange& target = slots_[step.slot];
        Integers integers(target.bytes / sizeof(int64_t));
        for (size_t at = 0; at < integers.size(); ++at) {
            integers[at] = executor_.numbers[step.first + at].integer;
        }
        if (target.bytes) target.buffer->write(0, integers.data(), target.bytes);
    }

    void operator()(const Recipe::Copy& step) {
        const DeviceRange &source = slots_[step.source], &target = slots_[step.target];
        target.buffer->copy(0, *source.buffer, source.offset + step.offset, target.bytes);
    }

    // A tensor that a kernel cannot take where it is goes through scratch: one that the device
    // cannot bind, and an output that shares memory with another operand. An output that updates
    // an input starts as a copy of it, unless the two are the same memory.
    void operator()(const Recipe::Run& step) {
        const size_t scratch_before = scratch_used_;
        std::vector<std::shared_ptr<Buffer>> buffers;
        buffers.reserve(step.inputs.size() + step.outputs.size());
        for (const size_t slot : step.inputs) {
            const DeviceRange& range = slots_[slot];
            if (buffers.emplace_back(bound(range))) continue;
            buffers.back() = scratch(range.bytes).buffer;
            if (range.bytes) buffers.back()->copy(0, *range.buffer, range.offset, range.bytes);
        }
        std::vector<std::pair<const DeviceRange*, const Buffer*>> staged;
        for (size_t at = 0; at < step.outputs.size(); ++at) {
            const DeviceRange& range = slots_[step.outputs[at]];
            const size_t place = step.places[at];
            if (place == buffers.size()) buffers.emplace_back();
            std::shared_ptr<Buffer> buffer = bound(range);
            std::shared_ptr<Buffer>& input = buffers[place];  // null unless this output updates it
            const bool is_in_place = input && range == slots_[step.inputs[place]];
            if (!buffer || std::ranges::any_of(buffers, [&](const auto& other) {
                    return other && !(is_in_place && &other == &input) && buffer->overlaps(*other);
                })) {
                buffer = scratch(range.bytes).buffer;
                if (range.bytes) staged.emplace_back(&range, buffer.get());
            } else if (is_in_place) {
                continue;
            }
            if (input && range.bytes) buffer->copy(0, *input, 0, range.bytes);
            input = std::move(buffer);
        }
        step.plan->run(step.parameters, {}, buffers);
        for (const auto& [range, result] : staged) {
            range->buffer->copy(range->offset, *result, 0, range->bytes);
        }
        scratch_used_ = scratch_before;
    }

    void operator()(const Recipe::Check& step) {
        uint32_t failed = 0;
        slots_[step.slot].buffer->read(0, &failed, sizeof failed);
        if (failed) throw Failure(Cause::kInvalid, step.messages.at(failed - 1));
    }

    void operator()(const Recipe::Exchange& step) {
        executor_.communicator->run(
            {step.kind, slots_[step.send], slots_[step.receive], step.type});
    }

  private:
    // Takes the device's next scratch buffer.
    DeviceRange scratch(size_t bytes) {
        if (scratch_used_ == device_.scratch.size()) device_.scratch.emplace_back();
        std::shared_ptr<Buffer>& buffer = device_.scratch[scratch_used_++];
        if (!buffer || buffer->size() < bytes) {
            buffer.reset();
            buffer = device_.native->allocate(std::max(bytes, kAlignment));
        }
        return {buffer, 0, bytes, &device_};
    }

    // A buffer that starts where the range does, or null if the device can make none.
    static std::shared_ptr<Buffer> bound(const DeviceRange& range) {
        if (!range.buffer || range.offset % kAlignment) return nullptr;
        if (range.bytes == range.buffer->size()) return range.buffer;
        std::shared_ptr<Buffer> slice = range.buffer->slice(range.offset, range.bytes);
        return slice || range.offset ? slice : range.buffer;
    }

    const Executor& executor_;
    AclDevice& device_;
    std::lock_guard<std::mutex> lock_;
    size_t scratch_used_ = 0;
    std::vector<DeviceRange> slots_;
};

}  // namespace

void Executor::run() const {
    Execution execution(*this);
    for (const auto& step : recipe->steps) std::visit(execution, step);
}

Handles<Communicator>& communicators() {
    static auto& table = *new Handles<Communicator>("communicator");
    return table;
}

}  // namespace cancho::ascend
