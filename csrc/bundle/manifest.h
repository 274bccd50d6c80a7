#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/control_flow.h"
#include "core/pipeline.h"

// A bundle's manifest: the list of its buffers, kernels and plans. docs/bundles.md has the format,
// and `runtime/bundles/writer.py` writes it.
namespace cancho::bundle {

// The newest format. Format 2 adds the `when` record to format 1, format 3 adds `temp` and `range`,
// and format 4 `if`, `while`, `repeat` and `done`.
constexpr int64_t kFormatVersion = 4;

// A buffer that the bundle owns: part of the weights file if it has a checksum, and else zeros.
struct BufferSpec {
    size_t bytes = 0;
    size_t offset = 0;  // in the weights file
    std::optional<uint32_t> checksum;
};

// A compiled kernel.
struct KernelSpec {
    Signature signature;
    uint32_t checksum;  // of its file
};

// One word of a plan's parameters: a size, the bits of an f32, or an integer of up to 32 bits.
// Callers give those that are not fixed.
struct ValueSpec {
    std::string name;
    bool is_real = false;
    std::optional<int32_t> fixed;
    int64_t lowest = 0, highest = INT32_MAX;  // unless it is an f32
};

// A tensor that a plan's caller gives.
struct TensorSpec {
    std::string name;
    std::string type;  // for people, as in "f32[rows, 64]"
    bool is_read, is_written;
    size_t element_bytes;
    Formula bytes;
};

// A launch's argument: an index into the plan's tensors and then its temporaries, or else into the
// bundle's buffers.
struct OperandSpec {
    bool is_tensor;
    size_t index;
};

// One launch of a plan.
struct LaunchSpec {
    size_t kernel;  // an index into the manifest's kernels
    std::vector<OperandSpec> operands;
    std::vector<Formula> dyn_values;
    std::optional<Formula> guard;  // the launch is skipped where this is negative
};

// The beginning of a region of a plan, or with no `kind` the end of the innermost one.
struct RegionEdge {
    size_t launches_before;
    std::optional<Region::Kind> kind = std::nullopt;
    size_t flag = 0;  // an index into the bundle's buffers
    std::optional<Formula> count = std::nullopt;
};

// A plan as the manifest describes it. Its formulas are over `values`.
struct PlanSpec {
    std::string name;
    std::vector<ValueSpec> values;
    std::vector<TensorSpec> tensors;
    std::vector<Formula> temporaries;  // the bytes of each buffer that lives for one run
    std::vector<Precondition> preconditions;
    std::vector<LaunchSpec> launches;
    std::vector<RegionEdge> edges;
    // Only for a model's step: the tokens in its largest batch, and in a block of attention.
    size_t max_tokens = 0, block_tokens = 0;
};

// The sizes of a bundle's language model.
struct ModelSizes {
    size_t vocabulary;
    size_t context;                // the longest sequence
    size_t page_positions;         // the tokens in a page of the KV cache
    size_t page_bytes;             // of a page of keys, and of one of values, over all layers
    size_t recurrent_state_bytes;  // of one sequence's recurrent state
    size_t conv_state_bytes;       // of the inputs that one sequence's convolutions still need
};

// A parsed manifest.
struct Manifest {
    std::string device, math;
    std::string platform;                        // empty if the code does not depend on it
    std::vector<std::string> required_features;  // as `Device::features` names them
    std::vector<BufferSpec> buffers;
    size_t weight_bytes = 0;  // the size of the weights file
    std::vector<KernelSpec> kernels;
    std::vector<PlanSpec> plans;  // those that are run by name
    std::vector<PlanSpec> steps;  // the model's, one for each size of batch
    std::optional<ModelSizes> model;
    std::map<std::string, size_t> roles;  // the buffer of each `Role`, by its stored name
};

// Parses and checks a manifest: every index in the result is in range. Errors call the file `name`.
Manifest parse_manifest(const std::string& text, const std::string& name);

}  // namespace cancho::bundle
