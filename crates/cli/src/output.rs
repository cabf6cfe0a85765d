//! Reports, tables and progress.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, ColumnConstraint, ContentArrangement, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use itertools::Itertools;
use millstone::isa::{Feature, IsaSet};
pub use millstone_models::printable;
use millstone_models::printable_json;
use serde::{Serialize, Serializer};

/// Stands in a table for a value that is absent.
pub const NONE: &str = "-";

/// What a subcommand found. Its fields are its JSON form.
pub trait Report: Serialize {
    /// The form for people, as paragraphs. Empty ones are left out.
    fn paragraphs(&self) -> Vec<String>;

    /// Whether all that it checked was right.
    fn passed(&self) -> bool {
        true
    }

    fn text(&self) -> String {
        self.paragraphs().iter().filter(|paragraph| !paragraph.is_empty()).join("\n\n")
    }
}

/// Prints a report and gives its exit status, which a reader that stops early does not change.
pub fn print(report: &impl Report, json: bool) -> Result<ExitCode> {
    let text = if json { printable_json(&serde_json::to_string_pretty(report)?) } else { report.text() };
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("cannot write the report"),
        _ => Ok(if report.passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
    }
}

/// A count with its noun.
pub fn count(number: usize, one: &str, many: &str) -> String {
    format!("{number} {}", if number == 1 { one } else { many })
}

pub fn as_text<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

pub fn feature_names(set: IsaSet) -> Vec<&'static str> {
    set.iter().map(Feature::name).collect()
}

/// A column's heading and manner.
#[derive(Clone, Copy)]
pub enum Column {
    /// Kept on one line.
    Word(&'static str),
    /// Kept on one line, and aligned to the right.
    Number(&'static str),
    /// Wrapped when the terminal is too narrow.
    Prose(&'static str),
}

/// Rows in aligned columns, two spaces apart. Empty headings are left out, and no rows give no text.
pub fn table<const N: usize>(columns: [Column; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_preset(presets::NOTHING).set_content_arrangement(ContentArrangement::Dynamic).add_rows(rows);
    if table.is_empty() {
        return String::new();
    }
    let headings = columns.map(|(Column::Word(heading) | Column::Number(heading) | Column::Prose(heading))| heading);
    if headings.iter().any(|heading| !heading.is_empty()) {
        table.set_header(headings);
    }
    for (index, (column, manner)) in table.column_iter_mut().zip(columns).enumerate() {
        column.set_padding((0, if index + 1 < N { 2 } else { 0 }));
        if !matches!(manner, Column::Prose(_)) {
            column.set_constraint(ColumnConstraint::ContentWidth);
        }
        if matches!(manner, Column::Number(_)) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// Labels beside their values.
pub fn fields(fields: impl IntoIterator<Item = (&'static str, String)>) -> String {
    table([Column::Word(""), Column::Prose("")], fields.into_iter().map(|(label, value)| [label.into(), value]))
}

/// A bar that shows only when stderr is a terminal, and leaves no trace.
pub fn progress(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {wide_msg}").expect("the template is valid");
    ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// A time to three figures.
pub fn time(seconds: f64) -> String {
    let units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "us")];
    let (scale, unit) = units.into_iter().find(|&(scale, _)| seconds >= 0.9995 * scale).unwrap_or((1e-9, "ns"));
    let value = seconds / scale;
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {unit}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_time_that_rounds_up_keeps_three_figures() {
        assert_eq!([999.7e-6, 99.97e-6, 9.999, 0.1234].map(super::time), ["1.00 ms", "100 us", "10.0 s", "123 ms"]);
    }
}
