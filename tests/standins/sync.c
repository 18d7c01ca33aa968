/* Preloaded, this makes fdatasync fail while the file that STANDIN_BAD_DISK names exists. */
#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int fdatasync(int descriptor) {
  if (access(getenv("STANDIN_BAD_DISK"), F_OK) != 0) return (int)syscall(SYS_fdatasync, descriptor);
  errno = EIO;
  return -1;
}
