// The loops of an SVE kernel over a job of any size. A kernel supplies only its depth loop.

    .arch armv8.2-a+sve

#include "sve_panels.h"

row0 .req x12 // the activations of each token of the tile, at the current depth
row1 .req x13
row2 .req x14
row3 .req x15
row4 .req x16
row5 .req x17

// Calls a macro with each token below HEIGHT, and then with the other arguments.
.macro for_each_token action, arguments:vararg
  .irp token, 0, 1, 2, 3, 4, 5
   .if \token < HEIGHT
    .ifb \arguments
      \action \token
    .else
      \action \token, \arguments
    .endif
   .endif
  .endr
.endm

// Calls a macro with the vector and the token of each sum.
.macro for_each_sum action
    for_each_token for_sums_of, \action
.endm

.macro for_sums_of token, action
    for_each_vector \action, \token
.endm

// Calls a macro with the number of each pair of tokens and with its two tokens, and then with the other arguments.
.macro for_each_pair action, arguments:vararg
    \action 0, 0, 1, \arguments
  .if HEIGHT > 2
    \action 1, 2, 3, \arguments
  .endif
  .if HEIGHT > 4
    \action 2, 4, 5, \arguments
  .endif
.endm

.macro clear_sum part, token
    mov sum\token\()_\part\().s, 0
.endm

.macro advance_row token, bytes
    add row\token, row\token, \bytes
.endm

// `smmla` multiplies eight depths of two tokens in each 128 bits. This puts them there.
.macro load_octets into, first, second, offset
    ld1rd {\into\().d}, all/z, [row\first, \offset]
    ld1rd {z7.d}, all/z, [row\second, \offset]
    trn1 \into\().d, \into\().d, z7.d
.endm

// Its sums come in squares of two tokens by two features. This gives each token of a pair its own register again.
// `size` is that of the runs that one token has in a square.
.macro part_squares part, first, second, size
    trn1 z7.\size, sum\first\()_\part\().\size, sum\second\()_\part\().\size
    trn2 sum\second\()_\part\().\size, sum\first\()_\part\().\size, sum\second\()_\part\().\size
    mov sum\first\()_\part\().d, z7.d
.endm

.macro part_pair pair, first, second, size
    for_each_vector part_squares, \first, \second, \size
.endm

// A tile that lacks tokens repeats its last one, whose extra sums are never stored.
.macro find_row row, previous, token, tallest
  .if \token < \tallest
    cmp height, \token
    csel \row, spare, xzr, hi
    add \row, \row, \previous
  .endif
.endm

.macro run_if_tall_enough tokens, depth_loop, done
    cmp height, \tokens
    b.hi LOCAL(taller)\@
    .set HEIGHT, \tokens
    \depth_loop
    b \done
LOCAL(taller)\@:
.endm

.macro all_tiles depth_loop, tallest, together, add, biased
LOCAL(next_tokens)\@:
    // The last two tiles share their tokens evenly, since a short one would leave the pipes idle.
    mov spare, \tallest
    sub height, tokens_left, tokens_left, lsr 1
    cmp tokens_left, spare
    csel height, tokens_left, height, ls
    cmp height, spare
    csel height, height, spare, ls
    mov feature, 0

LOCAL(next_features)\@:
    find_parts
    ldr spare, [job, JOB_ACTIVATION_STRIDE]
    mov row0, first_row
    find_row row1, row0, 1, \tallest
    find_row row2, row1, 2, \tallest
    find_row row3, row2, 3, \tallest
    find_row row4, row3, 4, \tallest
    find_row row5, row4, 5, \tallest
  .irp tokens, 1, 2, 3, 4, 5, 6
   .if \tokens <= \tallest && \tokens % \together == 0
    run_if_tall_enough \tokens, \depth_loop, LOCAL(summed)\@
   .endif
  .endr

LOCAL(summed)\@:
    begin_stores \biased
  .irp token, 0, 1, 2, 3, 4, 5
   .if \token < \tallest
    store_token \token, \add, \biased
    cmp height, \token + 1
    b.eq LOCAL(stored)\@
   .endif
  .endr
LOCAL(stored)\@:
    next_tile LOCAL(next_features)\@, LOCAL(next_tokens)\@
.endm

// Defines a kernel. The macro `depth_loop` leaves the sums of HEIGHT tokens in their registers. It is assembled for
// each multiple of `together` up to `tallest`, and has `locals` bytes at sp, x23 and x24.
.macro sve_kernel name, depth_loop, tallest, together=1, add=fadd, biased=0, locals=0
    begin_function \name, \locals, 1
    ldr tokens_left, [job, JOB_TOKENS]
    for_this_length all_tiles, \depth_loop, \tallest, \together, \add, \biased
    end_function \name, \locals, 1
.endm
