//! Opens a packed file. Only its header is read.

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use millstone::Format;

use super::{
    ALIGNMENT, CHECKSUM_KEY, Description, Descriptions, GGUF, Held, METADATA_KEY, SAFETENSORS, SOURCE_KEY, TENSORS_KEY,
    VERSION, VERSION_KEY, opening, preamble,
};
use crate::contents::Storage;
use crate::metadata::Pairs;
use crate::safetensors::{self, HEADER_START};
use crate::{Contents, Entry, Metadata, Tensor, Value};

const DAMAGED: &str = "its header is damaged, or was rewritten by another tool";

/// Either key is enough, so that damage to one is still reported as that.
pub fn has_magic(file: &[u8]) -> bool {
    let start = &file[..file.len().min(HEADER_START + preamble(&[]).len())];
    [VERSION_KEY, CHECKSUM_KEY].iter().any(|key| start.windows(key.len()).any(|text| text == key.as_bytes()))
}

/// Refuses what looked like a plain safetensors file, if it is a packed one whose keys have been reordered.
pub fn refuse_rewritten(contents: Contents<'_>) -> Result<Contents<'_>> {
    ensure!(contents.metadata.get(VERSION_KEY).is_none(), DAMAGED);
    Ok(contents)
}

pub fn read(file: &[u8]) -> Result<Contents<'_>> {
    check_version(file)?;
    check_header(file)?;
    let Contents { entries, metadata } = safetensors::read(file)?;
    let field = |key| metadata.get(key).and_then(Value::as_str).with_context(|| format!("it has no {key}"));
    let describe = || {
        let mut descriptions: Descriptions = serde_json::from_str(field(TENSORS_KEY)?)?;
        ensure!(
            descriptions.len() == entries.len(),
            "it describes {} of {} tensors",
            descriptions.len(),
            entries.len()
        );
        let entries = entries.into_iter().map(|Entry { tensor: Tensor { name, .. }, bytes, .. }| {
            let description = descriptions.remove(&name).with_context(|| format!("it does not describe {name}"))?;
            description.entry(file, &name, bytes.unwrap_or_default()).with_context(|| format!("bad tensor {name}"))
        });
        let metadata = match field(SOURCE_KEY)? {
            GGUF => Metadata::of_gguf(BASE64_STANDARD.decode(field(METADATA_KEY)?)?)?,
            SAFETENSORS => Metadata(Pairs::Safetensors(serde_json::from_str(field(METADATA_KEY)?)?)),
            _ => bail!("its source is neither {GGUF} nor {SAFETENSORS}"),
        };
        Ok(Contents { entries: entries.try_collect()?, metadata })
    };
    describe().context("it is not a valid packed file")
}

/// This comes first, since a later version may keep all else otherwise.
fn check_version(file: &[u8]) -> Result<()> {
    let text = file[HEADER_START..].strip_prefix(opening().as_bytes()).unwrap_or_default();
    let digits = &text[..text.iter().take_while(|byte| byte.is_ascii_digit()).count()];
    match str::from_utf8(digits)?.parse::<u32>() {
        Ok(version) if version > VERSION => {
            bail!("it is a packed file of version {version}, which is newer than this program reads ({VERSION})")
        }
        // The preamble has the version, so the header's check finds any other.
        _ => Ok(()),
    }
}

fn check_header(file: &[u8]) -> Result<()> {
    let json = match safetensors::split(file) {
        Ok((json, _)) => json,
        // JSON has no zero byte and records have many, so there is more here than the start of a header.
        Err(_) if file[HEADER_START..].contains(&0) => bail!(DAMAGED),
        Err(cut_off) => return Err(cut_off),
    };
    let (first, rest) = json.trim_ascii_end().split_at_checked(preamble(&[]).len()).context(DAMAGED)?;
    ensure!(first == preamble(rest).as_bytes(), DAMAGED);
    let start = HEADER_START + json.len();
    ensure!(
        start.is_multiple_of(ALIGNMENT),
        "it is misaligned: its data start at byte {start}, no multiple of {ALIGNMENT}"
    );
    Ok(())
}

impl Description {
    /// Holds it to the bytes that it describes.
    fn entry<'a>(self, file: &[u8], name: &str, bytes: &'a [u8]) -> Result<Entry<'a>> {
        let Self { kind, shape, stack, held } = self;
        // A later release may have packed a format that this one lacks. The file's other tensors still serve.
        let format = Format::ALL.iter().copied().find(|format| format.name() == kind);
        let (data, storage) = match (held, format) {
            (Held::Records, _) => (Err(format!("packed {kind}")), Storage::Records(format)),
            (Held::Rows { checksum }, Some(format)) => {
                let (&depth, outer) = shape.split_last().unwrap_or((&1, &[]));
                let len = outer.iter().try_fold(format.row_bytes(depth)?, |len, &extent| len.checked_mul(extent));
                ensure!(len == Some(bytes.len()), "its shape does not take its {} bytes", bytes.len());
                (Ok((format, bytes)), Storage::Copied(checksum))
            }
            (Held::Rows { checksum } | Held::Bytes { checksum }, _) => (Err(kind), Storage::Copied(checksum)),
        };
        let tensor = Tensor { name: name.into(), shape, may_be_stack: stack, data };
        let entry = Entry { storage, ..Entry::new(tensor, Some(bytes)) };
        if matches!(held, Held::Records) {
            let [count, ..] =
                entry.matrices().filter(|dims| !dims.contains(&0)).context("it is packed, but no matrix")?;
            let start = bytes.as_ptr().addr() - file.as_ptr().addr();
            ensure!(count <= bytes.len() && bytes.len().is_multiple_of(count), "its bytes are not {count} records");
            ensure!((start | (bytes.len() / count)).is_multiple_of(ALIGNMENT), "its records are misaligned");
        }
        Ok(entry)
    }
}
