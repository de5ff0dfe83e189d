//! Keeps text from files, names and models from commanding a terminal.
//!
//! ```
//! use burn_recurrent::terminal::escape;
//!
//! assert_eq!(escape("\u{1b}[31mred\r\n"), "\\u{1b}[31mred\\r\n");
//! ```

/// Spells out each control character as Rust does, other than line feeds and tabs. The characters that
/// override the direction of text count as control characters.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        let sets_direction = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if sets_direction || character.is_control() && !matches!(character, '\n' | '\t') {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}
