//! Named tensors in NumPy's `.npz` files.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use ndarray_npy::{NpzReader, NpzWriter, ReadDataError, ReadableElement};
use tract_ndarray::ArrayD;
use tract_onnx::tract_core::internal::*;

pub type Named = Vec<(String, TValue)>;

pub fn find<'a>(tensors: &'a Named, name: &str) -> Option<&'a TValue> {
    tensors.iter().find(|(own, _)| own == name).map(|(_, tensor)| tensor)
}

/// The most elements of an input, given or made up.
pub const MAX_ELEMENTS: usize = 1 << 30;

/// An element of an array that is within the limit. The reader allocates on the word of a header alone.
#[derive(Clone, Copy)]
struct Bounded<T>(T);

impl<T: ReadableElement> ReadableElement for Bounded<T> {
    fn read_to_end_exact_vec<R: Read>(
        reader: R,
        descriptor: &py_literal::Value,
        len: usize,
    ) -> Result<Vec<Self>, ReadDataError> {
        if len > MAX_ELEMENTS {
            return Err(ReadDataError::MissingData);
        }
        Ok(T::read_to_end_exact_vec(reader, descriptor, len)?.into_iter().map(Self).collect())
    }
}

/// NumPy's `float16`, which the reader lacks. It is read as the `uint16` of the same byte order.
#[derive(Clone, Copy)]
struct Half(u16);

impl ReadableElement for Half {
    fn read_to_end_exact_vec<R: Read>(
        reader: R,
        descriptor: &py_literal::Value,
        len: usize,
    ) -> Result<Vec<Self>, ReadDataError> {
        let order = descriptor.as_string().and_then(|text| text.strip_suffix("f2"));
        let order = order.ok_or_else(|| ReadDataError::WrongDescriptor(descriptor.clone()))?;
        let bits = u16::read_to_end_exact_vec(reader, &py_literal::Value::String(format!("{order}u2")), len)?;
        Ok(bits.into_iter().map(Self).collect())
    }
}

/// Evaluates `$body` with `$type` as each type that the files can hold.
macro_rules! for_each_type {
    ($type:ident => $body:expr) => {
        for_each_type!($type => $body; f32, f64, i8, i16, i32, i64, u8, u16, u32, u64, bool)
    };
    ($type:ident => $body:expr; $($each:ty),*) => {
        $({
            type $type = $each;
            $body;
        })*
    };
}

pub fn read(path: &Path) -> TractResult<Named> {
    let read_all = || {
        let mut file = NpzReader::new(File::open(path)?)?;
        file.names()?
            .into_iter()
            .map(|name| Ok((name.clone(), read_one(&mut file, &name)?.into())))
            .collect::<TractResult<_>>()
    };
    read_all().with_context(|| format!("cannot read {}", path.display()))
}

fn read_one(file: &mut NpzReader<File>, name: &str) -> TractResult<Tensor> {
    for_each_type!(T => {
        let array: Result<ArrayD<Bounded<T>>, _> = file.by_name(name);
        if let Ok(array) = array {
            return Ok(array.mapv(|Bounded(value)| value).into());
        }
    });
    let halves: Result<ArrayD<Bounded<Half>>, _> = file.by_name(name);
    let halves = halves.ok().with_context(|| {
        format!("`{name}` is not a whole array of up to {MAX_ELEMENTS} booleans, integers or floats")
    })?;
    Ok(halves.mapv(|Bounded(Half(bits))| f16::from_bits(bits)).into())
}

pub fn write(path: &Path, tensors: &Named) -> TractResult<()> {
    let write_all = || {
        let mut file = NpzWriter::new(File::create(path)?);
        // A model may list one output twice.
        let mut names = HashSet::new();
        tensors
            .iter()
            .filter(|(name, _)| names.insert(name))
            .try_for_each(|(name, tensor)| write_one(&mut file, name, tensor))?;
        TractResult::Ok(file.finish().map(drop)?)
    };
    write_all().with_context(|| format!("cannot write {}", path.display()))
}

fn write_one(file: &mut NpzWriter<File>, name: &str, tensor: &Tensor) -> TractResult<()> {
    let tensor = tensor.cast_to_dt(type_in_files(tensor.datum_type()))?;
    for_each_type!(T => if let Ok(array) = tensor.to_plain_array_view::<T>() {
        return Ok(file.add_array(name, &array)?);
    });
    bail!("`{name}` is {:?}, which the file cannot hold", tensor.datum_type())
}

/// The type that stands for a model's in a file.
pub fn type_in_files(datum_type: DatumType) -> DatumType {
    match datum_type {
        DatumType::F16 | DatumType::BF16 => DatumType::F32,
        DatumType::TDim => DatumType::I64,
        other => other,
    }
}
