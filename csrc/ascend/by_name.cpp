// The older calls, which run an operator by its name. `ascend/by_name.py` matches their arguments
// to its parameters.

#include <map>
#include <variant>

#include "acl/acl_op_compiler.h"
#include "ascend/call.h"
#include "ascend/streams.h"

namespace cancho::ascend {
namespace {

struct DataBuffer {
    void* data;
    size_t bytes;
};

struct Attributes {
    std::mutex mutex;
    std::map<std::string, std::variant<Number, Integers>> values;
};

Handles<TensorLayout>& descs = *new Handles<TensorLayout>("tensor description");
Handles<DataBuffer>& data_buffers = *new Handles<DataBuffer>("data buffer");
Handles<Attributes>& attribute_sets = *new Handles<Attributes>("set of attributes");

template <typename Value>
void set_attribute(const aclopAttr* attr, const char* name, Value value) {
    const auto attributes = attribute_sets.at(attr);
    const std::lock_guard lock(attributes->mutex);
    attributes->values.insert_or_assign(non_null(name, "name"), std::move(value));
}

void add_tensors(Call& call, int count, const aclTensorDesc* const* layouts,
                 const aclDataBuffer* const* buffers) {
    require(count >= 0, "a count of tensors is negative");
    call.add(Number(int64_t{count}));
    for (int at = 0; at < count; ++at) {
        const auto layout = descs.at(non_null(layouts, "the descriptions")[at]);
        const auto buffer = data_buffers.at(non_null(buffers, "the buffers")[at]);
        require(layout->bytes() <= buffer->bytes, "a data buffer is shorter than its tensor");
        call.add(*layout, buffer->data);
    }
}

// The signature has no operator's name. Its arguments are that name, the count of inputs and each
// of them, the same for the outputs, and then each attribute's name and value.
void execute(const char* name, int input_count, const aclTensorDesc* const* input_descs,
             const aclDataBuffer* const* inputs, int output_count,
             const aclTensorDesc* const* output_descs, const aclDataBuffer* const* outputs,
             const aclopAttr* attr, aclrtStream stream) {
    Call call("", 0);
    call.add(non_null(name, "name"));
    add_tensors(call, input_count, input_descs, inputs);
    add_tensors(call, output_count, output_descs, outputs);
    if (attr) {
        const auto attributes = attribute_sets.at(attr);
        const std::lock_guard lock(attributes->mutex);
        for (const auto& [key, value] : attributes->values) {
            call.add(key.c_str());
            std::visit([&](const auto& held) { call.add(held); }, value);
        }
    }
    submit(stream, [executor = call.finish()] { executor->run(); });
}

}  // namespace
}  // namespace cancho::ascend

using namespace cancho::ascend;

aclTensorDesc* aclCreateTensorDesc(aclDataType type, int rank, const int64_t* dims,
                                   aclFormat /*format*/) {
    return result_of(__func__, [&] {
        return descs.add<aclTensorDesc>(
            std::make_shared<TensorLayout>(type, dims, static_cast<uint64_t>(rank), nullptr));
    });
}

size_t aclGetTensorDescSize(const aclTensorDesc* desc) {
    return result_of(__func__, [&] { return descs.at(desc)->bytes(); });
}

void aclDestroyTensorDesc(const aclTensorDesc* desc) {
    if (desc) guarded(__func__, acl_error, [&] { descs.remove(desc); });
}

aclDataBuffer* aclCreateDataBuffer(void* data, size_t bytes) {
    return result_of(__func__, [&] {
        return data_buffers.add<aclDataBuffer>(
            std::make_shared<DataBuffer>(DataBuffer{data, bytes}));
    });
}

aclError aclDestroyDataBuffer(const aclDataBuffer* buffer) {
    return guarded(__func__, acl_error, [&] { data_buffers.remove(buffer); });
}

aclopAttr* aclopCreateAttr() {
    return result_of(__func__,
                     [] { return attribute_sets.add<aclopAttr>(std::make_shared<Attributes>()); });
}

aclError aclopSetAttrBool(aclopAttr* attr, const char* name, uint8_t value) {
    return guarded(__func__, acl_error,
                   [&] { set_attribute(attr, name, Number(int64_t{value != 0})); });
}

aclError aclopSetAttrInt(aclopAttr* attr, const char* name, int64_t value) {
    return guarded(__func__, acl_error, [&] { set_attribute(attr, name, Number(value)); });
}

aclError aclopSetAttrFloat(aclopAttr* attr, const char* name, float value) {
    return guarded(__func__, acl_error, [&] { set_attribute(attr, name, Number(double{value})); });
}

aclError aclopSetAttrListInt(aclopAttr* attr, const char* name, int count, const int64_t* values) {
    return guarded(__func__, acl_error, [&] {
        require(count >= 0, "the count is negative");
        if (count) non_null(values, "values");
        set_attribute(attr, name, Integers(values, values + count));
    });
}

void aclopDestroyAttr(const aclopAttr* attr) {
    if (attr) guarded(__func__, acl_error, [&] { attribute_sets.remove(attr); });
}

aclError aclopExecuteV2(const char* name, int inputCount, aclTensorDesc* inputDescs[],
                        aclDataBuffer* inputs[], int outputCount, aclTensorDesc* outputDescs[],
                        aclDataBuffer* outputs[], aclopAttr* attr, aclrtStream stream) {
    return guarded(__func__, acl_error, [&] {
        execute(name, inputCount, inputDescs, inputs, outputCount, outputDescs, outputs, attr,
                stream);
    });
}

aclError aclopCompileAndExecute(const char* name, int inputCount,
                                const aclTensorDesc* const inputDescs[],
                                const aclDataBuffer* const inputs[], int outputCount,
                                const aclTensorDesc* const outputDescs[],
                                aclDataBuffer* const outputs[], const aclopAttr* attr,
                                aclopEngineType /*engine*/, aclopCompileType /*compile*/,
                                const char* path, aclrtStream stream) {
    return guarded(__func__, acl_error, [&] {
        require(!path, "only the library's own operators exist, so `path` must be null");
        execute(name, inputCount, inputDescs, inputs, outputCount, outputDescs, outputs, attr,
                stream);
    });
}
