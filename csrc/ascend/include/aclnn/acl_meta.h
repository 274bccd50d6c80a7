/* The objects that operators take. A creator gives null on failure, and copies its arguments. */
#ifndef CANCHO_ACL_META_H
#define CANCHO_ACL_META_H

#include "acl/acl_base.h"

typedef int32_t aclnnStatus;
enum {
    ACLNN_SUCCESS = 0,
    ACLNN_ERR_PARAM_NULLPTR = 161001,
    ACLNN_ERR_PARAM_INVALID = 161002,
    ACLNN_ERR_RUNTIME_ERROR = 361001
};

typedef struct aclTensor aclTensor;
typedef struct aclScalar aclScalar;
typedef struct aclIntArray aclIntArray;
typedef struct aclTensorList aclTensorList;
typedef struct aclOpExecutor aclOpExecutor;

/* A view of device memory, which it does not own. `strides` and `offset` count elements, and null
 * strides mean dense and row-major. If `storageDims` are given, the view must lie within them. */
ACL_API aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewRank, aclDataType type,
                                   const int64_t* strides, int64_t offset, aclFormat format,
                                   const int64_t* storageDims, uint64_t storageRank, void* data);
ACL_API aclScalar* aclCreateScalar(void* value, aclDataType type);
ACL_API aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t count);
ACL_API aclTensorList* aclCreateTensorList(const aclTensor* const* tensors, uint64_t count);

/* Each takes null too. A list's members outlive it. */
ACL_API aclnnStatus aclDestroyTensor(const aclTensor* tensor);
ACL_API aclnnStatus aclDestroyScalar(const aclScalar* scalar);
ACL_API aclnnStatus aclDestroyIntArray(const aclIntArray* array);
ACL_API aclnnStatus aclDestroyTensorList(const aclTensorList* list);

/* An operator's second phase frees its executor, unless that was made repeatable. */
ACL_API aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* executor);
ACL_API aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor);

/* The caller frees the array of these two, with `delete[]`. */
ACL_API aclnnStatus aclGetViewShape(const aclTensor* tensor, int64_t** dims, uint64_t* rank);
ACL_API aclnnStatus aclGetViewStrides(const aclTensor* tensor, int64_t** strides, uint64_t* rank);
ACL_API aclnnStatus aclGetViewOffset(const aclTensor* tensor, int64_t* offset);
ACL_API aclnnStatus aclGetDataType(const aclTensor* tensor, aclDataType* type);
ACL_API aclnnStatus aclGetFormat(const aclTensor* tensor, aclFormat* format);
ACL_API aclnnStatus aclGetRawTensorAddr(const aclTensor* tensor, void** data);
/* An executor that exists already keeps the old address. */
ACL_API aclnnStatus aclSetRawTensorAddr(aclTensor* tensor, void* data);
ACL_API aclnnStatus aclGetIntArraySize(const aclIntArray* array, uint64_t* count);
ACL_API aclnnStatus aclGetTensorListSize(const aclTensorList* list, uint64_t* count);
ACL_API aclTensor* aclGetTensorListElement(const aclTensorList* list, uint64_t index);

#endif
