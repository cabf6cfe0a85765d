//! Lists of shapes, as people type them and spreadsheets save them.

use anyhow::{Context, Result, bail, ensure};
use csv::StringRecord;
use itertools::Itertools;
use millstone::Format;

use super::matrix::Matrix;
use crate::input;

const NAME: &[&str] = &["name", "layer", "layername", "tensor", "label"];
const M: &[&str] = &["m", "features", "outfeatures", "outputfeatures", "rows"];
const K: &[&str] = &["k", "depth", "infeatures", "inputfeatures", "cols", "columns"];
const N: &[&str] = &["n", "tokens"];
const TOTAL: &[&str] = &["total", "totals", "subtotal", "grandtotal", "sum"];

/// Which cell of a row holds what.
struct Columns {
    name: Option<usize>,
    m: usize,
    k: usize,
    n: Option<usize>,
}

pub fn parse(text: &str, format: Format) -> Result<Vec<Matrix<'static>>> {
    let rows = split(text)?;
    let blame = |row: &StringRecord| format!("line {}", line_number(text, row));
    let (header, body) = match rows.iter().position(is_header) {
        Some(index) => (Some(&rows[index]), &rows[index + 1..]),
        // Without a header, a title is a lone cell of text.
        None => (None, &rows[rows.iter().take_while(|row| is_title(row)).count()..]),
    };
    let named = header.map(|header| Columns::named(header).with_context(|| blame(header))).transpose()?;
    let read = |row: &StringRecord| match (&named, header) {
        (Some(columns), Some(header)) => {
            let is_within = row.iter().skip(header.len()).all(str::is_empty);
            ensure!(is_within, "it has more cells than the header; write numbers without commas");
            columns.read(row, format)
        }
        _ => Columns::positional(row)?.read(row, format),
    };
    let shapes = body.iter().filter(|row| !is_remark(row) && Some(*row) != header);
    let matrices: Vec<_> = shapes.map(|row| read(row).with_context(|| blame(row))).try_collect()?;
    ensure!(!matrices.is_empty(), "it lists no shapes; each row needs an m and a k, such as 3072,768");
    Ok(matrices)
}

/// The rows that are not blank, split at the separator that reveals a header, or else the most numbers.
fn split(text: &str) -> Result<Vec<StringRecord>> {
    let with = |separator: u8| {
        let mut format = csv::ReaderBuilder::new();
        format.delimiter(separator).has_headers(false).flexible(true).trim(csv::Trim::All);
        let rows = format.from_reader(text.as_bytes()).into_records();
        rows.filter_ok(|row| !row.as_slice().is_empty()).collect::<Result<Vec<_>, _>>()
    };
    let score = |rows: &Vec<StringRecord>| {
        (rows.iter().any(is_header), rows.iter().flatten().filter(|cell| is_number(cell)).count())
    };
    // The last of equals wins.
    let splits = b" |\t;,".iter().map(|&separator| with(separator));
    Ok(splits.process_results(|splits| splits.max_by_key(score))?.unwrap_or_default())
}

fn line_number(text: &str, row: &StringRecord) -> usize {
    // A row's position is where the one before it ended, ahead of any blank lines.
    let rest = &text[row.position().map_or(0, |position| position.byte() as usize)..];
    let start = text.len() - rest.trim_start_matches(['\r', '\n']).len();
    text[..start].replace("\r\n", "\n").matches(['\r', '\n']).count() + 1
}

fn is_number(cell: &str) -> bool {
    cell.parse::<f64>().is_ok_and(f64::is_finite) || input::size(cell).is_ok()
}

fn is_title(row: &StringRecord) -> bool {
    row.iter().filter(|cell| !cell.is_empty()).exactly_one().is_ok_and(|cell| !is_number(cell))
}

/// A comment, or a spreadsheet's row of sums.
fn is_remark(row: &StringRecord) -> bool {
    row[0].starts_with('#') || find(row, TOTAL).next().is_some()
}

fn is_header(row: &StringRecord) -> bool {
    [M, K].iter().all(|names| find(row, names).next().is_some())
}

/// The cells that hold one of these headings, whatever their case, punctuation and remarks in brackets.
fn find(row: &StringRecord, names: &[&str]) -> impl Iterator<Item = usize> {
    row.iter().positions(|cell| {
        let letters = cell.chars().take_while(|c| !"([".contains(*c)).filter(|c| c.is_alphanumeric());
        names.contains(&letters.collect::<String>().to_lowercase().as_str())
    })
}

impl Columns {
    fn named(header: &StringRecord) -> Result<Self> {
        let only = |names: &[&str]| match find(header, names).at_most_one() {
            Ok(column) => Ok(column),
            Err(_) => bail!("more than one column stands for {}", names[0]),
        };
        let (m, k) = only(M)?.zip(only(K)?).context("the header needs columns m and k")?;
        Ok(Self { name: find(header, NAME).next(), m, k, n: only(N)? })
    }

    /// m, k and perhaps n, with perhaps a name before them or after.
    fn positional(row: &StringRecord) -> Result<Self> {
        let filled: Vec<_> = row.iter().positions(|cell| !cell.is_empty()).collect();
        // A cell that starts with a digit may be a mistyped size, which must not shift the others.
        let is_name = |index: usize| !row[index].trim_start_matches(['-', '+']).starts_with(|c: char| c.is_numeric());
        let (name, sizes) = match &filled[..] {
            [first, sizes @ ..] if is_name(*first) => (Some(*first), sizes),
            [sizes @ .., last] if is_name(*last) => (Some(*last), sizes),
            sizes => (None, sizes),
        };
        match *sizes {
            _ if sizes.iter().all(|&index| is_name(index)) => bail!("a header needs columns named m and k"),
            [m, k] => Ok(Self { name, m, k, n: None }),
            [m, k, n] => Ok(Self { name, m, k, n: Some(n) }),
            _ => bail!("expected m, k and perhaps n and a name; other columns need a header row"),
        }
    }

    fn read(&self, row: &StringRecord, format: Format) -> Result<Matrix<'static>> {
        let cell = |index: Option<usize>| row.get(index?).filter(|cell| !cell.is_empty());
        let size = |what, index| cell(index).map(input::size).transpose().with_context(|| format!("bad {what}"));
        let m = size("m", Some(self.m))?.context("m is missing")?;
        let k = size("k", Some(self.k))?.context("k is missing")?;
        let name = cell(self.name).map_or_else(|| format!("{m}x{k}"), String::from);
        Ok(Matrix { tokens: size("n", self.n)?, ..Matrix::new(name, format, m, k) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shapes(text: &str) -> Result<String> {
        let matrices = parse(text, Format::F32)?;
        Ok(matrices.iter().map(|shape| format!("{} {} {} {:?}", shape.name, shape.m, shape.k, shape.tokens)).join("|"))
    }

    #[test]
    fn every_form_gives_the_same_shapes() {
        for text in [
            "name,m,k,n\nup,3072,768,4\ndown,768,3072,\n",
            "up,3072,768,4\ndown,768,3072",
            "name,m,k,n\nup,3072,768,4\ndown,768,3072,\nTotal,3840,3840,4\n",
            "3072\t768\t4\tup\r\n\r\n768\t3072\t\tdown\r\n",
            "Our layers;;;\n;;;\nK;Tokens;Layer;M (rows)\n768;4;up;3,072\n;;;\n3072;;down;768\n",
            "Our layers\nup;3072;768;4\ndown;768;3072\n",
            "Layers, 2026\n,Name, Out features, in_features, N, Note\n,up, 3072.0, 768, 4, x\n# then\n,down,768,3072\n",
            "up 3072  768 4\rdown 768 3072\r",
        ] {
            assert_eq!(shapes(text).unwrap(), "up 3072 768 Some(4)|down 768 3072 None", "{text}");
        }
    }

    #[test]
    fn doubtful_rows_are_refused_by_line() {
        for (text, cause) in [
            ("m,k\r\n\r\n8,8\r\n\r\n8,x\r\n", "line 5: bad k: `x`"),
            ("m,k\n8\n", "line 2: k is missing"),
            ("m,k\n4,096,8\n", "line 2: it has more cells"),
            ("m,k,rows\n1,2,3\n", "line 1: more than one column stands for m"),
            ("12x,64,8\n8,8\n", "line 1: bad m: `12x`"),
            ("0,8\n", "line 1: bad m: `0`"),
            ("in,out\n8,16\n", "line 1: a header needs columns named m and k"),
            ("1,2,3,4\n", "line 1: expected m, k"),
            ("m,k\n", "it lists no shapes"),
            ("", "it lists no shapes"),
        ] {
            let error = format!("{:#}", shapes(text).unwrap_err());
            assert!(error.starts_with(cause), "{text:?} gave {error}");
        }
    }
}
