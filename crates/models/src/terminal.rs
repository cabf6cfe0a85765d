//! Text from files, made safe to print.

use std::fmt::Write;

/// Whether a terminal might obey it instead of showing it, or let it change the text around it.
fn is_unprintable(c: char) -> bool {
    !"\\'\"".contains(c) && c.escape_debug().len() > 1
}

/// The text on one line, with escapes for all that a terminal would not simply show.
pub fn printable(text: &str) -> String {
    let escape = |c: char| if is_unprintable(c) { c.escape_debug().to_string() } else { c.to_string() };
    text.chars().map(escape).collect()
}

/// JSON of the same value that is safe to print. Its own rules escape only the codes under 32.
pub fn printable_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if c < ' ' || !is_unprintable(c) {
            safe.push(c);
            continue;
        }
        for unit in c.encode_utf16(&mut [0; 2]) {
            write!(safe, "\\u{unit:04x}").expect("a string takes any text");
        }
    }
    safe
}
