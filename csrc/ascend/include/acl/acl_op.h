/* The older calls, which run an operator by its name. */
#ifndef CANCHO_ACL_OP_H
#define CANCHO_ACL_OP_H

#include "acl/acl_base.h"

typedef struct aclTensorDesc aclTensorDesc;
typedef struct aclDataBuffer aclDataBuffer;
typedef struct aclopAttr aclopAttr;

/* The type and shape of a dense tensor. */
ACL_API aclTensorDesc* aclCreateTensorDesc(aclDataType type, int rank, const int64_t* dims,
                                           aclFormat format);
ACL_API size_t aclGetTensorDescSize(const aclTensorDesc* desc);
ACL_API void aclDestroyTensorDesc(const aclTensorDesc* desc);

/* A range of device memory, which it does not own. */
ACL_API aclDataBuffer* aclCreateDataBuffer(void* data, size_t bytes);
ACL_API aclError aclDestroyDataBuffer(const aclDataBuffer* buffer);

ACL_API aclopAttr* aclopCreateAttr(void);
ACL_API aclError aclopSetAttrBool(aclopAttr* attr, const char* name, uint8_t value);
ACL_API aclError aclopSetAttrInt(aclopAttr* attr, const char* name, int64_t value);
ACL_API aclError aclopSetAttrFloat(aclopAttr* attr, const char* name, float value);
ACL_API aclError aclopSetAttrListInt(aclopAttr* attr, const char* name, int count,
                                     const int64_t* values);
ACL_API void aclopDestroyAttr(const aclopAttr* attr);

/* Runs the operator `aclnn<name>` on its input and output tensors in order. `attr`, which may be
 * null, has its other parameters by name. */
ACL_API aclError aclopExecuteV2(const char* name, int inputCount, aclTensorDesc* inputDescs[],
                                aclDataBuffer* inputs[], int outputCount,
                                aclTensorDesc* outputDescs[], aclDataBuffer* outputs[],
                                aclopAttr* attr, aclrtStream stream);

#endif
