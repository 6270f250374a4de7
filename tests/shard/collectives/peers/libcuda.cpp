// A stand-in for the driver of a machine with several GPUs, which the real cuda.bindings loads and calls.
//
// A GPU is a host thread with its own copy of the emulator, and its memory is a memfd. So ranks really run at once, on
// memory that they share through file descriptors. A mapping faults until access is granted, and after it is unmapped.
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <string>

namespace {

enum Status { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, NOT_FOUND = 500,
              NOT_READY = 600, NOT_SUPPORTED = 801 };
enum Fault { NONE, NO_PEER_ACCESS, NO_MEMORY, NO_IMPORT, LOST_WRITES, NO_DESCRIPTORS, NO_EXPORT, NO_READ_ONLY, STUCK };
constexpr int GPUS = 8, PINNED = 1, POSIX_DESCRIPTOR = 1, ON_DEVICE = 1, READ = 1, READ_WRITE = 3, NON_BLOCKING = 1;
constexpr int HAS_VIRTUAL_MEMORY = 102, HAS_POSIX_DESCRIPTORS = 103;
constexpr size_t GRANULARITY = 2 << 20;

using Handle = unsigned long long;
struct Location {
  int type, id;
};
struct Properties {
  int type, handle_types;
  Location location;
};
struct Access {
  Location location;
  int flags;
};

char contexts[GPUS];
thread_local int gpu = -1;

}  // namespace

extern "C" {

void* emulators[GPUS];
int faults[GPUS];
std::atomic<int> held;  // Handles, mappings, address ranges and pinned buffers.

Status cuGetErrorString(Status, const char** meaning) { return *meaning = "the stand-in refused the call", SUCCESS; }
Status cuInit(unsigned) { return SUCCESS; }
Status cuDeviceGetCount(int* count) { return *count = GPUS, SUCCESS; }
Status cuDeviceGet(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
Status cuDeviceGetUuid(char* uuid, int device) { return std::memset(uuid, 0, 16), uuid[9] = device + 1, SUCCESS; }
Status cuDevicePrimaryCtxRetain(void** context, int device) { return *context = contexts + device, SUCCESS; }
Status cuCtxSetCurrent(char* context) { return gpu = context - contexts, SUCCESS; }
Status cuModuleLoadData(void** module, const char*) { return *module = emulators[gpu], SUCCESS; }

Status cuDeviceCanAccessPeer(int* can, int device, int peer) {
  *can = device != peer && faults[device] != NO_PEER_ACCESS;
  return SUCCESS;
}

Status cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == HAS_VIRTUAL_MEMORY || (attribute == HAS_POSIX_DESCRIPTORS && faults[device] != NO_DESCRIPTORS);
  return SUCCESS;
}

Status cuMemGetAllocationGranularity(size_t* size, const Properties*, int) { return *size = GRANULARITY, SUCCESS; }

// A blocking stream would wait for the legacy stream, and spoil its captures.
Status cuStreamCreate(void** stream, unsigned flags) {
  if (gpu < 0) return INVALID_CONTEXT;
  return *stream = contexts + gpu, flags == NON_BLOCKING ? SUCCESS : INVALID_VALUE;
}

Status cuStreamQuery(char* stream) {
  if (stream != contexts + gpu) return INVALID_CONTEXT;
  return faults[gpu] == STUCK ? NOT_READY : SUCCESS;
}

Status cuModuleGetFunction(void** function, void* module, const char* name) {
  *function = dlsym(module, (std::string("launch_") + name).c_str());
  return *function ? SUCCESS : NOT_FOUND;
}

Status cuLaunchKernel(void (*launch)(unsigned, unsigned, void**), unsigned blocks, unsigned, unsigned, unsigned threads,
                      unsigned, unsigned, unsigned, void*, void** parameters, void**) {
  if (threads > 512) return INVALID_VALUE;
  launch(blocks, threads, parameters);
  return SUCCESS;
}

Status cuMemHostAlloc(void** host, size_t size, unsigned) {
  if (gpu < 0) return INVALID_CONTEXT;
  *host = std::memset(std::malloc(size), 0xff, size);
  return ++held, SUCCESS;
}

Status cuMemHostGetDevicePointer(void** address, void* host, unsigned) { return *address = host, SUCCESS; }
Status cuMemFreeHost(void* host) { return std::free(host), --held, SUCCESS; }

Status cuMemAddressReserve(void** address, size_t size, size_t, void*, Handle) {
  if (size % GRANULARITY) return INVALID_VALUE;
  *address = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return ++held, SUCCESS;
}

Status cuMemAddressFree(void* address, size_t size) { return munmap(address, size), --held, SUCCESS; }

Status cuMemCreate(Handle* handle, size_t size, const Properties* wanted, Handle) {
  if (size % GRANULARITY || wanted->type != PINNED || wanted->handle_types != POSIX_DESCRIPTOR) return INVALID_VALUE;
  if (wanted->location.type != ON_DEVICE || wanted->location.id != gpu) return INVALID_VALUE;
  if (faults[gpu] == NO_MEMORY) return OUT_OF_MEMORY;
  *handle = memfd_create("inbox", 0);
  // New memory is not cleared.
  const std::string litter(4096, '\1');
  if (write(*handle, litter.data(), litter.size()) < 0 || ftruncate(*handle, size)) return OUT_OF_MEMORY;
  return ++held, SUCCESS;
}

Status cuMemExportToShareableHandle(int* descriptor, Handle handle, int type, Handle) {
  if (type != POSIX_DESCRIPTOR) return INVALID_VALUE;
  if (faults[gpu] == NO_EXPORT) return NOT_SUPPORTED;
  return *descriptor = dup(handle), SUCCESS;
}

// The descriptor itself is passed in place of a pointer.
Status cuMemImportFromShareableHandle(Handle* handle, long descriptor, int type) {
  if (type != POSIX_DESCRIPTOR || faults[gpu] == NO_IMPORT) return INVALID_VALUE;
  const int copy = faults[gpu] == LOST_WRITES ? memfd_create("inbox", 0) : dup(descriptor);
  if (copy < 0 || ftruncate(copy, lseek(descriptor, 0, SEEK_END))) return INVALID_VALUE;
  return *handle = copy, ++held, SUCCESS;
}

Status cuMemRelease(Handle handle) { return close(handle), --held, SUCCESS; }

Status cuMemMap(void* address, size_t size, size_t offset, Handle handle, Handle) {
  struct stat file;
  if (offset || fstat(handle, &file) || size != size_t(file.st_size)) return INVALID_VALUE;
  if (mmap(address, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, offset) == MAP_FAILED) return INVALID_VALUE;
  return ++held, SUCCESS;
}

Status cuMemUnmap(void* address, size_t size) {
  mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  return --held, SUCCESS;
}

Status cuMemSetAccess(void* address, size_t size, const Access* access, size_t count) {
  if (count != 1 || (access->flags != READ && access->flags != READ_WRITE)) return INVALID_VALUE;
  if (access->flags == READ && faults[gpu] == NO_READ_ONLY) return NOT_SUPPORTED;
  if (access->location.type != ON_DEVICE || access->location.id != gpu) return INVALID_VALUE;
  return mprotect(address, size, PROT_READ | (access->flags == READ ? 0 : PROT_WRITE)) ? INVALID_VALUE : SUCCESS;
}

Status cuMemsetD8Async(void* address, unsigned char value, size_t count, void*) {
  return std::memset(address, value, count), SUCCESS;
}

Status cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  return SUCCESS;
}
}
