// The assembly side of `assembled.rs`: a kernel is a table of ELF functions, one for each size of its tile.
// build.rs defines SYMBOL_PREFIX and the JOB_ offsets.

#ifndef __ELF__
#error "these kernels are written for ELF"
#endif

#define CONCATENATE(prefix, name) prefix##name
#define PREFIXED(prefix, name) CONCATENATE(prefix, name)
#define TABLE(name) PREFIXED(SYMBOL_PREFIX, name)

#define PANEL 16 // features
#define LINE 64  // bytes: one word of each feature of a panel

// Expands the macro `body` into a function for each value of the symbol `size`, from 1 to `largest`.
.macro functions table, size, largest, body:vararg
    .section .data.rel.ro.\table, "aw", %progbits
    .balign __SIZEOF_POINTER__
    .globl \table
    .hidden \table
    .type \table, %object
    .size \table, \largest * __SIZEOF_POINTER__
\table:
  .irp each, 1, 2, 3, 4, 5, 6
    .if \each <= \largest
    .set \size, \each
    table_entry \table\()_\each, \body
    .endif
  .endr
.endm

.macro table_entry name, body:vararg
    .dc.a \name
    .pushsection .text
    .p2align 4
    .type \name, %function
\name:
    .cfi_startproc
    \body
    .cfi_endproc
    .size \name, . - \name
    .popsection
.endm

// Calls a macro with `index` and the other arguments, if a tile of `size` has that index.
.macro if_below size, action, index, arguments:vararg
  .if \index < \size
    \action \index, \arguments
  .endif
.endm

// Without this note, the linker would give the whole program an executable stack.
    .section .note.GNU-stack, "", %progbits
