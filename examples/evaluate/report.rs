//! One model's results, as text and as JSON.

use std::{f64::consts::LN_2, path::Path};

use burn_recurrent::{
    data::Corpus,
    tasks::{Layout, Scores},
    train::Validation,
};
use serde_json::{Map, Value, json};

pub struct Report {
    model: String,
    /// The summary of all sources together.
    data: Option<String>,
    pub sources: Vec<(String, Validation)>,
    pub tasks: Vec<(String, Layout, Scores)>,
}

struct Loss {
    nats: f64,
    tokens: u64,
    bytes: u64,
}

impl Report {
    pub fn new(model: &Path, corpus: Option<&Corpus>) -> Self {
        let data = corpus.map(|corpus| corpus.summary().to_string());
        Self { model: model.display().to_string(), data, sources: Vec::new(), tasks: Vec::new() }
    }

    pub fn text(&self, names_model: bool) -> String {
        let mut lines = Vec::from_iter(names_model.then(|| format!("model          {}", self.model)));
        if let Some(data) = &self.data {
            let all @ Loss { tokens, bytes, .. } = Loss::of(&self.sources);
            lines.push(format!("data           {data}"));
            lines.push(format!(
                "loss           {:.4} nats on {tokens} tokens (perplexity {:.2})",
                all.mean(),
                all.mean().exp()
            ));
            lines.push(format!("bits per byte  {:.4} on {bytes} bytes", all.bits_per_byte()));
        }
        for (name, Validation { loss, bits_per_byte, bytes, .. }) in self.several_sources() {
            lines.push(format!(
                "source         {name}: loss {loss:.4}, {bits_per_byte:.4} bits per byte on {bytes} bytes"
            ));
        }
        for (name, layout, scores) in &self.tasks {
            lines.push(format!(
                "task           {name} ({layout}, {} questions): {scores}",
                scores.answers.len()
            ));
        }
        lines.join("\n") + "\n"
    }

    pub fn json(&self, names_model: bool) -> Value {
        let mut fields = if self.data.is_some() { Loss::of(&self.sources).fields() } else { Map::new() };
        let source = |source: &(String, Validation)| {
            joined(json!({"name": source.0}), Loss::of([source]).fields().into())
        };
        let task = |(name, layout, scores): &(String, Layout, Scores)| {
            joined(
                json!({"name": name, "layout": layout.to_string(), "questions": scores.answers.len()}),
                json!(scores),
            )
        };
        let lists = [
            ("sources", Vec::from_iter(self.several_sources().iter().map(source))),
            ("tasks", self.tasks.iter().map(task).collect()),
        ];
        fields.extend(
            lists
                .into_iter()
                .filter(|(_, list)| !list.is_empty())
                .map(|(name, list)| (name.into(), list.into())),
        );
        fields.extend(names_model.then(|| ("model".into(), self.model.clone().into())));
        fields.into()
    }

    /// A line for each question of each task.
    pub fn answers(&self) -> impl Iterator<Item = Value> {
        self.tasks.iter().flat_map(move |(task, _, scores)| {
            let line = move |(record, answer)| {
                joined(json!({"model": self.model, "task": task, "record": record}), json!(answer))
            };
            (1u64..).zip(&scores.answers).map(line)
        })
    }

    fn several_sources(&self) -> &[(String, Validation)] {
        if self.sources.len() > 1 { &self.sources } else { &[] }
    }
}

impl Loss {
    fn of<'a>(sources: impl IntoIterator<Item = &'a (String, Validation)>) -> Self {
        sources.into_iter().fold(Self { nats: 0.0, tokens: 0, bytes: 0 }, |sum, (_, source)| Self {
            nats: sum.nats + source.loss * source.tokens as f64,
            tokens: sum.tokens + source.tokens,
            bytes: sum.bytes + source.bytes,
        })
    }

    fn mean(&self) -> f64 {
        self.nats / self.tokens as f64
    }

    fn bits_per_byte(&self) -> f64 {
        self.nats / LN_2 / self.bytes as f64
    }

    fn fields(&self) -> Map<String, Value> {
        let figures = [
            ("loss", self.mean()),
            ("perplexity", self.mean().exp()),
            ("bits_per_byte", self.bits_per_byte()),
        ];
        let counts =
            [("tokens", self.tokens), ("bytes", self.bytes)].map(|(name, count)| (name.into(), count.into()));
        figures.into_iter().map(|(name, figure)| (name.into(), figure.into())).chain(counts).collect()
    }
}

/// The fields of two objects.
fn joined(first: Value, second: Value) -> Value {
    let fields = |object| if let Value::Object(fields) = object { fields } else { Map::new() };
    Map::from_iter([first, second].into_iter().flat_map(fields)).into()
}
