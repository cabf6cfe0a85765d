//! Calls of the safe API with arguments that are nearly right, spelt out by any bytes: seeded ones in the tests, and
//! a fuzzer's in `fuzz/`.
//!
//! No call may panic, write to the gaps of an output, or write at all if it is refused. Each array and each scratch is
//! an allocation of just the size that it needs, so that AddressSanitizer sees any access past it.

mod array;
#[cfg(feature = "attention")]
mod attention;
mod dice;
mod engines;
#[cfg(feature = "convolution")]
mod images;
mod names;
mod products;
#[cfg(feature = "saved")]
mod records;
#[cfg(feature = "recurrence")]
mod recurrences;
#[cfg(feature = "routines")]
mod routines;
mod steps;
mod weights;

#[cfg(feature = "attention")]
pub use self::attention::attention;
pub use self::dice::{Dice, noise};
#[cfg(all(feature = "convolution", feature = "saved"))]
pub use self::images::saved_convolutions;
#[cfg(feature = "convolution")]
pub use self::images::{convolutions, poolings};
pub use self::names::{names, queries};
#[cfg(feature = "saved")]
pub use self::products::saved_products;
pub use self::products::{grouped_products, packed_products, unpacked_products};
#[cfg(feature = "recurrence")]
pub use self::recurrences::recurrences;
#[cfg(feature = "routines")]
pub use self::routines::routines;

pub type Call = fn(&mut Dice) -> millstone::Result<()>;

/// Evaluates the body with `$alias` as one of the types.
macro_rules! with_type {
    ($dice:ident, $alias:ident in [$($type:ty),+] => $body:expr) => {{
        let chosen = $dice.below([$(size_of::<$type>()),+].len());
        let mut turns = 0..;
        match () {
            $(() if turns.next() == Some(chosen) => {
                type $alias = $type;
                $body
            })+
            () => unreachable!("each type has a turn"),
        }
    }};
}
use with_type;
