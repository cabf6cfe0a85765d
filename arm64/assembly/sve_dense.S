// SVE kernels on f32 and int8 panels, for tiles of four vectors by up to six tokens. Each f32 sum is one fused chain in
// depth order.
//
// Activations are broadcast as they are loaded. Multiplying by lane would save loads, but the A64FX splits such an
// instruction in two.

#include "sve_tiles.h"

// Multiplies a line by a word of each token: one depth of floats, or four of bytes.
.macro one_word multiply, offset
    load_line
    for_each_token multiply_token, \multiply, \offset
.endm

.macro multiply_token token, multiply, offset
  .if \token % 2
    multiply_by z5, \token, \multiply, \offset
  .else
    multiply_by z4, \token, \multiply, \offset
  .endif
.endm

.macro multiply_by activation, token, multiply, offset
    ld1rw {\activation\().s}, all/z, [row\token, \offset]
    for_each_vector \multiply, \token, \activation
.endm

.macro all_words multiply, shift
    for_each_sum clear_sum
    count_words \shift
LOCAL(two_words)\@:
    one_word \multiply, 0
    subs count, count, 2
    b.lo LOCAL(no_words)\@
    one_word \multiply, 4
    for_each_token advance_row, 8
    b.ne LOCAL(two_words)\@
LOCAL(no_words)\@:
.endm

.macro multiply_floats part, token, activation
    fmla sum\token\()_\part\().s, all/m, z\part\().s, \activation\().s
.endm

.macro multiply_quads part, token, activation
    sdot sum\token\()_\part\().s, z\part\().b, \activation\().b
.endm

.macro f32_depths
    all_words multiply_floats, 0
.endm

.macro int8_depths
    all_words multiply_quads, 2
.endm

    sve_kernel SYMBOL(sve_f32), f32_depths, 6, biased=1
    sve_kernel SYMBOL(sve_int8), int8_depths, 6, add=add

// By `smmla`, two lines at a time. A pair's first registers hold the squares of the even features, and its second ones
// those of the odd.

    .arch armv8.2-a+sve+i8mm

pair0 .req z4
pair1 .req z5
pair2 .req z6

.macro load_pair pair, first, second, offset
    load_octets pair\pair, \first, \second, \offset
.endm

.macro multiply_pair pair, first, second, part
    smmla sum\first\()_\part\().s, z2.b, pair\pair\().b
    smmla sum\second\()_\part\().s, z3.b, pair\pair\().b
.endm

.macro multiply_octets part
    load_vector \part, z0, line
    load_vector \part, z1, other
    trn1 z2.s, z0.s, z1.s
    trn2 z3.s, z0.s, z1.s
    for_each_pair multiply_pair, \part
.endm

.macro int8_octets
    for_each_sum clear_sum
    count_words 3
LOCAL(next_octet)\@:
    add other, line, LINE
    for_each_pair load_pair, 0
    for_each_vector multiply_octets
    add line, line, 2 * LINE
    for_each_token advance_row, 8
    subs count, count, 1
    b.ne LOCAL(next_octet)\@
    for_each_pair part_pair, s
.endm

    sve_kernel SYMBOL(sve_i8mm_int8), int8_octets, 6, together=2, add=add
