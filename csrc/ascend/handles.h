#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "ascend/status.h"

namespace cancho::ascend {

// A number that no other handle of any kind has had.
ACL_FUNC_VISIBILITY uintptr_t next_handle();

// The objects of one kind that the caller holds. A handle is a serial number and not an address, so
// one that is destroyed, made up or of another kind is always found out.
//
// Tables are made with `new` and never destroyed, since a client's own destructors may use them.
template <typename T>
class Handles {
  public:
    explicit Handles(const char* noun) : noun_(noun) {}

    template <typename Handle = void>
    Handle* add(std::shared_ptr<T> object) {
        const uintptr_t handle = next_handle();
        const std::lock_guard lock(mutex_);
        objects_.emplace(handle, std::move(object));
        return reinterpret_cast<Handle*>(handle);
    }

    std::shared_ptr<T> at(const void* handle) const {
        const std::lock_guard lock(mutex_);
        return find(handle)->second;
    }

    std::shared_ptr<T> remove(const void* handle) {
        const std::lock_guard lock(mutex_);
        return std::move(objects_.extract(find(handle)).mapped());
    }

  private:
    auto find(const void* handle) const {
        if (!handle) throw Failure(Cause::kNull, std::string("the ") + noun_ + " is null");
        const auto found = objects_.find(reinterpret_cast<uintptr_t>(handle));
        if (found == objects_.end()) {
            throw Failure(Cause::kInvalid,
                          std::string("the ") + noun_ + " has been destroyed, or was never one");
        }
        return found;
    }

    const char* noun_;
    mutable std::mutex mutex_;
    std::unordered_map<uintptr_t, std::shared_ptr<T>> objects_;
};

}  // namespace cancho::ascend
