#include "bundle/bundle.h"

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <thread>

#include "bundle/crc32.h"
#include "bundle/devices.h"
#include "core/disk_cache.h"

namespace cancho::bundle {
namespace {

namespace fs = std::filesystem;

constexpr size_t kChunkBytes = size_t{256} << 10;  // stays in the cache from its read to its copy
constexpr size_t kReadingThreads = 4;

// The size of a regular file. It refuses a pipe or a device, which could be read for ever.
size_t size_of(const std::string& path) {
    std::error_code failure;
    const auto bytes = fs::file_size(path, failure);
    if (failure) throw Error("bundle", "cannot read " + path + ": " + failure.message());
    return bytes;
}

std::string contents_of(const std::string& path) {
    size_of(path);
    std::optional<std::string> contents = read_file(path);
    if (!contents) throw system_error("bundle", "cannot read " + path);
    return std::move(*contents);
}

const char* kernel_extension(const std::string& device) {
    if (device == "cpu") return ".so";
    if (device == "cuda") return ".cubin";
    return ".metal";
}

Error damaged(const std::string& path) {
    return Error("bundle", path + " is damaged: its checksum does not match");
}

// Fills `buffer` from its part of the weights file, and verifies the checksum.
void read_weights(const std::string& path, const BufferSpec& spec, Buffer& buffer) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw system_error("bundle", "cannot read " + path);
    file.seekg(static_cast<std::streamoff>(spec.offset));
    std::string chunk;
    uint32_t sum = 0;
    for (size_t done = 0; file && done < spec.bytes; done += chunk.size()) {
        chunk.resize(std::min(kChunkBytes, spec.bytes - done));
        file.read(chunk.data(), static_cast<std::streamsize>(chunk.size()));
        sum = crc32(chunk, sum);
        buffer.write(done, chunk.data(), chunk.size());
    }
    if (!file || sum != spec.checksum) throw damaged(path);
}

// Calls `work` with each number below `count`, on a few threads, and passes on the first failure.
void parallel_for(size_t count, const std::function<void(size_t)>& work) {
    std::atomic<size_t> next = 0;
    std::vector<std::exception_ptr> failures(kReadingThreads);
    const auto run_worker = [&](size_t thread) {
        try {
            for (size_t at; (at = next++) < count;) work(at);
        } catch (...) {
            failures[thread] = std::current_exception();
            next = count;
        }
    };
    std::vector<std::thread> workers;
    try {
        while (workers.size() + 1 < std::min(count, kReadingThreads)) {
            workers.emplace_back(run_worker, workers.size() + 1);
        }
    } catch (const std::system_error&) {  // the threads that did start do all the work
    }
    run_worker(0);
    for (std::thread& worker : workers) worker.join();
    for (const std::exception_ptr& failure : failures) {
        if (failure) std::rethrow_exception(failure);
    }
}

}  // namespace

Bundle::Bundle(const std::string& folder, const std::string& device, size_t threads) {
    if (folder.empty()) throw Error("usage", "the bundle's path is empty");
    const std::string manifest = fs::path(folder) / "manifest";
    manifest_ = parse_manifest(contents_of(manifest), manifest);
    device_ = device_for(manifest_, folder, device, threads);
    load_kernels(folder);
    load_buffers(fs::path(folder) / "weights");
}

// Loads each kernel from the file named for its number and checksum. The checksum is in the name
// since `dlopen` would give an old library that is still loaded for a new one of the same name.
void Bundle::load_kernels(const std::string& folder) {
    const char* extension = kernel_extension(manifest_.device);
    for (const KernelSpec& kernel : manifest_.kernels) {
        const std::string number = std::to_string(pipelines_.size());
        const fs::path path =
            fs::path(folder) / (number + "-" + std::to_string(kernel.checksum) + extension);
        const KernelBinary code{fs::absolute(path), contents_of(path)};
        if (crc32(code.contents) != kernel.checksum) throw damaged(path);
        pipelines_.push_back(device_->load(code, kernel.signature));
    }
}

void Bundle::load_buffers(const std::string& path) {
    const size_t bytes = manifest_.weight_bytes;
    if (const size_t found = size_of(path); found != bytes) {
        throw Error("bundle", path + " is damaged: it has " + std::to_string(found) +
                                  " bytes, not " + std::to_string(bytes));
    }
    if (const size_t capacity = memory_capacity(*device_); bytes > capacity) {
        throw Error("memory", path + " has " + std::to_string(bytes >> 20) + " MiB, and " +
                                  manifest_.device + " has " + std::to_string(capacity >> 20) +
                                  " MiB of memory");
    }
    for (const BufferSpec& spec : manifest_.buffers)
        buffers_.push_back(device_->allocate(spec.bytes));
    parallel_for(buffers_.size(), [&](size_t at) {
        if (manifest_.buffers[at].checksum)
            read_weights(path, manifest_.buffers[at], *buffers_[at]);
    });
}

std::unique_ptr<Plan> Bundle::record(const PlanSpec& spec) const {
    auto plan = std::make_unique<Plan>(device_, spec.values.size());
    auto edge = spec.edges.begin();
    const auto add_edges = [&] {
        for (; edge != spec.edges.end() && edge->launches_before == plan->size(); ++edge) {
            if (edge->kind) {
                plan->begin(
                    {*edge->kind, edge->count ? nullptr : buffers_[edge->flag], edge->count});
            } else {
                plan->end();
            }
        }
    };
    for (const LaunchSpec& launch : spec.launches) {
        add_edges();
        std::vector<Plan::BufferRef> arguments;
        for (const auto [is_tensor, index] : launch.operands) {
            if (is_tensor) {
                arguments.emplace_back(index);
            } else {
                arguments.emplace_back(buffers_[index]);
            }
        }
        plan->add_open(pipelines_[launch.kernel], arguments, launch.dyn_values, launch.guard);
    }
    add_edges();
    return plan;
}

}  // namespace cancho::bundle
