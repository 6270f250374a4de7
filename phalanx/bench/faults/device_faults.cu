// Kernels that really break a GPU worker. Their arguments keep the compiler from seeing that they do.

// Given a null pointer, poisons the context.
extern "C" __global__ void illegal_access(volatile int* nowhere) { *nowhere = 1; }

// Given a zero, runs until its process is killed.
extern "C" __global__ void spin(const volatile int* done) {
  while (*done == 0) {
  }
}
