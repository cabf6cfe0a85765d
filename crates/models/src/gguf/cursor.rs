//! The numbers, strings and arrays that a GGUF header is made of.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};

use crate::MAX_HEADER_BYTES;
use crate::metadata::Value;

const MAX_NESTING: usize = 8;

// Types of metadata. The rest are whole numbers.
const F32: u32 = 6;
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;
const F64: u32 = 12;

/// A place in a header.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    file: &'a [u8],
    pub position: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(file: &'a [u8]) -> Self {
        Self { file, position: 0 }
    }

    pub fn is_at_end(&self) -> bool {
        self.position == self.file.len()
    }

    pub fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let bytes = self.file[self.position..].get(..len).context("it is cut off within its header")?;
        self.position += len;
        ensure!(self.position <= MAX_HEADER_BYTES, "its header is over 100 MB");
        Ok(bytes)
    }

    fn integer(&mut self, bytes: usize) -> Result<u64> {
        Ok(self.take(bytes)?.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    pub fn u32(&mut self) -> Result<u32> {
        Ok(self.integer(4)? as u32)
    }

    pub fn size(&mut self) -> Result<usize> {
        usize::try_from(self.integer(8)?).context("a size is too large for this machine")
    }

    /// A number of things that follow, each of at least a byte.
    pub fn count(&mut self, things: &str) -> Result<usize> {
        let (count, rest) = (self.size()?, self.file.len() - self.position);
        ensure!(count <= rest, "it is cut off or damaged: its header promises {count} {things} in {rest} bytes");
        ensure!(count <= MAX_HEADER_BYTES - self.position, "its header is over 100 MB");
        Ok(count)
    }

    pub fn string(&mut self) -> Result<&'a [u8]> {
        let len = self.count("bytes of text")?;
        self.take(len)
    }

    /// A key of the metadata, and its value.
    pub fn pair(&mut self) -> Result<(Cow<'a, str>, Value<'a>)> {
        let (key, kind) = (self.string()?, self.u32()?);
        Ok((String::from_utf8_lossy(key), self.value(kind, 0)?))
    }

    fn value(&mut self, kind: u32, nesting: usize) -> Result<Value<'a>> {
        Ok(match (kind, number_bytes(kind)) {
            (F32, _) => Value::Float(f32::from_bits(self.u32()?).into()),
            (F64, _) => Value::Float(f64::from_bits(self.integer(8)?)),
            (BOOL, _) => Value::Bool(self.integer(1)? != 0),
            // The signed types have the odd numbers.
            (_, Some(bytes)) if kind % 2 == 1 => {
                let unused = 64 - 8 * bytes;
                Value::Signed((self.integer(bytes)? << unused).cast_signed() >> unused)
            }
            (_, Some(bytes)) => Value::Unsigned(self.integer(bytes)?),
            (STRING, _) => {
                let bytes = self.string()?;
                str::from_utf8(bytes).map_or(Value::Bytes(bytes), Value::Text)
            }
            (ARRAY, _) => Value::Array(self.array(nesting)?),
            _ => bail!("its metadata has a value of the unknown type {kind}"),
        })
    }

    /// Checks an array's items, and passes over them.
    fn array(&mut self, nesting: usize) -> Result<Array<'a>> {
        ensure!(nesting < MAX_NESTING, "its metadata nests arrays past the limit of {MAX_NESTING} deep");
        let (kind, len) = (self.u32()?, self.count("array items")?);
        let start = self.position;
        match (kind, number_bytes(kind)) {
            (_, Some(bytes)) => _ = self.take(len * bytes)?,
            (STRING, _) => (0..len).try_for_each(|_| self.string().map(drop))?,
            _ => (0..len).try_for_each(|_| self.value(kind, nesting + 1).map(drop))?,
        }
        Ok(Array { kind, len, items: &self.file[start..self.position] })
    }
}

/// An array of GGUF metadata. Its items have one type, and are read from the file as they are asked for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Array<'a> {
    kind: u32,
    len: usize,
    items: &'a [u8],
}

impl<'a> Array<'a> {
    /// Its items, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Value<'a>> + Clone + use<'a> {
        let (mut cursor, kind) = (Cursor::new(self.items), self.kind);
        (0..self.len).map(move |_| cursor.value(kind, 1).expect("the items were checked with their header"))
    }
}

/// The size of a value of metadata, if it is a number or a boolean.
fn number_bytes(kind: u32) -> Option<usize> {
    match kind {
        0 | 1 | BOOL => Some(1),
        2 | 3 => Some(2),
        4 | 5 | F32 => Some(4),
        10 | 11 | F64 => Some(8),
        _ => None,
    }
}
