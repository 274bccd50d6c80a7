// Stands in for NCCL. It is compiled against NVIDIA's header, so the names, signatures and constants
// that it answers to are theirs. `over_nccl.py` does the work of each call.
#include <nccl.h>

#include <cstring>
#include <map>

struct ncclComm {
    int rank;
};

namespace {

int (*handler)(const char* call, int rank, const void* send, void* receive, size_t count, const char* type,
               const char* op, int peer, cudaStream_t stream);

const std::map<ncclDataType_t, const char*> types = {
    {ncclInt8, "int8"},     {ncclUint8, "uint8"},     {ncclInt32, "int32"},     {ncclUint32, "uint32"},   {ncclInt64, "int64"},
    {ncclUint64, "uint64"}, {ncclFloat16, "float16"}, {ncclFloat32, "float32"}, {ncclFloat64, "float64"}, {ncclBfloat16, "bfloat16"}};
const std::map<ncclRedOp_t, const char*> ops = {{ncclSum, "add"}, {ncclProd, "multiply"}, {ncclMax, "maximum"}, {ncclMin, "minimum"}};

ncclResult_t handle(const char* call, ncclComm_t comm, const void* send, void* receive, size_t count, ncclDataType_t type,
                    ncclRedOp_t op, int peer, cudaStream_t stream) {
    return handler(call, comm->rank, send, receive, count, types.at(type), ops.at(op), peer, stream) ? ncclInvalidUsage : ncclSuccess;
}

thread_local int depth = 0;

}  // namespace

extern "C" void stand_in_handle_with(decltype(handler) function) { handler = function; }
extern "C" int stand_in_is_batching() { return depth; }

const char* ncclGetErrorString(ncclResult_t) { return "the stand-in refused"; }
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) { return std::memset(id, 7, sizeof *id), ncclSuccess; }
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int count, ncclUniqueId id, int rank) {
    if (count != 2 || id.internal[0] != 7 || id.internal[sizeof id - 1] != 7) return ncclInvalidArgument;
    return *comm = new ncclComm{rank}, ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return delete comm, ncclSuccess; }
ncclResult_t ncclGroupStart() { return ++depth, ncclSuccess; }
ncclResult_t ncclGroupEnd() { return --depth, handler("end", 0, nullptr, nullptr, 0, "int8", "add", 0, nullptr) ? ncclInvalidUsage : ncclSuccess; }

ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return handle("all_reduce", comm, send, receive, count, type, op, 0, stream);
}
ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return handle("reduce_scatter", comm, send, receive, count, type, op, 0, stream);
}
ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
    return handle("all_gather", comm, send, receive, count, type, ncclSum, 0, stream);
}
ncclResult_t ncclBroadcast(const void* send, void* receive, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    return handle("broadcast", comm, send, receive, count, type, ncclSum, root, stream);
}
ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return handle("send", comm, send, nullptr, count, type, ncclSum, peer, stream);
}
ncclResult_t ncclRecv(void* receive, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return handle("receive", comm, nullptr, receive, count, type, ncclSum, peer, stream);
}
