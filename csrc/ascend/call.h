#pragma once

#include <span>
#include <string>
#include <string_view>

#include "ascend/executor.h"
#include "hccl/hccl_types.h"

namespace cancho::ascend {

// The arguments of one call of an operator, gathered in order.
//
// All that its code depends on goes into the signature, a JSON list that `ascend/arguments.py`
// reads and that is the key of its recipe. Addresses and run-time numbers go into the executor.
class Call {
  public:
    // `run_time_parameters` has a bit for each argument, as `Host` gives them.
    Call(std::string_view name, uint64_t run_time_parameters);

    void add(const aclTensor* tensor);
    void add(const aclScalar* scalar);
    void add(const aclIntArray* array);
    void add(const aclTensorList* list);
    void add(std::span<const aclTensor* const> list);
    void add(const TensorLayout& layout, const void* data);
    void add(const Number& number);
    void add(const Integers& integers);
    void add(const char* text);
    void add(HcclComm communicator);

    // Finds the recipe, or compiles it.
    std::shared_ptr<Executor> finish();

  private:
    bool is_next_run_time() const;
    void begin_argument();
    void write(int64_t integer);
    void write(const Integers& integers);
    void write(std::string_view text);
    void write(const TensorLayout& layout, const void* data);
    void write(const aclTensor* tensor);

    std::string signature_;
    uint64_t run_time_parameters_;
    size_t arguments_ = 0;
    std::shared_ptr<Executor> executor_ = std::make_shared<Executor>();
};

}  // namespace cancho::ascend
