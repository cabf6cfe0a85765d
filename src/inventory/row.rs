//! What all rows share: a description, and an entry point that a build may lack.

use core::fmt;
use core::ops::Deref;

use crate::isa::IsaSet;
use crate::types::named_enum;

/// The signature of all machine code in the inventory, Rust or assembly: a job, two inputs and an output.
pub type Entry<J> = unsafe extern "C" fn(job: &J, first: *const u8, second: *const u8, output: *mut u8);

named_enum! {
    /// How a row's code has been shown to work.
    Proof as "proof" {
        /// — its tests have passed on a real CPU.
        Hardware = "hardware",
        /// — its tests have passed under an emulator.
        Emulated = "emulated",
        /// — it has never been executed, so dispatch takes it only when it is forced or [admitted](crate::isa::Host::with_unproven).
        Unproven = "unproven",
    }
}

/// The description of one kind of row.
pub trait Spec {
    /// How its code is reached.
    type Entry: Copy;

    /// The row's name, unique in its inventory.
    fn name(&self) -> &'static str;
    /// The features that its code needs; none if it is portable.
    fn needs(&self) -> IsaSet;
    /// How its code has been shown to work.
    fn proof(&self) -> Proof;
}

macro_rules! impl_spec {
    ($spec:ty, $entry:ty) => {
        impl super::Spec for $spec {
            type Entry = $entry;

            fn name(&self) -> &'static str {
                self.name
            }

            fn needs(&self) -> IsaSet {
                self.needs
            }

            fn proof(&self) -> Proof {
                self.proof
            }
        }
    };
}
pub(super) use impl_spec;

/// A description bound to its code. It dereferences to the description, which safe code cannot change afterwards.
#[derive(Clone, Copy)]
pub struct Row<S: Spec> {
    spec: S,
    entry: Option<S::Entry>,
}

impl<S: Spec> Row<S> {
    /// A row whose code is not in this build.
    pub const fn declared(spec: S) -> Self {
        Self { spec, entry: None }
    }

    /// A row with its code, if this build has it.
    ///
    /// # Safety
    /// On any CPU with the features that `spec` needs, the code must keep the contract of its job type
    /// ([`Job`](super::Job), [`Extraction`](super::Extraction) or [`Pass`](super::Pass)) for the types, layouts and
    /// tile in `spec`.
    pub const unsafe fn new(spec: S, entry: Option<S::Entry>) -> Self {
        Self { spec, entry }
    }

    /// Whether this build has its code.
    pub fn is_built(&self) -> bool {
        self.entry.is_some()
    }

    /// Its code, if this build has it.
    pub fn entry(&self) -> Option<S::Entry> {
        self.entry
    }
}

impl<S: Spec> Deref for Row<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.spec
    }
}

impl<S: Spec> PartialEq for Row<S> {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl<S: Spec> Eq for Row<S> {}

impl<S: Spec> fmt::Debug for Row<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
