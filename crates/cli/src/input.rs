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

/// A whole number from 1, also as spreadsheets show it: `4,096`, `4.096`, `4 096`, `4096.0` or `4.096E+03`.
pub fn size(text: &str) -> Result<usize> {
    let text = text.trim();
    // To keep a number as text, spreadsheets write `'4096` or `="4096"`.
    let bare = text.strip_prefix("=\"").and_then(|rest| rest.strip_suffix('"')).or(text.strip_prefix('\''));
    let number = bare.unwrap_or(text);
    let number = number.strip_prefix('+').unwrap_or(number);
    let digits = match number.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => scientific_digits(text, mantissa, exponent)?,
        None => grouped_digits(text, number)?,
    };
    // A leading zero is most likely the rest of a number that was split at its comma.
    let digits = digits.filter(|digits| digits.starts_with(|c| matches!(c, '1'..='9')));
    match digits.unwrap_or_default().parse() {
        Ok(size) => Ok(size),
        Err(error) if *error.kind() == std::num::IntErrorKind::PosOverflow => bail!("`{text}` is too large"),
        Err(_) => bail!("`{text}` is not a whole number from 1, such as 4096"),
    }
}

/// The number without its marks between thousands and its decimals of zero, if those are where they can be.
fn grouped_digits(text: &str, number: &str) -> Result<Option<String>> {
    const GROUP_MARKS: [char; 9] = [',', '.', '_', '\'', '\u{2019}', ' ', '\u{a0}', '\u{2009}', '\u{202f}'];
    let without_marks = |whole: &str| {
        let lengths = whole.split(GROUP_MARKS).map(str::len).collect_vec();
        let is_grouped = match lengths[..] {
            [_] => true,
            // In India all groups but the last have two digits.
            [1..=3, ref middle @ .., 3] => [3, 2].iter().any(|length| middle.iter().all(|own| own == length)),
            _ => false,
        };
        (is_grouped && whole.matches(GROUP_MARKS).all_equal()).then(|| whole.replace(GROUP_MARKS, ""))
    };
    if let Some(units) = number.strip_suffix(".000").filter(|units| (1..=3).contains(&units.len())) {
        bail!("`{text}` may mean {units} or {units}000; write it without the point");
    }
    let whole = number.trim_end_matches('0').strip_suffix(['.', ',']).filter(|_| number.ends_with('0'));
    Ok(without_marks(number).or_else(|| without_marks(whole?)))
}

/// The digits of the number, if it is whole.
fn scientific_digits(text: &str, mantissa: &str, exponent: &str) -> Result<Option<String>> {
    let (units, decimals) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let Ok(exponent) = exponent.parse::<u8>().map(usize::from) else { return Ok(None) };
    // Spreadsheets save what a cell shows, and by default show 3072 as `3.07E+03`. Shorter forms are typed, and exact.
    let may_be_rounded = (2..exponent).contains(&decimals.len()) && decimals.bytes().all(|byte| byte.is_ascii_digit());
    ensure!(!may_be_rounded, "`{text}` may have been rounded; save it with all its digits");
    let decimals = decimals.trim_end_matches('0');
    Ok((!units.is_empty() && decimals.len() <= exponent).then(|| format!("{units}{decimals:0<exponent$}")))
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_read_as_spreadsheets_show_them() {
        let grouped = ["4096", " 4096 ", "+4096", "4,096", "4 096", "4'096", "'4096", "=\"4096\""];
        let decimals =
            ["4096.0", "4096,00", "4,096.00", "4.096,0", "4096.000", "4,096.000", "4.096,000", "4096.000000"];
        let scientific = ["4.096E+03", "4,096E+03", "4.096e3", "4.096000000000000000e+03", "40.96E+2", "4096E+00"];
        for text in [&grouped[..], &decimals, &scientific].concat() {
            assert_eq!(size(text).unwrap(), 4096, "{text}");
        }
        for text in ["32,000", "32.000,00", "3.2E+04", "3.2000E+04", "32e3"] {
            assert_eq!(size(text).unwrap(), 32_000, "{text}");
        }
        assert_eq!(["1.024.000", "10,24,000"].map(|text| size(text).unwrap()), [1_024_000; 2]);
        assert_eq!(["7.68E+02", "1.00E+00", "8.0000"].map(|text| size(text).unwrap()), [768, 1, 8]);
    }

    #[test]
    fn doubtful_sizes_are_refused_with_the_cause() {
        let malformed = ["", "0", "-1", "096", "0.512", "40,96", "4096,128", "1.5", "4k", "++1", "4096."];
        let fractions = ["4.0965E+03", "1E-03", "072E+03", "-1E+03", "E+03", ".5E+01", "1E", "1.2.3E+03", "head"];
        for (texts, cause) in [
            (&["32.000"][..], "may mean 32 or 32000"),
            (&["3.07E+03", "1,519E+05"], "may have been rounded"),
            (&["99999999999999999999", "1E+99"], "too large"),
            (&malformed, "not a whole number"),
            (&fractions, "not a whole number"),
        ] {
            for text in texts {
                assert!(size(text).unwrap_err().to_string().contains(cause), "{text}");
            }
        }
    }
}
