/* libhccl: collectives among processes, on memory from `aclrtMalloc`. They go over NCCL on a CUDA
 * device, and over MPI on any other. Each may send from the memory in which it receives. */
#ifndef CANCHO_HCCL_H
#define CANCHO_HCCL_H

#include "acl/acl_base.h"
#include "hccl/hccl_types.h"

ACL_API HcclResult HcclGetRootInfo(HcclRootInfo* rootInfo);
/* Joins the group of those that have this root info, on this thread's device. Over MPI, every
 * process that `mpiexec` started must call it, each for its own group. */
ACL_API HcclResult HcclCommInitRootInfo(uint32_t rankCount, const HcclRootInfo* rootInfo,
                                        uint32_t rank, HcclComm* comm);
/* Joins the group of all the processes that `mpiexec` started. `rankTable` is the path of a JSON
 * file that has a `rank_id` for each. MPI knows their addresses, so the file's are not used. */
ACL_API HcclResult HcclCommInitClusterInfo(const char* rankTable, uint32_t rank, HcclComm* comm);
ACL_API HcclResult HcclCommDestroy(HcclComm comm);
ACL_API HcclResult HcclGetRankSize(HcclComm comm, uint32_t* rankCount);
ACL_API HcclResult HcclGetRankId(HcclComm comm, uint32_t* rank);

/* A count is of the elements that go to one rank, or come from one. */
ACL_API HcclResult HcclAllReduce(void* send, void* receive, uint64_t count, HcclDataType type,
                                 HcclReduceOp op, HcclComm comm, aclrtStream stream);
ACL_API HcclResult HcclReduceScatter(void* send, void* receive, uint64_t count, HcclDataType type,
                                     HcclReduceOp op, HcclComm comm, aclrtStream stream);
ACL_API HcclResult HcclAllGather(void* send, void* receive, uint64_t count, HcclDataType type,
                                 HcclComm comm, aclrtStream stream);
ACL_API HcclResult HcclAlltoAll(const void* send, uint64_t sendCount, HcclDataType sendType,
                                const void* receive, uint64_t receiveCount,
                                HcclDataType receiveType, HcclComm comm, aclrtStream stream);
ACL_API HcclResult HcclBroadcast(void* data, uint64_t count, HcclDataType type, uint32_t root,
                                 HcclComm comm, aclrtStream stream);

/* A send may wait for its receive, so of two ranks that swap, one must receive first. */
ACL_API HcclResult HcclSend(void* send, uint64_t count, HcclDataType type, uint32_t peer,
                            HcclComm comm, aclrtStream stream);
ACL_API HcclResult HcclRecv(void* receive, uint64_t count, HcclDataType type, uint32_t peer,
                            HcclComm comm, aclrtStream stream);

#endif
