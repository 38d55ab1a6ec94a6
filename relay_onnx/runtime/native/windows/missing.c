/* What a DLL needs that Windows' C library does not export, and that MinGW would otherwise add. */
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

int vsnprintf(char *text, size_t size, const char *format, va_list arguments) {
  return __stdio_common_vsprintf(_CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR, text, size, format, NULL, arguments);
}

int sprintf(char *text, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  int length = vsnprintf(text, (size_t)-1, format, arguments);
  va_end(arguments);
  return length;
}

/* LLVM would make each of these call itself. */
__attribute__((no_builtin)) void sincos(double x, double *sine, double *cosine) {
  *sine = sin(x);
  *cosine = cos(x);
}

__attribute__((no_builtin)) void sincosf(float x, float *sine, float *cosine) {
  *sine = sinf(x);
  *cosine = cosf(x);
}

__attribute__((no_builtin)) float ldexpf(float x, int exponent) { return (float)ldexp(x, exponent); }

/* Windows grows a stack a page at a time. So a function whose frame has %rax bytes first calls this, which reads every
 * page of it and keeps all registers. */
__asm__(".text\n"
        ".globl ___chkstk_ms\n"
        "___chkstk_ms:\n"
        "  push %rcx\n"
        "  push %rdx\n"
        "  lea 24(%rsp), %rcx\n"
        "  mov %rcx, %rdx\n"
        "  sub %rax, %rdx\n"
        "1:\n"
        "  sub $4096, %rcx\n"
        "  cmp %rdx, %rcx\n"
        "  cmovb %rdx, %rcx\n"
        "  cmpb $0, (%rcx)\n"
        "  cmp %rdx, %rcx\n"
        "  jne 1b\n"
        "  pop %rdx\n"
        "  pop %rcx\n"
        "  ret\n");
