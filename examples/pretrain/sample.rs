//! What a trained model writes.

use anyhow::Result;
use burn_recurrent::{
    data::Tokenizer,
    generation::{GenerationConfig, Prompt},
    models::LanguageModel,
};

use super::flags::Flags;

const TEMPERATURE: f64 = 0.8;

/// The prompt and what follows it, without the control characters that would upset a terminal.
pub fn sample(model: &LanguageModel, tokenizer: &Tokenizer, flags: &Flags) -> Result<Option<String>> {
    let length @ 1.. = flags.sample_bytes.unwrap_or(400) else { return Ok(None) };
    let (end, prompt) = ([tokenizer.end_token()], flags.prompt.as_deref().unwrap_or("It was "));
    let mut tokens = [&end, &tokenizer.encode(prompt)?[..]].concat();
    let config = GenerationConfig::new(length).with_tokenizer(tokenizer).with_temperature(TEMPERATURE);
    let prompt = Prompt::new(tokens.clone()).with_seed(flags.seed.unwrap_or(0));
    let mut written = 0;
    for token in config.with_banned_tokens(&end).start(model, [prompt])? {
        let id = token?.id;
        tokens.push(id);
        written += tokenizer.decode(&[id]).chars().count().max(1);
        if written >= length {
            break;
        }
    }
    Ok(Some(tokenizer.decode(&tokens).replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")))
}
