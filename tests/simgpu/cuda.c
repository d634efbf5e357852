// A stand-in libcuda.so.1 that only counts the cards: $SIMGPU_CUDA_ORDER lists their UUIDs in hex, fastest first.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HEX_DIGITS = 32 };

int cuInit(unsigned flags) { return !getenv("SIMGPU_CUDA_ORDER"); }
int cuDeviceGetCount(int *count) { *count = strlen(getenv("SIMGPU_CUDA_ORDER")) / HEX_DIGITS; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetUuid(unsigned char *uuid, int device) {
  for (int i = 0; i < HEX_DIGITS / 2; i++) sscanf(getenv("SIMGPU_CUDA_ORDER") + device * HEX_DIGITS + 2 * i, "%2hhx", uuid + i);
  return 0;
}
