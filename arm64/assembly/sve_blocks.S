// SVE kernels of fast precision on Q4_0 and Q8_0, in the arithmetic of generic/blocks/fast.
//
// A group's integer sums start from the bits of its activations' bias, so one subtraction both converts and halves
// them. They start by a load, which leaves the vector pipes to the products. The sums' registers hold those of the
// current 256 depths; the totals of the depths before, which change only that often, are on the stack.

#include "sve_tiles.h"

// A `Group32` of activations. scalable/sve.rs asserts its layout.
#define GROUP_BYTES 64
#define GROUP_SCALE 32
#define GROUP_BIAS 36
#define GROUP_OFFSET 40
#define GROUPS_PER_SCALE 8

// The stack has the biases of four tokens, and then 16 / SPAN vectors of under 128 * SPAN bytes.
#define TOTALS 64
#define LOCALS (TOTALS + 2048)

groups .req x23 // those left before the activations' scale changes
totals .req x24

.macro save_total part, token
    str sum\token\()_\part, [totals, (4 * \token + \part) / SPAN, mul vl]
.endm

.macro add_to_total part, token
    ldr z7, [totals, (4 * \token + \part) / SPAN, mul vl]
    fmad sum\token\()_\part\().s, all/m, z4.s, z7.s
.endm

.macro scale_token token
    sub spare, row\token, GROUP_BYTES
    ld1rw {z4.s}, all/z, [spare, GROUP_SCALE]
    for_each_vector add_to_total, \token
.endm

// The depth loop. `group` adds 32 depths to the sums, in squares if they are `paired`.
.macro all_groups group, paired=0
    add totals, sp, TOTALS
    ldr count, [job, JOB_DEPTH]
    lsr count, count, 5
    mov line, 0
    for_each_sum clear_sum
LOCAL(next_scale)\@:
    for_each_sum save_total
    for_each_sum clear_sum
    mov groups, GROUPS_PER_SCALE
    cmp count, groups
    csel groups, count, groups, lo
    sub count, count, groups
LOCAL(next_group)\@:
    \group
    for_each_token advance_row, GROUP_BYTES
    subs groups, groups, 1
    b.ne LOCAL(next_group)\@
  .if \paired
    for_each_pair part_pair, d
  .endif
    for_each_token scale_token
    cbnz count, LOCAL(next_scale)\@
.endm

// By `sdot`, for up to three tokens, on the packed blocks.

    name_row dot0, z20, z21, z22, z23
    name_row dot1, z24, z25, z26, z27
    name_row dot2, z28, z29, z30, z31
word0  .req z4 // a word of each token's group
word1  .req z5
word2  .req z6
half0  .req x4 // the parts, for lines of 16-bit scales
half1  .req x15
half2  .req x16
half3  .req x17

.macro load_word token, offset
    ld1rw {word\token\().s}, all/z, [row\token, \offset]
.endm

.macro start_dot part, token
    ld1rw {dot\token\()_\part\().s}, all/z, [row\token, GROUP_BIAS]
.endm

.macro add_dot token, part, quants
    sdot dot\token\()_\part\().s, \quants\().b, word\token\().b
.endm

// Each of these multiplies one vector of a line by the tokens' words.
.macro dot_bytes part
    eor z\part\().b, z\part\().b, 0x80
    for_each_token add_dot, \part, z\part
.endm

.macro dot_high_nibbles part
    lsr z7.b, z\part\().b, 4
    for_each_token add_dot, \part, z7
.endm

.macro dot_low_nibbles part
    and z\part\().b, z\part\().b, 0x0f
    for_each_token add_dot, \part, z\part
.endm

.macro dot_quad dot, quad
    for_each_token load_word, (4 * \quad)
    for_each_vector \dot
.endm

// Adds the group to the sums. Its scales are in z0 to z3, and what to take off is in the tokens' words.
.macro fold_dot part, token
    fsub dot\token\()_\part\().s, dot\token\()_\part\().s, word\token\().s
    fmla sum\token\()_\part\().s, all/m, dot\token\()_\part\().s, z\part\().s
.endm

// A feature's scale is half as far from its line's start as its word is.
.macro find_halves
    mov line, 0
  .irp part, 1, 2, 3
   .if SPAN == 1
    add line, line, lanes
    and spare, line, LINE - 1
    sub half\part, part\part, spare, lsl 1
   .else
    add half\part, part\part, \part % SPAN * LINE * 2
   .endif
  .endr
.endm

// Leaves the place of the block's 16-bit scales in `other`.
.macro pass_halves
    lsl other, line, 1
    add line, line, LINE / 2
.endm

.macro load_halves part, into, index
    ld1h {\into\().s}, p\part/z, [half\part, \index, lsl 1]
.endm

.macro load_half_scales part
    load_own_register \part, load_halves, other
    fcvt z\part\().s, all/m, z\part\().h
.endm

// The quants' zero of 8 comes off with the bias.
.macro take_in_offset token
    ld1rw {z7.s}, all/z, [row\token, GROUP_OFFSET]
    sub word\token\().s, word\token\().s, z7.s
.endm

.macro q4_0_group
    pass_halves
    for_each_sum start_dot
  .irp quad, 0, 2, 4, 6
    load_line
    dot_quad dot_high_nibbles, (\quad + 1)
    dot_quad dot_low_nibbles, \quad
  .endr
    for_each_vector load_half_scales
    for_each_token load_word, GROUP_BIAS
    for_each_token take_in_offset
    for_each_sum fold_dot
.endm

.macro q8_0_group
    pass_halves
    for_each_sum start_dot
  .irp quad, 0, 1, 2, 3, 4, 5, 6, 7
    load_line
    dot_quad dot_bytes, \quad
  .endr
    for_each_vector load_half_scales
    for_each_token load_word, GROUP_BIAS
    for_each_sum fold_dot
.endm

.macro q4_0_depths
    find_halves
    all_groups q4_0_group
.endm

.macro q8_0_depths
    find_halves
    all_groups q8_0_group
.endm

    sve_kernel SYMBOL(sve_q4_0), q4_0_depths, 3, locals=LOCALS
    sve_kernel SYMBOL(sve_q8_0), q8_0_depths, 3, locals=LOCALS

// By `smmla`, for up to four tokens, on signed panels in runs of eight. Of each four features, even lines have the
// first two and odd lines the last two. A group's activations stay in registers while the vectors take their turns.

    .arch armv8.2-a+sve+i8mm

    name_row pair0, z24, z25, z26, z27
    name_row pair1, z28, z29, z30, z31
even0 .req z0 // each pair's integer squares
odd0  .req z1
even1 .req z2
odd1  .req z3

// Also lays out the pair's biases as a square, on the scalar pipes.
.macro load_pair pair, first, second, unused
  .irp octet, 0, 1, 2, 3
    load_octets pair\pair\()_\octet, \first, \second, (8 * \octet)
  .endr
  .irp token, \first, \second
    ldr spare_w, [row\token, GROUP_BIAS]
    stp spare_w, spare_w, [sp, 8 * \token]
  .endr
.endm

.macro start_squares pair, unused:vararg
    ld1rqw {even\pair\().s}, all/z, [sp, 16 * \pair]
    ld1rqw {odd\pair\().s}, all/z, [sp, 16 * \pair]
.endm

.macro add_squares pair, first, second, octet
    smmla even\pair\().s, pair\pair\()_\octet\().b, z4.b
    smmla odd\pair\().s, pair\pair\()_\octet\().b, z5.b
.endm

.macro fold_squares pair, first, second, part
    ld1rqw {z6.s}, all/z, [sp, 16 * \pair]
    fsub even\pair\().s, even\pair\().s, z6.s
    fsub odd\pair\().s, odd\pair\().s, z6.s
    fmla sum\first\()_\part\().s, all/m, even\pair\().s, z4.s
    fmla sum\second\()_\part\().s, all/m, odd\pair\().s, z5.s
.endm

.macro multiply_octets part
    for_each_pair start_squares, 0
  .irp octet, 0, 1, 2, 3
    add spare, line, (2 * \octet + 1) * LINE
    add other, line, (2 * \octet + 2) * LINE
    load_vector \part, z4, spare
    load_vector \part, z5, other
    for_each_pair add_squares, \octet
  .endr
    load_vector \part, z6
    trn1 z4.d, z6.d, z6.d
    trn2 z5.d, z6.d, z6.d
    for_each_pair fold_squares, \part
.endm

.macro octet_group
    for_each_pair load_pair, 0
    for_each_vector multiply_octets
    add line, line, 9 * LINE
.endm

.macro octet_depths
    all_groups octet_group, paired=1
.endm

    sve_kernel SYMBOL(sve_i8mm_signed), octet_depths, 4, together=2, locals=LOCALS
