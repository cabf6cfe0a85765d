// Exact sums of i8 weights by u8 activations, on panels, for RVV 1.0 at any vector length.
//
// A 32-bit lane of a line holds four depths of its feature. RVV 1.0 has no instruction that sums within a lane, so a
// line is split into four vectors of 16 bits. All tokens share that work, and then take one widening multiply-add for
// each depth.

#include "strips.h"

.macro load_activation token, sum, row, float, integer, depth
    lbu \integer, \depth(\row)
.endm

// Adds one depth's products, and meanwhile loads the activation of the next.
.macro multiply token, sum, row, float, integer, split, next_depth
    vwmacc.vx \sum, \integer, \split
  .ifb \next_depth
    addi \row, \row, 4
  .else
    lbu \integer, \next_depth(\row)
  .endif
.endm

// The line is in the group at v4. Depths 0 and 2 go to `a` and `c`, and depths 1 and 3 to v8 and v10.
.macro quads loader, a, b, c, d
    addi vector_type, vector_type, -1 // half as many registers
    andi vector_type, vector_type, 7
    ori vector_type, vector_type, ELEMENTS_16 | ANY_MASKED | ANY_TAIL
    vsetvl zero, lanes, vector_type
    \loader ALL_PARTS, v4, v5, v6, v7
.Lnext_quad\@:
    vnsrl.wi \a, v4, 0
    addi count, count, -4
    vnsrl.wi \c, v4, 16
    each_token load_activation, 1
    vsra.vi v8, \a, 8
    vsll.vi \a, \a, 8
    vsra.vi v10, \c, 8
    vsll.vi \c, \c, 8
    blez count, .Lloaded\@
    \loader ALL_PARTS, v4, v5, v6, v7
.Lloaded\@:
    vsra.vi \a, \a, 8
    vsra.vi \c, \c, 8
    each_token multiply, v8, 3
    each_token multiply, v10, 0
    each_token multiply, \a, 2
    each_token multiply, \c
    bgtz count, .Lnext_quad\@
.endm

.macro integer_strip
    sum_panels quads
    fit_group
.endm

.macro integer_strips
    lbu scratch, JOB_BLOCK_HEADER(job) // Scales and zero points come first, for other kernels.
    slli scratch, scratch, 4
    add weights, weights, scratch
    strips integer_strip, panel_strip_limit, vadd.vv, 1
.endm

    functions TABLE(rvv_int8_by_tokens), TOKENS, 5, integer_strips

    .option pop
