// The two phases of an operator's call, and the executor that goes from one to the other.

#include "ascend/call.h"
#include "ascend/entry_points.h"
#include "ascend/streams.h"

namespace cancho::ascend {
namespace {

struct PreparedCall {
    const Operator* op;
    std::shared_ptr<const Executor> executor;
    std::atomic<bool> is_repeatable = false;
};

Handles<PreparedCall>& prepared_calls = *new Handles<PreparedCall>("executor");

void add_argument(Call& call, const CArgument* argument) {
    using Kind = CArgument::Kind;
    switch (argument->kind) {
        case Kind::kTensor:
            return call.add(static_cast<const aclTensor*>(argument->pointer));
        case Kind::kScalar:
            return call.add(static_cast<const aclScalar*>(argument->pointer));
        case Kind::kIntArray:
            return call.add(static_cast<const aclIntArray*>(argument->pointer));
        case Kind::kList:
            return call.add(static_cast<const aclTensorList*>(argument->pointer));
        case Kind::kArray: {
            const auto* members = static_cast<const aclTensor* const*>(argument->pointer);
            return call.add(std::span(non_null(members, "the array"), argument[1].count));
        }
        case Kind::kCount:
            return;
        case Kind::kText:
            return call.add(static_cast<const char*>(argument->pointer));
        case Kind::kGroup:
            return call.add(const_cast<HcclComm>(argument->pointer));
        case Kind::kInteger:
            return call.add(Number(argument->integer));
        case Kind::kReal:
            return call.add(Number(argument->real));
    }
}

std::string parameter_name(const Operator& op, ptrdiff_t position) {
    std::string_view names = op.parameters + 1;
    while (position--) names.remove_prefix(names.find(',') + 1);
    return std::string(names.substr(0, names.find_first_of(",)")));
}

}  // namespace

aclnnStatus first_phase(Operator& op, const char* function,
                        std::initializer_list<CArgument> arguments, uint64_t* workspace_size,
                        aclOpExecutor** executor) {
    return guarded(function, aclnn_status, [&] {
        *non_null(executor, "executor") = nullptr;
        *non_null(workspace_size, "workspaceSize") = 0;
        if (op.run_time_parameters < 0) {
            op.run_time_parameters = static_cast<int64_t>(host().run_time_parameters(op.name));
        }
        Call call(op.name, static_cast<uint64_t>(op.run_time_parameters));
        for (const CArgument& argument : arguments) {
            try {
                add_argument(call, &argument);
            } catch (const Failure& failure) {
                const std::string name = parameter_name(op, &argument - arguments.begin());
                throw Failure(failure.cause(), "in `" + name + "`, " + failure.what());
            }
        }
        *executor = prepared_calls.add<aclOpExecutor>(
            std::shared_ptr<PreparedCall>(new PreparedCall{&op, call.finish()}));
    });
}

aclnnStatus second_phase(const Operator& op, const char* function, aclOpExecutor* executor,
                         aclrtStream stream) {
    return guarded(function, aclnn_status, [&] {
        const auto call = prepared_calls.at(executor);
        if (call->op != &op) {
            throw Failure(Cause::kInvalid,
                          std::string("the executor is aclnn") + call->op->name + "'s");
        }
        if (!call->is_repeatable) prepared_calls.remove(executor);
        submit(stream, [ready = call->executor] { ready->run(); });
    });
}

}  // namespace cancho::ascend

using namespace cancho::ascend;

aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* executor) {
    return guarded(__func__, aclnn_status,
                   [&] { prepared_calls.at(executor)->is_repeatable = true; });
}

aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor) {
    return guarded(__func__, aclnn_status, [&] {
        if (executor) prepared_calls.remove(executor);
    });
}
