#include "ascend/call.h"

#include <bit>
#include <charconv>

namespace cancho::ascend {
namespace {

constexpr size_t kKeptRecipes = 8192;  // of one device

}  // namespace

Call::Call(std::string_view name, uint64_t run_time_parameters)
    : run_time_parameters_(run_time_parameters) {
    executor_->device = &current_device();
    executor_->tensors.reserve(8);
    signature_.reserve(512);
    signature_ += '[';
    write(name);
}

bool Call::is_next_run_time() const {
    return arguments_ < 64 && (run_time_parameters_ >> arguments_ & 1);
}

void Call::begin_argument() {
    signature_ += ',';
    ++arguments_;
}

void Call::write(int64_t integer) {
    char digits[24];
    signature_.append(digits, std::to_chars(digits, std::end(digits), integer).ptr);
}

void Call::write(const Integers& integers) {
    signature_ += '[';
    for (size_t at = 0; at < integers.size(); ++at) {
        if (at) signature_ += ',';
        write(integers[at]);
    }
    signature_ += ']';
}

// Each byte becomes a character, as in Latin-1.
void Call::write(std::string_view text) {
    constexpr std::string_view kHex = "0123456789abcdef";
    signature_ += '"';
    for (const char letter : text) {
        const auto byte = static_cast<unsigned char>(letter);
        if (byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\') {
            signature_ += letter;
        } else {
            signature_ += {'\\', 'u', '0', '0', kHex[byte >> 4], kHex[byte & 15]};
        }
    }
    signature_ += '"';
}

void Call::write(const TensorLayout& layout, const void* data) {
    DeviceRange range = device_range(data, layout.bytes(), "data");
    require(!range.buffer || range.device == executor_->device, "the tensor is on another device");
    executor_->tensors.push_back(std::move(range));
    signature_ += R"({"tensor":[)";
    write(int64_t{layout.type});
    signature_ += ',';
    write(layout.shape);
    signature_ += ',';
    write(layout.strides);
    signature_ += "]}";
}

void Call::write(const aclTensor* tensor) {
    const auto view = tensors.at(tensor);
    const char* data = static_cast<const char*>(view->data.load());
    const size_t skipped = static_cast<size_t>(view->offset) * bits_of(view->layout.type) / 8;
    write(view->layout, data ? data + skipped : nullptr);
}

void Call::add(const aclTensor* tensor) {
    if (!tensor) return add(static_cast<const char*>(nullptr));
    begin_argument();
    write(tensor);
}

void Call::add(const TensorLayout& layout, const void* data) {
    begin_argument();
    write(layout, data);
}

void Call::add(std::span<const aclTensor* const> list) {
    begin_argument();
    signature_ += '[';
    for (size_t at = 0; at < list.size(); ++at) {
        if (at) signature_ += ',';
        write(list[at]);
    }
    signature_ += ']';
}

void Call::add(const aclTensorList* list) {
    list ? add(*tensor_lists.at(list)) : add(static_cast<const char*>(nullptr));
}

void Call::add(const aclScalar* scalar) {
    scalar ? add(*scalars.at(scalar)) : add(static_cast<const char*>(nullptr));
}

void Call::add(const aclIntArray* array) {
    array ? add(*int_arrays.at(array)) : add(static_cast<const char*>(nullptr));
}

void Call::add(const Integers& integers) {
    const bool is_run_time = is_next_run_time();
    begin_argument();
    if (!is_run_time) return write(integers);
    for (const int64_t integer : integers) executor_->numbers.emplace_back(integer);
    signature_ += R"({"integers":)";
    write(static_cast<int64_t>(integers.size()));
    signature_ += '}';
}

void Call::add(const Number& number) {
    const bool is_run_time = is_next_run_time();
    begin_argument();
    if (is_run_time) {
        executor_->numbers.push_back(number);
        // Beside integers, a real that is whole counts as one of them.
        const bool has_fraction =
            number.is_real && number.real != static_cast<double>(number.integer);
        signature_ += has_fraction ? R"({"number":true})" : R"({"number":false})";
    } else if (number.is_real) {
        signature_ += R"({"bits":)";
        write(std::bit_cast<int64_t>(number.real));
        signature_ += '}';
    } else {
        write(number.integer);
    }
}

// A null pointer of any type is written as null text is.
void Call::add(const char* text) {
    begin_argument();
    text ? write(std::string_view(text)) : void(signature_ += "null");
}

void Call::add(HcclComm communicator) {
    if (!communicator) return add(static_cast<const char*>(nullptr));
    executor_->communicator = communicators().at(communicator);
    const Communicator& group = *executor_->communicator;
    require(&group.device == executor_->device, "the communicator is on another device");
    begin_argument();
    signature_ += R"({"group":)";
    write(Integers{group.rank, group.size});
    signature_ += '}';
}

std::shared_ptr<Executor> Call::finish() {
    signature_ += ']';
    AclDevice& device = *executor_->device;
    std::unique_lock lock(device.recipes_mutex);
    if (const auto found = device.recipes.find(signature_); found != device.recipes.end()) {
        executor_->recipe = found->second;
        return std::move(executor_);
    }
    lock.unlock();
    executor_->recipe = std::make_shared<Recipe>(host().compile(device.name, signature_));
    decltype(device.recipes) dropped;  // after the lock, since the end of a plan takes the GIL
    const std::lock_guard again(device.recipes_mutex);
    if (device.recipes.size() == kKeptRecipes) dropped.swap(device.recipes);
    device.recipes.emplace(signature_, executor_->recipe);
    return std::move(executor_);
}

}  // namespace cancho::ascend
