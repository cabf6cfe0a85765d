//! Lists of shapes, as people type them and spreadsheets save them.

use anyhow::{Context, Result, bail, ensure};
use csv::StringRecord;
use itertools::Itertools;
use millstone_models::{MAX_MATRICES, check_name};

use crate::input;

const NAME: &[&str] = &["name", "layer", "layername", "tensor", "label"];
const M: &[&str] = &["m", "features", "outfeatures", "outputfeatures", "rows"];
const K: &[&str] = &["k", "depth", "infeatures", "inputfeatures", "cols", "columns"];
const N: &[&str] = &["n", "tokens"];
const TOTAL: &[&str] = &["total", "totals", "subtotal", "grandtotal", "sum"];

#[derive(Debug, PartialEq)]
pub struct Shape {
    pub name: String,
    pub m: usize,
    pub k: usize,
    pub tokens: Option<usize>,
}

/// Which cell of a row holds what.
struct Columns {
    name: Option<usize>,
    m: usize,
    k: usize,
    n: Option<usize>,
}

pub fn parse(text: &str) -> Result<Vec<Shape>> {
    let rows: Vec<_> = split(text, separator(text)).take(MAX_MATRICES + 1).try_collect()?;
    ensure!(rows.len() <= MAX_MATRICES, "it is past the limit of {MAX_MATRICES} rows");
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
            columns.read(row)
        }
        _ => Columns::positional(row)?.read(row),
    };
    let listed = body.iter().filter(|row| !is_remark(row) && Some(*row) != header);
    let shapes: Vec<_> = listed.map(|row| read(row).with_context(|| blame(row))).try_collect()?;
    ensure!(!shapes.is_empty(), "it lists no shapes; each row needs an m and a k, such as 3072,768");
    Ok(shapes)
}

/// The rows that are not blank.
fn split(text: &str, separator: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    let mut format = csv::ReaderBuilder::new();
    format.delimiter(separator).has_headers(false).flexible(true).trim(csv::Trim::All);
    format.from_reader(text.as_bytes()).into_records().filter_ok(|row| !row.as_slice().is_empty())
}

/// The separator that reveals a header at the start of the text, or else the most rows with two numbers.
fn separator(text: &str) -> u8 {
    let start = &text[..text.floor_char_boundary(1 << 16)];
    let score = |separator: &u8| {
        let rows: Vec<_> = split(start, *separator).flatten().collect();
        let has_sizes = |row: &&StringRecord| row.iter().filter(|cell| is_number(cell)).nth(1).is_some();
        (rows.iter().any(is_header), rows.iter().filter(has_sizes).count(), rows.iter().any(|row| row.len() > 1))
    };
    // The last of equals wins, and the first two may be marks within numbers.
    b" ,|;\t".iter().copied().max_by_key(score).unwrap_or(b',')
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

    fn read(&self, row: &StringRecord) -> Result<Shape> {
        let cell = |index: Option<usize>| row.get(index?).filter(|cell| !cell.is_empty());
        let size = |what, index| cell(index).map(input::size).transpose().with_context(|| format!("bad {what}"));
        let m = size("m", Some(self.m))?.context("m is missing")?;
        let k = size("k", Some(self.k))?.context("k is missing")?;
        let name = cell(self.name).map_or_else(|| format!("{m}x{k}"), String::from);
        check_name(&name)?;
        Ok(Shape { name, m, k, tokens: size("n", self.n)? })
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn shapes(text: &str) -> Result<String> {
        let shapes = parse(text)?;
        Ok(shapes.iter().map(|shape| format!("{} {} {} {:?}", shape.name, shape.m, shape.k, shape.tokens)).join("|"))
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
            "name,m,k,n\nup,3.072E+03,7.68E+02,4.00E+00\ndown,7.68E+02,3.072E+03,\n",
            "up;3,072E+03;7,68E+02;4,00E+00\ndown;7,68E+02;3,072E+03;\n",
            "up 3072  768 4\rdown 768 3072\r",
        ] {
            assert_eq!(shapes(text).unwrap(), "up 3072 768 Some(4)|down 768 3072 None", "{text}");
        }
    }

    /// A list as some spreadsheet, in some country, would save it.
    fn saved(shapes: &[Shape], random: &mut Rng) -> Vec<u8> {
        let mut pick = |items: &[&'static str]| *random.choice(items).unwrap();
        let (separator, mark) = (pick(&[",", ";", "\t"]), pick(&["", ",", ".", "'", "\u{2019}", " ", "\u{a0}"]));
        let decimals = pick(&["", if mark == "." { ",00" } else { ".0" }]);
        let (margin, trailer, newline) = (pick(&["", separator]), pick(&["", separator]), pick(&["\n", "\r\n", "\r"]));
        let number = |size: usize| match (size / 1000, size % 1000) {
            (0, units) => format!("{units}{decimals}"),
            (thousands, units) => format!("{thousands}{mark}{units:03}{decimals}"),
        };
        let titles = ["sep=;", "Layers of \"Mill 7\", 2026", "Größen"].map(|title| vec![title.to_string()]);
        let headings = [["name", "m", "k", "n"], ["Layer", "M", "K", "N"], ["NAME", "Rows (m)", "Depth", "TOKENS"]];
        let mut rows = Vec::from_iter(titles.into_iter().filter(|_| random.bool()));
        rows.extend(headings.get(random.usize(..4)).map(|row| row.map(String::from).to_vec()));
        for Shape { name, m, k, tokens } in shapes {
            rows.push(vec![name.clone(), number(*m), number(*k), tokens.map(number).unwrap_or_default()]);
            rows.extend(random.bool().then(|| vec![String::new(); random.usize(..5)]));
        }
        let quotes_all = random.bool();
        let cell = |cell: &String| match quotes_all || cell.contains(separator) || cell.contains('"') {
            true => format!("\"{}\"", cell.replace('"', "\"\"")),
            false => cell.clone(),
        };
        let line = |row: &Vec<_>| format!("{margin}{}{trailer}{newline}", row.iter().map(cell).join(separator));
        let text: String = rows.iter().map(line).collect();
        match random.u8(..4) {
            0 => text.into(),
            1 => format!("\u{feff}{text}").into(),
            2 => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            _ => encoding_rs::WINDOWS_1252.encode(&text).0.into(),
        }
    }

    #[test]
    fn any_spreadsheet_is_read_and_no_damage_to_one_panics() {
        for seed in 0..2000 {
            let random = &mut Rng::with_seed(seed);
            let shapes = Vec::from_iter((0..random.usize(1..4)).map(|_| {
                let [m, k, n] = [(); 3].map(|()| random.choice([7, 768, 1536, 4096, 11008, 151_936]).unwrap());
                let name = random.choice(["up", "blk.0 attn, q", "Maß \"v\""]).unwrap().into();
                Shape { name, m, k, tokens: random.bool().then_some(n) }
            }));
            let mut bytes = saved(&shapes, random);
            let text = input::decode(&bytes);
            assert_eq!(parse(&text).map_err(|error| format!("{error:#}")), Ok(shapes), "{text:?}");
            let at = random.usize(..bytes.len());
            bytes[at] = random.choice(*b"\",;\t\r\n#0\xff").unwrap();
            assert!(parse(&input::decode(&bytes)).into_iter().flatten().all(|shape| shape.m > 0 && shape.k > 0));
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
            ("up,4,096,768\n", "line 1: bad k: `096`"),
            ("m;k\n32.000;8\n", "line 2: bad m: `32.000` may mean 32 or 32000"),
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
