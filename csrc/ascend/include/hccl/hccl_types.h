/* The types of libhccl, which the operators that communicate also use. */
#ifndef CANCHO_HCCL_TYPES_H
#define CANCHO_HCCL_TYPES_H

typedef void* HcclComm; /* to an operator, null is a group of one rank */

#endif
