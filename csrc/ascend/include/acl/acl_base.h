/* The types and status codes that all of libascendcl's headers share. */
#ifndef CANCHO_ACL_BASE_H
#define CANCHO_ACL_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define ACL_API extern "C" __attribute__((visibility("default")))
#else
#define ACL_API __attribute__((visibility("default")))
#endif
#define ACL_FUNC_VISIBILITY __attribute__((visibility("default")))

typedef int aclError;
enum {
    ACL_SUCCESS = 0,
    ACL_ERROR_NONE = 0,
    ACL_ERROR_INVALID_PARAM = 100000,
    ACL_ERROR_UNINITIALIZE = 100001,
    ACL_ERROR_REPEAT_INITIALIZE = 100002,
    ACL_ERROR_OP_NOT_FOUND = 100024,
    ACL_ERROR_UNSUPPORTED_DATA_TYPE = 100026,
    ACL_ERROR_REPEAT_FINALIZE = 100037,
    ACL_ERROR_BAD_ALLOC = 200000,
    ACL_ERROR_API_NOT_SUPPORT = 200001,
    ACL_ERROR_INVALID_DEVICE = 200002,
    ACL_ERROR_FEATURE_UNSUPPORTED = 200006,
    ACL_ERROR_INTERNAL_ERROR = 500000,
    ACL_ERROR_FAILURE = 500001,
    ACL_ERROR_RT_FAILURE = 500003
};

/* The numbers from 64 up are this library's own. */
typedef enum aclDataType {
    ACL_DT_UNDEFINED = -1,
    ACL_FLOAT = 0,
    ACL_FLOAT16 = 1,
    ACL_INT8 = 2,
    ACL_INT32 = 3,
    ACL_UINT8 = 4,
    ACL_INT16 = 6,
    ACL_UINT16 = 7,
    ACL_UINT32 = 8,
    ACL_INT64 = 9,
    ACL_UINT64 = 10,
    ACL_DOUBLE = 11,
    ACL_BOOL = 12,
    ACL_STRING = 13,
    ACL_COMPLEX64 = 64,
    ACL_COMPLEX128 = 65,
    ACL_BF16 = 66,
    ACL_INT4 = 67,
    ACL_FLOAT8_E5M2 = 68,
    ACL_FLOAT8_E4M3FN = 69,
    ACL_FLOAT8_E8M0 = 70,
    ACL_HIFLOAT8 = 71,
    ACL_FLOAT6_E2M3 = 72,
    ACL_FLOAT6_E3M2 = 73,
    ACL_FLOAT4_E2M1 = 74,
    ACL_FLOAT4_E1M2 = 75
} aclDataType;

/* A tensor's format is a label that it keeps: its shape and strides alone say where its elements
 * are. */
typedef enum aclFormat {
    ACL_FORMAT_UNDEFINED = -1,
    ACL_FORMAT_NCHW = 0,
    ACL_FORMAT_NHWC = 1,
    ACL_FORMAT_ND = 2,
    ACL_FORMAT_NC1HWC0 = 3,
    ACL_FORMAT_FRACTAL_Z = 4,
    ACL_FORMAT_NC1HWC0_C04 = 12,
    ACL_FORMAT_NDHWC = 27,
    ACL_FORMAT_FRACTAL_NZ = 29,
    ACL_FORMAT_NCDHW = 30,
    ACL_FORMAT_NDC1HWC0 = 32
} aclFormat;

typedef void* aclrtStream; /* null is the default stream */

/* The message of this thread's latest failure, or null. It lasts until the thread's next one. */
ACL_API const char* aclGetRecentErrMsg(void);

/* The bytes of one element, or 0 for a type that has no whole number of them. */
ACL_API size_t aclDataTypeSize(aclDataType type);

#endif
