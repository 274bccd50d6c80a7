#include "ascend/objects.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ascend/narrow_floats.h"

namespace cancho::ascend {
namespace {

constexpr uint64_t kMaxRank = 8;
constexpr int64_t kMaxExtent = int64_t{1} << 48;

// a * b + c, of numbers that are not negative.
int64_t checked_extent(int64_t a, int64_t b, int64_t c) {
    require(b == 0 || a <= (kMaxExtent - c) / b, "the tensor is too large");
    return a * b + c;
}

template <typename T>
T stored_at(const void* address) {
    T value;
    std::memcpy(&value, address, sizeof value);
    return value;
}

Number number_at(const void* value, aclDataType type) {
    switch (type) {
        case ACL_FLOAT:
            return Number(double{stored_at<float>(value)});
        case ACL_DOUBLE:
            return Number(stored_at<double>(value));
        case ACL_FLOAT16:
            return Number(double{kFloat16.value(stored_at<uint16_t>(value))});
        case ACL_BF16:
            return Number(double{kBFloat16.value(stored_at<uint16_t>(value))});
        case ACL_INT8:
            return Number(int64_t{stored_at<int8_t>(value)});
        case ACL_BOOL:
        case ACL_UINT8:
            return Number(int64_t{stored_at<uint8_t>(value)});
        case ACL_INT16:
            return Number(int64_t{stored_at<int16_t>(value)});
        case ACL_UINT16:
            return Number(int64_t{stored_at<uint16_t>(value)});
        case ACL_INT32:
            return Number(int64_t{stored_at<int32_t>(value)});
        case ACL_UINT32:
            return Number(int64_t{stored_at<uint32_t>(value)});
        case ACL_INT64:
            return Number(stored_at<int64_t>(value));
        case ACL_UINT64: {
            Number number(stored_at<int64_t>(value));
            number.real = static_cast<double>(stored_at<uint64_t>(value));
            return number;
        }
        default:
            throw Failure(Cause::kUnsupportedType,
                          "a scalar cannot have type " + std::to_string(type));
    }
}

template <typename T>
aclnnStatus destroy(const char* function, Handles<T>& table, const void* handle) {
    return guarded(function, aclnn_status, [&] {
        if (handle) table.remove(handle);
    });
}

void hand_out(const Integers& values, int64_t** array, uint64_t* count) {
    *non_null(count, "rank") = values.size();
    non_null(array, "the array");
    std::ranges::copy(values, *array = new int64_t[values.size()]);
}

}  // namespace

Handles<TensorView>& tensors = *new Handles<TensorView>("tensor");
Handles<Number>& scalars = *new Handles<Number>("scalar");
Handles<Integers>& int_arrays = *new Handles<Integers>("int array");
Handles<std::vector<const aclTensor*>>& tensor_lists =
    *new Handles<std::vector<const aclTensor*>>("tensor list");

size_t bits_of(aclDataType type) {
    switch (type) {
        case ACL_INT4:
        case ACL_FLOAT4_E2M1:
        case ACL_FLOAT4_E1M2:
            return 4;
        case ACL_INT8:
        case ACL_UINT8:
        case ACL_BOOL:
        case ACL_FLOAT8_E5M2:
        case ACL_FLOAT8_E4M3FN:
        case ACL_FLOAT8_E8M0:
        case ACL_HIFLOAT8:
        case ACL_FLOAT6_E2M3:
        case ACL_FLOAT6_E3M2:
            return 8;
        case ACL_FLOAT16:
        case ACL_BF16:
        case ACL_INT16:
        case ACL_UINT16:
            return 16;
        case ACL_FLOAT:
        case ACL_INT32:
        case ACL_UINT32:
            return 32;
        case ACL_DOUBLE:
        case ACL_INT64:
        case ACL_UINT64:
        case ACL_COMPLEX64:
            return 64;
        case ACL_COMPLEX128:
            return 128;
        default:
            return 0;
    }
}

TensorLayout::TensorLayout(aclDataType element, const int64_t* dims, uint64_t rank,
                           const int64_t* steps)
    : type(element), extent(1) {
    if (!bits_of(type)) {
        throw Failure(Cause::kUnsupportedType, "a tensor cannot have type " + std::to_string(type));
    }
    require(rank <= kMaxRank, "a tensor has 0 to 8 dimensions");
    if (rank) shape.assign(non_null(dims, "dims"), dims + rank);
    strides.resize(rank);
    int64_t count = 1;
    for (size_t axis = rank; axis--;) {
        strides[axis] = steps ? steps[axis] : count;
        require(shape[axis] >= 0 && strides[axis] >= 0, "a length or a stride is negative");
        count = checked_extent(count, std::max<int64_t>(shape[axis], 1), 0);
        extent = checked_extent(std::max<int64_t>(shape[axis] - 1, 0), strides[axis], extent);
    }
    if (std::ranges::count(shape, 0)) extent = 0;
}

Number::Number(double value) : real(value), integer(0), is_real(true) {
    if (std::abs(value) < 0x1p63) integer = static_cast<int64_t>(value);
}

}  // namespace cancho::ascend

using namespace cancho::ascend;

size_t aclDataTypeSize(aclDataType type) { return bits_of(type) / 8; }

aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewRank, aclDataType type,
                           const int64_t* strides, int64_t offset, aclFormat format,
                           const int64_t* storageDims, uint64_t storageRank, void* data) {
    return result_of(__func__, [&] {
        TensorLayout layout(type, viewDims, viewRank, strides);
        require(offset >= 0 && offset <= kMaxExtent, "the offset is negative, or too large");
        require(static_cast<size_t>(offset) * bits_of(type) % 8 == 0,
                "the offset is within a byte");
        if (storageDims && layout.extent) {
            require(offset + layout.extent <=
                        TensorLayout(type, storageDims, storageRank, nullptr).extent,
                    "the view reaches beyond its storage's dimensions");
        }
        return tensors.add<aclTensor>(
            std::shared_ptr<TensorView>(new TensorView{std::move(layout), offset, format, data}));
    });
}

aclScalar* aclCreateScalar(void* value, aclDataType type) {
    return result_of(__func__, [&] {
        return scalars.add<aclScalar>(
            std::make_shared<Number>(number_at(non_null(value, "value"), type)));
    });
}

aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t count) {
    return result_of(__func__, [&] {
        if (count) non_null(values, "values");
        return int_arrays.add<aclIntArray>(std::make_shared<Integers>(values, values + count));
    });
}

aclTensorList* aclCreateTensorList(const aclTensor* const* members, uint64_t count) {
    return result_of(__func__, [&] {
        if (count) non_null(members, "tensors");
        auto list = std::make_shared<std::vector<const aclTensor*>>(members, members + count);
        for (const aclTensor* member : *list) tensors.at(member);
        return tensor_lists.add<aclTensorList>(std::move(list));
    });
}

aclnnStatus aclDestroyTensor(const aclTensor* tensor) { return destroy(__func__, tensors, tensor); }

aclnnStatus aclDestroyScalar(const aclScalar* scalar) { return destroy(__func__, scalars, scalar); }

aclnnStatus aclDestroyIntArray(const aclIntArray* array) {
    return destroy(__func__, int_arrays, array);
}

aclnnStatus aclDestroyTensorList(const aclTensorList* list) {
    return destroy(__func__, tensor_lists, list);
}

aclnnStatus aclGetViewShape(const aclTensor* tensor, int64_t** dims, uint64_t* rank) {
    return guarded(__func__, aclnn_status,
                   [&] { hand_out(tensors.at(tensor)->layout.shape, dims, rank); });
}

aclnnStatus aclGetViewStrides(const aclTensor* tensor, int64_t** strides, uint64_t* rank) {
    return guarded(__func__, aclnn_status,
                   [&] { hand_out(tensors.at(tensor)->layout.strides, strides, rank); });
}

aclnnStatus aclGetViewOffset(const aclTensor* tensor, int64_t* offset) {
    return guarded(__func__, aclnn_status,
                   [&] { *non_null(offset, "offset") = tensors.at(tensor)->offset; });
}

aclnnStatus aclGetDataType(const aclTensor* tensor, aclDataType* type) {
    return guarded(__func__, aclnn_status,
                   [&] { *non_null(type, "type") = tensors.at(tensor)->layout.type; });
}

aclnnStatus aclGetFormat(const aclTensor* tensor, aclFormat* format) {
    return guarded(__func__, aclnn_status,
                   [&] { *non_null(format, "format") = tensors.at(tensor)->format; });
}

aclnnStatus aclGetRawTensorAddr(const aclTensor* tensor, void** data) {
    return guarded(__func__, aclnn_status,
                   [&] { *non_null(data, "data") = tensors.at(tensor)->data; });
}

aclnnStatus aclSetRawTensorAddr(aclTensor* tensor, void* data) {
    return guarded(__func__, aclnn_status, [&] { tensors.at(tensor)->data = data; });
}

aclnnStatus aclGetIntArraySize(const aclIntArray* array, uint64_t* count) {
    return guarded(__func__, aclnn_status,
                   [&] { *non_null(count, "count") = int_arrays.at(array)->size(); });
}

aclnnStatus aclGetTensorListSize(const aclTensorList* list, uint64_t* count) {
    return guarded(__func__, aclnn_status,
                   [&] { *non_null(count, "count") = tensor_lists.at(list)->size(); });
}

aclTensor* aclGetTensorListElement(const aclTensorList* list, uint64_t index) {
    return result_of(__func__, [&] {
        const auto members = tensor_lists.at(list);
        require(index < members->size(), "the index is beyond the list");
        return const_cast<aclTensor*>((*members)[index]);
    });
}
