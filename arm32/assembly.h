// The frame of the 32-bit NEON kernels.
//
// Of the 16 quad registers, q8 to q15 hold sums and the rest operands. That is a whole panel for one or two tokens, and
// half a panel for three or four. A multiply-add takes its lane only from the low registers, so activations go there.

#if __ARM_ARCH_PROFILE == 'M' || __ARM_ARCH_PROFILE == 'R'
#error "only application cores link with NEON code"
#endif

#include "../generic/declare/assembled.h"

    .syntax unified
    .arch armv7-a
    .fpu neon
    .arm
    // Detection guards these instructions, so the program needs none of them: Tag_FP_arch, Tag_Advanced_SIMD_arch.
    .object_arch armv4t
    .eabi_attribute 10, 0
    .eabi_attribute 12, 0

#define HALF 8 // features: the unit of work, whose sums take two registers for each token
#define HALVES (2 - TOKENS / 3) // in a tile: two, or from three tokens one

.equ WEIGHTS_PREFETCH, 512 // bytes

job         .req r0
weights     .req r1
activations .req r2
sums        .req r3
row0        .req r4 // each token's next activations
row1        .req r5
row2        .req r6
row3        .req r7
line        .req r8 // the tile's next weights
count       .req r9
feature     .req r10 // the tile's first
tokens_left .req r11
line_step   .req r12
scratch     .req lr

// After the depth loop.
target      .req r4
cursor      .req r5
accumulate  .req r6
lanes       .req r7
spilled     .req r8
sum_stride  .req r12

// Calls a macro with each token's number, its row, and its two registers of sums for one half of the tile.
// In memory, the sums then go token by token.
.macro each_token action, half, arguments:vararg
  .if HALVES == 1
    if_below TOKENS, \action, 0, row0, q8, q9, \arguments
    if_below TOKENS, \action, 1, row1, q10, q11, \arguments
    if_below TOKENS, \action, 2, row2, q12, q13, \arguments
    if_below TOKENS, \action, 3, row3, q14, q15, \arguments
  .elseif \half == 0
    if_below TOKENS, \action, 0, row0, q8, q9, \arguments
    if_below TOKENS, \action, 1, row1, q12, q13, \arguments
  .else
    if_below TOKENS, \action, 0, row0, q10, q11, \arguments
    if_below TOKENS, \action, 1, row1, q14, q15, \arguments
  .endif
.endm

// Loads the next half of a line, and prefetches a later one. Some cores' cache lines are only that long.
.macro load_half instruction, registers:vararg
    \instruction {\registers}, [line], line_step
    pld [line, #WEIGHTS_PREFETCH]
.endm

.macro clear token, row, low, high, unused:vararg
    vmov.i32 \low, #0
    vmov.i32 \high, #0
.endm

.macro start_row token, row, unused:vararg
    mov \row, line
    add line, line, scratch
.endm

// Stores the sums, or adds them. They go through the stack, so that one loop serves every edge. All additions are
// NEON's, which treat subnormals alike wherever a sum falls in its tile.
.macro store_tile addition
    vpush {q8-q15}
    .cfi_adjust_cfa_offset 128
    ldr lanes, [job, #JOB_FEATURES]
    ldr sum_stride, [job, #JOB_SUM_STRIDE]
    ldrb accumulate, [job, #JOB_ACCUMULATE]
    sub lanes, lanes, feature
    cmp lanes, #HALVES * HALF
    movhi lanes, #HALVES * HALF
    add target, sums, feature, lsl #2
    mov scratch, #0
.Lnext_token\@:
    add spilled, sp, scratch, lsl #4 + HALVES
    mov cursor, target
    subs count, lanes, #4
    blo .Lfew_lanes\@
.Lfour_lanes\@:
    vld1.32 {q0}, [spilled]!
    cmp accumulate, #0
    beq 1f
    vld1.32 {q1}, [cursor]
    \addition q0, q1, q0
1:  subs count, count, #4
    vst1.32 {q0}, [cursor]!
    bhs .Lfour_lanes\@
.Lfew_lanes\@:
    adds count, count, #4
    beq .Ltoken_stored\@
.Lone_lane\@:
    vld1.32 {d0[]}, [spilled]!
    cmp accumulate, #0
    beq 1f
    vld1.32 {d1[]}, [cursor]
    \addition d0, d1, d0
1:  subs count, count, #1
    vst1.32 {d0[0]}, [cursor]!
    bne .Lone_lane\@
.Ltoken_stored\@:
    add target, target, sum_stride
    add scratch, scratch, #1
    cmp scratch, #TOKENS
    blo .Lnext_token\@
    add sp, sp, #128
    .cfi_adjust_cfa_offset -128
.endm

// A whole function, for jobs of any width in tiles of TOKENS. The macro `depth_loop` sums `count` depths.
.macro tiles depth_loop, addition
    push {r4-r12, lr} // r12 keeps the stack aligned.
    .cfi_def_cfa_offset 40
    .cfi_offset lr, -4
  .irp register, 4, 5, 6, 7, 8, 9, 10, 11
    .cfi_rel_offset \register, 4 * (\register - 4)
  .endr
    vpush {q4-q7}
    .cfi_adjust_cfa_offset 64
  .irp register, 8, 9, 10, 11, 12, 13, 14, 15
    .cfi_rel_offset d\register, 8 * (\register - 8)
  .endr
    ldrb scratch, [job, #JOB_BLOCK_HEADER] // Scales and zero points come first, for other kernels.
    add weights, weights, scratch, lsl #4
    ldr tokens_left, [job, #JOB_TOKENS]

.Lnext_tokens\@:
    mov feature, #0
.Lnext_tile\@:
    ldr scratch, [job, #JOB_ACTIVATION_STRIDE]
    mov line, activations
    each_token start_row, 0
    ldr scratch, [job, #JOB_WEIGHT_STRIDE]
    lsr line, feature, #4
    mla line, scratch, line, weights
    tst feature, #HALF
    addne line, line, #LINE / 2
    mov line_step, #LINE / HALVES
    ldr count, [job, #JOB_DEPTH]
    each_token clear, 0
  .if HALVES == 2
    each_token clear, 1
  .endif

    \depth_loop

    store_tile \addition
    ldr scratch, [job, #JOB_FEATURES]
    add feature, feature, #HALVES * HALF
    cmp feature, scratch
    blo .Lnext_tile\@

    mov count, #TOKENS
    ldr scratch, [job, #JOB_ACTIVATION_STRIDE]
    mla activations, scratch, count, activations
    mla sums, sum_stride, count, sums
    subs tokens_left, tokens_left, #TOKENS
    bhi .Lnext_tokens\@

    vpop {q4-q7}
    .cfi_adjust_cfa_offset -64
    pop {r4-r12, pc}
.endm
