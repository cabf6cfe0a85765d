// The kernels of sme_tiles.h for SME2, which moves four vectors at a time. They are a file of their own because
// assemblers that know SME may not know SME2.

    .arch armv9-a+sme2

#include "sme_tiles.h"

// Four lines of each part: run<part>_<line>.
    name_row run0, z16, z17, z18, z19
    name_row run1, z20, z21, z22, z23
    name_row run2, z24, z25, z26, z27
    name_row run3, z28, z29, z30, z31

.macro write_columns
    ptrue pn12.s
    mova {z0.s - z3.s}, za0v.s[slice_w, 0:3]
    st1w {z0.s - z3.s}, pn12, [cursor]
    addvl cursor, cursor, 4
    add slice, slice, 4
.endm

// Sets a counter to all lanes if `spare` features are any, and to none otherwise. It leaves those past one more panel.
.macro count_run counter
    lsl other, spare, 6
    whilelt \counter\().s, xzr, other, vlx4
    sub spare, spare, LINE
.endm

.macro multiply_run part, multiply, size, line, activations
    outer_product \part, \multiply, \size, \activations, run\part\()_\line
.endm

// Takes four words at a time while `count` has them. Only at 512 bits are four vectors of weights contiguous.
.macro multiply_runs multiply, size
  .if SPAN == 1
    cmp lanes, LINE
    ccmp count, 4, 0b0000, eq // at other lengths, as if too few were left
    b.lo LOCAL(no_runs)\@
    ldr spare, [job, JOB_FEATURES]
    sub spare, spare, feature
    count_run pn8
    count_run pn9
    count_run pn10
    count_run pn11
    ptrue pn12.s
LOCAL(next_run)\@:
    ld1w {z4.s - z7.s}, pn12/z, [cursor]
    ld1w {z16.s - z19.s}, pn8/z, [part0, line, lsl 2]
    ld1w {z20.s - z23.s}, pn9/z, [part1, line, lsl 2]
    ld1w {z24.s - z27.s}, pn10/z, [part2, line, lsl 2]
    ld1w {z28.s - z31.s}, pn11/z, [part3, line, lsl 2]
    for_each_vector multiply_run, \multiply, \size, 0, z4
    for_each_vector multiply_run, \multiply, \size, 1, z5
    for_each_vector multiply_run, \multiply, \size, 2, z6
    for_each_vector multiply_run, \multiply, \size, 3, z7
    addvl cursor, cursor, 4
    add line, line, 4 * LINE
    sub count, count, 4
    cmp count, 4
    b.hs LOCAL(next_run)\@
LOCAL(no_runs)\@:
  .endif
.endm

    sme_kernels SYMBOL(sme2_f32), SYMBOL(sme2_bf16), SYMBOL(sme2_int8)
