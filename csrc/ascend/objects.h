#pragma once

#include <atomic>
#include <vector>

#include "ascend/handles.h"

// The objects behind the handles of `acl_meta.h`.
namespace cancho::ascend {

using Integers = std::vector<int64_t>;

// The bits of one element, or 0 if the type is unknown.
ACL_FUNC_VISIBILITY size_t bits_of(aclDataType type);

// A checked shape and strides, over elements of one type.
struct TensorLayout {
    // Null `steps` mean dense.
    TensorLayout(aclDataType element, const int64_t* dims, uint64_t rank, const int64_t* steps);

    aclDataType type;
    Integers shape, strides;
    int64_t extent;  // the elements from the first to the last, or 0 if there are none

    size_t bytes() const { return (static_cast<size_t>(extent) * bits_of(type) + 7) / 8; }
};

struct TensorView {
    TensorLayout layout;
    int64_t offset;  // in elements
    aclFormat format;
    std::atomic<void*> data;
};

// A number, as both a real and an integer.
struct Number {
    explicit Number(double value);
    explicit Number(int64_t value) : real(static_cast<double>(value)), integer(value) {}

    double real;
    int64_t integer;
    bool is_real = false;
};

extern Handles<TensorView>& tensors;
extern Handles<Number>& scalars;
extern Handles<Integers>& int_arrays;
extern Handles<std::vector<const aclTensor*>>& tensor_lists;

}  // namespace cancho::ascend
