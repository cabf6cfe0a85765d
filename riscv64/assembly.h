// What all RVV kernels share. Only their own instructions need the extension, so the object does not claim it.

#include "../generic/declare/assembled.h"

    .option push
    .option arch, +v

#define job            a0
#define weights        a1
#define activations    a2
#define sums           a3
#define lanes          a4 // the elements in use
#define vector_type    a5
#define count          a6
#define register_bytes a7 // the length of a vector register
#define scratch        t0

// Fields of vtype.
#define ELEMENTS_16    0x08
#define ELEMENTS_32    0x10
#define ANY_TAIL       0x40
#define ANY_MASKED     0x80

// Sets `lanes` elements of 32 bits, which must fit four registers, in a group of as few as hold them. Many cores take
// as long over an empty register as over a full one. Code that numbers its groups in fours runs with any of the three.
.macro fit_group policy=ANY_TAIL
    srli scratch, register_bytes, 2
    sltu vector_type, scratch, lanes
    slli scratch, scratch, 1
    sltu scratch, scratch, lanes
    add vector_type, vector_type, scratch
    ori vector_type, vector_type, ELEMENTS_32 | ANY_MASKED | \policy
    vsetvl zero, lanes, vector_type
.endm

.macro at_most value, limit
    bleu \value, \limit, 1f
    mv \value, \limit
1:
.endm
