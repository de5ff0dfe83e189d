//! RWKV's World tokenizer, which always takes the longest token that fits.
//!
//! Each line of its file has a number, a Python string or bytes literal, and that token's length.

use std::{path::Path, str::Chars};

use aho_corasick::{AhoCorasick, Anchored, Input, MatchKind, StartKind};

use super::{MAX_VOCABULARY, Model, saved::Kind};
use crate::data::error::{DataError, Result};

pub struct World {
    text: String,
    /// Empty for the end token, which is 0, and for numbers that the file skips.
    tokens: Vec<Vec<u8>>,
    matcher: AhoCorasick,
    /// The token of each of the matcher's patterns.
    numbers: Vec<u32>,
}

impl World {
    pub fn parse(path: &Path, file: &str) -> Result<Self> {
        let (mut text, mut tokens) = (String::new(), vec![Vec::new()]);
        for (index, line) in file.lines().map(str::trim).enumerate().filter(|(_, line)| !line.is_empty()) {
            let invalid = |reason: String| DataError::invalid_at(path, format!("line {}", index + 1), reason);
            let (number, token) = parse_line(line).map_err(invalid)?;
            tokens.resize(tokens.len().max(number + 1), Vec::new());
            if !tokens[number].is_empty() {
                return Err(invalid(format!("token {number} appears twice")));
            }
            tokens[number] = token;
            text.extend([line, "\n"]);
        }
        if tokens.len() == 1 {
            return Err(DataError::invalid(path, "is empty"));
        }
        // Of two equal tokens the matcher takes the first, and RWKV's tokenizer the last.
        let numbers: Vec<_> =
            (0..tokens.len() as u32).rev().filter(|&n| !tokens[n as usize].is_empty()).collect();
        let matcher = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .start_kind(StartKind::Anchored)
            .prefilter(false)
            .build(numbers.iter().map(|&number| &tokens[number as usize]))
            .map_err(|error| DataError::invalid(path, error))?;
        Ok(Self { text, tokens, matcher, numbers })
    }
}

impl Model for World {
    fn kind(&self) -> Kind {
        Kind::RwkvWorld
    }

    fn text(&self) -> &str {
        &self.text
    }

    fn vocabulary(&self) -> usize {
        self.tokens.len()
    }

    fn end_token(&self) -> u32 {
        0
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, String> {
        let (mut rest, mut tokens) = (text.as_bytes(), Vec::new());
        while let Some(byte) = rest.first() {
            let found = self.matcher.find(Input::new(rest).anchored(Anchored::Yes));
            let found = found.ok_or_else(|| format!("the vocabulary lacks the byte {byte:#04x}"))?;
            tokens.push(self.numbers[found.pattern()]);
            rest = &rest[found.end()..];
        }
        Ok(tokens)
    }

    fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<_> = tokens.iter().flat_map(|&token| &self.tokens[token as usize]).copied().collect();
        String::from_utf8_lossy(&bytes).into()
    }

    fn length(&self, token: u32) -> usize {
        self.tokens[token as usize].len()
    }
}

fn parse_line(line: &str) -> Result<(usize, Vec<u8>), String> {
    let fields = || {
        let (number, rest) = line.split_once(' ')?;
        let (literal, length) = rest.rsplit_once(' ')?;
        Some((number.parse().ok()?, parse_literal(literal.trim())?, length.parse::<usize>().ok()?))
    };
    let (number, token, length) = fields()
        .ok_or("is neither a tokenizer.json nor an RWKV World vocabulary, with lines like 258 'ab' 2")?;
    if !(1..MAX_VOCABULARY).contains(&number) {
        return Err(format!("token {number} is outside 1..{MAX_VOCABULARY}"));
    }
    if token.len() != length || token.is_empty() {
        return Err(format!(
            "token {number} has {} bytes, but needs the {length} stated, and at least 1",
            token.len()
        ));
    }
    Ok((number, token))
}

fn parse_literal(literal: &str) -> Option<Vec<u8>> {
    let (is_bytes, literal) = literal.strip_prefix('b').map_or((false, literal), |rest| (true, rest));
    let quoted =
        ['\'', '"'].into_iter().find_map(|quote| literal.strip_prefix(quote)?.strip_suffix(quote))?;
    let (mut chars, mut bytes) = (quoted.chars(), Vec::new());
    while let Some(next) = chars.next() {
        let character = if next == '\\' { parse_escape(&mut chars)? } else { next };
        match is_bytes {
            true => bytes.push(character.try_into().ok()?),
            false => bytes.extend(character.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
    Some(bytes)
}

/// Knows the escapes that Python's `repr` writes.
fn parse_escape(chars: &mut Chars) -> Option<char> {
    let digits = match chars.next()? {
        'n' => return Some('\n'),
        'r' => return Some('\r'),
        't' => return Some('\t'),
        itself @ ('\\' | '\'' | '"') => return Some(itself),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        _ => return None,
    };
    char::from_u32((0..digits).try_fold(0, |code, _| Some(code << 4 | chars.next()?.to_digit(16)?))?)
}
