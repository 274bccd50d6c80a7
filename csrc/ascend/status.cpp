#include "ascend/status.h"

#include <cstdio>

#include "core/error.h"

namespace cancho::ascend {
namespace {

// It has no destructor, so a program's own exit handlers can still fail and read it.
thread_local char recent_message[4096];

}  // namespace

Cause report_failure(const char* function) noexcept {
    const auto keep = [function](const char* message) {
        std::snprintf(recent_message, sizeof recent_message, "%s: %s", function, message);
    };
    try {
        throw;
    } catch (const Failure& failure) {
        keep(failure.what());
        return failure.cause();
    } catch (const Error& error) {
        keep(error.what());
        return error.rule() == "memory" ? Cause::kMemory : Cause::kRuntime;
    } catch (const std::bad_alloc&) {
        keep("there is not enough memory");
        return Cause::kMemory;
    } catch (const std::exception& error) {
        keep(error.what());
    } catch (...) {
        keep("a callback threw an exception");
    }
    return Cause::kRuntime;
}

aclError acl_error(Cause cause) {
    switch (cause) {
        case Cause::kNull:
        case Cause::kInvalid:
            return ACL_ERROR_INVALID_PARAM;
        case Cause::kUnsupportedType:
            return ACL_ERROR_UNSUPPORTED_DATA_TYPE;
        case Cause::kNoSuchOperator:
            return ACL_ERROR_OP_NOT_FOUND;
        case Cause::kNoSuchDevice:
            return ACL_ERROR_INVALID_DEVICE;
        case Cause::kUninitialized:
            return ACL_ERROR_UNINITIALIZE;
        case Cause::kInitialized:
            return ACL_ERROR_REPEAT_INITIALIZE;
        case Cause::kFinalized:
            return ACL_ERROR_REPEAT_FINALIZE;
        case Cause::kMemory:
            return ACL_ERROR_BAD_ALLOC;
        default:
            return ACL_ERROR_RT_FAILURE;
    }
}

aclnnStatus aclnn_status(Cause cause) {
    if (cause == Cause::kNull) return ACLNN_ERR_PARAM_NULLPTR;
    const bool is_invalid = cause == Cause::kInvalid || cause == Cause::kUnsupportedType;
    return is_invalid ? ACLNN_ERR_PARAM_INVALID : ACLNN_ERR_RUNTIME_ERROR;
}

}  // namespace cancho::ascend

const char* aclGetRecentErrMsg() {
    const char* message = cancho::ascend::recent_message;
    return *message ? message : nullptr;
}
