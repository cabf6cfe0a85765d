//! millstone for C and C++. `include/millstone.h` is generated from these modules, and `docs/c.md` is the manual.
//!
//! Each function checks all that can be checked of its arguments, turns them into the safe API's, and calls that under
//! [`status::guard`]. What it must take on trust is the *header's contract*: a pointer that is not null is valid for
//! the call. Only C fills the structs that hold pointers, so their methods rely on that contract too.
//!
//! The checks on a product's way are always inlined. Moving their results through memory takes longer than they do.

#![allow(non_camel_case_types, reason = "the header's types have the same names here")]

// The header follows this order.
#[macro_use]
mod status;
#[macro_use]
mod types;

mod pointers;
mod tensor;
mod view;

#[macro_use]
mod context;

mod pack;
mod plan;
mod product;
mod steps;

mod grouped;
mod routines;

mod attention;
mod convolution;
mod dispatch;
mod recurrence;
mod saved;
