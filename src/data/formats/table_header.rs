//! Finds a table's header and its separator, which spreadsheets choose by the user's language.

use std::cmp::Reverse;

use csv::{ByteRecord, ReaderBuilder};

use super::{Field, is_same_name};

const SEPARATORS: [u8; 4] = *b",\t;|";
/// How far down the header may be, below a title and the like.
const SEARCHED_ROWS: usize = 20;

pub struct Header {
    pub separator: u8,
    /// Whether a space follows each separator, as when a person types the file.
    pub is_spaced: bool,
    /// The rows above it.
    pub row: usize,
    pub names: Vec<String>,
}

impl Header {
    /// Of the rows in the file's `start` that have only titles above them, the first that names most of the
    /// fields. A header of one column shows no separator, so it gets the one that the file's `extension` names.
    pub fn find(start: &[u8], extension: &str, fields: &[Field]) -> Option<Self> {
        let named = match extension {
            "tsv" | "tab" => b'\t',
            "psv" => b'|',
            _ => b',',
        };
        let mut candidates = Vec::new();
        for separator in SEPARATORS {
            let rows = parser(separator).from_reader(start).into_byte_records().map_while(Result::ok);
            // Excel's `sep=;` is no row.
            let is_row = |cells: &ByteRecord| !is_blank(cells) && !cells[0].starts_with(b"sep=");
            let rows = Vec::from_iter(rows.take(SEARCHED_ROWS + 1).enumerate().filter(|(_, it)| is_row(it)));
            for (index, (row, cells)) in rows.iter().enumerate().filter(|(_, (row, _))| *row < SEARCHED_ROWS)
            {
                // With the wrong separator, all rows look like titles, but the next is not split either.
                let is_split = rows.get(index + 1).is_some_and(|(_, next)| next.len() > 1);
                if rows[..index].iter().all(|(_, above)| is_split && is_title(above, cells)) {
                    candidates.push(Self::new(separator, *row, cells));
                }
            }
        }
        candidates.into_iter().min_by_key(|header| {
            let is_named = |field: &&Field| header.names.iter().any(|name| is_same_name(name, field.name));
            (
                Reverse(fields.iter().filter(is_named).count()),
                header.row,
                Reverse(header.names.len()),
                header.separator != named,
            )
        })
    }

    /// Whether a later row is the header again, as where files were joined.
    pub fn is_repeated_by(&self, cells: &ByteRecord) -> bool {
        self.names.len() > 1 && cells.iter().map(name).eq(self.names.iter().cloned())
    }

    fn new(separator: u8, row: usize, cells: &ByteRecord) -> Self {
        let is_spaced = cells.len() > 1 && cells.iter().skip(1).all(|cell| cell.starts_with(b" "));
        Self { separator, is_spaced, row, names: cells.iter().map(name).collect() }
    }
}

pub fn parser(separator: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true);
    builder
}

pub fn is_blank(cells: &ByteRecord) -> bool {
    cells.as_slice().trim_ascii().is_empty()
}

/// Whether a row is too empty to be the header or the data of a table that has the row `below`.
fn is_title(row: &ByteRecord, below: &ByteRecord) -> bool {
    let is_filled = |cell: &&[u8]| !cell.trim_ascii().is_empty();
    let [own, other] = [row, below].map(|cells| cells.iter().filter(is_filled).count());
    2 * own < other || own == 1 && other == 2 && is_filled(&&row[0])
}

fn name(cell: &[u8]) -> String {
    String::from_utf8_lossy(cell)
        .trim_matches(|c: char| c.is_whitespace() || c == '"' || c == '\u{feff}')
        .into()
}
