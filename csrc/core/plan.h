#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "core/control_flow.h"
#include "core/device.h"

namespace cancho {

// A list of launches that is recorded once and replayed with new parameters, without allocating.
//
// A launch's buffer is either fixed, and kept by the plan, or open: a position in a list of buffers
// that the caller supplies later, for one run or until further notice.
class Plan {
  public:
    // A fixed buffer, or the position of an open one.
    using BufferRef = std::variant<std::shared_ptr<Buffer>, size_t>;
    using OpenBuffers = std::span<const std::shared_ptr<Buffer>>;

    Plan(std::shared_ptr<Device> device, size_t parameter_count);

    // Appends a launch. `dyn_values` and `guard` are formulas over the plan's parameters. A run in
    // which the guard is negative skips the launch, and does not validate it.
    void add(std::shared_ptr<Pipeline> pipeline, std::vector<std::shared_ptr<Buffer>> buffers,
             std::vector<Formula> dyn_values, std::optional<Formula> guard = std::nullopt);
    // Appends a launch whose buffers may be open.
    void add_open(std::shared_ptr<Pipeline> pipeline, const std::vector<BufferRef>& buffers,
                  std::vector<Formula> dyn_values, std::optional<Formula> guard = std::nullopt);

    // The launches that are appended between these two are in the region. Regions nest.
    void begin(Region region);
    void end();

    // Validates every launch, then runs them all and waits. No open buffer is bound afterwards.
    // With `intervals`, the run is traced as `Replay::trace` says.
    void run(std::span<const int32_t> parameters, std::span<Interval> intervals = {},
             OpenBuffers open = {});

    // Runs from `progress` on, and gives whether the plan has ended. It pauses in a loop that is
    // still turning after `seconds`; to go on, call it again with the same arguments.
    bool advance(Progress& progress, double seconds, std::span<const int32_t> parameters,
                 OpenBuffers open);

    // The steps of `run`, for a caller that repeats it on the same open buffers: they are checked
    // once, by `bind`, and kept until `unbind`.
    void bind(OpenBuffers open);
    void run_bound(std::span<const int32_t> parameters);
    void unbind();

    size_t size() const { return launches_.size(); }

  private:
    // What a run computes for one launch from the plan's parameters.
    struct LaunchFormulas {
        std::vector<Formula> dyn_values;
        std::optional<Formula> guard;
    };
    // An argument of a launch that is the open buffer at `position`.
    struct OpenArgument {
        size_t launch, argument, position;
    };

    // These expect `mutex_` to be held.
    void require_parameters(std::span<const int32_t> parameters) const;
    void require_no_aliasing(OpenBuffers open) const;
    void set_open_buffers(OpenBuffers open);
    void clear_open_buffers();
    void prepare_launch(size_t at, std::span<const int32_t> parameters);
    void prepare(std::span<const int32_t> parameters);
    void replay(std::span<const int32_t> parameters, std::span<Interval> intervals);

    std::shared_ptr<Device> device_;
    size_t parameter_count_;
    std::vector<Launch> launches_;
    std::vector<LaunchFormulas> formulas_;  // one for each launch
    std::vector<OpenArgument> open_arguments_;
    std::vector<bool> is_open_written_;               // by any launch, for each position
    std::map<const Buffer*, bool> is_fixed_written_;  // by any launch, for each fixed buffer
    std::unique_ptr<Replay> replay_;                  // recorded by the first run
    ControlFlow flow_;                                // in its place, if the plan has regions
    bool is_bound_ = false;
    bool needs_rebind_ = false;  // `replay_` has not seen the open buffers that are bound now
    std::mutex mutex_;
};

}  // namespace cancho
