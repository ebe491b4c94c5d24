/* A CUDA driver that loads any kernel and runs none. It counts the launches. */
#include <stdint.h>

enum { SHARED_BYTES = 227 * 1024, MOST_THREADS = 1024 };
enum { DEVICE_SHARED_PER_PROCESSOR = 81, DEVICE_SHARED_OPT_IN = 97, FUNCTION_MOST_THREADS = 0 };

int launches;

int cuLaunchKernel(void) { return launches++, 0; }
int cuLaunchKernelEx(void) { return launches++, 0; }
int cuCtxGetCurrent(void **context) { return *context = &launches, 0; }
int cuPointerGetAttribute(uint64_t *out, int kind, uint64_t pointer) { return *out = pointer, 0; }

int cuDeviceGetAttribute(int *value, int kind) {
  *value = kind == DEVICE_SHARED_PER_PROCESSOR || kind == DEVICE_SHARED_OPT_IN ? SHARED_BYTES : 1;
  return 0;
}

int cuFuncGetAttribute(int *value, int kind) {
  *value = kind == FUNCTION_MOST_THREADS ? MOST_THREADS : 0;
  return 0;
}
