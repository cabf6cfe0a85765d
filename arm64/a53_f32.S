// An f32 tile of 16 features by 6 tokens on packed panels, scheduled for the in-order Cortex-A53.
// It takes a job of any size, and each sum is one fused chain in depth order.
//
// On that core a 128-bit load stops the multiply-adds for two cycles. So each vector arrives in halves:
// - `ldr d` fetches the lower half. It takes a cycle, which it shares with the `ins` of the vector before.
// - `ldr x` fetches the upper half beside an `fmla`, for free.
// - `ins` joins them, three `fmla` later.
// A vector load also waits if an `fmla` issued four cycles before it, so loads come in one run, three `fmla` apart.

#include "assembly.h"

#define TILE_FEATURES 16
#define TILE_TOKENS 6
#define LINE 64 // bytes: one depth of a panel, or one token's sums

// How far ahead data is prefetched, in bytes.
.equ WEIGHTS_AHEAD, 512
.equ ROWS_AHEAD, 128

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
ahead        .req x11
upper        .req x12 // the half of a vector that waits for its `ins`
count        .req x13
feature      .req x14 // the tile's first
tokens_left  .req x15
stride       .req x16
target       .req x17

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

.macro add_product sum, vector, activation
    fmla \sum\().4s, \vector\().4s, \activation\().s[0]
.endm

.macro add_earlier sum, vector, unused
    fadd \sum\().4s, \vector\().4s, \sum\().4s
.endm

.macro store_sums token, address:vararg
    st1 {sum\token\()_0.4s, sum\token\()_1.4s, sum\token\()_2.4s, sum\token\()_3.4s}, \address
.endm

// One multiply-add. A register of activations holds two depths of a pair of tokens; v7 has tokens 4 and 5.
.macro product token, depth, vector, w, pair01, pair23
  .if \token < 2
    fmla sum\token\()_\vector\().4s, v\w\().4s, v\pair01\().s[2 * \token + \depth]
  .elseif \token < 4
    fmla sum\token\()_\vector\().4s, v\w\().4s, v\pair23\().s[2 * (\token - 2) + \depth]
  .else
    fmla sum\token\()_\vector\().4s, v\w\().4s, v7.s[2 * (\token - 4) + \depth]
  .endif
.endm

// Multiplies three tokens by one vector of weights, which is in register `w`. Meanwhile it completes register `join`,
// starts register `fill` from the addresses `low` and `high`, and issues `also`.
.macro block a, b, c, depth, vector, w, pair01, pair23, join, fill, low, high, also
  .ifnb \fill
    ldr d\fill, \low
  .endif
  .ifnb \join
    ins v\join\().d[1], upper
  .endif
    product \a, \depth, \vector, \w, \pair01, \pair23
  .ifnb \fill
    ldr upper, \high
  .endif
    product \b, \depth, \vector, \w, \pair01, \pair23
    \also
    product \c, \depth, \vector, \w, \pair01, \pair23
.endm

// Two depths: 48 multiply-adds and 12 cycles of loads. It starts with the first weights in v0 and v1, tokens 0 to 3
// in `p` and `q`, and v7 waiting for its upper half. It leaves the same for the next two depths, with `r` and `s` in
// place of `p` and `q`. The last vector takes its tokens in another order, to free v7 early.
.macro two_depths p, q, r, s, fetch0, fetch1, fetch2
    //    tokens   d  v  w   pairs   join fill low               high
    block 0, 1, 2, 0, 0, 0,  \p, \q, 7,   2,   "[weights, 32]",  "[weights, 40]",  "add along, along, 8"
    block 3, 4, 5, 0, 0, 0,  \p, \q, 2,   \r,  "[weights, 48]",  "[weights, 56]",  "add ahead, along, ROWS_AHEAD"
    block 0, 1, 2, 0, 1, 1,  \p, \q, \r,  \s,  "[weights, 64]",  "[weights, 72]"
    block 3, 4, 5, 0, 1, 1,  \p, \q, \s,  0,   "[weights, 80]",  "[weights, 88]"
    block 0, 1, 2, 0, 2, 2,  \p, \q, 0,   1,   "[weights, 96]",  "[weights, 104]"
    block 3, 4, 5, 0, 2, 2,  \p, \q, also="prfm pldl1keep, [weights, WEIGHTS_AHEAD]"
    block 0, 1, 2, 0, 3, \r, \p, \q, also="prfm pldl1keep, [weights, WEIGHTS_AHEAD + 64]"
    block 3, 4, 5, 0, 3, \r, \p, \q, also="prfm pldl1keep, [\fetch0, ahead]"
    block 0, 1, 2, 1, 0, \s, \p, \q, also="prfm pldl1keep, [\fetch1, ahead]"
    block 3, 4, 5, 1, 0, \s, \p, \q, 1,   also="prfm pldl1keep, [\fetch2, ahead]"
    block 0, 1, 2, 1, 1, 0,  \p, \q, ,    2,   "[weights, 112]", "[weights, 120]", "add weights, weights, 128"
    block 3, 4, 5, 1, 1, 0,  \p, \q, 2,   \r,  "[row0, along]",  "[row1, along]",  "sub count, count, 2"
    block 0, 1, 2, 1, 2, 1,  \p, \q, \r,  \s,  "[row2, along]",  "[row3, along]",  "cmp count, 4"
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

    begin_function SYMBOL(a53_f32_16x6), (TILE_TOKENS * LINE)
    ldr tokens_left, [job, JOB_TOKENS]

LOCAL(next_tokens):
    ldr stride, [job, JOB_ACTIVATION_STRIDE]
    next_row row1, row0, 1
    next_row row2, row1, 2
    next_row row3, row2, 3
    next_row row4, row3, 4
    next_row row5, row4, 5
    mov feature, 0

LOCAL(next_panel):
    ldr stride, [job, JOB_WEIGHT_STRIDE]
    lsr weights, feature, 4
    madd weights, weights, stride, panels
    ldr count, [job, JOB_DEPTH]
    mov along, 0
  .irp token, 0, 1, 2, 3, 4, 5
    for_each_sum \token, clear
  .endr

    // Two depths load the start of the next two, so they run only while four are left.
    cmp count, 4
    b.lo LOCAL(last_depths)
    ldp q0, q1, [weights]
    ldr d3, [row0]
    ld1 {v3.d}[1], [row1]
    ldr d4, [row2]
    ld1 {v4.d}[1], [row3]
    ldr d7, [row4]
    ldr upper, [row5]
LOCAL(four_depths):
    two_depths 3, 4, 5, 6, row0, row1, row2
    b.lo LOCAL(last_depths)
    two_depths 5, 6, 3, 4, row3, row4, row5
    b.hs LOCAL(four_depths)

LOCAL(last_depths): // one to three of them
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
    b.ne LOCAL(last_depths)

    // The registers of the depth loop are free until the next panel.
lanes        .req x9
lane         .req x10
spilled      .req x11
accumulate   .req w12

    ldr lanes, [job, JOB_FEATURES]
    ldr stride, [job, JOB_SUM_STRIDE]
    ldrb accumulate, [job, JOB_ACCUMULATE]
    add target, sums, feature, lsl 2
    sub lanes, lanes, feature
    cmp lanes, TILE_FEATURES
    b.lo LOCAL(part_of_panel)

  .irp token, 0, 1, 2, 3, 4, 5
    cbz accumulate, 1f
    ld1 {v0.4s, v1.4s, v2.4s, v3.4s}, [target]
    for_each_sum \token, add_earlier
1:  store_sums \token, [target], stride
    cmp tokens_left, \token + 1
    b.eq LOCAL(panel_done)
  .endr
LOCAL(panel_done):
    add feature, feature, TILE_FEATURES
    cmp lanes, TILE_FEATURES
    b.hi LOCAL(next_panel)
    b LOCAL(tokens_done)

LOCAL(part_of_panel): // Its sums go through the stack, one at a time.
    mov spilled, sp
  .irp token, 0, 1, 2, 3, 4, 5
    store_sums \token, [spilled], LINE
  .endr
    mov spilled, sp
    mov count, 0
LOCAL(next_spilled_token):
    mov lane, 0
LOCAL(next_lane):
    ldr s0, [spilled, lane, lsl 2]
    cbz accumulate, 1f
    ldr s1, [target, lane, lsl 2]
    fadd s0, s1, s0
1:  str s0, [target, lane, lsl 2]
    add lane, lane, 1
    cmp lane, lanes
    b.lo LOCAL(next_lane)
    add spilled, spilled, LINE
    add target, target, stride
    add count, count, 1
    cmp count, tokens_left
    ccmp count, TILE_TOKENS, 0b0010, lo // if no token is left, as if the tile were done
    b.lo LOCAL(next_spilled_token)

LOCAL(tokens_done):
    mov count, TILE_TOKENS
    madd sums, stride, count, sums
    ldr stride, [job, JOB_ACTIVATION_STRIDE]
    add row0, row5, stride
    subs tokens_left, tokens_left, TILE_TOKENS
    b.hi LOCAL(next_tokens)
    end_function SYMBOL(a53_f32_16x6), (TILE_TOKENS * LINE)
