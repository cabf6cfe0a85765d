// Exact sums of i8 weights by u8 activations, on panels, for 32-bit NEON.
//
// A load takes half a line apart into its four depths, which are widened to 16 bits for all tokens. Activations are
// staged in 16 bits, so a token's four are the lanes of the double register of its number, in the order 0, 2, 1, 3.

#include "assembly.h"

.macro load_quad token, row, unused:vararg
    vld1.16 {d\token}, [\row]!
.endm

.macro multiply token, row, low, high, lane, first, second
    vmlal.s16 \low, \first, d\token[\lane]
    vmlal.s16 \high, \second, d\token[\lane]
.endm

.macro widen
    vmovl.s8 q4, d4
    vmovl.s8 q5, d5
    vmovl.s8 q6, d6
    vmovl.s8 q7, d7
.endm

.macro half_line half
    each_token multiply, \half, 0, d8, d9
    each_token multiply, \half, 2, d10, d11
    each_token multiply, \half, 1, d12, d13
    each_token multiply, \half, 3, d14, d15
.endm

// Each half line is loaded before the products of the one before, which hide the time that it takes.
.macro quads
    load_half vld4.8, d4-d7
.Lnext_quad\@:
    each_token load_quad, 0
    subs count, count, #4
    widen
  .if HALVES == 2
    load_half vld4.8, d4-d7
    half_line 0
    widen
  .endif
    ble .Lloaded\@
    load_half vld4.8, d4-d7
.Lloaded\@:
    half_line (HALVES-1)
    bgt .Lnext_quad\@
.endm

    functions TABLE(neon32_int8_by_tokens), TOKENS, 4, tiles quads, vadd.i32
