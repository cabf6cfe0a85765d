// A tile of 16 features by 6 tokens on packed panels, scheduled for the in-order Cortex-A53 and A55.
// It takes a job of any size. A "depth" here is a word: one f32, in a fused chain, or a quad of i8.
//
// On those cores a 128-bit load stops the multiplications for two cycles. So each vector arrives in halves: `ldr d`
// fetches the lower, `ldr x` the upper, and `ins` joins them.
// - The A55 issues any one of the three beside a multiplication, for free.
// - The A53 does so only for `ldr x`. An `ldr d` takes a cycle, which it shares with the `ins` of the vector before.
//   It also waits if an `fmla` issued four cycles before it, so loads come in one run, three `fmla` apart.

#include "assembly.h"

#define TILE_FEATURES 16
#define TILE_TOKENS 6
#define LINE 64 // bytes: one depth of a panel, or one token's sums

// Prefetch distances, in bytes.
.equ WEIGHTS_PREFETCH, 512
.equ ROWS_PREFETCH, 128

job          .req x0
panels       .req x1
row0         .req x2  // the activations of each token of the tile
sums         .req x3  // those of the tile's first token, from the job's first feature
row1         .req x4
row2         .req x5
row3         .req x6
row4         .req x7
row5         .req x8
weights      .req x9  // the panel, at the current depth
along        .req x10 // the current depth, as bytes along a row
prefetch     .req x11
count        .req x13
feature      .req x14 // the tile's first
tokens_left  .req x15
stride       .req x16
target       .req x17

// The half of each operand that waits for its `ins`. Operands that are loaded one after the other do not share one.
.irp operand, 1, 2, 4, 6
    upper\operand .req x12
.endr
.irp operand, 0, 3, 5, 7
    upper\operand .req x17
.endr

// The registers of the depth loop are free while a tile is stored.
lanes        .req x9
lane         .req x10
spilled      .req x11
accumulate   .req w12

// v0 to v7 hold operands, and v8 to v31 the sums: sum<token>_<vector>.
.macro name_sums token, a, b, c, d
    sum\token\()_0 .req \a
    sum\token\()_1 .req \b
    sum\token\()_2 .req \c
    sum\token\()_3 .req \d
.endm
    name_sums 0, v8, v9, v10, v11
    name_sums 1, v12, v13, v14, v15
    name_sums 2, v16, v17, v18, v19
    name_sums 3, v20, v21, v22, v23
    name_sums 4, v24, v25, v26, v27
    name_sums 5, v28, v29, v30, v31

// Calls a macro with each of a token's sums, and with the register of v0 to v3 that lines up with it.
.macro for_each_sum token, action, operand
    \action sum\token\()_0, v0, \operand
    \action sum\token\()_1, v1, \operand
    \action sum\token\()_2, v2, \operand
    \action sum\token\()_3, v3, \operand
.endm

.macro clear sum, unused:vararg
    movi \sum\().16b, 0
.endm

// Each kernel sets INTEGERS and A55 before it expands these macros.
.macro add_product sum, vector, activations, index=0
  .if INTEGERS
    sdot \sum\().4s, \vector\().16b, \activations\().4b[\index]
  .else
    fmla \sum\().4s, \vector\().4s, \activations\().s[\index]
  .endif
.endm

.macro add_earlier sum, vector, unused
  .if INTEGERS
    add \sum\().4s, \vector\().4s, \sum\().4s
  .else
    fadd \sum\().4s, \vector\().4s, \sum\().4s
  .endif
.endm

.macro store_sums token, address:vararg
    st1 {sum\token\()_0.4s, sum\token\()_1.4s, sum\token\()_2.4s, sum\token\()_3.4s}, \address
.endm

// One multiplication. A register of activations holds two depths of a pair of tokens; v7 has tokens 4 and 5.
.macro product token, depth, vector, w, pair01, pair23
  .if \token < 2
    add_product sum\token\()_\vector, v\w, v\pair01, (2 * \token + \depth)
  .elseif \token < 4
    add_product sum\token\()_\vector, v\w, v\pair23, (2 * \token - 4 + \depth)
  .else
    add_product sum\token\()_\vector, v\w, v7, (2 * \token - 8 + \depth)
  .endif
.endm

.macro unless_blank operand, instruction:vararg
  .ifnb \operand
    \instruction
  .endif
.endm

// Multiplies three tokens by one vector of weights, which is in register `w`. Meanwhile it completes register `join`,
// and either starts register `fill` from the addresses `low` and `high`, or issues `first` and `second`.
.macro block a, b, c, depth, vector, w, pair01, pair23, join, fill, low, high, first, second
  .if !A55
    unless_blank \fill, ldr d\fill, \low
    unless_blank \join, ins v\join\().d[1], upper\join
  .endif
    product \a, \depth, \vector, \w, \pair01, \pair23
    unless_blank \fill, ldr upper\fill, \high
    \first
    product \b, \depth, \vector, \w, \pair01, \pair23
  .if A55
    unless_blank \fill, ldr d\fill, \low
  .endif
    \second
    product \c, \depth, \vector, \w, \pair01, \pair23
  .if A55
    unless_blank \join, ins v\join\().d[1], upper\join
  .endif
.endm

// Two depths: 48 multiplications, and on the A53 12 cycles of loads. It starts with the first weights in v0 and v1,
// tokens 0 to 3 in `p` and `q`, and v7 waiting for its upper half. It leaves the same for the next two depths, with
// `r` and `s` in place of `p` and `q`. Tokens 4 and 5 start late and end early, since v7 has no second register.
.macro two_depths p, q, r, s, fetch0, fetch1, fetch2
    //    tokens   d  v  w   pairs   join fill low               high
    block 0, 1, 2, 0, 0, 0,  \p, \q, 7,   2,   "[weights, 32]",  "[weights, 40]"
    block 0, 1, 2, 0, 1, 1,  \p, \q, 2,   \r,  "[weights, 48]",  "[weights, 56]"
    block 3, 4, 5, 0, 0, 0,  \p, \q, \r,  \s,  "[weights, 64]",  "[weights, 72]"
    block 3, 4, 5, 0, 1, 1,  \p, \q, \s,  0,   "[weights, 80]",  "[weights, 88]"
    block 0, 1, 2, 0, 2, 2,  \p, \q, 0,   1,   "[weights, 96]",  "[weights, 104]"
    block 3, 4, 5, 0, 2, 2,  \p, \q, first="add along, along, 8", second="prfm pldl1keep, [weights, WEIGHTS_PREFETCH]"
    block 0, 1, 2, 0, 3, \r, \p, \q, first="add prefetch, along, ROWS_PREFETCH", second="add weights, weights, 128"
    block 3, 4, 5, 0, 3, \r, \p, \q, first="sub count, count, 2", \
        second="prfm pldl1keep, [weights, WEIGHTS_PREFETCH - 64]"
    block 0, 1, 2, 1, 0, \s, \p, \q, first="cmp count, 4", second="prfm pldl1keep, [\fetch0, prefetch]"
    block 3, 4, 5, 1, 0, \s, \p, \q, 1, \
        first="prfm pldl1keep, [\fetch1, prefetch]", second="prfm pldl1keep, [\fetch2, prefetch]"
    block 0, 1, 2, 1, 1, 0,  \p, \q, ,    2,   "[weights, -16]", "[weights, -8]"
    block 3, 4, 5, 1, 1, 0,  \p, \q, 2,   \r,  "[row0, along]",  "[row1, along]"
    block 0, 1, 2, 1, 2, 1,  \p, \q, \r,  \s,  "[row2, along]",  "[row3, along]"
    block 3, 4, 5, 1, 2, 1,  \p, \q, \s,  0,   "[weights]",      "[weights, 8]"
    block 3, 4, 5, 1, 3, 2,  \p, \q, 0,   1,   "[weights, 16]",  "[weights, 24]"
    block 0, 1, 2, 1, 3, 2,  \p, \q, 1,   7,   "[row4, along]",  "[row5, along]"
.endm

// A tile that lacks tokens repeats its last one, whose extra sums are never stored.
.macro next_row row, previous, token
    cmp tokens_left, \token
    csel \row, stride, xzr, hi
    add \row, \row, \previous
.endm

.macro kernel name, a55, integers
    .set A55, \a55
    .set INTEGERS, \integers
    begin_function \name, (TILE_TOKENS * LINE)
    ldr tokens_left, [job, JOB_TOKENS]
  .if INTEGERS // A job lies within one block, whose header is for other kernels.
    ldrb w9, [job, JOB_BLOCK_HEADER]
    add panels, panels, x9, lsl 4
  .endif

LOCAL(next_tokens_\name):
    ldr stride, [job, JOB_ACTIVATION_STRIDE]
    next_row row1, row0, 1
    next_row row2, row1, 2
    next_row row3, row2, 3
    next_row row4, row3, 4
    next_row row5, row4, 5
    mov feature, 0

LOCAL(next_panel_\name):
    ldr stride, [job, JOB_WEIGHT_STRIDE]
    lsr weights, feature, 4
    madd weights, weights, stride, panels
    ldr count, [job, JOB_DEPTH]
  .if INTEGERS
    add count, count, 3
    lsr count, count, 2
  .endif
    mov along, 0
  .irp token, 0, 1, 2, 3, 4, 5
    for_each_sum \token, clear
  .endr

    // Two depths load the start of the next two, so they run only while four are left.
    cmp count, 4
    b.lo LOCAL(last_depths_\name)
    ldp q0, q1, [weights]
    ldr d3, [row0]
    ld1 {v3.d}[1], [row1]
    ldr d4, [row2]
    ld1 {v4.d}[1], [row3]
    ldr d7, [row4]
    ldr upper7, [row5]
LOCAL(four_depths_\name):
    two_depths 3, 4, 5, 6, row0, row1, row2
    b.lo LOCAL(last_depths_\name)
    two_depths 5, 6, 3, 4, row3, row4, row5
    b.hs LOCAL(four_depths_\name)

LOCAL(last_depths_\name): // one to three of them
    ld1 {v0.4s, v1.4s, v2.4s, v3.4s}, [weights], LINE
    ldr s4, [row0, along]
    ldr s5, [row1, along]
    ldr s6, [row2, along]
    ldr s7, [row3, along]
    for_each_sum 0, add_product, v4
    for_each_sum 1, add_product, v5
    ldr s4, [row4, along]
    ldr s5, [row5, along]
    for_each_sum 2, add_product, v6
    for_each_sum 3, add_product, v7
    for_each_sum 4, add_product, v4
    for_each_sum 5, add_product, v5
    add along, along, 4
    subs count, count, 1
    b.ne LOCAL(last_depths_\name)

    ldr lanes, [job, JOB_FEATURES]
    ldr stride, [job, JOB_SUM_STRIDE]
    ldrb accumulate, [job, JOB_ACCUMULATE]
    add target, sums, feature, lsl 2
    sub lanes, lanes, feature
    cmp lanes, TILE_FEATURES
    b.lo LOCAL(part_of_panel_\name)

  .irp token, 0, 1, 2, 3, 4, 5
    cbz accumulate, 1f
    ld1 {v0.4s, v1.4s, v2.4s, v3.4s}, [target]
    for_each_sum \token, add_earlier
1:  store_sums \token, [target], stride
    cmp tokens_left, \token + 1
    b.eq LOCAL(panel_done_\name)
  .endr
LOCAL(panel_done_\name):
    add feature, feature, TILE_FEATURES
    cmp lanes, TILE_FEATURES
    b.hi LOCAL(next_panel_\name)
    b LOCAL(tokens_done_\name)

LOCAL(part_of_panel_\name): // Its sums go through the stack, one at a time.
    mov spilled, sp
  .irp token, 0, 1, 2, 3, 4, 5
    store_sums \token, [spilled], LINE
  .endr
    mov spilled, sp
    mov count, 0
LOCAL(next_spilled_token_\name):
    mov lane, 0
LOCAL(next_lane_\name):
    ldr s0, [spilled, lane, lsl 2]
    cbz accumulate, 1f
    ldr s1, [target, lane, lsl 2]
    add_earlier v0, v1
1:  str s0, [target, lane, lsl 2]
    add lane, lane, 1
    cmp lane, lanes
    b.lo LOCAL(next_lane_\name)
    add spilled, spilled, LINE
    add target, target, stride
    add count, count, 1
    cmp count, tokens_left
    ccmp count, TILE_TOKENS, 0b0010, lo // if no token is left, as if the tile were done
    b.lo LOCAL(next_spilled_token_\name)

LOCAL(tokens_done_\name):
    mov count, TILE_TOKENS
    madd sums, stride, count, sums
    ldr stride, [job, JOB_ACTIVATION_STRIDE]
    add row0, row5, stride
    subs tokens_left, tokens_left, TILE_TOKENS
    b.hi LOCAL(next_tokens_\name)
    end_function \name, (TILE_TOKENS * LINE)
.endm

    kernel SYMBOL(a53_f32_16x6), a55=0, integers=0
    kernel SYMBOL(a55_f32_16x6), a55=1, integers=0
    .arch armv8.2-a+dotprod
    kernel SYMBOL(a55_int8_16x6), a55=1, integers=1
