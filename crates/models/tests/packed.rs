//! Packed files, and the metadata that they carry over. `packed-v1.safetensors` is what `millstone pack` made of [`source`].

#[allow(dead_code, reason = "the other samples are for damaging")]
mod samples;

use std::io::Cursor;

use anyhow::Result;
use millstone::{MatMut, Packer};
use millstone_models::{Contents, Entry, Packing, Value};

use self::samples::{PACKED, seal};

/// Small whole numbers, which every format here holds exactly.
fn values(len: usize) -> impl Iterator<Item = i8> {
    (0..len).map(|index| (index * 7 % 23) as i8 - 11)
}

/// A GGUF file with a stack of Q8_0 experts, an f32 matrix, a vector, and a type that the library lacks.
fn source() -> Vec<u8> {
    let string = |text: &[u8]| [&(text.len() as u64).to_le_bytes(), text].concat();
    let array = |kind: u32, len: u64, items: &[u8]| [&kind.to_le_bytes()[..], &len.to_le_bytes(), items].concat();
    let pairs = [
        ("mill.expert_used_count", 0u32, vec![1]),
        ("offset", 3, (-2i16).to_le_bytes().into()),
        ("large", 10, u64::MAX.to_le_bytes().into()),
        ("epsilon", 6, 0.25f32.to_le_bytes().into()),
        ("mill.attention.causal", 7, vec![0]),
        ("tokens", 9, array(8, 2, &[string("é".as_bytes()), string(b"\xff")].concat())),
        ("nested", 9, array(9, 1, &array(12, 1, &1.5f64.to_le_bytes()))),
    ];
    let floats = |len| values(len).flat_map(|value| f32::from(value).to_le_bytes()).collect::<Vec<_>>();
    let quants: Vec<_> = values(2 * 16 * 32).map(i8::cast_unsigned).collect();
    let blocks = quants.chunks(32).flat_map(|quants| [b"\x00\x3c", quants].concat()).collect();
    let tensors: [(_, u32, &[u64], _); 4] = [
        ("ids", 25, &[3], vec![1, 0, 2, 0, 3, 0]),
        ("bias", 0, &[3], floats(3)),
        ("up_exps", 8, &[32, 16, 2], blocks),
        ("down", 0, &[4, 17], floats(17 * 4)),
    ];

    let (mut file, mut data) = (b"GGUF\x03\0\0\0".to_vec(), Vec::new());
    file.extend([tensors.len(), pairs.len()].map(|count| (count as u64).to_le_bytes()).concat());
    for (key, kind, value) in pairs {
        file.extend([string(key.as_bytes()), kind.to_le_bytes().into(), value].concat());
    }
    for (name, kind, shape, bytes) in tensors {
        file.extend([string(name.as_bytes()), (shape.len() as u32).to_le_bytes().into()].concat());
        file.extend(shape.iter().flat_map(|len| len.to_le_bytes()));
        file.extend([&kind.to_le_bytes()[..], &(data.len() as u64).to_le_bytes()].concat());
        data.extend(bytes);
        data.resize(data.len().next_multiple_of(32), 0);
    }
    file.resize(file.len().next_multiple_of(32), 0);
    [file, data].concat()
}

fn pack(source: &[u8], transposed: &[String]) -> Result<Vec<u8>> {
    let mut file = Cursor::new(Vec::new());
    Packing { transposed, ..Packing::default() }.write(&Contents::read(source)?, &mut file, |_| {})?;
    Ok(file.into_inner())
}

fn named<'a>(contents: &'a Contents<'a>, name: &str) -> &'a Entry<'a> {
    contents.entries.iter().find(|entry| entry.tensor.name == name).unwrap()
}

fn all_rows(entry: &Entry<'_>) -> Result<Vec<f32>> {
    let [count, m, k] = entry.matrices().unwrap();
    let mut rows = vec![f32::NAN; count * m * k];
    for (index, rows) in rows.chunks_mut(m * k).enumerate() {
        entry.weights(index, Packer::new())?.read_rows(&Vec::from_iter(0..m), MatMut::row_major(rows, m, k)?)?;
    }
    Ok(rows)
}

#[test]
fn version_1_and_a_new_file_hold_all_that_their_source_does() -> Result<()> {
    for (file, is_packed) in [(source(), false), (PACKED.to_vec(), true), (pack(&source(), &[])?, true)] {
        let contents = Contents::read(&file)?;
        assert_eq!((contents.is_packed(), contents.entries.len()), (is_packed, 4));
        assert!(contents.entries.iter().all(|entry| entry.verify().is_ok() == is_packed));
        let [ids, bias, up, down] = ["ids", "bias", "up_exps", "down"].map(|name| named(&contents, name));
        assert_eq!((&ids.tensor.data, ids.bytes), (&Err("i16".into()), Some(&[1, 0, 2, 0, 3, 0][..])));
        assert_eq!(bias.tensor.data.as_ref().unwrap().1, [-11f32, -4.0, 3.0].map(f32::to_le_bytes).concat());
        assert_eq!((up.matrices(), down.matrices()), (Some([2, 16, 32]), Some([1, 17, 4])));
        assert!(all_rows(up)?.into_iter().eq(values(1024).map(f32::from)));
        assert!(all_rows(down)?.into_iter().eq(values(68).map(f32::from)));
        assert!(up.weights(2, Packer::new()).is_err() && bias.weights(0, Packer::new()).is_err());

        let (metadata, architecture) = (&contents.metadata, contents.metadata.architecture());
        assert!(metadata.is_gguf() && architecture.is_encoder && architecture.experts_used == Some(1));
        let scalars = ["offset", "large", "epsilon"].map(|key| metadata.get(key).unwrap());
        assert_eq!(scalars, [Value::Signed(-2), Value::Unsigned(u64::MAX), Value::Float(0.25)]);
        assert_eq!((scalars[0].as_usize(), metadata.get("absent"), metadata.iter().count()), (None, None, 7));
        let items = |key| metadata.get(key).and_then(Value::as_array).unwrap().iter().collect::<Vec<_>>();
        assert_eq!(items("tokens"), [Value::Text("é"), Value::Bytes(b"\xff")]);
        assert!(items("nested")[0].as_array().unwrap().iter().eq([Value::Float(1.5)]));
    }
    Ok(())
}

#[test]
fn safetensors_keep_their_metadata_and_can_be_transposed() -> Result<()> {
    let header = r#"{"__metadata__":{"format":"pt"},"c_fc":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]}}"#;
    let floats = [1f32, 2.0, 3.0, 4.0, 5.0, 6.0].map(f32::to_le_bytes).concat();
    let source = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &floats].concat();
    let packed = pack(&source, &["fc".into()])?;
    for file in [&source, &packed] {
        let metadata = Contents::read(file)?.metadata;
        assert!(!metadata.is_gguf() && metadata.iter().eq([("format".into(), Value::Text("pt"))]));
    }
    let entry = &Contents::read(&packed)?.entries[0];
    assert_eq!((&entry.tensor.shape[..], all_rows(entry)?), (&[3, 2][..], vec![1.0, 4.0, 2.0, 5.0, 3.0, 6.0]));
    Ok(())
}

#[track_caller]
fn assert_refused(file: &[u8], cause: &str) {
    let message = format!("{:#}", Contents::read(file).err().expect(cause));
    assert!(message.contains(cause), "expected {cause:?} in {message:?}");
}

fn data_start() -> usize {
    8 + u64::from_le_bytes(*PACKED.first_chunk().unwrap()) as usize
}

fn replaced(old: &str, new: &str) -> Vec<u8> {
    let at = PACKED.windows(old.len()).position(|text| text == old.as_bytes()).unwrap();
    [&PACKED[..at], new.as_bytes(), &PACKED[at + old.len()..]].concat()
}

#[test]
fn each_fault_of_structure_is_named() {
    (0..PACKED.len()).for_each(|len| assert_refused(&PACKED[..len], "cut off"));
    assert_refused(
        &replaced(r#"version":"1","millstone.checksum"#, r#"version":"12","other"#),
        "version 12, which is newer",
    );

    let mut shifted = [&PACKED[..data_start()], b"        ", &PACKED[data_start()..]].concat();
    shifted[..8].copy_from_slice(&(data_start() as u64).to_le_bytes());
    assert_refused(&shifted, "misaligned");

    // The lowest bit of the version makes it 0, and that of the length's first byte takes in a byte of data.
    for at in 0..data_start() {
        let mut file = PACKED.to_vec();
        file[at] ^= if at == 0 { 7 } else { 1 };
        assert_refused(&file, "header is damaged");
    }
}

#[test]
fn a_header_that_disagrees_with_its_data_is_refused() {
    let sealed = |old, new| {
        let mut file = replaced(old, new);
        seal(&mut file);
        file
    };
    assert_refused(&sealed("[2,16,32]", "[0,16,32]"), "it is packed, but no matrix");
    assert_refused(&sealed("[3]", "[4]"), "its shape does not take its 12 bytes");
    assert_refused(&sealed(r#""gguf""#, r#""ggml""#), "its source is neither");
    let file = sealed("[17,4]", "[18,4]");
    let error = all_rows(named(&Contents::read(&file).unwrap(), "down")).unwrap_err();
    assert!(format!("{error:#}").contains("not the matrix that the file's header describes"));

    let file = sealed("q8_0", "q9_9");
    let contents = Contents::read(&file).unwrap();
    assert!(
        format!("{:#}", all_rows(named(&contents, "up_exps")).unwrap_err()).contains("unsupported type packed q9_9")
    );
    assert!(all_rows(named(&contents, "down")).is_ok());
}

#[test]
fn verifying_finds_damage_to_any_byte_of_the_data() {
    for at in data_start()..PACKED.len() {
        let mut file = PACKED.to_vec();
        file[at] ^= 4;
        let damaged = Contents::read(&file).unwrap().entries.iter().filter(|entry| entry.verify().is_err()).count();
        assert_eq!(damaged, 1, "byte {at}");
    }
}
