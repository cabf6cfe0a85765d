//! What the user hands over: the environment, text files and sizes.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use millstone::Engine;
use millstone::isa::{OVERRIDE_VARIABLE, environment_admits_unproven};

/// The most that a shape list or a saved audit may hold.
const MAX_TEXT_BYTES: u64 = 16 << 20;

pub fn native_engine() -> Result<&'static Engine> {
    // Its error names its own variable.
    environment_admits_unproven()?;
    Engine::native().with_context(|| format!("bad {OVERRIDE_VARIABLE}"))
}

pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, "it is larger than the limit of {} MiB", MAX_TEXT_BYTES >> 20);
    Ok(decode(&bytes))
}

/// Text as its byte order mark says, or else as UTF-8, or else as Excel saves it in the West.
pub fn decode(bytes: &[u8]) -> String {
    let unmarked = if str::from_utf8(bytes).is_ok() { encoding_rs::UTF_8 } else { encoding_rs::WINDOWS_1252 };
    unmarked.decode(bytes).0.into_owned()
}

/// A whole number from 1, also as spreadsheets show it: `4,096`, `4.096`, `4 096` or `4096.0`.
pub fn size(text: &str) -> Result<usize> {
    const GROUP_MARKS: [char; 9] = [',', '.', '_', '\'', '\u{2019}', ' ', '\u{a0}', '\u{2009}', '\u{202f}'];
    let text = text.trim();
    let whole = match text.rsplit_once(['.', ',']) {
        Some((whole, "0" | "00")) => whole,
        _ => text,
    };
    if let Some((units @ ([_] | [_, _] | [_, _, _]), b".000")) = text.as_bytes().split_last_chunk() {
        let units = units.escape_ascii();
        bail!("`{text}` may mean {units} or {units}000; write it without the point");
    }
    let (mut groups, mut marks) = (whole.split(GROUP_MARKS), whole.matches(GROUP_MARKS).peekable());
    // A leading zero is most likely the rest of a number that was split at its comma.
    let first = groups.next().filter(|first| !first.starts_with('0')).unwrap_or_default();
    let longest_first = if marks.peek().is_some() { 3 } else { usize::MAX };
    let is_grouped =
        (1..=longest_first).contains(&first.len()) && groups.all(|group| group.len() == 3) && marks.all_equal();
    match whole.replace(GROUP_MARKS, "").parse() {
        Ok(size @ 1..) if is_grouped => Ok(size),
        Err(error) if *error.kind() == std::num::IntErrorKind::PosOverflow => bail!("`{text}` is too large"),
        _ => bail!("`{text}` is not a whole number from 1, such as 4096"),
    }
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_read_as_spreadsheets_show_them() {
        for text in ["4096", " 4096 ", "+4096", "4,096", "4 096", "4'096", "4096.0", "4096,00", "4,096.00", "4.096,0"] {
            assert_eq!(size(text).unwrap(), 4096, "{text}");
        }
        assert_eq!(["32,000", "32.000,00", "1.024.000"].map(|text| size(text).unwrap()), [32_000, 32_000, 1_024_000]);
        let doubtful = ["32.000", "4096.000", "4,096.000", "096", "0.512", "40,96", "4096,128", "1.5", "4k"];
        for text in doubtful.into_iter().chain(["", "0", "-1", "99999999999999999999"]) {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
