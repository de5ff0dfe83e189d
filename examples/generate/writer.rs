//! Draws the tokens after a batch of prompts, and prints their text.

use std::{io::Write, time::Instant};

use anyhow::Result;
use burn_recurrent::{
    data::{ChatTemplate, Tokenizer},
    generation::{Finish, GenerationConfig, Prompt, SpecialTokens, Token},
    models::LanguageModel,
};

use super::{Command, console, printer::Printer, sizes};

pub struct Writer {
    pub model: LanguageModel,
    pub tokenizer: Tokenizer,
    special: SpecialTokens,
    config: GenerationConfig,
    stop_strings: Vec<String>,
}

pub struct Sequence<'a> {
    pub prompt: Prompt,
    /// What the new tokens follow, for the decoder.
    pub tokens: &'a [u32],
    /// What is printed before the new text.
    pub shown: &'a str,
}

impl Writer {
    pub fn open(
        command: &Command,
        config: GenerationConfig,
        template: Option<&ChatTemplate>,
        tokenizer: Tokenizer,
    ) -> Result<Self> {
        let model = command.model.load()?;
        sizes::ensure_fit(command, &model)?;
        let mut special = SpecialTokens::open(command.model.folder()?, &model, &tokenizer)?;
        if let Some(template) = template {
            special = special.for_chat(template, &tokenizer)?;
        }
        let config = config.with_tokenizer(&tokenizer).with_end_tokens(special.ends());
        Ok(Self { model, tokenizer, special, config, stop_strings: command.stop.clone() })
    }

    /// The tokens with what the model expects before a text.
    pub fn with_start(&self, own: &[u32]) -> Vec<u32> {
        let mut tokens = [self.special.start(), own].concat();
        tokens.extend(tokens.is_empty().then_some(self.tokenizer.start_token()));
        tokens
    }

    /// Returns each sequence's new text. The closing note counts `read` tokens since `began`.
    pub fn write(
        &self,
        sequences: Vec<Sequence>,
        read: usize,
        began: Instant,
        out: &mut impl Write,
    ) -> Result<Vec<String>> {
        let (mut printer, mut readers, mut texts) =
            (Printer::new(out), Vec::new(), vec![String::new(); sequences.len()]);
        for Sequence { tokens, shown, .. } in &sequences {
            let reply = self.special.reply().with_stop_strings(&self.stop_strings);
            readers.push(Some((self.tokenizer.decoder().after(tokens), reply)));
            printer.add_sequence(shown);
        }

        let mut generator =
            self.config.start(&self.model, sequences.into_iter().map(|sequence| sequence.prompt))?;
        let (reading, mut written, mut cut) = (began.elapsed(), 0, 0);
        while let Some(Token { sequence, id, finish, .. }) = generator.next().transpose()? {
            let (mut decoder, mut reply) = readers[sequence].take().expect("a sequence ends only once");
            if finish != Some(Finish::EndToken) {
                let text = reply.push(&decoder.push(id));
                printer.write(sequence, &text)?;
                texts[sequence] += &text;
            }
            written += 1;
            if finish.is_none() && !reply.has_stopped() {
                readers[sequence] = Some((decoder, reply));
                continue;
            }
            generator.stop(sequence);
            let last = reply.push(&decoder.finish());
            cut += usize::from(finish == Some(Finish::MaxTokens) && !reply.has_stopped());
            let last = last + &reply.finish();
            printer.finish(sequence, &last)?;
            texts[sequence] += &last;
        }
        let [reading, writing] = [reading, began.elapsed() - reading].map(|time| time.as_secs_f64());
        let ending = if cut > 0 { ", until --max-tokens" } else { "" };
        console::note(format!(
            "read {read} tokens in {reading:.2} s, and wrote {written} in {writing:.2} s{ending}"
        ));
        Ok(texts)
    }
}
