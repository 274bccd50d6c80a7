/* Another name for the header of all the operators. */
#include "aclnnop/aclnn_ops.h"
