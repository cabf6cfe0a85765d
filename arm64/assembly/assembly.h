// What every assembly kernel needs from ELF, Mach-O and COFF. build.rs defines SYMBOL_PREFIX and the JOB_ offsets.

#define PASTE(left, right) left##right
#define JOIN(left, right) PASTE(left, right)
#define SYMBOL(name) JOIN(JOIN(__USER_LABEL_PREFIX__, SYMBOL_PREFIX), name)

#ifdef __APPLE__
#define LOCAL(name) L##name
#else
#define LOCAL(name) .L##name
#endif

#define PAGE 4096

// Moves sp by `bytes`, and tells debuggers and profilers.
.macro move_stack instruction, bytes
  .if \bytes
    \instruction sp, sp, \bytes
#ifdef _WIN32
    .seh_stackalloc \bytes
#else
   .ifc \instruction, sub
    .cfi_adjust_cfa_offset \bytes
   .else
    .cfi_adjust_cfa_offset -\bytes
   .endif
#endif
  .endif
.endm

// Saves or restores two callee-saved registers, and tells them too. `kind` is Windows' name for the pair.
.macro move_saved instruction, kind, first, second, at
    \instruction \first, \second, [sp, \at]
#ifdef _WIN32
    .seh_save_\kind \first, \at
#else
  .ifc \instruction, stp
    .cfi_rel_offset \first, \at
    .cfi_rel_offset \second, \at + 8
  .endif
#endif
.endm

.macro move_all_saved instruction, more_registers
    move_saved \instruction, fregp, d8, d9, 0
    move_saved \instruction, fregp, d10, d11, 16
    move_saved \instruction, fregp, d12, d13, 32
    move_saved \instruction, fregp, d14, d15, 48
  .if \more_registers
    move_saved \instruction, regp, x19, x20, 64
    move_saved \instruction, regp, x21, x22, 80
    move_saved \instruction, regp, x23, x24, 96
  .endif
.endm

// Opens a function that may use x0 to x17, every vector register, and `locals` bytes at sp, a multiple of 16.
// With `more_registers`, it may use x19 to x24 too. The linker drops it if nothing names it.
.macro begin_function name, locals, more_registers=0
#ifdef __ELF__
    .section .text.\name, "ax", %progbits
#else
    .text
#endif
    .p2align 4
    .globl \name
#if defined(_WIN32)
    .def \name
    .scl 2
    .type 32
    .endef
\name:
    .seh_proc \name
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
#endif
    move_stack sub, (64 + 48 * \more_registers)
    move_all_saved stp, \more_registers
  .rept (\locals) / PAGE // Each page is touched, so that none steps over the stack's guard.
    move_stack sub, PAGE
    str xzr, [sp]
#ifdef _WIN32
    .seh_nop
#endif
  .endr
    move_stack sub, ((\locals) % PAGE)
#ifdef _WIN32
    .seh_endprologue
#endif
.endm

.macro end_function name, locals, more_registers=0
#ifdef _WIN32
    .seh_startepilogue
#endif
    move_stack add, ((\locals) % PAGE)
    move_stack add, ((\locals) / PAGE * PAGE)
    move_all_saved ldp, \more_registers
    move_stack add, (64 + 48 * \more_registers)
#ifdef _WIN32
    .seh_endepilogue
    ret
    .seh_endproc
#else
    ret
    .cfi_endproc
#endif
#ifdef __ELF__
    .size \name, . - \name
#endif
.endm

#ifdef __APPLE__
    .subsections_via_symbols
#endif

#ifdef __ELF__
// Without these notes, the linker would give the whole program an executable stack and no branch protection.
    .section .note.GNU-stack, "", %progbits
    .section .note.gnu.property, "a"
    .p2align 3
    .long 4, 16, 5 // the sizes of the name and the property; NT_GNU_PROPERTY_TYPE_0
    .asciz "GNU"
    .long 0xc0000000, 4, 3, 0 // GNU_PROPERTY_AARCH64_FEATURE_1_AND: BTI and PAC
#endif
