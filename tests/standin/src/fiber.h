/* Switching between stacks within one thread. */
#ifndef TESS_TESTS_STANDIN_SRC_FIBER_H
#define TESS_TESTS_STANDIN_SRC_FIBER_H

#include <stddef.h>

#if defined(__x86_64__)
/* swapcontext makes a system call, which would be most of a warp shuffle's cost. */
typedef void *standin_fiber;

void standin_fiber_switch(standin_fiber *from, standin_fiber *to);
__asm__(".pushsection .text\n"
        "standin_fiber_switch:\n"
        "  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "  mov %rsp, (%rdi)\n"
        "  mov (%rsi), %rsp\n"
        "  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "  ret\n"
        ".popsection");

/* `entry` must not return. */
static inline void standin_fiber_prepare(standin_fiber *fiber, char *stack, size_t bytes,
                                         void (*entry)(void)) {
    /* Six saved registers, the address to return to, and the end of the chain of callers. */
    void (**frame)(void) = (void (**)(void))(stack + bytes) - 8;
    for (int i = 0; i < 8; i++) frame[i] = i == 6 ? entry : NULL;
    *fiber = (void *)frame;
}
#else
#include <ucontext.h>

typedef ucontext_t standin_fiber;

static inline void standin_fiber_switch(standin_fiber *from, standin_fiber *to) {
    swapcontext(from, to);
}

static inline void standin_fiber_prepare(standin_fiber *fiber, char *stack, size_t bytes,
                                         void (*entry)(void)) {
    getcontext(fiber);
    fiber->uc_stack = (stack_t){.ss_sp = stack, .ss_size = bytes};
    makecontext(fiber, entry, 0);
}
#endif

#endif
