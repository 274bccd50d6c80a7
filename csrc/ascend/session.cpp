#include "ascend/session.h"

#include <atomic>
#include <fstream>
#include <iterator>
#include <map>

#include "acl/acl.h"
#include "ascend/handles.h"

namespace cancho::ascend {
namespace {

struct Session {
    std::mutex mutex;
    std::atomic<bool> is_open = false;
    Host* host = nullptr;
    int32_t device_count = 0;
    std::atomic<uint64_t> number = 0;  // counts the calls of `aclInit`
    std::map<std::string, AclDevice*> devices;
    std::map<int32_t, AclDevice*> by_id;  // since the latest `aclInit`
};

Session& session = *new Session;
Handles<AclDevice*>& contexts = *new Handles<AclDevice*>("context");
thread_local AclDevice* chosen_device = nullptr;
thread_local aclrtContext chosen_context = nullptr;
thread_local uint64_t chosen_in_session = 0;

void choose(AclDevice& device, aclrtContext context = nullptr) {
    chosen_device = &device;
    chosen_context = context;
    chosen_in_session = session.number;
}

void require_device_id(int32_t id) {
    host();
    if (id >= 0 && id < session.device_count) return;
    throw Failure(Cause::kNoSuchDevice, "there is no device " + std::to_string(id) +
                                            ": the count is " +
                                            std::to_string(session.device_count));
}

AclDevice& device_with_id(int32_t id) {
    require_device_id(id);
    const std::lock_guard lock(session.mutex);
    if (!session.by_id.contains(id)) {
        auto [name, native] = host().open(id);
        AclDevice*& device = session.devices[name];
        if (!device) device = new AclDevice{id, name, std::move(native)};
        device->id = id;
        session.by_id[id] = device;
    }
    return *session.by_id[id];
}

void require_no_settings(const char* path) {
    if (!path || !*path) return;
    std::ifstream file(path);
    if (!file) throw Failure(Cause::kInvalid, std::string("`") + path + "` cannot be read");
    std::string marks{std::istream_iterator<char>(file), {}};  // without its white space
    if (marks.starts_with("\xEF\xBB\xBF")) marks.erase(0, 3);
    if (marks.empty() || marks == "{}") return;
    throw Failure(Cause::kInvalid, std::string("`") + path + "` has settings, but none exist here");
}

}  // namespace

Host& host() {
    if (!session.is_open) throw Failure(Cause::kUninitialized, "`aclInit` has not been called");
    return *session.host;
}

AclDevice& current_device() {
    host();
    if (chosen_in_session != session.number) choose(device_with_id(0));
    return *chosen_device;
}

void wait_for_devices() {
    const std::lock_guard lock(session.mutex);
    for (const auto& [id, device] : session.by_id) device->native->wait();
}

}  // namespace cancho::ascend

using namespace cancho::ascend;

aclError aclInit(const char* configPath) {
    return guarded(__func__, acl_error, [&] {
        const std::lock_guard lock(session.mutex);
        if (session.is_open) throw Failure(Cause::kInitialized, "it has been called already");
        require_no_settings(configPath);
        if (!session.host) session.host = &start_host();
        session.device_count = session.host->device_count();
        session.by_id.clear();
        ++session.number;
        session.is_open = true;
    });
}

aclError aclFinalize() {
    return guarded(__func__, acl_error, [] {
        wait_for_devices();
        if (!session.is_open.exchange(false)) {
            throw Failure(Cause::kFinalized, "no `aclInit` is left for it to end");
        }
    });
}

aclError aclrtGetDeviceCount(uint32_t* count) {
    return guarded(__func__, acl_error, [&] {
        host();
        *non_null(count, "count") = static_cast<uint32_t>(session.device_count);
    });
}

aclError aclrtSetDevice(int32_t deviceId) {
    return guarded(__func__, acl_error, [&] { choose(device_with_id(deviceId)); });
}

aclError aclrtGetDevice(int32_t* deviceId) {
    return guarded(__func__, acl_error,
                   [&] { *non_null(deviceId, "deviceId") = current_device().id; });
}

aclError aclrtResetDevice(int32_t deviceId) {
    return guarded(__func__, acl_error, [&] {
        AclDevice& device = device_with_id(deviceId);
        const std::lock_guard lock(device.running);
        device.native->wait();
        device.scratch.clear();
    });
}

aclError aclrtSynchronizeDevice() {
    return guarded(__func__, acl_error, [] { current_device().native->wait(); });
}

aclError aclrtDeviceCanAccessPeer(int32_t* canAccess, int32_t deviceId, int32_t peerId) {
    return guarded(__func__, acl_error, [&] {
        require_device_id(deviceId);
        require_device_id(peerId);
        *non_null(canAccess, "canAccess") = 0;  // an operator takes one device's memory
    });
}

aclError aclrtGetRunMode(aclrtRunMode* mode) {
    return guarded(__func__, acl_error, [&] { *non_null(mode, "mode") = ACL_HOST; });
}

const char* aclrtGetSocName() {
    return result_of(__func__, [] { return current_device().name.c_str(); });
}

aclError aclrtCreateContext(aclrtContext* context, int32_t deviceId) {
    return guarded(__func__, acl_error, [&] {
        non_null(context, "context");
        AclDevice& device = device_with_id(deviceId);
        choose(device, *context = contexts.add(std::make_shared<AclDevice*>(&device)));
    });
}

aclError aclrtDestroyContext(aclrtContext context) {
    return guarded(__func__, acl_error, [&] {
        contexts.remove(context);
        if (chosen_context == context) chosen_context = nullptr;
    });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
    return guarded(__func__, acl_error, [&] { choose(**contexts.at(context), context); });
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
    return guarded(__func__, acl_error, [&] {
        non_null(context, "context");
        AclDevice& device = current_device();
        if (!chosen_context) choose(device, contexts.add(std::make_shared<AclDevice*>(&device)));
        *context = chosen_context;
    });
}
