// libhccl's C functions, which check their arguments and choose the transport.

#include "hccl/hccl.h"

#include <climits>
#include <cstring>
#include <random>

#include "ascend/hccl/mpi_group.h"
#include "ascend/hccl/nccl_group.h"
#include "ascend/objects.h"
#include "ascend/streams.h"

namespace cancho::ascend {
namespace {

// The start of an `HcclRootInfo`.
struct RootInfo {
    enum Transport : uint32_t { kMpi = 0x2149504d, kNccl = 0x4c43434e } transport;
    int color;  // tells the group apart from the others of its MPI job
    NcclId id;
};

RootInfo::Transport transport_of(const AclDevice& device) {
    return device.name.starts_with("cuda") ? RootInfo::kNccl : RootInfo::kMpi;
}

HcclResult hccl_result(Cause cause) {
    switch (cause) {
        case Cause::kNull:
            return HCCL_E_PTR;
        case Cause::kInvalid:
            return HCCL_E_PARA;
        case Cause::kUnsupportedType:
            return HCCL_E_NOT_SUPPORT;
        case Cause::kMemory:
            return HCCL_E_MEMORY;
        case Cause::kUninitialized:
        case Cause::kUnavailable:
            return HCCL_E_UNAVAIL;
        default:
            return HCCL_E_INTERNAL;
    }
}

int checked_rank(uint32_t rank, uint32_t count, const char* name) {
    if (rank < count && count <= INT_MAX) return static_cast<int>(rank);
    throw Failure(Cause::kInvalid, std::string("`") + name + "` is " + std::to_string(rank) +
                                       ", but the group has " + std::to_string(count) + " ranks");
}

aclDataType element_type(HcclDataType type) {
    constexpr aclDataType kInOrder[] = {ACL_INT8,   ACL_INT16,  ACL_INT32,  ACL_FLOAT16,
                                        ACL_FLOAT,  ACL_INT64,  ACL_UINT64, ACL_UINT8,
                                        ACL_UINT16, ACL_UINT32, ACL_DOUBLE, ACL_BF16};
    if (static_cast<size_t>(type) < std::size(kInOrder)) return kInOrder[type];
    throw Failure(Cause::kUnsupportedType, "the data type is unknown");
}

// The arguments of any of the calls that move data.
struct Request {
    CollectiveKind kind;
    const void *send, *receive;
    uint64_t count;
    HcclDataType type;
    HcclReduceOp op = HCCL_REDUCE_SUM;
    uint32_t peer = 0;
};

void submit_request(const Request& request, HcclComm comm, aclrtStream stream) {
    using enum CollectiveKind;
    const auto group = communicators().at(comm);
    const CollectiveKind kind = request.kind;
    const aclDataType type = element_type(request.type);
    const auto ranks = static_cast<uint32_t>(group->size);
    const auto range = [&](const void* address, size_t shares, const char* name) {
        size_t bytes = 0;
        require(!__builtin_mul_overflow(request.count, shares * bits_of(type) / 8, &bytes),
                "the count is too large");
        DeviceRange found = device_range(address, bytes, name);
        require(!found.buffer || found.device == &group->device,
                "the memory is not on the communicator's device");
        return found;
    };
    require(static_cast<unsigned>(request.op) <= HCCL_REDUCE_MIN, "the reduction is unknown");
    const size_t sent = kind == kReceive                              ? 0
                        : kind == kReduceScatter || kind == kAllToAll ? ranks
                                                                      : 1;
    const size_t received = kind == kSend ? 0 : kind == kAllGather || kind == kAllToAll ? ranks : 1;
    const Transfer transfer{
        kind,
        range(request.send, sent, "send"),
        range(request.receive, received, "receive"),
        type,
        request.op,
        checked_rank(request.peer, ranks, kind == kBroadcast ? "root" : "peer")};
    require((sent && received) || transfer.peer != group->rank, "a rank cannot be its own peer");
    submit(stream, [group, transfer] { group->run(transfer); });
}

HcclResult communicate(const char* function, const Request& request, HcclComm comm,
                       aclrtStream stream) {
    return guarded(function, hccl_result, [&] { submit_request(request, comm, stream); });
}

}  // namespace
}  // namespace cancho::ascend

using namespace cancho::ascend;

HcclResult HcclGetRootInfo(HcclRootInfo* rootInfo) {
    return guarded(__func__, hccl_result, [&] {
        *non_null(rootInfo, "rootInfo") = {};
        RootInfo info{
            transport_of(current_device()), static_cast<int>(std::random_device()() >> 1), {}};
        if (info.transport == RootInfo::kNccl) info.id = NcclId::make();
        std::memcpy(rootInfo->internal, &info, sizeof info);
    });
}

HcclResult HcclCommInitRootInfo(uint32_t rankCount, const HcclRootInfo* rootInfo, uint32_t rank,
                                HcclComm* comm) {
    return guarded(__func__, hccl_result, [&] {
        *non_null(comm, "comm") = nullptr;
        RootInfo info;
        std::memcpy(&info, non_null(rootInfo, "rootInfo")->internal, sizeof info);
        AclDevice& device = current_device();
        require(info.transport == transport_of(device) && info.color >= 0,
                "the root info is not from `HcclGetRootInfo` on this kind of device");
        const int own = checked_rank(rank, rankCount, "rank"), count = static_cast<int>(rankCount);
        *comm =
            info.transport == RootInfo::kNccl
                ? communicators().add(std::make_shared<NcclGroup>(device, own, count, info.id))
                : communicators().add(std::make_shared<MpiGroup>(device, own, count, info.color));
    });
}

HcclResult HcclCommInitClusterInfo(const char* rankTable, uint32_t rank, HcclComm* comm) {
    return guarded(__func__, hccl_result, [&] {
        *non_null(comm, "comm") = nullptr;
        const uint32_t listed = host().ranks_in_table(non_null(rankTable, "rankTable"));
        const int own = checked_rank(rank, listed, "rank"), count = static_cast<int>(listed);
        AclDevice& device = current_device();
        const auto world = std::make_shared<MpiGroup>(device, own, count, 0);
        if (transport_of(device) == RootInfo::kMpi) return void(*comm = communicators().add(world));
        NcclId id = NcclId::make();  // on every rank, so that all notice a missing NCCL
        world->broadcast(id.bytes);
        *comm = communicators().add(std::make_shared<NcclGroup>(device, own, count, id));
    });
}

HcclResult HcclCommDestroy(HcclComm comm) {
    return guarded(__func__, hccl_result, [&] { communicators().remove(comm); });
}

HcclResult HcclGetRankSize(HcclComm comm, uint32_t* rankCount) {
    return guarded(__func__, hccl_result, [&] {
        *non_null(rankCount, "rankCount") = static_cast<uint32_t>(communicators().at(comm)->size);
    });
}

HcclResult HcclGetRankId(HcclComm comm, uint32_t* rank) {
    return guarded(__func__, hccl_result, [&] {
        *non_null(rank, "rank") = static_cast<uint32_t>(communicators().at(comm)->rank);
    });
}

HcclResult HcclAllReduce(void* send, void* receive, uint64_t count, HcclDataType type,
                         HcclReduceOp op, HcclComm comm, aclrtStream stream) {
    return communicate(__func__, {CollectiveKind::kAllReduce, send, receive, count, type, op}, comm,
                       stream);
}

HcclResult HcclReduceScatter(void* send, void* receive, uint64_t count, HcclDataType type,
                             HcclReduceOp op, HcclComm comm, aclrtStream stream) {
    return communicate(__func__, {CollectiveKind::kReduceScatter, send, receive, count, type, op},
                       comm, stream);
}

HcclResult HcclAllGather(void* send, void* receive, uint64_t count, HcclDataType type,
                         HcclComm comm, aclrtStream stream) {
    return communicate(__func__, {CollectiveKind::kAllGather, send, receive, count, type}, comm,
                       stream);
}

HcclResult HcclAlltoAll(const void* send, uint64_t sendCount, HcclDataType sendType,
                        const void* receive, uint64_t receiveCount, HcclDataType receiveType,
                        HcclComm comm, aclrtStream stream) {
    return guarded(__func__, hccl_result, [&] {
        require(sendCount == receiveCount && sendType == receiveType,
                "the two counts and the two types must be the same");
        submit_request({CollectiveKind::kAllToAll, send, receive, sendCount, sendType}, comm,
                       stream);
    });
}

HcclResult HcclBroadcast(void* data, uint64_t count, HcclDataType type, uint32_t root,
                         HcclComm comm, aclrtStream stream) {
    return communicate(__func__,
                       {CollectiveKind::kBroadcast, data, data, count, type, HCCL_REDUCE_SUM, root},
                       comm, stream);
}

HcclResult HcclSend(void* send, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm,
                    aclrtStream stream) {
    return communicate(__func__,
                       {CollectiveKind::kSend, send, nullptr, count, type, HCCL_REDUCE_SUM, peer},
                       comm, stream);
}

HcclResult HcclRecv(void* receive, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm,
                    aclrtStream stream) {
    return communicate(
        __func__, {CollectiveKind::kReceive, nullptr, receive, count, type, HCCL_REDUCE_SUM, peer},
        comm, stream);
}
