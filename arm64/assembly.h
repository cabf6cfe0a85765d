// What every assembly kernel needs from ELF, Mach-O and COFF. build.rs defines SYMBOL_PREFIX and the JOB_ offsets.

#define PASTE(left, right) left##right
#define JOIN(left, right) PASTE(left, right)
#define SYMBOL(name) JOIN(JOIN(__USER_LABEL_PREFIX__, SYMBOL_PREFIX), name)

#ifdef __APPLE__
#define LOCAL(name) L##name
#else
#define LOCAL(name) .L##name
#endif

// Saves or restores two of the callee-saved d8 to d15, and tells debuggers and profilers.
.macro move_saved instruction, first, second, at
    \instruction \first, \second, [sp, \at]
#ifdef _WIN32
    .seh_save_fregp \first, \at
#else
  .ifc \instruction, stp
    .cfi_rel_offset \first, \at
    .cfi_rel_offset \second, \at + 8
  .endif
#endif
.endm

.macro move_all_saved instruction, at
    move_saved \instruction, d8, d9, (\at)
    move_saved \instruction, d10, d11, (\at + 16)
    move_saved \instruction, d12, d13, (\at + 32)
    move_saved \instruction, d14, d15, (\at + 48)
.endm

// Opens a function that may use x0 to x17, every vector register, and `locals` bytes at sp (at most 448).
.macro begin_function name, locals
    .text
    .p2align 4
    .globl \name
#if defined(_WIN32)
    .def \name
    .scl 2
    .type 32
    .endef
\name:
    .seh_proc \name
    sub sp, sp, \locals + 64
    .seh_stackalloc \locals + 64
    move_all_saved stp, \locals
    .seh_endprologue
#else
#ifdef __APPLE__
    .private_extern \name
#else
    .hidden \name
    .type \name, %function
#endif
\name:
    .cfi_startproc
    hint 34 // bti c, which older assemblers lack and older cores ignore
    sub sp, sp, \locals + 64
    .cfi_def_cfa_offset \locals + 64
    move_all_saved stp, \locals
#endif
.endm

.macro end_function name, locals
#if defined(_WIN32)
    .seh_startepilogue
    move_all_saved ldp, \locals
    add sp, sp, \locals + 64
    .seh_stackalloc \locals + 64
    .seh_endepilogue
    ret
    .seh_endproc
#else
    move_all_saved ldp, \locals
    add sp, sp, \locals + 64
    .cfi_def_cfa_offset 0
    ret
    .cfi_endproc
#endif
#ifdef __ELF__
    .size \name, . - \name
#endif
.endm

#ifdef __ELF__
// Without these notes, the linker would give the whole program an executable stack and no branch protection.
    .section .note.GNU-stack, "", %progbits
    .section .note.gnu.property, "a"
    .p2align 3
    .long 4, 16, 5 // the sizes of the name and the property; NT_GNU_PROPERTY_TYPE_0
    .asciz "GNU"
    .long 0xc0000000, 4, 3, 0 // GNU_PROPERTY_AARCH64_FEATURE_1_AND: BTI and PAC
#endif
