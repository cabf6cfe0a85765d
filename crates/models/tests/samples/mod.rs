//! A small file of each kind, any of whose numbers can be changed, and what must hold of whatever is read.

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

/// Whether the file is read. If so, each tensor has just the bytes that its shape takes, and no other has them.
pub fn check(file: &[u8]) -> bool {
    let Ok((tensors, _)) = millstone_models::tensors(file) else { return false };
    let mut end = file.as_ptr();
    for tensor in tensors {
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
