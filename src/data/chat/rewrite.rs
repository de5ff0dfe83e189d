//! Prepares a template's source for the engine. No line moves, so that errors name the right one.
//!
//! - It refuses what the parser would need too deep a stack for.
//! - It passes each new list, tuple and dictionary, and each assigned value, through a [bound](super::bounds).
//! - It has the arguments of `loop.cycle` checked.
//! - It replaces transformers' own `generation` block, which renders as its contents.

use super::bounds::{BOUNDED, CYCLED, STORED};

/// Each is over ten times what published templates need.
const MAX_SOURCE_BYTES: usize = 512 << 10;
const MAX_ELIFS: usize = 1000;
const MAX_TAG_TOKENS: usize = 2000;
/// After these words a bracket opens a value. After others it indexes or calls one.
const OPERATOR_WORDS: [&str; 7] = ["in", "not", "and", "or", "if", "elif", "else"];

pub fn rewrite(source: &str) -> Result<String, String> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(format!("is past the limit of {} KiB", MAX_SOURCE_BYTES >> 10));
    }
    let (mut rest, mut rewritten, mut elifs, mut is_raw) = (source, String::new(), 0, false);
    while let Some(start) = rest.find('{') {
        rewritten.push_str(&rest[..start]);
        rest = &rest[start..];
        let length = match rest.as_bytes().get(1) {
            _ if is_raw => {
                let word = rest
                    .strip_prefix("{%")
                    .and_then(|tag| tag.trim_start_matches(['-', '+']).trim_start().strip_prefix("endraw"));
                is_raw = !word
                    .is_some_and(|end| end.trim_start().trim_start_matches(['-', '+']).starts_with("%}"));
                1
            }
            Some(b'#') => rest[2..].find("#}").map_or(rest.len(), |end| end + 4),
            Some(b'{' | b'%') => {
                let tag = Tag::read(rest)?;
                elifs += usize::from(tag.keyword() == "elif");
                is_raw = tag.keyword() == "raw";
                rest = &rest[tag.length..];
                rewritten.push_str(&tag.rewritten());
                continue;
            }
            _ => 1,
        };
        rewritten.push_str(&rest[..length]);
        rest = &rest[length..];
    }
    if elifs > MAX_ELIFS {
        return Err(format!("has {elifs} `elif`s, past the limit of {MAX_ELIFS}"));
    }
    Ok(rewritten + rest)
}

/// A `{{ … }}` or a `{% … %}`.
struct Tag<'a> {
    open: &'a str,
    /// Each with the blanks before it.
    tokens: Vec<(&'a str, &'a str)>,
    close: &'a str,
    length: usize,
}

impl<'a> Tag<'a> {
    /// One that is not closed takes the rest of the source, and the parser will refuse it.
    fn read(source: &'a str) -> Result<Self, String> {
        let open = &source[..if source[2..].starts_with(['-', '+']) { 3 } else { 2 }];
        let end = if open.starts_with("{{") { "}}" } else { "%}" };
        let (mut rest, mut tokens, mut depth) = (&source[open.len()..], Vec::new(), 0);
        loop {
            let (blank, text) = rest.split_at(rest.len() - rest.trim_start().len());
            let closed =
                text.strip_prefix(['-', '+']).unwrap_or(text).strip_prefix(end).filter(|_| depth == 0);
            if let Some(after) = closed.or(text.is_empty().then_some(text)) {
                let close = &rest[..rest.len() - after.len()];
                return Ok(Self { open, tokens, close, length: source.len() - after.len() });
            }
            if tokens.len() == MAX_TAG_TOKENS {
                return Err(format!("has a tag past the limit of {MAX_TAG_TOKENS} words and signs"));
            }
            let token;
            (token, rest) = text.split_at(token_length(text));
            depth += i32::from(is_opening(token)) - i32::from(is_closing(token));
            tokens.push((blank, token));
        }
    }

    fn token(&self, index: usize) -> &'a str {
        self.tokens.get(index).map_or("", |(_, token)| token)
    }

    /// A statement's first word.
    fn keyword(&self) -> &'a str {
        if self.open.starts_with("{%") { self.token(0) } else { "" }
    }

    fn rewritten(&self) -> String {
        let mut tokens = Vec::from_iter(self.tokens.iter().map(|(_, token)| token.to_string()));
        let position = |signs: &[&str]| self.tokens.iter().position(|(_, token)| signs.contains(token));
        // What comes before that is assigned to, though it may look like a tuple.
        let first_value = match self.keyword() {
            "set" => position(&["=", "|"]).unwrap_or(tokens.len()),
            "for" => position(&["in"]).unwrap_or(0),
            _ => 0,
        };
        self.bound_literals(first_value, &mut tokens);
        self.check_cycles(&mut tokens);
        match self.keyword() {
            "generation" => tokens[0] = "if true".into(),
            "endgeneration" => tokens[0] = "endif".into(),
            "set" if first_value + 1 < tokens.len() => {
                let filter =
                    if position(&["."]).is_some_and(|dot| dot < first_value) { STORED } else { BOUNDED };
                let [open, close] = if self.token(first_value) == "=" { ["(", ")"] } else { ["", ""] };
                tokens[first_value].push_str(open);
                tokens[self.tokens.len() - 1].push_str(&format!("{close}|{filter}"));
            }
            _ => {}
        }
        let inside = self.tokens.iter().zip(&tokens).flat_map(|((blank, _), token)| [*blank, token]);
        [self.open].into_iter().chain(inside).chain([self.close]).collect()
    }

    fn bound_literals(&self, first: usize, tokens: &mut [String]) {
        // For each open bracket, where its literal starts if it has one, and whether it is only a group so far.
        let mut open = Vec::new();
        for index in first..tokens.len() {
            match self.token(index) {
                token if is_opening(token) => {
                    let is_dict = token == "(" && index > 0 && self.token(index - 1) == "dict";
                    let start = Some(index - usize::from(is_dict)).filter(|&start| self.begins_value(start));
                    open.push((start, token == "(" && !is_dict));
                }
                "," => open.last_mut().into_iter().for_each(|(_, is_group)| *is_group = false),
                token if is_closing(token) => {
                    if let Some((Some(start), false)) = open.pop() {
                        tokens[start].insert(0, '(');
                        tokens[index].push_str(&format!("|{BOUNDED})"));
                    }
                }
                _ => {}
            }
        }
    }

    fn check_cycles(&self, tokens: &mut [String]) {
        // For each open bracket, whether it calls `cycle`.
        let mut open = Vec::new();
        for (index, token) in tokens.iter_mut().enumerate() {
            if is_opening(self.token(index)) {
                // `(loop.cycle)()` is the same call.
                let before = (0..index).rev().map(|at| self.token(at)).skip_while(|&token| token == ")");
                let is_call = self.token(index) == "(" && before.take(2).eq(["cycle", "."]);
                if is_call {
                    token.push_str(&format!("*(none|{CYCLED}("));
                }
                open.push(is_call);
            } else if is_closing(self.token(index)) && open.pop() == Some(true) {
                token.insert_str(0, "))");
            }
        }
    }

    /// Whether the token before this one needs a value behind it.
    fn begins_value(&self, index: usize) -> bool {
        let Some(before) = index.checked_sub(1) else { return true };
        match self.token(before) {
            word if OPERATOR_WORDS.contains(&word) => before == 0 || self.token(before - 1) != ".",
            token => !is_closing(token) && !token.starts_with(|c: char| is_in_word(c) || ".|'\"".contains(c)),
        }
    }
}

/// The length of the string, the word or the sign that this begins with.
fn token_length(text: &str) -> usize {
    let mut characters = text.char_indices();
    match characters.next() {
        Some((_, quote @ ('"' | '\''))) => {
            let mut is_escaped = false;
            let end = characters.find(|&(_, character)| {
                let is_end = character == quote && !is_escaped;
                is_escaped = character == '\\' && !is_escaped;
                is_end
            });
            end.map_or(text.len(), |(at, _)| at + 1)
        }
        Some((_, first)) if !is_in_word(first) => first.len_utf8(),
        _ => text.find(|character| !is_in_word(character)).unwrap_or(text.len()),
    }
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn is_opening(token: &str) -> bool {
    matches!(token, "(" | "[" | "{")
}

fn is_closing(token: &str) -> bool {
    matches!(token, ")" | "]" | "}")
}
