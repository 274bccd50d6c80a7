// Streams, events, callbacks and graphs. Work runs in the order in which it is submitted, which
// honours every stream's order and every wait for an event.

#include "ascend/streams.h"

#include <chrono>
#include <optional>
#include <vector>

#include "acl/acl.h"
#include "ascend/handles.h"
#include "ascend/session.h"

namespace cancho::ascend {
namespace {

using Clock = std::chrono::steady_clock;

// The tasks of a capture, which do not change once it has ended.
struct TaskGraph {
    std::vector<Task> tasks;
    bool is_capturing = true;
    aclmdlRI handle = nullptr;
    aclrtStream origin = nullptr;
};

struct AclStream {
    std::shared_ptr<TaskGraph> graph;  // of the latest capture that it took part in

    bool is_capturing() const { return graph && graph->is_capturing; }
};

struct AclEvent {
    std::optional<Clock::time_point> time;
    AclStream recorder;  // its stream, as that was when it was recorded
};

Handles<AclStream>& streams = *new Handles<AclStream>("stream");
Handles<AclEvent>& events = *new Handles<AclEvent>("event");
Handles<TaskGraph>& graphs = *new Handles<TaskGraph>("graph");
std::mutex& streams_mutex = *new std::mutex;  // for the members of all three

std::shared_ptr<AclStream> stream_at(aclrtStream handle) {
    host();
    static const auto& fallback = *new auto(std::make_shared<AclStream>());
    return handle ? streams.at(handle) : fallback;
}

bool is_capturing(aclrtStream stream) {
    const std::lock_guard lock(streams_mutex);
    return stream_at(stream)->is_capturing();
}

}  // namespace

void submit(aclrtStream handle, Task task) {
    const auto stream = stream_at(handle);
    {
        const std::lock_guard lock(streams_mutex);
        if (stream->is_capturing()) return stream->graph->tasks.push_back(std::move(task));
    }
    task();
}

}  // namespace cancho::ascend

using namespace cancho::ascend;

aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t priority, uint32_t flags) {
    return guarded(__func__, acl_error, [&] {
        host();
        require(priority == 0 && flags == 0, "the only priority is 0, and there are no flags");
        *non_null(stream, "stream") = streams.add(std::make_shared<AclStream>());
    });
}

aclError aclrtCreateStream(aclrtStream* stream) {
    return guarded(__func__, acl_error, [&] {
        host();
        *non_null(stream, "stream") = streams.add(std::make_shared<AclStream>());
    });
}

aclError aclrtDeviceGetStreamPriorityRange(int32_t* least, int32_t* greatest) {
    return guarded(__func__, acl_error,
                   [&] { *non_null(least, "least") = *non_null(greatest, "greatest") = 0; });
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
    return guarded(__func__, acl_error, [&] {
        require(!is_capturing(stream), "the stream is capturing, so its work has not run");
        wait_for_devices();
    });
}

aclError aclrtDestroyStream(aclrtStream stream) {
    return guarded(__func__, acl_error, [&] {
        require(!is_capturing(stream), "the stream is capturing");
        streams.remove(stream);
    });
}

aclError aclrtCreateEvent(aclrtEvent* event) {
    return guarded(__func__, acl_error,
                   [&] { *non_null(event, "event") = events.add(std::make_shared<AclEvent>()); });
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
    return guarded(__func__, acl_error, [&] {
        const auto recorded = events.at(event);
        submit(stream, [weak = std::weak_ptr(recorded)] {
            wait_for_devices();
            const auto alive = weak.lock();
            const std::lock_guard lock(streams_mutex);
            if (alive) alive->time = Clock::now();
        });
        const std::lock_guard lock(streams_mutex);
        recorded->recorder = *stream_at(stream);
    });
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) {
    return guarded(__func__, acl_error, [&] {
        const auto waiter = stream_at(stream);
        const auto awaited = events.at(event);
        const std::lock_guard lock(streams_mutex);
        if (!awaited->recorder.is_capturing()) return;
        require(!waiter->is_capturing() || waiter->graph == awaited->recorder.graph,
                "the event belongs to another capture");
        waiter->graph = awaited->recorder.graph;
    });
}

aclError aclrtSynchronizeEvent(aclrtEvent event) {
    return guarded(__func__, acl_error, [&] {
        const std::lock_guard lock(streams_mutex);
        require(!events.at(event)->recorder.is_capturing(), "the event is being captured");
    });
}

aclError aclrtEventElapsedTime(float* milliseconds, aclrtEvent start, aclrtEvent end) {
    return guarded(__func__, acl_error, [&] {
        const std::lock_guard lock(streams_mutex);
        const auto from = events.at(start)->time, to = events.at(end)->time;
        require(from && to, "an event has not been recorded");
        *non_null(milliseconds, "milliseconds") =
            std::chrono::duration<float, std::milli>(*to - *from).count();
    });
}

aclError aclrtDestroyEvent(aclrtEvent event) {
    return guarded(__func__, acl_error, [&] { events.remove(event); });
}

aclError aclrtSubscribeReport(uint64_t /*threadId*/, aclrtStream stream) {
    return guarded(__func__, acl_error, [&] { stream_at(stream); });
}

aclError aclrtUnSubscribeReport(uint64_t /*threadId*/, aclrtStream stream) {
    return guarded(__func__, acl_error, [&] { stream_at(stream); });
}

aclError aclrtLaunchCallback(aclrtCallback callback, void* data, aclrtCallbackBlockType /*block*/,
                             aclrtStream stream) {
    return guarded(__func__, acl_error, [&] {
        non_null(callback, "callback");
        submit(stream, [=] {
            wait_for_devices();
            callback(data);
        });
    });
}

aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode /*mode*/) {
    return guarded(__func__, acl_error, [&] {
        const auto capturing = stream_at(stream);
        const std::lock_guard lock(streams_mutex);
        require(!capturing->is_capturing(), "the stream is capturing already");
        capturing->graph = std::make_shared<TaskGraph>();
        capturing->graph->handle = graphs.add(capturing->graph);
        capturing->graph->origin = stream;
    });
}

aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus* status,
                                aclmdlRI* graph) {
    return guarded(__func__, acl_error, [&] {
        const auto asked = stream_at(stream);
        const std::lock_guard lock(streams_mutex);
        const bool is_active = asked->is_capturing();
        *non_null(status, "status") =
            is_active ? ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE : ACL_MODEL_RI_CAPTURE_STATUS_NONE;
        if (graph) *graph = is_active ? asked->graph->handle : nullptr;
    });
}

aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI* graph) {
    return guarded(__func__, acl_error, [&] {
        const auto capturing = stream_at(stream);
        const std::lock_guard lock(streams_mutex);
        require(capturing->is_capturing() && capturing->graph->origin == stream,
                "no capture was begun on this stream");
        *non_null(graph, "graph") = capturing->graph->handle;
        std::exchange(capturing->graph, nullptr)->is_capturing = false;
    });
}

namespace {

std::shared_ptr<TaskGraph> ended_graph(aclmdlRI handle) {
    const std::lock_guard lock(streams_mutex);
    auto graph = graphs.at(handle);
    require(!graph->is_capturing, "the graph's capture has not ended");
    return graph;
}

}  // namespace

aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream stream) {
    return guarded(__func__, acl_error, [&] {
        submit(stream, [ended = ended_graph(graph)] {
            for (const Task& task : ended->tasks) task();
        });
    });
}

aclError aclmdlRIDestroy(aclmdlRI graph) {
    return guarded(__func__, acl_error, [&] {
        ended_graph(graph);
        graphs.remove(graph);
    });
}
