// Implements lease.h with Linux's file leases.
#define _GNU_SOURCE
#include "lease.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>

enum { WATCH_MILLISECONDS = 10 };  // the longest that a writer waits before it is noticed

void hold_lease(int file, int stop, void* mapping, int64_t size, int* held) {
  struct pollfd stopping = {.fd = stop, .events = POLLIN};
  while (fcntl(file, F_GETLEASE) == F_RDLCK && poll(&stopping, 1, WATCH_MILLISECONDS) <= 0) {
  }
  __atomic_store_n(held, 0, __ATOMIC_SEQ_CST);
  mmap(mapping, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  fcntl(file, F_SETLEASE, F_UNLCK);
}
