//! Cuts an answer out of the text that a chat model writes.

use std::mem::take;

/// Takes a sequence's text as it comes, and gives the part that is the answer.
///
/// It ends before the [stop string](super::SpecialTokens::stop_string), however that is split among tokens.
/// An empty reasoning at its start is left out. [`SpecialTokens::reply`](super::SpecialTokens::reply) makes one.
#[derive(Clone, Debug)]
pub struct Reply {
    /// Emptied once the text has passed it or departed from it.
    lead: String,
    stop_strings: Vec<String>,
    /// The text that may still turn out to be one of those.
    held: String,
    has_stopped: bool,
}

impl Reply {
    pub(super) fn new(lead: &str, stop_string: Option<&str>) -> Self {
        let stop_strings = Vec::from_iter(stop_string.map(Into::into));
        Self { lead: lead.into(), stop_strings, held: String::new(), has_stopped: false }
    }

    /// Adds texts before which it ends too. An empty one is left out.
    pub fn with_stop_strings(mut self, stop_strings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.stop_strings.extend(stop_strings.into_iter().map(Into::into).filter(|stop| !stop.is_empty()));
        self
    }

    /// Takes the next text, and returns what is now sure to belong to the answer.
    pub fn push(&mut self, text: &str) -> String {
        if self.has_stopped {
            return String::new();
        }
        self.held += text;
        if self.held.len() < self.lead.len() && self.lead.starts_with(&self.held) {
            return String::new();
        }
        let lead = take(&mut self.lead);
        if self.held.starts_with(&lead) {
            self.held.drain(..lead.len());
        }
        if let Some(end) = self.stop_strings.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.has_stopped = true;
            self.held.truncate(end);
            return take(&mut self.held);
        }
        let mut starts = self.held.char_indices().map(|(at, _)| at);
        let may_stop = |&at: &usize| self.stop_strings.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let sure = starts.find(may_stop).unwrap_or(self.held.len());
        self.held.drain(..sure).collect()
    }

    /// Whether a stop string has come. The sequence should then be [stopped](super::Generator::stop).
    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// The text that was held back, without the blank text that closes a turn.
    pub fn finish(self) -> String {
        self.held.trim_end().into()
    }
}
