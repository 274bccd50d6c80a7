/* Computes x + 10 * y through AscendCL, on the device that CANCHO_GPU_DEVICE names. */
#include <acl/acl.h>
#include <aclnnop/aclnn_ops.h>
#include <stdio.h>
#include <stdlib.h>

static void check(int status) {
    if (status == ACL_SUCCESS) return;
    fprintf(stderr, "%s\n", aclGetRecentErrMsg());
    exit(1);
}

int main(void) {
    float values[3][4] = {{1, 2, 3, 4}, {5, 6, 7, 8}}, ten = 10;
    const int64_t shape[] = {2, 2};
    check(aclInit(NULL));

    void* memory;
    check(aclrtMalloc(&memory, sizeof values, ACL_MEM_MALLOC_HUGE_FIRST));
    check(aclrtMemcpy(memory, sizeof values, values, sizeof values, ACL_MEMCPY_HOST_TO_DEVICE));
    aclTensor* tensors[3];
    for (int at = 0; at < 3; ++at) {
        tensors[at] =
            aclCreateTensor(shape, 2, ACL_FLOAT, NULL, 4 * at, ACL_FORMAT_ND, NULL, 0, memory);
    }
    aclScalar* alpha = aclCreateScalar(&ten, ACL_FLOAT);

    uint64_t workspace_size;
    aclOpExecutor* executor;
    check(aclnnAddGetWorkspaceSize(tensors[0], tensors[1], alpha, tensors[2], &workspace_size,
                                   &executor));
    check(aclnnAdd(NULL, workspace_size, executor, NULL));
    check(aclrtSynchronizeStream(NULL));

    check(aclrtMemcpy(values, sizeof values, memory, sizeof values, ACL_MEMCPY_DEVICE_TO_HOST));
    printf("%g %g %g %g\n", values[2][0], values[2][1], values[2][2], values[2][3]);

    for (int at = 0; at < 3; ++at) check(aclDestroyTensor(tensors[at]));
    check(aclDestroyScalar(alpha));
    check(aclrtFree(memory));
    check(aclFinalize());
}
