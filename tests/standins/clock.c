/* Preloaded, this steps the wall clock by the seconds written in the file that STANDIN_CLOCK names. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
  int failed = (int)syscall(SYS_clock_gettime, clock, now);
  FILE *file = clock == CLOCK_REALTIME ? fopen(getenv("STANDIN_CLOCK"), "r") : NULL;
  long step;
  if (file && fscanf(file, "%ld", &step) == 1) now->tv_sec += step;
  if (file) fclose(file);
  return failed;
}
