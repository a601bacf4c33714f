// Stands in for libamdhip64.so.7: two gfx90a devices whose memory is the host's.
// It has the calls that ONNX Runtime's MIGraphX provider and mlassay's workers make.
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_DEVICE = 101 };
enum { PROPERTIES_BYTES = 1472, ARCH_NAME_OFFSET = 1160 };  // Of hipDeviceProp_t.

static _Thread_local int current;

// With HIP_VISIBLE_DEVICES, as many as it lists.
static int device_count(void) {
  const char *listed = getenv("HIP_VISIBLE_DEVICES");
  return listed && !strchr(listed, ',') ? 1 : 2;
}

static int allocate(void **address, size_t size) {
  *address = calloc(size ? size : 1, 1);
  return SUCCESS;
}

static int release(void *address) {
  free(address);
  return SUCCESS;
}

static int copy(void *target, const void *source, size_t size) {
  memmove(target, source, size);
  return SUCCESS;
}

int hipGetDeviceCount(int *count) {
  *count = device_count();
  return SUCCESS;
}

int hipGetDevice(int *device) {
  *device = current;
  return SUCCESS;
}

int hipSetDevice(int device) {
  if (device >= device_count()) return INVALID_DEVICE;
  current = device;
  return SUCCESS;
}

int hipGetDevicePropertiesR0600(char *properties, int device) {
  if (device >= device_count()) return INVALID_DEVICE;
  memset(properties, 0, PROPERTIES_BYTES);
  strcpy(properties, "A stand-in");
  strcpy(properties + ARCH_NAME_OFFSET, "gfx90a:sramecc+:xnack-");
  return SUCCESS;
}

int hipRuntimeGetVersion(int *version) {
  *version = 70200000;
  return SUCCESS;
}

const char *hipGetErrorName(int status) { return status ? "hipErrorInvalidDevice" : "hipSuccess"; }
const char *hipGetErrorString(int status) { return status ? "invalid device ordinal" : "no error"; }

int hipMalloc(void **address, size_t size) { return allocate(address, size); }
int hipHostMalloc(void **address, size_t size) { return allocate(address, size); }
int hipFree(void *address) { return release(address); }
int hipHostFree(void *address) { return release(address); }
int hipMemcpy(void *to, const void *from, size_t size) { return copy(to, from, size); }
int hipMemcpyAsync(void *to, const void *from, size_t size) { return copy(to, from, size); }
int hipMemcpyWithStream(void *to, const void *from, size_t size) { return copy(to, from, size); }

// All work is done at once, so streams and events have nothing to order.
int hipStreamCreateWithFlags(void **stream) { return allocate(stream, 1); }
int hipEventCreateWithFlags(void **event) { return allocate(event, 1); }
int hipStreamDestroy(void *stream) { return release(stream); }
int hipEventDestroy(void *event) { return release(event); }
int hipDeviceSynchronize(void) { return SUCCESS; }
int hipEventRecord(void) { return SUCCESS; }
int hipEventSynchronize(void) { return SUCCESS; }
int hipGetLastError(void) { return SUCCESS; }
int hipStreamQuery(void) { return SUCCESS; }
int hipStreamSynchronize(void) { return SUCCESS; }
int hipStreamWaitEvent(void) { return SUCCESS; }

int hipLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
  function(data);
  return SUCCESS;
}
