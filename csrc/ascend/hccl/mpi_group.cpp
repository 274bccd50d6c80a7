#include "ascend/hccl/mpi_group.h"

#include <climits>
#include <cstdlib>
#include <cstring>

#include "ascend/hccl/loading.h"
#include "ascend/narrow_floats.h"
#include "ascend/objects.h"

namespace cancho::ascend {
namespace {

// MPI has two binary interfaces. In MPICH's a handle is a fixed `int`, and in Open MPI's it is the
// address of a symbol. Either is passed as a word.
using MpiHandle = uintptr_t;

// The MPI library. It is started on first use, unless the program has done that.
class Mpi {
    cuda::Library library = first_library(
        "CANCHO_GPU_MPI",
        {"libmpi.so.12", "libmpich.so.12", "libmpi.so.40", "libmpi.12.dylib", "libmpi.40.dylib"});
    bool is_open_mpi_ = cuda::Library(library).find<void>("ompi_mpi_comm_world");

    MpiHandle handle(MpiHandle in_mpich, const char* in_open_mpi) {
        return is_open_mpi_ ? reinterpret_cast<MpiHandle>(library.find<void>(in_open_mpi))
                            : in_mpich;
    }

    CANCHO_IMPORT(initialized, MPI_Initialized, int(int*));
    CANCHO_IMPORT(initialize, MPI_Init_thread, int(int*, char***, int, int*));
    CANCHO_IMPORT(finalized, MPI_Finalized, int(int*));
    CANCHO_IMPORT(finalize, MPI_Finalize, int());
    CANCHO_IMPORT(error_string, MPI_Error_string, int(int, char*, int*));

  public:
    using H = MpiHandle;
    CANCHO_IMPORT(split, MPI_Comm_split, int(H, int, int, H*));
    CANCHO_IMPORT(set_error_handler, MPI_Comm_set_errhandler, int(H, H));
    CANCHO_IMPORT(size, MPI_Comm_size, int(H, int*));
    CANCHO_IMPORT(free, MPI_Comm_free, int(H*));
    CANCHO_IMPORT(all_reduce, MPI_Allreduce, int(const void*, void*, int, H, H, H));
    CANCHO_IMPORT(reduce_scatter, MPI_Reduce_scatter_block, int(const void*, void*, int, H, H, H));
    CANCHO_IMPORT(all_gather, MPI_Allgather, int(const void*, int, H, void*, int, H, H));
    CANCHO_IMPORT(all_to_all, MPI_Alltoall, int(const void*, int, H, void*, int, H, H));
    CANCHO_IMPORT(broadcast, MPI_Bcast, int(void*, int, H, int, H));
    CANCHO_IMPORT(send, MPI_Send, int(const void*, int, H, int, int, H));
    CANCHO_IMPORT(receive, MPI_Recv, int(void*, int, H, int, int, H, void*));
    CANCHO_IMPORT(received_count, MPI_Get_count, int(const void*, H, int*));

    const H world = handle(0x44000000, "ompi_mpi_comm_world");
    const H errors_return = handle(0x54000001, "ompi_mpi_errors_return");
    const H byte = handle(0x4c00010d, "ompi_mpi_byte");
    // In the order of `HcclReduceOp`.
    const H operations[4] = {
        handle(0x58000003, "ompi_mpi_op_sum"), handle(0x58000004, "ompi_mpi_op_prod"),
        handle(0x58000001, "ompi_mpi_op_max"), handle(0x58000002, "ompi_mpi_op_min")};
    const std::unordered_map<aclDataType, H> types = {
        {ACL_INT8, handle(0x4c000137, "ompi_mpi_int8_t")},
        {ACL_INT16, handle(0x4c000238, "ompi_mpi_int16_t")},
        {ACL_INT32, handle(0x4c000439, "ompi_mpi_int32_t")},
        {ACL_INT64, handle(0x4c00083a, "ompi_mpi_int64_t")},
        {ACL_UINT8, handle(0x4c00013b, "ompi_mpi_uint8_t")},
        {ACL_UINT16, handle(0x4c00023c, "ompi_mpi_uint16_t")},
        {ACL_UINT32, handle(0x4c00043d, "ompi_mpi_uint32_t")},
        {ACL_UINT64, handle(0x4c00083e, "ompi_mpi_uint64_t")},
        {ACL_FLOAT, handle(0x4c00040a, "ompi_mpi_float")},
        {ACL_DOUBLE, handle(0x4c00080b, "ompi_mpi_double")}};

    std::mutex turn;  // one thread calls MPI at a time

    static Mpi& get() {
        static Mpi& mpi = *new Mpi;
        return mpi;
    }

    bool has_ended() const {
        int flag = 0;
        return finalized(&flag), flag;
    }

    void check(int code) const {
        if (!code) return;
        char text[8192] = {};
        int length = 0;
        error_string(code, text, &length);
        throw Failure(Cause::kRuntime, std::string("MPI failed: ") + text);
    }

  private:
    Mpi() {
        require_loaded(library, "MPICH or Open MPI", "CANCHO_GPU_MPI");
        constexpr int kThreadSerialized = 2;
        int is_started = 0, provided = 0;
        check(initialized(&is_started));
        if (is_started) return;
        check(initialize(nullptr, nullptr, kThreadSerialized, &provided));
        std::atexit([] {
            if (!get().has_ended()) get().finalize();
        });
    }
};

using HostBytes = std::vector<char>;

int mpi_count(size_t count) {
    require(count <= INT_MAX, "one MPI call cannot take that much data");
    return static_cast<int>(count);
}

template <typename From, typename Convert>
HostBytes converted(const HostBytes& bytes, Convert convert) {
    using To = decltype(convert(From{}));
    HostBytes result(bytes.size() / sizeof(From) * sizeof(To));
    const auto* from = reinterpret_cast<const From*>(bytes.data());
    std::transform(from, from + bytes.size() / sizeof(From), reinterpret_cast<To*>(result.data()),
                   convert);
    return result;
}

// MPI has no floats of 16 bits, so those are reduced in f32 and rounded once.
void reduce(const Transfer& transfer, MpiHandle comm, const HostBytes& sent, HostBytes& received) {
    Mpi& mpi = Mpi::get();
    const int count = mpi_count(received.size() * 8 / bits_of(transfer.type));
    const auto run = [&](const HostBytes& from, HostBytes& to, aclDataType type) {
        const auto call =
            transfer.kind == CollectiveKind::kAllReduce ? mpi.all_reduce : mpi.reduce_scatter;
        mpi.check(call(from.data(), to.data(), count, mpi.types.at(type),
                       mpi.operations[transfer.op], comm));
    };
    if (transfer.type != ACL_FLOAT16 && transfer.type != ACL_BF16)
        return run(sent, received, transfer.type);
    const NarrowFloat format = transfer.type == ACL_BF16 ? kBFloat16 : kFloat16;
    HostBytes wide(received.size() * 2);
    run(converted<uint16_t>(sent, [&](uint16_t bits) { return format.value(bits); }), wide,
        ACL_FLOAT);
    received = converted<float>(wide, [&](float number) { return format.bits(number); });
}

void receive(MpiHandle comm, int peer, HostBytes& received) {
    Mpi& mpi = Mpi::get();
    int64_t status[8] = {};  // room for either interface's `MPI_Status`
    const int expected = mpi_count(received.size());
    int found = 0;
    mpi.check(mpi.receive(received.data(), expected, mpi.byte, peer, 0, comm, status));
    mpi.check(mpi.received_count(status, mpi.byte, &found));
    require(found == expected, "the peer sent fewer elements");
}

}  // namespace

MpiGroup::MpiGroup(AclDevice& on, int own_rank, int count, int color)
    : Communicator(on, own_rank, count) {
    Mpi& mpi = Mpi::get();
    const std::lock_guard lock(mpi.turn);
    require(!mpi.has_ended(), "the program has finalised MPI");
    mpi.check(mpi.split(mpi.world, color, rank, &comm_));
    mpi.check(mpi.set_error_handler(comm_, mpi.errors_return));
    int joined = 0;
    mpi.check(mpi.size(comm_, &joined));
    // All ranks learn of a mistake, so that none is left waiting for another.
    std::vector<int> claims(2 * static_cast<size_t>(joined));
    const int claim[2] = {rank, size};
    mpi.check(mpi.all_gather(claim, sizeof claim, mpi.byte, claims.data(), sizeof claim, mpi.byte,
                             comm_));
    for (size_t at = 0; at < claims.size(); at += 2) {
        if (claims[at] == static_cast<int>(at / 2) && claims[at + 1] == joined) continue;
        mpi.free(&comm_);
        throw Failure(Cause::kInvalid, "the group needs each of " + std::to_string(claims[at + 1]) +
                                           " ranks once, and " + std::to_string(joined) +
                                           " joined; start the processes with `mpiexec`");
    }
}

MpiGroup::~MpiGroup() {
    Mpi& mpi = Mpi::get();
    const std::lock_guard lock(mpi.turn);
    if (!mpi.has_ended()) mpi.free(&comm_);
}

void MpiGroup::broadcast(std::span<char> bytes) {
    Mpi& mpi = Mpi::get();
    const std::lock_guard lock(mpi.turn);
    mpi.check(mpi.broadcast(bytes.data(), mpi_count(bytes.size()), mpi.byte, 0, comm_));
}

void MpiGroup::run(const Transfer& transfer) {
    HostBytes sent(transfer.send.bytes), received(transfer.receive.bytes);
    if (!sent.empty()) transfer.send.buffer->read(transfer.send.offset, sent.data(), sent.size());
    Mpi& mpi = Mpi::get();
    std::unique_lock lock(mpi.turn);
    require(!mpi.has_ended(), "the program has finalised MPI");
    switch (transfer.kind) {
        case CollectiveKind::kAllReduce:
        case CollectiveKind::kReduceScatter:
            reduce(transfer, comm_, sent, received);
            break;
        case CollectiveKind::kAllGather:
        case CollectiveKind::kAllToAll: {
            const auto call =
                transfer.kind == CollectiveKind::kAllGather ? mpi.all_gather : mpi.all_to_all;
            const int share = mpi_count(received.size() / static_cast<size_t>(size));
            mpi.check(call(sent.data(), share, mpi.byte, received.data(), share, mpi.byte, comm_));
            break;
        }
        case CollectiveKind::kBroadcast:
            received = std::move(sent);
            mpi.check(mpi.broadcast(received.data(), mpi_count(received.size()), mpi.byte,
                                    transfer.peer, comm_));
            break;
        case CollectiveKind::kSend:
            return mpi.check(
                mpi.send(sent.data(), mpi_count(sent.size()), mpi.byte, transfer.peer, 0, comm_));
        case CollectiveKind::kReceive:
            receive(comm_, transfer.peer, received);
    }
    lock.unlock();
    if (received.empty()) return;
    transfer.receive.buffer->write(transfer.receive.offset, received.data(), received.size());
}

}  // namespace cancho::ascend
