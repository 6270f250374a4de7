// A stand-in for the driver's library, which the real cuda.bindings loads and calls.
// It cannot run a cubin, so a kernel's name leads to the host build of the same source.
#include <dlfcn.h>

#include <string>

#include "device.h"

namespace {

enum Status { SUCCESS = 0, INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_IMAGE = 200, INVALID_CONTEXT = 201,
              INVALID_HANDLE = 400, NOT_FOUND = 500 };

char primary_context;
thread_local void* current_context;
void* host_kernels;

}  // namespace

extern "C" {

char torch_stream;

void use_host_kernels(void* library) { host_kernels = library; }

Status cuGetErrorString(Status, const char** meaning) {
  *meaning = "the emulator refused the call";
  return SUCCESS;
}

Status cuInit(unsigned flags) { return flags ? INVALID_VALUE : SUCCESS; }

Status cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return ordinal ? INVALID_DEVICE : SUCCESS;
}

Status cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = &primary_context;
  return device ? INVALID_DEVICE : SUCCESS;
}

Status cuCtxSetCurrent(void* context) {
  current_context = context;
  return SUCCESS;
}

Status cuModuleLoadData(void** module, const char* image) {
  if (current_context != &primary_context) return INVALID_CONTEXT;
  *module = host_kernels;
  return std::memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : SUCCESS;
}

Status cuModuleGetFunction(void** function, void* module, const char* name) {
  *function = dlsym(module, (std::string("enter_") + name).c_str());
  return *function ? SUCCESS : NOT_FOUND;
}

Status cuLaunchKernel(Entry entry, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned threads_x,
                      unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void* stream, void** parameters,
                      void** extra) {
  if (current_context != &primary_context) return INVALID_CONTEXT;
  if (stream != &torch_stream) return INVALID_HANDLE;
  if (!grid_x || !grid_y || grid_y > 65535) return INVALID_VALUE;
  if (grid_z != 1 || threads_y != 1 || threads_z != 1 || shared_bytes || extra) return INVALID_VALUE;
  run_grid(entry, {grid_x, grid_y, 1}, threads_x, parameters);
  return SUCCESS;
}

Status cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  return SUCCESS;
}
}
