#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "ascend/host.h"

// What lasts from `aclInit` on: Python, and the devices.
namespace cancho::ascend {

// An open device. It lasts as long as the process.
struct AclDevice {
    int32_t id;
    std::string name;
    std::shared_ptr<Device> native;

    std::mutex recipes_mutex{};
    std::unordered_map<std::string, std::shared_ptr<const Recipe>> recipes{};  // by signature

    std::mutex running{};  // operators take turns, since they share the scratch
    std::vector<std::shared_ptr<Buffer>> scratch{};
};

// These refuse before `aclInit`, and after `aclFinalize`.
ACL_FUNC_VISIBILITY Host& host();
ACL_FUNC_VISIBILITY AclDevice& current_device();

// Waits for the copies that any device still has under way.
void wait_for_devices();

}  // namespace cancho::ascend
