// f32 kernels on weights that are rows, for RVV 1.0. Their vectors run along the depth, and the order of summation
// fixes 16 chains, so they use at most 512 bits of a register.
//
// A tile is the DOTS products of one shared row with several others: a token with features, or a feature with tokens.

#include "assembly.h"

.equ CHAINS, 16

#define shared_index t1
#define other_index  t2 // the tile's first
#define shared_row   t3 // at the current depth
#define first_other  t4
#define other        t5
#define other_stride t6

// After the depth loop.
#define target      t3
#define target_step t4
#define accumulate  t5

// Calls a macro with each product's number, its chains, the group for its row, and that for the next one's.
.macro each_dot action, argument
    if_below DOTS, \action, 0, v16, v8, v12, \argument
    if_below DOTS, \action, 1, v20, v12, v8, \argument
    if_below DOTS, \action, 2, v24, v8, v12, \argument
    if_below DOTS, \action, 3, v28, v12, v8, \argument
.endm

.macro clear dot, chains, unused:vararg
    vmv.v.i \chains, 0
.endm

.macro multiply dot, chains, row, next_row, unused
  .if \dot + 1 < DOTS
    add other, other, other_stride
    vle32.v \next_row, (other)
  .endif
    vfmacc.vv \chains, v4, \row
.endm

.macro step
    vle32.v v4, (shared_row)
    mv other, first_other
    vle32.v v8, (first_other)
    addi shared_row, shared_row, 4 * CHAINS
    addi first_other, first_other, 4 * CHAINS
    each_dot multiply
.endm

.macro fold dot, chains, upper, unused, half
    vslidedown.vi \upper, \chains, \half
    vfadd.vv \chains, \chains, \upper
.endm

.macro store dot, chains, unused:vararg
    vfmv.f.s ft0, \chains
    beqz accumulate, 1f
    flw ft1, 0(target)
    fadd.s ft0, ft1, ft0
1:  fsw ft0, 0(target)
    add target, target, target_step
.endm

// Each side is named by its first row, and the fields of the job that count its rows and lead to the next.
.macro dots shared, shared_count, shared_stride, others, other_count, others_stride
    csrr register_bytes, vlenb
    li lanes, CHAINS
    fit_group 0 // A last, short step must leave the other chains as they are.
    ld other_stride, \others_stride(job)
    li shared_index, 0
.Lnext_shared\@:
    li other_index, 0
.Lnext_tile\@:
    vsetvl zero, lanes, vector_type
    each_dot clear
    mv shared_row, \shared
    mul first_other, other_index, other_stride
    add first_other, first_other, \others
    ld count, JOB_DEPTH(job)
    bltu count, lanes, .Lshort_step\@
.Lwhole_step\@:
    addi count, count, -CHAINS
    step
    bgeu count, lanes, .Lwhole_step\@
    beqz count, .Lfold\@
.Lshort_step\@:
    vsetvl zero, count, vector_type
    step
.Lfold\@:
  .irp half, 8, 4, 2, 1
    li scratch, \half
    vsetvl zero, scratch, vector_type
    each_dot fold, \half
  .endr

  .if \shared_count == JOB_TOKENS
    ld scratch, JOB_SUM_STRIDE(job)
    li target_step, 4
  .else
    li scratch, 4
    ld target_step, JOB_SUM_STRIDE(job)
  .endif
    mul scratch, scratch, shared_index
    mul target, target_step, other_index
    add target, target, scratch
    add target, target, sums
    lbu accumulate, JOB_ACCUMULATE(job)
    each_dot store

    addi other_index, other_index, DOTS
    ld scratch, \other_count(job)
    bltu other_index, scratch, .Lnext_tile\@
    ld scratch, \shared_stride(job)
    add \shared, \shared, scratch
    addi shared_index, shared_index, 1
    ld scratch, \shared_count(job)
    bltu shared_index, scratch, .Lnext_shared\@
    ret
.endm

#define TOKEN_SIDE   activations, JOB_TOKENS, JOB_ACTIVATION_STRIDE
#define FEATURE_SIDE weights, JOB_FEATURES, JOB_WEIGHT_STRIDE

    functions TABLE(rvv_f32_rows_by_features), DOTS, 4, dots TOKEN_SIDE, FEATURE_SIDE
    functions TABLE(rvv_f32_rows_by_tokens), DOTS, 4, dots FEATURE_SIDE, TOKEN_SIDE

    .option pop
