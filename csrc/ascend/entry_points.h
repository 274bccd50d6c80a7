#pragma once

#include <atomic>
#include <initializer_list>

#include "aclnnop/aclnn_ops.h"

// What the operators' C functions come down to. CMake writes those from `aclnn_ops.h`.
namespace cancho::ascend {

// An argument of any C type that an operator takes.
struct CArgument {
    enum class Kind {
        kTensor,
        kScalar,
        kIntArray,
        kList,
        kArray,
        kCount,
        kText,
        kGroup,
        kInteger,
        kReal
    };

    CArgument(const aclTensor* value) : kind(Kind::kTensor), pointer(value) {}
    CArgument(aclTensor* value) : kind(Kind::kTensor), pointer(value) {}
    CArgument(const aclScalar* value) : kind(Kind::kScalar), pointer(value) {}
    CArgument(const aclIntArray* value) : kind(Kind::kIntArray), pointer(value) {}
    CArgument(const aclTensorList* value) : kind(Kind::kList), pointer(value) {}
    // An array of tensors, whose count is the next argument.
    CArgument(const aclTensor* const* value) : kind(Kind::kArray), pointer(value) {}
    CArgument(uint64_t value) : kind(Kind::kCount), count(value) {}
    CArgument(const char* value) : kind(Kind::kText), pointer(value) {}
    CArgument(HcclComm value) : kind(Kind::kGroup), pointer(value) {}
    CArgument(int64_t value) : kind(Kind::kInteger), integer(value) {}
    CArgument(int value) : kind(Kind::kInteger), integer(value) {}  // and bool, and enums
    CArgument(double value) : kind(Kind::kReal), real(value) {}

    Kind kind;
    union {
        const void* pointer;
        uint64_t count;
        int64_t integer;
        double real;
    };
};

struct Operator {
    const char* name;
    const char* parameters;                         // their names, as "(a,b)"
    std::atomic<int64_t> run_time_parameters = -1;  // as `Host` gives them, once it has been asked
};

aclnnStatus first_phase(Operator& op, const char* function,
                        std::initializer_list<CArgument> arguments, uint64_t* workspace_size,
                        aclOpExecutor** executor);
aclnnStatus second_phase(const Operator& op, const char* function, aclOpExecutor* executor,
                         aclrtStream stream);

}  // namespace cancho::ascend

#define WITHOUT_PARENTHESES(...) __VA_ARGS__
#define DEFINE_OPERATOR(name, arguments, ...)                                               \
    static constinit cancho::ascend::Operator operator_##name{#name, #arguments};           \
    aclnnStatus aclnn##name##GetWorkspaceSize(__VA_ARGS__, uint64_t* workspaceSize,         \
                                              aclOpExecutor** executor) {                   \
        return first_phase(operator_##name, __func__, {WITHOUT_PARENTHESES arguments},      \
                           workspaceSize, executor);                                        \
    }                                                                                       \
    aclnnStatus aclnn##name(void*, uint64_t, aclOpExecutor* executor, aclrtStream stream) { \
        return second_phase(operator_##name, __func__, executor, stream);                   \
    }
