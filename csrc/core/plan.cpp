#include "core/plan.h"

#include <algorithm>

#include "core/error.h"

namespace cancho {
namespace {

constexpr size_t kMaxOpenBuffers = 1 << 20;

}  // namespace

Plan::Plan(std::shared_ptr<Device> device, size_t parameter_count)
    : device_(std::move(device)), parameter_count_(parameter_count) {}

void Plan::add(std::shared_ptr<Pipeline> pipeline, std::vector<std::shared_ptr<Buffer>> buffers,
               std::vector<Formula> dyn_values, std::optional<Formula> guard) {
    add_open(std::move(pipeline), {buffers.begin(), buffers.end()}, std::move(dyn_values),
             std::move(guard));
}

void Plan::add_open(std::shared_ptr<Pipeline> pipeline, const std::vector<BufferRef>& buffers,
                    std::vector<Formula> dyn_values, std::optional<Formula> guard) {
    const std::vector<Argument>& arguments = pipeline->signature().arguments;
    const auto is_written = [&](size_t at) {
        return at < arguments.size() && arguments[at].is_written;
    };
    for (size_t at = 0; at < buffers.size(); ++at) {
        if (is_written(at) && std::ranges::count(buffers, buffers[at]) > 1) {
            throw Error("alias",
                        "`" + arguments[at].name + "` is written, and is another argument too");
        }
        if (const size_t* position = std::get_if<size_t>(&buffers[at]);
            position && *position >= kMaxOpenBuffers) {
            throw Error("limit",
                        "a plan is given at most " + std::to_string(kMaxOpenBuffers) + " buffers");
        }
    }
    const std::lock_guard lock(mutex_);
    clear_open_buffers();
    std::vector<std::shared_ptr<Buffer>> fixed(buffers.size());
    for (size_t at = 0; at < buffers.size(); ++at) {
        if (const size_t* position = std::get_if<size_t>(&buffers[at])) {
            open_arguments_.push_back({launches_.size(), at, *position});
            is_open_written_.resize(std::max(is_open_written_.size(), *position + 1));
            if (is_written(at)) is_open_written_[*position] = true;
        } else {
            fixed[at] = std::get<std::shared_ptr<Buffer>>(buffers[at]);
            is_fixed_written_[fixed[at].get()] |= is_written(at);
        }
    }
    launches_.push_back(
        {std::move(pipeline), std::move(fixed), std::vector<int32_t>(dyn_values.size())});
    formulas_.push_back({std::move(dyn_values), std::move(guard)});
    flow_.add_launch();
    replay_.reset();
}

void Plan::begin(Region region) {
    const std::lock_guard lock(mutex_);
    flow_.begin(std::move(region));
}

void Plan::end() {
    const std::lock_guard lock(mutex_);
    flow_.end();
}

bool Plan::advance(Progress& progress, double seconds, std::span<const int32_t> parameters,
                   OpenBuffers open) {
    if (!flow_.has_regions()) {
        run(parameters, {}, open);
        return true;
    }
    using Clock = ControlFlow::Clock;
    const auto span = std::chrono::duration<double>(seconds);
    const auto deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(span);
    const std::lock_guard lock(mutex_);
    require_parameters(parameters);
    set_open_buffers(open);
    try {
        prepare(parameters);
        const bool has_ended = flow_.run(*device_, launches_, parameters, progress, deadline);
        clear_open_buffers();
        return has_ended;
    } catch (...) {
        clear_open_buffers();
        throw;
    }
}

void Plan::run(std::span<const int32_t> parameters, std::span<Interval> intervals,
               OpenBuffers open) {
    const std::lock_guard lock(mutex_);
    require_parameters(parameters);
    set_open_buffers(open);
    try {
        replay(parameters, intervals);
    } catch (...) {
        clear_open_buffers();
        throw;
    }
    clear_open_buffers();
}

void Plan::bind(OpenBuffers open) {
    const std::lock_guard lock(mutex_);
    set_open_buffers(open);
}

void Plan::run_bound(std::span<const int32_t> parameters) {
    const std::lock_guard lock(mutex_);
    require_parameters(parameters);
    if (!is_bound_) throw Error("internal", "the plan is run with no buffers bound");
    replay(parameters, {});
}

void Plan::unbind() {
    const std::lock_guard lock(mutex_);
    clear_open_buffers();
}

void Plan::require_parameters(std::span<const int32_t> parameters) const {
    if (parameters.size() != parameter_count_) {
        throw Error("usage", "the plan takes " + std::to_string(parameter_count_) +
                                 " parameters, not " + std::to_string(parameters.size()));
    }
}

// Refuses an open buffer that is a fixed one or overlaps another open one, if either is written.
void Plan::require_no_aliasing(OpenBuffers open) const {
    for (size_t at = 0; at < is_open_written_.size(); ++at) {
        const bool is_written = is_open_written_[at];
        const auto fixed = is_fixed_written_.find(open[at].get());
        bool is_aliased = fixed != is_fixed_written_.end() && (fixed->second || is_written);
        for (size_t other = 0; is_written && other < open.size(); ++other) {
            if (other != at && open[at]->overlaps(*open[other])) is_aliased = true;
        }
        if (is_aliased) {
            throw Error("alias", "buffer " + std::to_string(at) +
                                     " of the plan is written, and is another argument too");
        }
    }
}

void Plan::set_open_buffers(OpenBuffers open) {
    if (open.size() < is_open_written_.size() || std::ranges::count(open, nullptr)) {
        throw Error("usage",
                    "the plan takes " + std::to_string(is_open_written_.size()) + " buffers");
    }
    require_no_aliasing(open);
    for (const auto& [launch, argument, position] : open_arguments_) {
        launches_[launch].buffers[argument] = open[position];
    }
    is_bound_ = true;
    needs_rebind_ = !open_arguments_.empty();
    if (needs_rebind_) flow_.rebind();
}

void Plan::clear_open_buffers() {
    if (!is_bound_) return;
    for (const OpenArgument& open : open_arguments_) {
        launches_[open.launch].buffers[open.argument] = nullptr;
    }
    is_bound_ = false;
}

// Sets one launch's run-time values and grid for this run, or skips it.
void Plan::prepare_launch(size_t at, std::span<const int32_t> parameters) {
    Launch& launch = launches_[at];
    const LaunchFormulas& formulas = formulas_[at];
    if (formulas.guard && (*formulas.guard)(parameters) < 0) {
        launch.skip();
        return;
    }
    for (size_t position = 0; position < launch.dyn_values.size(); ++position) {
        const int64_t value = formulas.dyn_values[position](parameters);
        if (value < INT32_MIN || value > INT32_MAX) {
            throw Error("require", "a run-time size of " + std::to_string(value) + " is too large");
        }
        launch.dyn_values[position] = static_cast<int32_t>(value);
    }
    launch.validate();
}

void Plan::prepare(std::span<const int32_t> parameters) {
    for (size_t at = 0; at < launches_.size(); ++at) prepare_launch(at, parameters);
}

void Plan::replay(std::span<const int32_t> parameters, std::span<Interval> intervals) {
    prepare(parameters);
    if (flow_.has_regions()) {
        if (!intervals.empty()) throw Error("usage", "a plan with regions cannot be traced");
        Progress progress;
        flow_.run(*device_, launches_, parameters, progress, ControlFlow::Clock::time_point::max());
        return;
    }
    if (!replay_) {
        replay_ = device_->record(launches_);
    } else if (needs_rebind_) {
        replay_->rebind(launches_);
    }
    needs_rebind_ = false;
    if (intervals.empty()) {
        replay_->run(launches_);
    } else {
        replay_->trace(launches_, intervals);
    }
}

}  // namespace cancho
