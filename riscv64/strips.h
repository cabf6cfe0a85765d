// The frame of the kernels whose vectors run across features, at any vector length.
//
// A job is cut into strips, as wide as a group of four registers: 16 features at 128 bits, 32 at 256, and 64 from 512.
// Each token's sums are one group. So the arithmetic is the same at every length, and edges only shorten the vectors.
// What differs is how a line from each of a strip's panels gets into one group.

#include "assembly.h"

#define feature     t1 // the strip's first
#define tokens_left t2
#define panel0      t3 // the next line of each panel
#define panel1      t4
#define panel2      t5
#define panel3      t6

// On columns, in place of the panels.
#define column          t3
#define weight_step     t4
#define activation_step t5

// After the depth loop.
#define target     t3
#define sum_stride t4
#define addend     t5

.equ FRAME, 96
.equ WEIGHTS_PREFETCH, 512 // bytes

// Calls a macro with each token's number, its sums, the address of its next activation, and a float and an integer
// register for that activation. The sixth token has no integer, and its sums take registers that integers need.
.macro each_token action, arguments:vararg
    if_below TOKENS, \action, 0, v12, s1, ft0, s7, \arguments
    if_below TOKENS, \action, 1, v16, s2, ft1, s8, \arguments
    if_below TOKENS, \action, 2, v20, s3, ft2, s9, \arguments
    if_below TOKENS, \action, 3, v24, s4, ft3, s10, \arguments
    if_below TOKENS, \action, 4, v28, s5, ft4, s11, \arguments
    if_below TOKENS, \action, 5, v8, s6, ft5, none, \arguments
.endm

// Loaders bring the next line of the strip into the group that starts at `a`, whose other registers follow. They work
// in up to four parts, which a loop may spread among its arithmetic, or run all at once.
.equ ALL_PARTS, -1
#define IS_PART(number) (\part == number || \part == ALL_PARTS)

.macro load_column part, a, unused:vararg
  .if IS_PART(0)
    vle32.v \a, (column)
    add column, column, weight_step
  .endif
.endm

.macro next_line panels:vararg
  .irp panel, \panels
    ori zero, \panel, WEIGHTS_PREFETCH | 1 // prefetch.r, which older assemblers lack and older cores ignore
    addi \panel, \panel, LINE
  .endr
.endm

.macro load_line part, number, instruction, register, panel
  .if IS_PART(\number)
    \instruction \register, (\panel)
    next_line \panel
  .endif
.endm

.macro load_one_panel part, a, unused:vararg
    load_line \part, 0, vle32.v, \a, panel0
.endm

.macro load_at_256 part, a, b, c, d
    load_line \part, 0, vl2re32.v, \a, panel0
    load_line \part, 2, vl2re32.v, \c, panel1
.endm

.macro load_at_512 part, a, b, c, d
    load_line \part, 0, vl1re32.v, \a, panel0
    load_line \part, 1, vl1re32.v, \b, panel1
    load_line \part, 2, vl1re32.v, \c, panel2
    load_line \part, 3, vl1re32.v, \d, panel3
.endm

// Two panels share a register. The odd one is loaded from a line too early, under a mask that skips that line.
.macro load_from_1024 part, a, b, unused:vararg
  .if IS_PART(0)
    vsetvli zero, scratch, e32, m1, ta, ma
    vle32.v \a, (panel1), v0.t
    vle32.v \b, (panel3), v0.t
    vsetivli zero, PANEL, e32, m1, tu, ma
    vle32.v \a, (panel0)
    vle32.v \b, (panel2)
    vsetvl zero, lanes, vector_type
    next_line panel0, panel1, panel2, panel3
  .endif
.endm

// A strip that lacks a panel repeats the one before, in lanes that are not in use.
.macro following_panel panel, previous, first_lane
    sltiu \panel, lanes, \first_lane + 1
    addi \panel, \panel, -1
    and \panel, \panel, scratch
    add \panel, \panel, \previous
.endm

// Sums a strip of panels, with the macro `depth_loop`. That is given a loader, and four registers besides v4 to v7.
.macro sum_panels depth_loop
    ld scratch, JOB_WEIGHT_STRIDE(job)
    srli panel0, feature, 4
    mul panel0, panel0, scratch
    add panel0, panel0, weights
    sltiu panel1, lanes, PANEL + 1
    beqz panel1, .Lseveral_panels\@
    \depth_loop load_one_panel, v0, v1, v2, v3
    j .Lsummed\@

.Lseveral_panels\@:
    following_panel panel1, panel0, PANEL
    following_panel panel2, panel1, 2 * PANEL
    following_panel panel3, panel2, 3 * PANEL
    li scratch, 512 / 8
    beq register_bytes, scratch, .Lat_512\@
    bgtu register_bytes, scratch, .Lfrom_1024\@
    \depth_loop load_at_256, v0, v1, v2, v3
    j .Lsummed\@
.Lat_512\@:
    \depth_loop load_at_512, v0, v1, v2, v3
    j .Lsummed\@

.Lfrom_1024\@: // Groups have at most two registers, so the loop can spare v0 for the mask.
    addi panel1, panel1, -LINE
    addi panel3, panel3, -LINE
    li scratch, 2 * PANEL
    vid.v v4
    vmsgtu.vi v0, v4, PANEL - 1
    \depth_loop load_from_1024, v2, v3, v1, none
.Lsummed\@:
.endm

// The widest strip of panels. Past 1,024 bits, the second register of a group no longer starts at the third panel.
.macro panel_strip_limit
    li scratch, 1024 / 8
    sltu scratch, scratch, register_bytes
    li count, 4 * PANEL
    srl count, count, scratch
    at_most lanes, count
.endm

.macro move_saved token, sum, row, float, integer, instruction, integers
    move_register \instruction, \row, 16 * \token
  .if \integers
    move_register \instruction, \integer, 16 * \token + 8
  .endif
.endm

.macro move_register instruction, register, at
    \instruction \register, \at(sp)
  .ifc \instruction, sd
    .cfi_rel_offset \register, \at
  .else
    .cfi_restore \register
  .endif
.endm

.macro start_token token, sum, row, unused:vararg
    vmv.v.i \sum, 0
    mv \row, panel0
    add panel0, panel0, scratch
.endm

.macro add_earlier token, sum, row, float, integer, addition
    vle32.v v4, (addend)
    add addend, addend, sum_stride
    \addition \sum, v4, \sum
.endm

.macro store_sums token, sum, unused:vararg
    vse32.v \sum, (target)
    add target, target, sum_stride
.endm

// A whole function, for jobs of any width in tiles of TOKENS. The macro `sum_strip` leaves `lanes` elements of 32
// bits set, and `limit` may narrow a strip beforehand.
.macro strips sum_strip, limit, addition, integers=0
    addi sp, sp, -FRAME
    .cfi_def_cfa_offset FRAME
    each_token move_saved, sd, \integers
    csrr register_bytes, vlenb
    ld tokens_left, JOB_TOKENS(job)

.Lnext_tokens\@:
    li feature, 0
    ld lanes, JOB_FEATURES(job)
.Lnext_strip\@:
    at_most lanes, register_bytes // Four registers hold as many lanes as one has bytes.
    \limit
    fit_group
    ld count, JOB_DEPTH(job)
    ld scratch, JOB_ACTIVATION_STRIDE(job)
    mv panel0, activations
    each_token start_token

    \sum_strip

    slli target, feature, 2
    add target, target, sums
    ld sum_stride, JOB_SUM_STRIDE(job)
    lbu scratch, JOB_ACCUMULATE(job)
    beqz scratch, .Lstore\@
    mv addend, target
    each_token add_earlier, \addition
.Lstore\@:
    each_token store_sums
    add feature, feature, lanes
    ld lanes, JOB_FEATURES(job)
    sub lanes, lanes, feature
    bnez lanes, .Lnext_strip\@

    li count, TOKENS
    ld scratch, JOB_ACTIVATION_STRIDE(job)
    mul scratch, scratch, count
    mul sum_stride, sum_stride, count
    add activations, activations, scratch
    add sums, sums, sum_stride
    sub tokens_left, tokens_left, count
    bnez tokens_left, .Lnext_tokens\@

    each_token move_saved, ld, \integers
    addi sp, sp, FRAME
    .cfi_def_cfa_offset 0
    ret
.endm
