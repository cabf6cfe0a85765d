// The inner loops of block formats on the Cortex-A55: one vector of a signed panel by eight tokens, for up to 256
// depths. `signed/a55.rs` stages their activations and has the loops around them.
//
// The core issues one 64-bit load, `ins` or integer instruction beside each vector instruction, and nearly every such
// slot here is taken. A 128-bit load would stop it for two cycles.

#include "assembly.h"

    .arch armv8.2-a+dotprod

.equ LINE, 64 // bytes: one quad of a panel, or one field of its header
.equ RUN, 128 // 16 depths of eight tokens
.equ BIASES, 2 * RUN // where they lie in a one-level record, after its quants
.equ RECORD, BIASES + 32
#define TOKENS 0_0, 0_1, 0_2, 0_3, 1_0, 1_1, 1_2, 1_3

weights .req x0 // the vector's first quad of the current 32 depths
staged  .req x1
count   .req x2 // of 32 depths
results .req x3
factors .req x4
step    .req x5
stride  .req x6
upper   .req x7 // the half of a register of weights that waits for its `ins`
factor_upper .req x8

.macro name alias, number
    \alias .req v\number
    \alias\()_d .req d\number
.endm

// Tokens go in two halves of four. Each has a register of eight activations, a sum and a total.
.macro name_token half, token, activations, sum, total
    name activations\half\()_\token, \activations
    name sum\half\()_\token, \sum
    name total\half\()_\token, \total
.endm
    name_token 0, 0, 0, 16, 24
    name_token 0, 1, 1, 17, 25
    name_token 0, 2, 2, 18, 26
    name_token 0, 3, 3, 19, 27
    name_token 1, 0, 4, 20, 28
    name_token 1, 1, 5, 21, 29
    name_token 1, 2, 6, 22, 30
    name_token 1, 3, 7, 23, 31
    // The two quads of an even octet of depths, and of an odd one.
    name even0, 8
    name even1, 9
    name odd0, 10
    name odd1, 11
    name factor, 12
    name minus_one, 13
    name biases0, 14 // of two tokens each
    name biases1, 15

.macro product half, token, octet, quad
    sdot sum\half\()_\token\().4s, \octet\quad\().16b, activations\half\()_\token\().4b[\quad]
.endm

// Multiplies four tokens by an octet. Meanwhile it loads the `other` half's activations from `at`, and register
// `fill` from the quad at `line`, and issues `also`.
.macro half_octet half, other, octet, at, fill, line, also
    product \half, 0, \octet, 0
    ldr upper, [weights, \line * LINE + 8]
    product \half, 1, \octet, 0
    ldr \fill\()_d, [weights, \line * LINE]
    product \half, 2, \octet, 0
    ldr activations\other\()_0_d, [staged, \at]
    product \half, 3, \octet, 0
    ldr activations\other\()_1_d, [staged, \at + 16]
    product \half, 0, \octet, 1
    ldr activations\other\()_2_d, [staged, \at + 32]
    product \half, 1, \octet, 1
    ldr activations\other\()_3_d, [staged, \at + 48]
    product \half, 2, \octet, 1
    ins \fill\().d[1], upper
    product \half, 3, \octet, 1
    \also
.endm

// 16 depths, whose activations are `at` and whose weights start at `line`, and four more instructions. It loads the
// start of the next 16, from `next_at` and `next_line`.
.macro run at, line, next_at, next_line, a, b, c, d
    half_octet 0, 1, even, (\at + 64), odd0, (\line + 2), "\a"
    half_octet 1, 0, even, (\at + 8), odd1, (\line + 3), "\b"
    half_octet 0, 1, odd, (\at + 72), even0, (\next_line), "\c"
    half_octet 1, 0, odd, (\next_at), even1, (\next_line + 1), "\d"
.endm

.macro clear register
    movi \register\().2d, 0
.endm

// Loads what the first run starts with. The last loads its own first weights again, since no more follow.
.macro begin_loop name, lines
    begin_function \name, 0
    ldr q8, [weights]
    ldr q9, [weights, LINE]
    ldr activations0_0_d, [staged]
    ldr activations0_1_d, [staged, 16]
    ldr activations0_2_d, [staged, 32]
    ldr activations0_3_d, [staged, 48]
    mov stride, \lines * LINE
  .irp token, TOKENS
    clear total\token
  .endr
.endm

.macro end_loop name
    st1 {v24.4s, v25.4s, v26.4s, v27.4s}, [results], 64
    st1 {v28.4s, v29.4s, v30.4s, v31.4s}, [results]
    end_function \name, 0
.endm

// One-level formats. Sums start from the bits of their token's bias, which a load with no offset spreads over the
// lanes. So each token has a pointer, to the bias of its next record.
.macro name_biases half, a, b, c, d
    bias\half\()_0 .req \a
    bias\half\()_1 .req \b
    bias\half\()_2 .req \c
    bias\half\()_3 .req \d
.endm
    name_biases 0, x9, x10, x11, x12
    name_biases 1, x13, x14, x15, x16

.macro fold_and_restart total, sum, bias
    fmla \total\().4s, \sum\().4s, factor.4s
    ld1r {\sum\().4s}, [\bias]
.endm

// Takes the biases off four tokens' sums beside four more instructions, folds them, and starts them again.
.macro fold half, a, b, c, d
    fmla sum\half\()_0.4s, minus_one.4s, biases0.s[0]
    \a
    fmla sum\half\()_1.4s, minus_one.4s, biases0.s[1]
    \b
    fmla sum\half\()_2.4s, minus_one.4s, biases1.s[0]
    \c
    fmla sum\half\()_3.4s, minus_one.4s, biases1.s[1]
    \d
  .irp token, \half\()_0, \half\()_1, \half\()_2, \half\()_3
    fold_and_restart total\token, sum\token, bias\token
  .endr
.endm

    begin_loop SYMBOL(a55_one_level), 9
    fmov minus_one.4s, -1.0
  .irp token, 0, 1, 2, 3
    add bias0_\token, staged, BIASES + 4 * \token
    add bias1_\token, staged, BIASES + 16 + 4 * \token
    ld1r {sum0_\token\().4s}, [bias0_\token]
    ld1r {sum1_\token\().4s}, [bias1_\token]
  .endr
LOCAL(next_record):
    subs count, count, 1
    csel step, stride, xzr, ne
    run 0, 0, RUN, 4, "ldr factor_upper, [weights, 8 - LINE]", "ldr factor_d, [weights, -LINE]", \
        "ins factor.d[1], factor_upper", "ldr biases0_d, [staged, BIASES]"
    run RUN, 4, RECORD, 0, "ldr biases1_d, [staged, BIASES + 8]", "add weights, weights, step", \
        "add bias0_0, bias0_0, RECORD", "add bias0_1, bias0_1, RECORD"
    add bias0_2, bias0_2, RECORD
    fold 0, "add bias0_3, bias0_3, RECORD", "ldr biases0_d, [staged, BIASES + 16]", \
        "add bias1_0, bias1_0, RECORD", "ldr biases1_d, [staged, BIASES + 24]"
    fold 1, "add bias1_1, bias1_1, RECORD", "add bias1_2, bias1_2, RECORD", \
        "add bias1_3, bias1_3, RECORD", "add staged, staged, RECORD"
    b.ne LOCAL(next_record)
    end_loop SYMBOL(a55_one_level)

// Two-level formats. Sums run on, and count after each group by its entry in `factors`.
.macro count_sum total, sum, also
    mla \total\().4s, \sum\().4s, factor.4s
    \also
.endm

.macro count_sums a, b
    count_sum total0_0, sum0_0, "\a"
    count_sum total0_1, sum0_1, "\b"
  .irp token, 0_2, 0_3, 1_0, 1_1, 1_2, 1_3
    count_sum total\token, sum\token
  .endr
.endm

.macro two_level name, group
    begin_loop \name, 8
  .irp token, TOKENS
    clear sum\token
  .endr
    subs count, count, 1
LOCAL(next_runs_\group):
    run 0, 0, RUN, 4, "ldr factor_upper, [factors, 8]", "ldr factor_d, [factors]", \
        "ins factor.d[1], factor_upper", "csel step, stride, xzr, ne"
  .if \group == 16
    count_sums "ldr factor_upper, [factors, 24]"
    run RUN, 4, (2 * RUN), 0, "ldr factor_d, [factors, 16]", "add weights, weights, step", \
        "ins factor.d[1], factor_upper", "add factors, factors, 32"
  .else
    run RUN, 4, (2 * RUN), 0, "add factors, factors, 16", "add weights, weights, step"
  .endif
    count_sums "add staged, staged, 2 * RUN", "subs count, count, 1"
    b.hs LOCAL(next_runs_\group)
    end_loop \name
.endm

    two_level SYMBOL(a55_two_level_16), 16
    two_level SYMBOL(a55_two_level_32), 32
