#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/device.h"

namespace cancho {

// Says how often a stretch of a plan's launches runs.
struct Region {
    enum class Kind { kIf, kWhile, kRepeat };

    Kind kind;
    std::shared_ptr<Buffer> flag;  // of an `if` or a `while`: its first byte is the condition
    std::optional<Formula> count;  // of a `repeat`, over the plan's parameters
};

// Where a run that was paused goes on from.
struct Progress {
    size_t step = 0;
    std::vector<int64_t> turns;  // those that each region has begun, by its first step
};

// The order in which a plan's launches run. Each stretch between the edges of regions is one
// `Replay`, and the host reads the flags between them.
class ControlFlow {
  public:
    using Clock = std::chrono::steady_clock;

    // These build it, in step with the plan's launches.
    void add_launch();
    void begin(Region region);
    void end();

    bool has_regions() const { return has_regions_; }
    // Notes that the launches have other buffers.
    void rebind();
    // Runs validated launches, and gives whether they have ended. Once the deadline has passed, it
    // pauses at the end of a loop's turn.
    bool run(Device& device, std::span<const Launch> launches, std::span<const int32_t> parameters,
             Progress& progress, Clock::time_point deadline);

  private:
    // A stretch of launches, or else the beginning or the end of a region.
    struct Step {
        size_t first = 0, count = 0;  // its launches
        std::unique_ptr<Replay> replay = nullptr;
        bool needs_rebind = false;
        std::optional<Region> region = std::nullopt;  // at a beginning
        size_t other_edge = 0;
    };

    static void run_stretch(Step& step, Device& device, std::span<const Launch> launches);

    std::vector<Step> steps_;
    std::vector<size_t> open_;  // the beginnings of the regions that have not ended
    size_t launch_count_ = 0;
    bool has_regions_ = false;
};

}  // namespace cancho
