#include "core/control_flow.h"

#include "core/error.h"

namespace cancho {
namespace {

bool has_another_turn(const Region& region, int64_t turns, std::span<const int32_t> parameters) {
    if (region.kind == Region::Kind::kRepeat) return turns < (*region.count)(parameters);
    uint8_t flag = 0;
    region.flag->read(0, &flag, 1);
    return flag != 0;
}

}  // namespace

void ControlFlow::add_launch() {
    if (steps_.empty() || steps_.back().count == 0) steps_.push_back({.first = launch_count_});
    ++steps_.back().count;
    steps_.back().replay.reset();
    ++launch_count_;
}

void ControlFlow::begin(Region region) {
    if (region.kind == Region::Kind::kRepeat ? !region.count : !region.flag) {
        throw Error("usage", "a `repeat` needs a count, and an `if` or a `while` a flag");
    }
    open_.push_back(steps_.size());
    steps_.push_back({.region = std::move(region)});
    has_regions_ = true;
}

void ControlFlow::end() {
    if (open_.empty()) throw Error("usage", "the plan has no region to end");
    steps_[open_.back()].other_edge = steps_.size();
    steps_.push_back({.other_edge = open_.back()});
    open_.pop_back();
}

void ControlFlow::rebind() {
    for (Step& step : steps_) step.needs_rebind = true;
}

void ControlFlow::run_stretch(Step& step, Device& device, std::span<const Launch> launches) {
    const auto own = launches.subspan(step.first, step.count);
    if (!step.replay) {
        step.replay = device.record(own);
    } else if (step.needs_rebind) {
        step.replay->rebind(own);
    }
    step.needs_rebind = false;
    step.replay->run(own);
}

bool ControlFlow::run(Device& device, std::span<const Launch> launches,
                      std::span<const int32_t> parameters, Progress& progress,
                      Clock::time_point deadline) {
    if (!open_.empty()) throw Error("usage", "a region of the plan has no end");
    progress.turns.resize(steps_.size());
    for (size_t& at = progress.step; at < steps_.size();) {
        Step& step = steps_[at];
        if (step.count) {
            run_stretch(step, device, launches);
            ++at;
        } else if (step.region) {
            int64_t& turns = progress.turns[at];
            turns = has_another_turn(*step.region, turns, parameters) ? turns + 1 : 0;
            at = (turns ? at : step.other_edge) + 1;
        } else if (steps_[step.other_edge].region->kind == Region::Kind::kIf) {
            ++at;
        } else {
            at = step.other_edge;
            if (Clock::now() >= deadline) return false;
        }
    }
    return true;
}

}  // namespace cancho
