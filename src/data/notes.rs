//! What reading a corpus's records has shown, besides their tokens. The cache keeps it.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{chat::Variables, error::DataError, formats::Origin, summary::count};

#[derive(Default, Serialize, Deserialize)]
pub struct Notes {
    /// How many records were skipped, and the fault of one.
    #[serde(skip_serializing_if = "Option::is_none")]
    skipped: Option<(u64, String)>,
    /// The length of the longest record with an answer, and its file and place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub longest: Option<(u64, String)>,
    /// The template's variables on which all conversations agree, if there is a conversation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variables: Option<Variables>,
}

impl Notes {
    pub fn add_skipped(&mut self, fault: &DataError) {
        self.skipped.get_or_insert_with(|| (0, fault.to_string())).0 += 1;
    }

    pub fn add_record(&mut self, path: &Path, origin: Origin, length: u64) {
        if self.longest.as_ref().is_none_or(|(longest, _)| length > *longest) {
            self.longest = Some((length, format!("{}, {origin}", path.display())));
        }
    }

    pub fn add_variables(&mut self, of_record: Option<Variables>) {
        match (&mut self.variables, of_record) {
            (Some(agreed), Some(own)) => agreed.retain(|name, value| own.get(name) == Some(value)),
            (None, own) => self.variables = own,
            (Some(_), None) => {}
        }
    }

    pub fn skipped_records(&self) -> u64 {
        self.skipped.as_ref().map_or(0, |(records, _)| *records)
    }

    /// A sentence on the skipped records, if there are any.
    pub fn describe_skipped(&self) -> Option<String> {
        let (records, fault) = self.skipped.as_ref()?;
        Some(format!("skipped {}, such as {fault}", count(*records, "bad record")))
    }
}
