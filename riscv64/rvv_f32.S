// f32 kernels on panels and on columns, for RVV 1.0 at any vector length. They give every other CPU's bits.

#include "strips.h"

#define least    fa0
#define greatest fa1

.macro multiply token, sum, row, float, integer, line
    vfmacc.vf \sum, \float, \line
.endm

.macro load_activation token, sum, row, float, integer, loader
    flw \float, 0(\row)
  .ifc \loader, load_column
    add \row, \row, activation_step
  .else
    addi \row, \row, 4
  .endif
.endm

// One token's share of a depth. A tile too short to hide a part of the next line behind each token loads it first.
.macro step token, sum, row, float, integer, line, loader, next_line:vararg
  .if TOKENS < 4 && \token == 0
    \loader ALL_PARTS, \next_line
  .endif
    multiply \token, \sum, \row, \float, \integer, \line
    load_activation \token, \sum, \row, \float, \integer, \loader
  .if TOKENS >= 4
    \loader \token, \next_line
  .endif
.endm

// Each sum is one fused chain. All operands are loaded a depth ahead, the weights into two groups in turn, so that an
// in-order core does not wait for them.
.macro chains loader, a, b, c, d
    \loader ALL_PARTS, v4, v5, v6, v7
    each_token load_activation, \loader
    addi count, count, -1
    beqz count, .Llast_in_first\@
.Ltwo_depths\@:
    addi count, count, -1
    each_token step, v4, \loader, \a, \b, \c, \d
    beqz count, .Llast_in_second\@
    addi count, count, -1
    each_token step, \a, \loader, v4, v5, v6, v7
    bnez count, .Ltwo_depths\@
.Llast_in_first\@:
    each_token multiply, v4
    j .Ldone\@
.Llast_in_second\@:
    each_token multiply, \a
.Ldone\@:
.endm

// By comparisons, since vfmax and vfmin would drop a NaN.
.macro add_bias_and_clamp token, sum, unused:vararg
    vfadd.vv \sum, \sum, v4
    vmflt.vf v0, \sum, least
    vfmerge.vfm \sum, \sum, least, v0
    vmfgt.vf v0, \sum, greatest
    vfmerge.vfm \sum, \sum, greatest, v0
.endm

.macro panel_strip
    sum_panels chains
    ld addend, JOB_BIAS_VALUES(job)
    beqz addend, .Lno_bias\@
    slli scratch, feature, 2
    add addend, addend, scratch
    vle32.v v4, (addend)
    flw least, JOB_BIAS_BOUNDS(job)
    flw greatest, JOB_BIAS_BOUNDS + 4(job)
    each_token add_bias_and_clamp
.Lno_bias\@:
.endm

.macro column_strip
    ld weight_step, JOB_WEIGHT_STRIDE(job)
    ld activation_step, JOB_ACTIVATION_STEP(job)
    slli column, feature, 2
    add column, column, weights
    chains load_column, v0, v1, v2, v3
.endm

    functions TABLE(rvv_f32_by_tokens), TOKENS, 6, strips panel_strip, panel_strip_limit, vfadd.vv
    functions TABLE(rvv_f32_columns_by_tokens), TOKENS, 6, strips column_strip, , vfadd.vv

    .option pop
