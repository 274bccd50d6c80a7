#pragma once

#include <stdexcept>
#include <string>

#include "acl/acl_base.h"
#include "aclnn/acl_meta.h"

// How a failure within the library becomes a status code and a message.
namespace cancho::ascend {

// The kinds of failure that the API tells apart. `ascend/failures.py` has the same names.
enum class Cause {
    kNull,
    kInvalid,
    kUnsupportedType,
    kNoSuchOperator,
    kNoSuchDevice,
    kUninitialized,
    kInitialized,
    kFinalized,
    kMemory,
    kRuntime,
    kUnavailable,
};

class ACL_FUNC_VISIBILITY Failure : public std::runtime_error {
  public:
    Failure(Cause cause, const std::string& message) : std::runtime_error(message), cause_(cause) {}

    Cause cause() const { return cause_; }

  private:
    Cause cause_;
};

inline void require(bool condition, const char* message) {
    if (!condition) throw Failure(Cause::kInvalid, message);
}

template <typename T>
T* non_null(T* pointer, const char* name) {
    if (!pointer) throw Failure(Cause::kNull, std::string("`") + name + "` is null");
    return pointer;
}

// Within a `catch`: keeps the exception's message for `aclGetRecentErrMsg`, and gives its cause.
ACL_FUNC_VISIBILITY Cause report_failure(const char* function) noexcept;

aclError acl_error(Cause cause);
aclnnStatus aclnn_status(Cause cause);

// Runs the body of the C function `name`, and gives 0 or the `code` for its failure.
template <typename Body, typename Code>
auto guarded(const char* name, Code code, Body body) noexcept -> decltype(code(Cause())) {
    try {
        body();
        return {};
    } catch (...) {
        return code(report_failure(name));
    }
}

// The same for a C function that gives its result, or null or 0 on a failure.
template <typename Body>
auto result_of(const char* name, Body body) noexcept -> decltype(body()) {
    try {
        return body();
    } catch (...) {
        report_failure(name);
        return {};
    }
}

}  // namespace cancho::ascend
