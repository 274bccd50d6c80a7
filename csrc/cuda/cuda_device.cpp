#include "cuda/cuda_device.h"

#include "cuda/cuda_replay.h"
#include "cuda/nvidia_driver.h"
#include "cuda/nvrtc.h"

namespace cancho::cuda {
namespace {

// An NVIDIA or AMD GPU.
class CudaDevice : public Device {
  public:
    CudaDevice(std::unique_ptr<const Driver> driver,
               std::unique_ptr<const RuntimeCompiler> compiler, std::optional<DiskCache> cache)
        : context_(std::make_shared<Context>(std::move(driver))),
          compiler_(std::move(compiler)),
          cache_(std::move(cache)) {}

    std::string description() const override {
        return context_->driver.description() + (compiler_ ? ", " + compiler_->description() : "");
    }

    std::vector<std::string> features() const override { return context_->driver.features(); }
    size_t shared_bytes() const override { return context_->driver.shared_bytes; }
    size_t cores() const override { return context_->driver.cores; }

    size_t memory_bytes() const override {
        const Context::Guard guard(*context_);
        return context_->memory().total;
    }

    std::optional<size_t> free_bytes() const override {
        const Context::Guard guard(*context_);
        return context_->memory().free;
    }

    std::shared_ptr<Buffer> allocate(size_t bytes) override {
        return std::make_shared<CudaBuffer>(context_, bytes);
    }

    std::shared_ptr<Buffer> wrap(uint64_t address, size_t bytes) override {
        return std::make_shared<CudaBuffer>(context_, address, bytes);
    }

    uintptr_t stream() const override { return reinterpret_cast<uintptr_t>(context_->stream); }

    void run_in_context(const std::function<void()>& work) override {
        const Context::Guard guard(*context_);
        work();
    }

    void wait() override {
        const Context::Guard guard(*context_);
        context_->driver.check(context_->driver.synchronize_stream(context_->stream), "copying");
    }

    void enqueue(const Launch& launch, const Buffer& workspace, uintptr_t stream) override {
        enqueue_on_stream(*context_, launch, workspace, reinterpret_cast<Stream>(stream));
    }

    std::shared_ptr<Pipeline> compile(const std::string& source, Signature signature) override {
        if (!compiler_) throw Error("compiler", "this device was opened without a compiler");
        const std::string code =
            cache_ ? compiler_->binary(source, *cache_) : compiler_->compile(source);
        return std::make_shared<CudaPipeline>(context_, std::move(signature), code);
    }

    std::shared_ptr<Pipeline> load(const KernelBinary& code, Signature signature) override {
        return std::make_shared<CudaPipeline>(context_, std::move(signature), code.contents);
    }

    std::unique_ptr<Replay> record(std::span<const Launch> launches) override {
        return std::make_unique<CudaReplay>(context_, launches);
    }

  private:
    std::shared_ptr<Context> context_;
    std::unique_ptr<const RuntimeCompiler> compiler_;
    std::optional<DiskCache> cache_;
};

}  // namespace

std::shared_ptr<Device> make_device(std::unique_ptr<const Driver> driver,
                                    std::unique_ptr<const RuntimeCompiler> compiler,
                                    std::optional<DiskCache> cache) {
    return std::make_shared<CudaDevice>(std::move(driver), std::move(compiler), std::move(cache));
}

std::shared_ptr<Device> open_device(const std::string& driver, int ordinal,
                                    const std::vector<std::string>& nvrtc,
                                    std::optional<DiskCache> cache, bool for_sm90a) {
    auto opened = std::make_unique<NvidiaDriver>(driver, ordinal);
    // Graphs hold dependent launches from CUDA 12.3 on.
    if (for_sm90a && (opened->architecture != 90 || opened->version < 12030)) {
        throw Error("device", "nvidia-sm90a needs sm_90 and a driver for CUDA 12.3 or later, not " +
                                  opened->description() + "; unset CANCHO_GPU_TARGET");
    }
    auto compiler = nvrtc.empty() ? nullptr
                                  : Nvrtc::find(nvrtc, opened->version, opened->architecture,
                                                for_sm90a ? "a" : "");
    return make_device(std::move(opened), std::move(compiler), std::move(cache));
}

}  // namespace cancho::cuda
