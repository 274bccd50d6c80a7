#include "ascend/hccl/nccl_group.h"

#include "ascend/hccl/loading.h"
#include "ascend/objects.h"

namespace cancho::ascend {
namespace {

// The NCCL library. Its reductions are numbered as `HcclReduceOp` is.
class Nccl {
    cuda::Library library = first_library("CANCHO_GPU_NCCL", {"libnccl.so.2"});

    CANCHO_IMPORT(error_string, ncclGetErrorString, const char*(int));

  public:
    using Comm = void*;
    using Stream = uintptr_t;
    CANCHO_IMPORT(make_id, ncclGetUniqueId, int(NcclId*));
    CANCHO_IMPORT(join, ncclCommInitRank, int(Comm*, int, NcclId, int));
    CANCHO_IMPORT(destroy, ncclCommDestroy, int(Comm));
    CANCHO_IMPORT(all_reduce, ncclAllReduce,
                  int(const void*, void*, size_t, int, int, Comm, Stream));
    CANCHO_IMPORT(reduce_scatter, ncclReduceScatter,
                  int(const void*, void*, size_t, int, int, Comm, Stream));
    CANCHO_IMPORT(all_gather, ncclAllGather, int(const void*, void*, size_t, int, Comm, Stream));
    CANCHO_IMPORT(broadcast, ncclBroadcast,
                  int(const void*, void*, size_t, int, int, Comm, Stream));
    CANCHO_IMPORT(send, ncclSend, int(const void*, size_t, int, int, Comm, Stream));
    CANCHO_IMPORT(receive, ncclRecv, int(void*, size_t, int, int, Comm, Stream));
    CANCHO_IMPORT(begin_batch, ncclGroupStart, int());
    CANCHO_IMPORT(end_batch, ncclGroupEnd, int());

    static const Nccl& get() {
        static const Nccl& nccl = *new Nccl;
        return nccl;
    }

    void check(int code) const {
        if (code) throw Failure(Cause::kRuntime, std::string("NCCL failed: ") + error_string(code));
    }

  private:
    Nccl() { require_loaded(library, "NCCL", "CANCHO_GPU_NCCL"); }
};

constexpr int kNcclByte = 1;

int nccl_type(aclDataType type) {
    constexpr aclDataType kInOrder[] = {ACL_INT8,   ACL_UINT8,   ACL_INT32, ACL_UINT32, ACL_INT64,
                                        ACL_UINT64, ACL_FLOAT16, ACL_FLOAT, ACL_DOUBLE, ACL_BF16};
    const auto* found = std::ranges::find(kInOrder, type);
    if (found == std::end(kInOrder))
        throw Failure(Cause::kUnsupportedType, "NCCL does not reduce integers of 16 bits");
    return static_cast<int>(found - kInOrder);
}

char* address_of(const DeviceRange& range) {
    return range.buffer ? reinterpret_cast<char*>(range.buffer->address() + range.offset) : nullptr;
}

}  // namespace

NcclId NcclId::make() {
    NcclId id{};
    Nccl::get().check(Nccl::get().make_id(&id));
    return id;
}

NcclGroup::NcclGroup(AclDevice& on, int own_rank, int count, const NcclId& id)
    : Communicator(on, own_rank, count) {
    const Nccl& nccl = Nccl::get();
    device.native->run_in_context([&] { nccl.check(nccl.join(&comm_, size, id, rank)); });
}

NcclGroup::~NcclGroup() {
    result_of("HcclCommDestroy", [&] {
        device.native->wait();
        device.native->run_in_context([&] { Nccl::get().destroy(comm_); });
        return true;
    });
}

void NcclGroup::run(const Transfer& transfer) {
    // NCCL allows only some overlaps, so any other is sent from a copy.
    Transfer apart = transfer;
    const DeviceRange& send = transfer.send;
    const bool is_in_place = send.offset == transfer.receive.offset &&
                             send.bytes == transfer.receive.bytes &&
                             transfer.kind != CollectiveKind::kAllToAll;
    if (send.overlaps(transfer.receive) && !is_in_place) {
        apart.send = {device.native->allocate(send.bytes), 0, send.bytes, &device};
        apart.send.buffer->copy(0, *send.buffer, send.offset, send.bytes);
    }
    device.native->run_in_context([&] { enqueue(apart); });
}

void NcclGroup::enqueue(const Transfer& transfer) {
    const Nccl& nccl = Nccl::get();
    const uintptr_t stream = device.native->stream();
    char *const from = address_of(transfer.send), *const to = address_of(transfer.receive);
    const size_t sent = transfer.send.bytes, received = transfer.receive.bytes;
    switch (transfer.kind) {
        case CollectiveKind::kAllReduce:
        case CollectiveKind::kReduceScatter: {
            const auto call =
                transfer.kind == CollectiveKind::kAllReduce ? nccl.all_reduce : nccl.reduce_scatter;
            const size_t count = received * 8 / bits_of(transfer.type);
            return nccl.check(
                call(from, to, count, nccl_type(transfer.type), transfer.op, comm_, stream));
        }
        case CollectiveKind::kAllGather:
            return nccl.check(nccl.all_gather(from, to, sent, kNcclByte, comm_, stream));
        case CollectiveKind::kBroadcast:
            return nccl.check(
                nccl.broadcast(from, to, sent, kNcclByte, transfer.peer, comm_, stream));
        case CollectiveKind::kSend:
            return nccl.check(nccl.send(from, sent, kNcclByte, transfer.peer, comm_, stream));
        case CollectiveKind::kReceive:
            return nccl.check(nccl.receive(to, received, kNcclByte, transfer.peer, comm_, stream));
        case CollectiveKind::kAllToAll: {
            const size_t share = sent / static_cast<size_t>(size);
            nccl.check(nccl.begin_batch());
            int failure = 0;  // the batch is ended even so
            for (int peer = 0; peer < size && !failure; ++peer) {
                const size_t offset = share * static_cast<size_t>(peer);
                failure = nccl.send(from + offset, share, kNcclByte, peer, comm_, stream);
                if (!failure)
                    failure = nccl.receive(to + offset, share, kNcclByte, peer, comm_, stream);
            }
            const int ended = nccl.end_batch();
            nccl.check(failure ? failure : ended);
        }
    }
}

}  // namespace cancho::ascend
