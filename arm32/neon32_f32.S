// f32 kernels on panels for 32-bit NEON. Each sum is one chain in depth order, which rounds every product and flushes
// subnormals to zero, as these instructions always do.

#include "assembly.h"

// Four depths of a token are in the quad register of its number.
.macro load_four token, row, unused:vararg
    vld1.32 {q\token}, [\row]!
.endm

.macro load_one token, row, unused:vararg
    with_lane load_lane, \token, 0, \row
.endm

.macro load_lane lane, row
    vld1.32 {\lane}, [\row]!
.endm

// Calls a macro with the lane that holds one depth of a token.
.macro with_lane action, token, depth, arguments:vararg
  .irp double, 0, 1, 2, 3, 4, 5, 6, 7
    .if \double == 2 * \token + \depth / 2
    \action d\double[\depth & 1], \arguments
    .endif
  .endr
.endm

.macro multiply token, row, low, high, depth, first, second
    with_lane add_product, \token, \depth, \low, \first
    with_lane add_product, \token, \depth, \high, \second
.endm

.macro add_product lane, sum, vector
    vmla.f32 \sum, \vector, \lane
.endm

// The products of the `index`th half line of a round. Half lines take two pairs of registers in turn, and each is
// loaded before the products of the one before.
.macro half_line index, of
  .if \index < \of
    .if \index & 1
      .if \index + 1 < \of
    load_half vld1.32, d8-d11
      .endif
    each_token multiply, (\index%HALVES), (\index/HALVES), q6, q7
    .else
      .if \index + 1 < \of
    load_half vld1.32, d12-d15
      .endif
    each_token multiply, (\index%HALVES), (\index/HALVES), q4, q5
    .endif
  .endif
.endm

.macro round depths, load_activations
    load_half vld1.32, d8-d11
    each_token \load_activations, 0
  .irp index, 0, 1, 2, 3, 4, 5, 6, 7
    half_line \index, (\depths*HALVES)
  .endr
.endm

.macro chains
    subs count, count, #4
    blo .Llast_depths\@
.Lfour_depths\@:
    subs count, count, #4
    round 4, load_four
    bhs .Lfour_depths\@
.Llast_depths\@:
    adds count, count, #4
    beq .Ldone\@
.Lone_depth\@:
    subs count, count, #1
    round 1, load_one
    bne .Lone_depth\@
.Ldone\@:
.endm

    functions TABLE(neon32_f32_by_tokens), TOKENS, 4, tiles chains, vadd.f32
