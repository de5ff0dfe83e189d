//! What a trained model writes.

use std::path::Path;

use anyhow::Result;
use burn_recurrent::{
    data::Message,
    generation::{Finish, GenerationConfig, Prompt, SpecialTokens},
    models::LanguageModel,
};

use super::{corpus::Data, flags::Flags};

const TEMPERATURE: f64 = 0.8;

/// The prompt and its continuation. After training on answers, that stops at the end token. Otherwise it has the full length.
pub fn sample(model: &LanguageModel, data: &Data, run: &Path, flags: &Flags) -> Result<Option<String>> {
    let length @ 1.. = flags.sample_bytes.unwrap_or(400) else { return Ok(None) };
    let (tokenizer, prompt) = (&data.language.tokenizer, flags.prompt.as_deref());
    let mut special = SpecialTokens::open(run, model, tokenizer)?;
    let (mut text, own) = match data.language.template.as_ref().filter(|_| data.language.is_chat) {
        Some(template) => {
            special = special.for_chat(template, tokenizer)?;
            let prompt = prompt.unwrap_or("Hello!");
            let tokens = template.encode(tokenizer, &[Message::new("user", prompt)], true)?;
            (format!("user: {prompt}\nassistant: "), tokens)
        }
        None => {
            let prompt = prompt.unwrap_or("It was ");
            (prompt.into(), tokenizer.encode(prompt)?)
        }
    };
    let mut tokens = [special.start(), &own].concat();
    tokens.extend(tokens.is_empty().then_some(tokenizer.start_token()));

    let mut ends = special.ends().to_vec();
    ends.retain(|&end| (end as usize) < model.config().vocabulary);
    let config = GenerationConfig::new(length).with_tokenizer(tokenizer).with_temperature(TEMPERATURE);
    let config = match data.corpora().filter_map(|corpus| corpus.longest_record()).max() {
        Some(_) => config.with_end_tokens(&ends),
        None => config.with_banned_tokens(&ends),
    };
    let (mut decoder, mut reply, mut written) = (tokenizer.decoder().after(&own), special.reply(), 0);
    for token in config.start(model, [Prompt::new(tokens).with_seed(flags.seed.unwrap_or(0))])? {
        let token = token?;
        if token.finish == Some(Finish::EndToken) {
            break;
        }
        text += &reply.push(&decoder.push(token.id));
        written += tokenizer.decode(&[token.id]).chars().count().max(1);
        if written >= length || reply.has_stopped() {
            break;
        }
    }
    text += &reply.push(&decoder.finish());
    Ok(Some(text + &reply.finish()))
}
