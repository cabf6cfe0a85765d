//! A small file of each kind, any of whose numbers can be changed, and what must hold of whatever is read.

use millstone::Packer;
use millstone_models::{Contents, Value};

/// Written by the first release that could. Every later one must read it.
pub const PACKED: &[u8] = include_bytes!("packed-v1.safetensors");

/// Given a field's right value, it gives the one to write.
type Field<'a> = &'a mut dyn FnMut(u64) -> u64;

pub fn gguf(field: Field) -> Vec<u8> {
    let mut file = b"GGUF".to_vec();
    // Each part is some numbers with their sizes, and then some text.
    let mut write = |numbers: &[(u64, usize)], text: &str| {
        numbers.iter().for_each(|&(right, bytes)| file.extend(&field(right).to_le_bytes()[..bytes]));
        file.extend(text.bytes());
    };
    write(&[(3, 4), (2, 8), (2, 8), (17, 8)], "general.alignment");
    write(&[(4, 4), (32, 4), (6, 8)], "tokens");
    write(&[(9, 4), (8, 4), (1, 8), (1, 8)], "a");
    write(&[(2, 8)], "up");
    write(&[(3, 4), (32, 8), (2, 8), (2, 8), (2, 4), (0, 8), (4, 8)], "bias");
    write(&[(1, 4), (4, 8), (0, 4), (96, 8)], "");
    file.resize(file.len().next_multiple_of(32) + 96 + 16, 0);
    file
}

pub fn safetensors(field: Field) -> Vec<u8> {
    let mut tensor = |name, dtype, numbers: [u64; 4]| {
        let [m, k, start, end] = numbers.map(&mut *field);
        format!(r#""{name}":{{"dtype":"{dtype}","shape":[{m},{k}],"data_offsets":[{start},{end}]}}"#)
    };
    let header = format!("{{{},{}}}", tensor("up", "BF16", [2, 4, 0, 16]), tensor("ids", "I64", [1, 2, 16, 32]));
    [&field(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 32]].concat()
}

/// Gives a packed file's header the checksum of what it now holds, so that a change gets past that.
pub fn seal(file: &mut [u8]) {
    const DIGITS: std::ops::Range<usize> = 71..79;
    let end = file.first_chunk().and_then(|&len| usize::try_from(u64::from_le_bytes(len)).ok()?.checked_add(8));
    if let Some(rest) = end.and_then(|end| file.get(DIGITS.end + 1..end)) {
        let digits = format!("{:08x}", crc32fast::hash(rest.trim_ascii_end()));
        file[DIGITS].copy_from_slice(digits.as_bytes());
    }
}

/// The values within a value, all of which can be read.
fn count(value: Value<'_>) -> usize {
    value.as_array().map_or(1, |array| array.iter().map(count).sum())
}

/// Whether the file is read. If so, each tensor has just the bytes that its shape takes, and no other has them.
pub fn check(file: &[u8]) -> bool {
    let Ok(Contents { entries, metadata }) = Contents::read(file) else { return false };
    assert!(metadata.iter().map(|(_, value)| count(value)).sum::<usize>() <= file.len());
    let mut end = file.as_ptr();
    for entry in entries {
        if entry.packed_format().is_some() {
            let ([count, features, depth], is_whole) = (entry.matrices().unwrap(), entry.verify().is_ok());
            match entry.weights(count - 1, Packer::new()) {
                Ok(weights) => assert_eq!((weights.features(), weights.depth()), (features, depth)),
                Err(error) => assert!(!is_whole, "{error:#}"),
            }
        }
        let tensor = entry.tensor;
        assert!(!millstone_models::printable(&tensor.name).contains(char::is_control));
        let Ok((format, bytes)) = tensor.data else { continue };
        let (&depth, outer) = tensor.shape.split_last().unwrap_or((&1, &[]));
        let rows = outer.iter().fold(1, |rows: usize, &len| rows.saturating_mul(len));
        assert_eq!(if rows == 0 { 0 } else { format.row_bytes(depth).unwrap().saturating_mul(rows) }, bytes.len());
        if !bytes.is_empty() {
            assert!(end <= bytes.as_ptr(), "{} overlaps the tensor before it", tensor.name);
            end = bytes.as_ptr_range().end;
        }
    }
    true
}
