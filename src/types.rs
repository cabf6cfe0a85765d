//! Element types and weight formats.

use core::fmt::{self, Debug};

use num_traits::AsPrimitive;
use num_traits::float::FloatCore;

/// Declares an enum whose variants have names that print and parse.
macro_rules! named_enum {
    ($(#[$doc:meta])* $enum:ident as $kind:literal {
        $($(#[$variant_doc:meta])* $variant:ident = $name:literal $(| $alias:literal)*,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum $enum {
            $(#[doc = concat!("`", $name, "`")] $(#[$variant_doc])* $variant,)*
        }

        impl $enum {
            /// Every value, in order.
            pub const ALL: &[Self] = &[$(Self::$variant),*];
            pub(crate) const SPELLINGS: &[(&str, Self)] =
                &[$(($name, Self::$variant), $(($alias, Self::$variant),)*)*];

            /// The name that it prints as and parses from.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        impl core::fmt::Display for $enum {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.pad(self.name())
            }
        }

        impl core::str::FromStr for $enum {
            type Err = $crate::Error;

            fn from_str(name: &str) -> $crate::Result<Self> {
                $crate::error::find_named($kind, name, Self::SPELLINGS.iter().copied())
            }
        }
    };
}
pub(crate) use named_enum;

named_enum! {
    /// The type of an activation, a sum or an output.
    DataType as "type" {
        F32 = "f32" | "float32" | "fp32",
        F64 = "f64" | "float64" | "fp64",
    }
}

impl DataType {
    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }
}

/// A set of [`DataType`]s.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DataTypes(u16);

impl DataTypes {
    /// The set of these types.
    pub fn of(types: &[DataType]) -> Self {
        Self(types.iter().fold(0, |bits, &member| bits | 1 << member as u16))
    }

    /// Whether `member` is in the set.
    pub fn contains(self, member: DataType) -> bool {
        self.0 & 1 << member as u16 != 0
    }

    /// The members, in order.
    pub fn iter(self) -> impl Iterator<Item = DataType> {
        DataType::ALL.iter().copied().filter(move |&member| self.contains(member))
    }
}

impl Debug for DataTypes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

named_enum! {
    /// How weights are encoded.
    Format as "weight format" {
        F32 = "f32" | "float32" | "fp32",
        F64 = "f64" | "float64" | "fp64",
    }
}

impl Format {
    /// The type that its weights decode to.
    pub const fn decoded(self) -> DataType {
        match self {
            Self::F32 => DataType::F32,
            Self::F64 => DataType::F64,
        }
    }

    /// Bytes that `depth` weights of one feature take. It saturates, since an empty product's sizes have no limit.
    pub(crate) const fn bytes(self, depth: usize) -> usize {
        depth.saturating_mul(self.decoded().size())
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that views can hold. Sealed, because kernels trust [`Element::TYPE`].
pub trait Element: sealed::Sealed + Copy + Default + Debug + PartialEq + Send + Sync + 'static {
    /// Its run-time name.
    const TYPE: DataType;
    /// The format of weights of this type.
    const FORMAT: Format;
}

/// A type that sums and epilogues are computed in: `f32` or `f64`.
pub trait Float: Element + FloatCore + AsPrimitive<f64> {
    /// The nearest value.
    fn from_f64(value: f64) -> Self;
}

macro_rules! floats {
    ($($rust:ty: $name:ident),*) => {$(
        impl sealed::Sealed for $rust {}

        impl Element for $rust {
            const TYPE: DataType = DataType::$name;
            const FORMAT: Format = Format::$name;
        }

        impl Float for $rust {
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }
        }
    )*};
}
floats!(f32: F32, f64: F64);
