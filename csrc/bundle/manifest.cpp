#include "bundle/manifest.h"

#include <charconv>
#include <iomanip>
#include <sstream>

#include "bundle/crc32.h"
#include "core/error.h"

namespace cancho::bundle {
namespace {

constexpr std::string_view kMagic = "cancho-gpu-bundle ";
constexpr int64_t kMaxBytes = int64_t{1} << 48;

std::optional<int64_t> parse_integer(std::string_view field) {
    int64_t value = 0;
    const auto [end, failure] = std::from_chars(field.data(), field.data() + field.size(), value);
    if (failure != std::errc{} || end != field.data() + field.size()) return std::nullopt;
    return value;
}

// Reads the fields of one line from left to right, and checks the range of each number.
class FieldReader {
  public:
    explicit FieldReader(const std::string& line) : stream_(line) {}

    bool at_end() { return (stream_ >> std::ws).eof(); }

    std::string text() {
        std::string field;
        if (!(stream_ >> std::quoted(field))) throw Error("bundle", "a field is missing");
        return field;
    }

    int64_t number(int64_t min, int64_t max) { return parse_in_range(text(), min, max); }
    size_t size() { return static_cast<size_t>(number(0, kMaxBytes)); }
    size_t count() { return static_cast<size_t>(number(1, INT32_MAX)); }
    bool flag() { return number(0, 1); }
    uint32_t checksum() { return static_cast<uint32_t>(number(0, UINT32_MAX)); }
    size_t index(size_t count) { return parse_index(text(), count); }

    OperandSpec operand(size_t tensors, size_t buffers) {
        const std::string field = text();
        if (field.starts_with('t')) return {true, parse_index(field.substr(1), tensors)};
        return {false, parse_index(field, buffers)};
    }

    Formula formula() {
        std::vector<Formula::Token> tokens;
        for (FieldReader postfix(text()); !postfix.at_end();) {
            const std::string field = postfix.text();
            const std::optional<int64_t> value = parse_integer(field);
            tokens.push_back(value ? Formula::Token(*value) : Formula::Token(field));
        }
        return Formula(tokens);
    }

  private:
    static int64_t parse_in_range(const std::string& field, int64_t min, int64_t max) {
        const std::optional<int64_t> value = parse_integer(field);
        if (value && min <= *value && *value <= max) return *value;
        throw Error("bundle", "`" + field.substr(0, 40) + "` is not a number from " +
                                  std::to_string(min) + " to " + std::to_string(max));
    }

    static size_t parse_index(const std::string& field, size_t count) {
        return static_cast<size_t>(parse_in_range(field, 0, static_cast<int64_t>(count) - 1));
    }

    std::istringstream stream_;
};

// Builds a manifest from its records. Each adds to the manifest itself, or to the kernel or plan
// that was begun last.
class ManifestReader {
  public:
    explicit ManifestReader(int64_t version) : version_(version) {}

    void read(const std::string& line) {
        FieldReader in(line);
        const std::string kind = in.text();
        const bool is_known = (open_regions == 0 && read_top_level(kind, in)) ||
                              (signature_ && read_kernel(kind, in)) ||
                              (spec_ && (read_plan(kind, in) || read_edge(kind, in)));
        if (!is_known) {
            throw Error("bundle", "a record `" + kind.substr(0, 40) + "` cannot be here");
        }
        if (!in.at_end()) throw Error("bundle", "it has too many fields");
        follows_launch_ = kind == "launch";
    }

    Manifest manifest;
    int64_t open_regions = 0;

  private:
    // Each `read_` method returns whether the record is of a kind that it reads.
    bool read_top_level(const std::string& kind, FieldReader& in) {
        if (kind == "device") {
            manifest.device = in.text();
            manifest.math = in.text();
            manifest.platform = in.text();
            while (!in.at_end()) manifest.required_features.push_back(in.text());
        } else if (kind == "zeros") {
            manifest.buffers.push_back({in.size(), 0, std::nullopt});
        } else if (kind == "weights") {
            manifest.buffers.push_back({in.size(), manifest.weight_bytes, in.checksum()});
            manifest.weight_bytes += manifest.buffers.back().bytes;
        } else if (kind == "kernel") {
            manifest.kernels.push_back(kernel(in));
            signature_ = &manifest.kernels.back().signature;
            spec_ = nullptr;
        } else if (kind == "plan") {
            begin_plan(manifest.plans).name = in.text();
        } else if (kind == "step") {
            begin_plan(manifest.steps).max_tokens = in.count();
            spec_->block_tokens = in.count();
        } else if (kind == "model") {
            manifest.model = {in.count(), in.count(), in.count(), in.size(), in.size(), in.size()};
        } else if (kind == "role") {
            const std::string name = in.text();
            manifest.roles[name] = in.index(manifest.buffers.size());
        } else {
            return false;
        }
        return true;
    }

    bool read_kernel(const std::string& kind, FieldReader& in) {
        if (kind == "argument") {
            signature_->arguments.push_back({in.text(), in.formula(), in.flag()});
        } else if (kind == "require") {
            signature_->preconditions.push_back({in.text(), in.formula()});
        } else {
            return false;
        }
        return true;
    }

    bool read_plan(const std::string& kind, FieldReader& in) {
        if (kind == "value") {
            ValueSpec& value =
                spec_->values.emplace_back(ValueSpec{in.text(), in.flag(), std::nullopt});
            if (!in.at_end()) value.fixed = static_cast<int32_t>(in.number(INT32_MIN, INT32_MAX));
        } else if (kind == "range" && version_ >= 3 && !spec_->values.empty()) {
            spec_->values.back().lowest = in.number(INT32_MIN, 0);
            spec_->values.back().highest = in.number(0, UINT32_MAX);
        } else if (kind == "temp" && version_ >= 3) {
            spec_->temporaries.push_back(in.formula());
        } else if (kind == "tensor" && spec_->temporaries.empty()) {
            spec_->tensors.push_back(
                {in.text(), in.text(), in.flag(), in.flag(), in.count(), in.formula()});
        } else if (kind == "require") {
            spec_->preconditions.push_back({in.text(), in.formula()});
        } else if (kind == "launch") {
            spec_->launches.push_back(launch(in));
        } else if (kind == "when" && version_ >= 2 && follows_launch_) {
            spec_->launches.back().guard = in.formula();
        } else {
            return false;
        }
        return true;
    }

    bool read_edge(const std::string& kind, FieldReader& in) {
        if (version_ < 4) return false;
        RegionEdge edge{spec_->launches.size()};
        if (kind == "if" || kind == "while") {
            edge.kind = kind == "if" ? Region::Kind::kIf : Region::Kind::kWhile;
            edge.flag = in.index(manifest.buffers.size());
        } else if (kind == "repeat") {
            edge.kind = Region::Kind::kRepeat;
            edge.count = in.formula();
        } else if (kind != "done" || open_regions == 0) {
            return false;
        }
        open_regions += edge.kind ? 1 : -1;
        spec_->edges.push_back(std::move(edge));
        return true;
    }

    PlanSpec& begin_plan(std::vector<PlanSpec>& specs) {
        signature_ = nullptr;
        spec_ = &specs.emplace_back();
        return *spec_;
    }

    // GCC 12 destroys a nested aggregate twice if a later initialiser throws, so these come first.
    static KernelSpec kernel(FieldReader& in) {
        const std::string entry = in.text();
        const size_t dyn_count = in.size();
        const Formula x = in.formula(), y = in.formula();
        const size_t threads = in.size(), shared = in.size(), scratch = in.size();
        const uint32_t checksum = in.checksum();
        return {{entry, {}, dyn_count, {}, {x, y}, threads, shared, scratch}, checksum};
    }

    LaunchSpec launch(FieldReader& in) const {
        LaunchSpec parsed{in.index(manifest.kernels.size()), {}, {}, std::nullopt};
        const Signature& signature = manifest.kernels[parsed.kernel].signature;
        const size_t tensors = spec_->tensors.size() + spec_->temporaries.size();
        while (parsed.operands.size() < signature.arguments.size()) {
            parsed.operands.push_back(in.operand(tensors, manifest.buffers.size()));
        }
        while (parsed.dyn_values.size() < signature.dyn_count)
            parsed.dyn_values.push_back(in.formula());
        return parsed;
    }

    int64_t version_;
    bool follows_launch_ = false;
    Signature* signature_ = nullptr;
    PlanSpec* spec_ = nullptr;
};

// A manifest's format version, and its lines between the version and the checksum.
struct ManifestBody {
    int64_t version;
    std::string records;
};

// Checks a manifest's version and checksum. The version comes first, since a newer format may
// differ in all but its first line.
ManifestBody body_of(const std::string& text, const std::string& name) {
    if (!text.starts_with(kMagic)) throw Error("bundle", name + " is not a bundle's manifest");
    const size_t first = text.find('\n'), last = text.rfind("\nend ");
    const int64_t version =
        parse_integer(text.substr(kMagic.size(), first - kMagic.size())).value_or(0);
    if (version > kFormatVersion) {
        throw Error("bundle-version", name + " is of format " + std::to_string(version) +
                                          ", and this release reads up to " +
                                          std::to_string(kFormatVersion) + "; upgrade cancho-gpu");
    }
    const uint32_t sum = crc32(std::string_view(text).substr(0, last + 1));
    if (version < 1 || last == std::string::npos ||
        text.substr(last + 1) != "end " + std::to_string(sum) + "\n") {
        throw Error("bundle", name + " is damaged: its checksum does not match");
    }
    return {version, text.substr(first + 1, last - first)};
}

}  // namespace

Manifest parse_manifest(const std::string& text, const std::string& name) {
    const ManifestBody body = body_of(text, name);
    ManifestReader reader(body.version);
    std::istringstream lines(body.records);
    size_t number = 2;
    for (std::string line; std::getline(lines, line); ++number) {
        try {
            reader.read(line);
        } catch (const Error& error) {
            throw Error("bundle", name + ", line " + std::to_string(number) + ": " + error.what());
        }
    }
    if (reader.open_regions) throw Error("bundle", name + " ends within a region of a plan");
    return std::move(reader.manifest);
}

}  // namespace cancho::bundle
