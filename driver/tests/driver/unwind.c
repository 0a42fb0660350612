/* Crashes inside a kernel, and walks the stack from there, as a debugger or a profiler does. */

#include <stdio.h>
#include <stdlib.h>

#include "net.h"

static void *wanted;
static int frames;

static void visit(uintptr_t address) {
  frames++;
  if (address != (uintptr_t)wanted) return;
  printf("reached main through %s\n", frames > 4 ? "the model" : "too few frames");
  fflush(stdout);
  _Exit(0);
}

#ifdef _WIN32
#include <windows.h>

static LONG WINAPI walk(EXCEPTION_POINTERS *exception) {
  CONTEXT context = *exception->ContextRecord;
  DWORD64 base, frame;
  void *data;
  for (RUNTIME_FUNCTION *entry; (entry = RtlLookupFunctionEntry(context.Rip, &base, NULL));) {
    visit(context.Rip);
    RtlVirtualUnwind(UNW_FLAG_NHANDLER, base, context.Rip, entry, &context, &data, &frame, NULL);
  }
  _Exit(1);
}

static void catch_crash(void) { AddVectoredExceptionHandler(1, walk); }
#else
#include <signal.h>
#include <unwind.h>

static _Unwind_Reason_Code step(struct _Unwind_Context *context, void *unused) {
  (void)unused;
  visit(_Unwind_GetIP(context));
  return _URC_NO_REASON;
}

static void walk(int signal) {
  (void)signal;
  frames = -2; /* This handler, and the system's trampoline. */
  _Unwind_Backtrace(step, NULL);
  _Exit(1);
}

static void catch_crash(void) { signal(SIGSEGV, walk); }
#endif

/* Without optimization, this frame is found through a register that the kernels must have saved. */
static int32_t call(void) {
  static _Alignas(64) char arena[1 << 20], y[1 << 20], rows[1 << 12], ids[1 << 12];
  const void *inputs[] = {(void *)64, ids};
  void *outputs[] = {y, rows};
  int64_t dims[] = {70};
  wanted = __builtin_return_address(0);
  return net_run(inputs, outputs, dims, NULL, 0, arena, NULL);
}

int main(void) {
  catch_crash();
  return 2 + !call();
}
