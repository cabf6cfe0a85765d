//! The keys and values with which a header describes its model.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::iter;

use anyhow::Result;
use itertools::Either;

use crate::Architecture;
use crate::gguf::{Array, Cursor};

/// A value of metadata. Numbers of every width are widened.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value<'a> {
    /// True or false.
    Bool(bool),
    /// From `u8` to `u64`.
    Unsigned(u64),
    /// From `i8` to `i64`.
    Signed(i64),
    /// `f32` or `f64`.
    Float(f64),
    /// A string. Pass it through [`printable`](crate::printable) to show it.
    Text(&'a str),
    /// A string that is not UTF-8.
    Bytes(&'a [u8]),
    /// Values of one type.
    Array(Array<'a>),
}

impl<'a> Value<'a> {
    /// Itself, if it is a whole number that fits. Writers differ in the type that they give one key.
    pub fn as_usize(self) -> Option<usize> {
        match self {
            Self::Unsigned(number) => number.try_into().ok(),
            Self::Signed(number) => number.try_into().ok(),
            _ => None,
        }
    }

    /// Itself, or the nearest, if it is any number.
    pub fn as_f64(self) -> Option<f64> {
        match self {
            Self::Unsigned(number) => Some(number as f64),
            Self::Signed(number) => Some(number as f64),
            Self::Float(number) => Some(number),
            _ => None,
        }
    }

    /// Itself, if it is text.
    pub fn as_str(self) -> Option<&'a str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// Itself, if it is an array.
    pub fn as_array(self) -> Option<Array<'a>> {
        if let Self::Array(array) = self { Some(array) } else { None }
    }
}

/// A model's metadata: GGUF's typed values, or the strings of safetensors. A packed file has that of its source.
pub struct Metadata<'a>(pub(crate) Pairs<'a>);

pub(crate) enum Pairs<'a> {
    /// As a header holds them, and known to be whole.
    Gguf(Cow<'a, [u8]>),
    Safetensors(BTreeMap<String, String>),
}

impl Metadata<'_> {
    /// Checks pairs that were taken from a GGUF header.
    pub(crate) fn of_gguf(pairs: Vec<u8>) -> Result<Self> {
        let mut cursor = Cursor::new(&pairs);
        while !cursor.is_at_end() {
            cursor.pair()?;
        }
        Ok(Self(Pairs::Gguf(pairs.into())))
    }

    /// Whether it is that of a GGUF file. The tensors then have GGUF's names and conventions too.
    pub fn is_gguf(&self) -> bool {
        matches!(self.0, Pairs::Gguf(_))
    }

    /// Each key with its value. GGUF's are read as they are asked for, in the file's order.
    pub fn iter(&self) -> impl Iterator<Item = (Cow<'_, str>, Value<'_>)> {
        match &self.0 {
            Pairs::Gguf(pairs) => {
                let mut cursor = Cursor::new(pairs);
                let next = move || (!cursor.is_at_end()).then(|| cursor.pair().expect("the pairs were checked"));
                Either::Left(iter::from_fn(next))
            }
            Pairs::Safetensors(pairs) => Either::Right(pairs.iter().map(|(key, text)| (key.into(), Value::Text(text)))),
        }
    }

    /// The value of a key, such as `llama.block_count`. It searches from the start.
    pub fn get(&self, key: &str) -> Option<Value<'_>> {
        self.iter().find(|(own, _)| own == key).map(|(_, value)| value)
    }

    /// What it says of how the model uses its matrices.
    pub fn architecture(&self) -> Architecture {
        let mut architecture = Architecture::default();
        for (key, value) in self.iter() {
            if key.ends_with(".attention.causal") {
                architecture.is_encoder = value == Value::Bool(false) || value.as_usize() == Some(0);
            } else if key.ends_with(".expert_used_count") {
                architecture.experts_used = value.as_usize().filter(|&used| used > 0);
            }
        }
        architecture
    }
}
