// The kernels of sme_tiles.h for SME alone, which moves one vector at a time.

    .arch armv9-a+sme

#include "sme_tiles.h"

.macro write_columns
    st1w {za0v.s[slice_w, 0]}, all, [cursor]
    addvl cursor, cursor, 1
    add slice, slice, 1
.endm

.macro multiply_runs unused:vararg
.endm

    sme_kernels SYMBOL(sme_f32), SYMBOL(sme_bf16), SYMBOL(sme_int8)
