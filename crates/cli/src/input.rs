//! What the user hands over: the environment, text files and sizes.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use millstone::Engine;
use millstone::isa::{OVERRIDE_VARIABLE, environment_admits_unproven};

/// The most that a shape list or a saved audit may hold.
const MAX_TEXT_BYTES: u64 = 16 << 20;

pub fn native_engine() -> Result<&'static Engine> {
    // Its error names its own variable.
    environment_admits_unproven()?;
    Engine::native().with_context(|| format!("bad {OVERRIDE_VARIABLE}"))
}

/// A file as UTF-8, or as its byte order mark says.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, "it is larger than the limit of {} MiB", MAX_TEXT_BYTES >> 20);
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// A whole number from 1, also as spreadsheets show it: `4,096`, `4 096` or `4096.0`.
pub fn size(text: &str) -> Result<usize> {
    let text = text.trim();
    let whole = match text.rsplit_once(['.', ',']) {
        Some((whole, "0" | "00")) => whole,
        _ => text,
    };
    let groups: Vec<_> = whole.split([',', '_', '\'', ' ', '\u{a0}', '\u{202f}']).collect();
    let is_grouped = groups.len() == 1 || groups[0].len() <= 3 && groups[1..].iter().all(|group| group.len() == 3);
    match groups.concat().parse() {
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
        for text in ["4096", " 4096 ", "+4096", "4,096", "4 096", "4'096", "4096.0", "4096,00", "4,096.00"] {
            assert_eq!(size(text).unwrap(), 4096, "{text}");
        }
        for text in ["", "0", "-1", "4.096", "1.000", "40,96", "4096,128", "1.5", "4k", "99999999999999999999"] {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
