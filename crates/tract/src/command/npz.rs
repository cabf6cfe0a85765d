//! Named tensors in NumPy's `.npz` files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use ndarray_npy::{NpzReader, NpzWriter, ReadDataError, ReadableElement};
use tract_ndarray::ArrayD;
use tract_onnx::tract_core::internal::*;

pub type Named = Vec<(String, TValue)>;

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
    bail!("`{name}` is not a whole array of up to {MAX_ELEMENTS} booleans, integers, float32 or float64")
}

pub fn write(path: &Path, tensors: &Named) -> TractResult<()> {
    let write_all = || {
        let mut file = NpzWriter::new(File::create(path)?);
        tensors.iter().try_for_each(|(name, tensor)| write_one(&mut file, name, tensor))?;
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
        DatumType::F16 => DatumType::F32,
        DatumType::TDim => DatumType::I64,
        other => other,
    }
}
