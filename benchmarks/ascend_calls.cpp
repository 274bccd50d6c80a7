// Times warm calls of a small operator through libascendcl. `ascend_calls.py` builds and runs it.
#include <acl/acl.h>
#include <aclnnop/aclnn_ops.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <vector>

namespace {

void check(int status) {
    if (status == ACL_SUCCESS) return;
    std::fprintf(stderr, "%s\n", aclGetRecentErrMsg());
    std::_Exit(1);
}

aclTensor* matrix() {
    const int64_t shape[] = {16, 16};
    void* memory;
    check(aclrtMalloc(&memory, 16 * 16 * sizeof(float), ACL_MEM_MALLOC_HUGE_FIRST));
    return aclCreateTensor(shape, 2, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, shape, 2, memory);
}

// The median of 200 batches of 1,000 calls, in microseconds a call.
template <typename Call>
double microseconds(Call call) {
    std::vector<double> times;
    while (times.size() < 200) {
        const auto start = std::chrono::steady_clock::now();
        for (int turn = 0; turn < 1000; ++turn) call();
        times.push_back(
            std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
                .count());
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

}  // namespace

int main() {
    check(aclInit(nullptr));
    aclTensor *x = matrix(), *y = matrix(), *out = matrix();
    float two = 2;
    aclScalar* alpha = aclCreateScalar(&two, ACL_FLOAT);
    const auto add = [&] {
        uint64_t size;
        aclOpExecutor* executor;
        check(aclnnAddGetWorkspaceSize(x, y, alpha, out, &size, &executor));
        check(aclnnAdd(nullptr, size, executor, nullptr));
    };
    add();

    // This thread now holds the GIL for good, so a call that needed it would never return.
    reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_Ensure"))();
    auto timed = std::async(std::launch::async, [&] { return microseconds(add); });
    if (timed.wait_for(std::chrono::seconds(60)) == std::future_status::timeout) {
        std::fputs("a warm call waits for the GIL\n", stderr);
        std::_Exit(1);
    }
    std::printf("%.2f\n", timed.get());
}
