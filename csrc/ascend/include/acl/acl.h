/* libascendcl's runtime: devices, memory, streams, events, and capture and replay.
 *
 * Work that is given to a stream is done before the call returns, unless the stream is capturing.
 * Every function may be called from any thread. */
#ifndef CANCHO_ACL_H
#define CANCHO_ACL_H

#include "acl/acl_base.h"
#include "acl/acl_op.h"

/* ---- Life and devices ---- */

typedef void* aclrtContext;
typedef enum aclrtRunMode { ACL_DEVICE = 0, ACL_HOST = 1 } aclrtRunMode;

/* Starts Python, and finds the device that CANCHO_GPU_DEVICE names. There are no settings, so
 * `configPath` is null, empty, or a file that holds an empty JSON object. */
ACL_API aclError aclInit(const char* configPath);
ACL_API aclError aclFinalize(void);

ACL_API aclError aclrtGetDeviceCount(uint32_t* count);
/* Chooses this thread's device. Without it, that is device 0. */
ACL_API aclError aclrtSetDevice(int32_t deviceId);
ACL_API aclError aclrtGetDevice(int32_t* deviceId);
ACL_API aclError aclrtResetDevice(int32_t deviceId);
ACL_API aclError aclrtSynchronizeDevice(void);
ACL_API aclError aclrtDeviceCanAccessPeer(int32_t* canAccess, int32_t deviceId, int32_t peerId);
ACL_API aclError aclrtGetRunMode(aclrtRunMode* mode);
/* The name of this thread's device, such as "cpu" or "cuda:1"; or null. */
ACL_API const char* aclrtGetSocName(void);

/* A context stands for its device. */
ACL_API aclError aclrtCreateContext(aclrtContext* context, int32_t deviceId);
ACL_API aclError aclrtDestroyContext(aclrtContext context);
ACL_API aclError aclrtSetCurrentContext(aclrtContext context);
ACL_API aclError aclrtGetCurrentContext(aclrtContext* context);

/* ---- Memory ---- */

/* The device chooses its own pages, whichever policy is named. */
typedef enum aclrtMemMallocPolicy {
    ACL_MEM_MALLOC_HUGE_FIRST = 0,
    ACL_MEM_MALLOC_HUGE_ONLY = 1,
    ACL_MEM_MALLOC_NORMAL_ONLY = 2,
    ACL_MEM_MALLOC_HUGE_FIRST_P2P = 3,
    ACL_MEM_MALLOC_HUGE_ONLY_P2P = 4,
    ACL_MEM_MALLOC_NORMAL_ONLY_P2P = 5
} aclrtMemMallocPolicy;

typedef enum aclrtMemcpyKind {
    ACL_MEMCPY_HOST_TO_HOST = 0,
    ACL_MEMCPY_HOST_TO_DEVICE = 1,
    ACL_MEMCPY_DEVICE_TO_HOST = 2,
    ACL_MEMCPY_DEVICE_TO_DEVICE = 3
} aclrtMemcpyKind;

/* Allocates zeros. The address may be added to, but only this library may read through it. */
ACL_API aclError aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy policy);
ACL_API aclError aclrtFree(void* address);
ACL_API aclError aclrtMallocHost(void** address, size_t bytes);
ACL_API aclError aclrtFreeHost(void* address);

ACL_API aclError aclrtMemcpy(void* to, size_t capacity, const void* from, size_t bytes,
                             aclrtMemcpyKind kind);
ACL_API aclError aclrtMemcpyAsync(void* to, size_t capacity, const void* from, size_t bytes,
                                  aclrtMemcpyKind kind, aclrtStream stream);
ACL_API aclError aclrtMemcpy2d(void* to, size_t toPitch, const void* from, size_t fromPitch,
                               size_t width, size_t height, aclrtMemcpyKind kind);
ACL_API aclError aclrtMemcpy2dAsync(void* to, size_t toPitch, const void* from, size_t fromPitch,
                                    size_t width, size_t height, aclrtMemcpyKind kind,
                                    aclrtStream stream);
ACL_API aclError aclrtMemset(void* to, size_t capacity, int32_t value, size_t bytes);
ACL_API aclError aclrtMemsetAsync(void* to, size_t capacity, int32_t value, size_t bytes,
                                  aclrtStream stream);

/* ---- Streams, events and callbacks ---- */

typedef void* aclrtEvent;
typedef void (*aclrtCallback)(void* data);
typedef enum aclrtCallbackBlockType {
    ACL_CALLBACK_NO_BLOCK = 0,
    ACL_CALLBACK_BLOCK = 1
} aclrtCallbackBlockType;

ACL_API aclError aclrtCreateStream(aclrtStream* stream);
/* There is one priority, 0, and no flag. */
ACL_API aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t priority,
                                             uint32_t flags);
ACL_API aclError aclrtDeviceGetStreamPriorityRange(int32_t* least, int32_t* greatest);
ACL_API aclError aclrtSynchronizeStream(aclrtStream stream);
ACL_API aclError aclrtDestroyStream(aclrtStream stream);

ACL_API aclError aclrtCreateEvent(aclrtEvent* event);
ACL_API aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream);
ACL_API aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event);
ACL_API aclError aclrtSynchronizeEvent(aclrtEvent event);
ACL_API aclError aclrtEventElapsedTime(float* milliseconds, aclrtEvent start, aclrtEvent end);
ACL_API aclError aclrtDestroyEvent(aclrtEvent event);

/* A callback runs on the thread that launches or replays it, so no thread has to subscribe. */
ACL_API aclError aclrtSubscribeReport(uint64_t threadId, aclrtStream stream);
ACL_API aclError aclrtUnSubscribeReport(uint64_t threadId, aclrtStream stream);
ACL_API aclError aclrtLaunchCallback(aclrtCallback callback, void* data,
                                     aclrtCallbackBlockType block, aclrtStream stream);

/* ---- Capture and replay ---- */

typedef void* aclmdlRI;
/* No mode restricts what else may be called during a capture. */
typedef enum aclmdlRICaptureMode {
    ACL_MODEL_RI_CAPTURE_MODE_GLOBAL = 0,
    ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL = 1,
    ACL_MODEL_RI_CAPTURE_MODE_RELAXED = 2
} aclmdlRICaptureMode;
typedef enum aclmdlRICaptureStatus {
    ACL_MODEL_RI_CAPTURE_STATUS_NONE = 0,
    ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE = 1
} aclmdlRICaptureStatus;

/* From here to the capture's end, the stream's work is kept and not run. So is that of a stream
 * that waits for an event which was recorded during the capture. */
ACL_API aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode mode);
/* `graph` may be null. */
ACL_API aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus* status,
                                        aclmdlRI* graph);
ACL_API aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI* graph);
ACL_API aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream stream);
ACL_API aclError aclmdlRIDestroy(aclmdlRI graph);

#endif
