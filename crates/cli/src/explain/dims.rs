//! Lists of sizes, such as `1x64x56x56`.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use crate::input;

/// Far past any model's, and small enough that a few can be multiplied.
const MAX_SIZE: usize = 1 << 24;
const TIMES: [char; 4] = ['x', 'X', '\u{d7}', '*'];

/// A whole number from 1.
pub fn size(text: &str) -> Result<usize> {
    let size = input::size(text)?;
    ensure!(size <= MAX_SIZE, "`{}` is past the limit of {MAX_SIZE}", text.trim());
    Ok(size)
}

/// A whole number from 0.
pub fn padding(text: &str) -> Result<usize> {
    let is_digits = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    ensure!(is_digits, "`{text}` is not a whole number from 0");
    if text == "0" { Ok(0) } else { size(text) }
}

/// The values of an option, which the shell has split into words if it had spaces and no quotes.
pub fn list(flag: &str, words: &[String], value: fn(&str) -> Result<usize>) -> Result<Vec<usize>> {
    let text = words.join(" ");
    let bare = text.trim().trim_start_matches(['[', '(']).trim_end_matches([']', ')']);
    // Between multiplication signs, a comma can only group the digits of one size.
    let items = match bare {
        _ if bare.contains(TIMES) => bare.split(TIMES).collect_vec(),
        _ if bare.contains(',') => bare.trim_end().split_terminator(',').collect(),
        _ => bare.split_whitespace().collect(),
    };
    let values = items.iter().map(|item| {
        ensure!(!item.trim().is_empty(), "a size is missing");
        value(item.trim())
    });
    values.collect::<Result<_>>().with_context(|| format!("bad {flag} `{text}`"))
}

pub fn text(dims: &[usize]) -> String {
    dims.iter().join("x")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<usize>> {
        list("--input", &[text.into()], size)
    }

    #[test]
    fn lists_read_in_any_usual_spelling() {
        let signs = ["1x1280x7", "1X1280X7", "1 x 1280 x 7", "1\u{d7}1280\u{d7}7", "1*1280*7", "1x1,280x7"];
        for text in signs.into_iter().chain(["1,1280,7", "1 1280  7", "[1, 1280, 7]", "(1, 1280, 7,)"]) {
            assert_eq!(read(text).unwrap(), [1, 1280, 7], "{text}");
        }
    }

    #[test]
    fn bad_lists_are_refused() {
        for text in ["1xx7", "1x7x", "1,,7", "1x0x7", "1x-3", "1x3,7", "1x99999999", "wide"] {
            assert!(read(text).unwrap_err().to_string().starts_with("bad --input"), "{text}");
        }
    }
}
