// All that the kernels ask of the operating system beyond POSIX. Linux and macOS each have a part; on any other
// system, waits poll and no optional instruction is used. Include it before any system header.
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>

typedef enum { X86_TILES, ARM_DOT_PRODUCT, ARM_I8MM, ARM_BF16 } Extension;

static inline int64_t now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

// One turn of a waiting loop, which spins at first and then offers its core to other threads.
static inline void relax(int64_t waited_ns) {
  enum { SPIN_NS = 30000 };
  if (waited_ns > SPIN_NS) sched_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

#ifdef __linux__
#include <linux/futex.h>
#include <sys/auxv.h>
#include <sys/syscall.h>

// Sleeps while the word holds `seen`, or less long. The word may lie in memory that processes share.
static inline void sleep_on(atomic_uint *word, unsigned seen) { syscall(SYS_futex, word, FUTEX_WAIT, seen, NULL); }
static inline void wake_all_on(atomic_uint *word) { syscall(SYS_futex, word, FUTEX_WAKE, INT32_MAX); }

// Returns 0 or an errno.
static inline int bind_thread(pthread_t thread, const int32_t *processors, int count) {
  enum { MAX_PROCESSORS = 8192 };  // the kernel's own limit
  cpu_set_t sets[MAX_PROCESSORS / CPU_SETSIZE] = {0};
  for (int i = 0; i < count; i++) CPU_SET_S(processors[i], sizeof sets, sets);
  return pthread_setaffinity_np(thread, sizeof sets, sets);
}
#else
// macOS has had a public futex only since 14.4. Callers spin for milliseconds before they sleep, so a nap adds little.
static inline void sleep_on(atomic_uint *word, unsigned seen) {
  nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}
static inline void wake_all_on(atomic_uint *word) {}

static inline int bind_thread(pthread_t thread, const int32_t *processors, int count) { return ENOTSUP; }
#endif

#ifdef __APPLE__
#include <pthread/qos.h>
#include <sys/sysctl.h>
#undef MIN  // vector.h has its own
#undef MAX

// macOS binds no thread to a core. A thread's quality of service decides whether it gets a performance core.
static inline void prefer_fast_cores(void) {
  static _Thread_local bool has_asked;
  if (!has_asked) pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0);
  has_asked = true;
}
#else
static inline void prefer_fast_cores(void) {}
#endif

// Whether this process may use the extension. For X86_TILES, the caller has asked the processor first.
static inline bool may_use(Extension extension) {
#if defined(__linux__) && defined(__x86_64__)
  // Linux saves the tile registers only for a process that has asked it to.
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  return extension == X86_TILES && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#elif defined(__linux__) && defined(__aarch64__)
  enum { I8MM = 1 << 13, BF16 = 1 << 14 };  // which older C libraries do not name
  if (extension == ARM_DOT_PRODUCT) return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  return extension != X86_TILES && getauxval(AT_HWCAP2) & (extension == ARM_I8MM ? I8MM : BF16);
#elif defined(__APPLE__)
  static const char *const names[] = {[ARM_DOT_PRODUCT] = "hw.optional.arm.FEAT_DotProd",
                                      [ARM_I8MM] = "hw.optional.arm.FEAT_I8MM",
                                      [ARM_BF16] = "hw.optional.arm.FEAT_BF16"};
  int present = 0;
  return names[extension] && !sysctlbyname(names[extension], &present, &(size_t){sizeof present}, NULL, 0) && present;
#else
  return false;
#endif
}
