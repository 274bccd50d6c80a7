/* The older call that compiles an operator first. Here every call does so, if it must. */
#ifndef CANCHO_ACL_OP_COMPILER_H
#define CANCHO_ACL_OP_COMPILER_H

#include "acl/acl_op.h"

typedef enum aclopEngineType { ACL_ENGINE_SYS = 0 } aclopEngineType;
typedef enum aclopCompileType { ACL_COMPILE_SYS = 0 } aclopCompileType;

/* The same as `aclopExecuteV2`. Only this library's operators exist, so `path` must be null. */
ACL_API aclError aclopCompileAndExecute(const char* name, int inputCount,
                                        const aclTensorDesc* const inputDescs[],
                                        const aclDataBuffer* const inputs[], int outputCount,
                                        const aclTensorDesc* const outputDescs[],
                                        aclDataBuffer* const outputs[], const aclopAttr* attr,
                                        aclopEngineType engine, aclopCompileType compile,
                                        const char* path, aclrtStream stream);

#endif
