/* The two functions of each operator. */
#ifndef CANCHO_ACLNN_OPERATOR_H
#define CANCHO_ACLNN_OPERATOR_H

#include "aclnn/acl_meta.h"
#include "hccl/hccl_types.h"

/* The first checks its arguments, compiles if their types and shapes are new, and gives an
 * executor. The second runs that. The library keeps its own scratch, so the size is 0. */
#define ACLNN_OPERATOR(name, ...)                                                           \
    ACL_API aclnnStatus aclnn##name##GetWorkspaceSize(__VA_ARGS__, uint64_t* workspaceSize, \
                                                      aclOpExecutor** executor);            \
    ACL_API aclnnStatus aclnn##name(void* workspace, uint64_t workspaceSize,                \
                                    aclOpExecutor* executor, aclrtStream stream);

#endif
