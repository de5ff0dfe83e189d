//! The settings of another library's `config.json`. Each is taken once, and any that is left over is
//! an error, since it might change what the model computes.

use serde_json::{Map, Value};

use crate::checkpoints::{differences::is_same, json::float};

/// Far past any real model, and small enough that the product of two sizes cannot overflow.
const MAX_SIZE: usize = 1 << 24;
/// Each takes memory before a tensor has been checked.
pub(super) const MAX_LAYERS: usize = 1024;

/// Bookkeeping, token ids, start values and the choice of kernels, in any format.
const HARMLESS: &str = "architectures auto_map model_type transformers_version unsloth_version unsloth_fixed \
    model_name name_or_path dtype torch_dtype tokenizer_class use_cache return_dict output_attentions \
    output_hidden_states gradient_checkpointing chunk_size_feed_forward id2label label2id problem_type \
    is_encoder_decoder bos_token_id eos_token_id pad_token_id max_position_embeddings initializer_range \
    attn_mode fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp";

pub(super) struct Settings {
    entries: Map<String, Value>,
    /// The keys of the objects around these settings, each with a dot.
    prefix: String,
}

impl Settings {
    pub fn read<T>(config: Value, read: impl FnOnce(&mut Self) -> Result<T, String>) -> Result<T, String> {
        Self::read_within(String::new(), config, read)
    }

    /// Reads an object among the settings. One that is absent counts as empty.
    pub fn nested<T>(
        &mut self,
        key: &str,
        read: impl FnOnce(&mut Self) -> Result<T, String>,
    ) -> Result<T, String> {
        let nested = self.optional(key, "an object", |value| value.is_object().then(|| value.clone()))?;
        Self::read_within(format!("{}{key}.", self.prefix), nested.unwrap_or_default(), read)
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.get(key).is_some_and(|value| !value.is_null())
    }

    /// `null` counts as absent.
    pub fn optional<T>(
        &mut self,
        key: &str,
        needed: &str,
        convert: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let Some(value) = self.entries.remove(key).filter(|value| !value.is_null()) else { return Ok(None) };
        let refuse =
            || format!("`{}{key}` is {:.100}, but needs to be {needed}", self.prefix, value.to_string());
        convert(&value).map(Some).ok_or_else(refuse)
    }

    pub fn optional_size(&mut self, key: &str) -> Result<Option<usize>, String> {
        self.count(key, 1, MAX_SIZE)
    }

    /// A size, or 0.
    pub fn count_or_zero(&mut self, key: &str) -> Result<usize, String> {
        Ok(self.count(key, 0, MAX_SIZE)?.unwrap_or(0))
    }

    pub fn size(&mut self, key: &str) -> Result<usize, String> {
        self.optional_size(key)?.ok_or_else(|| self.lacks(key))
    }

    pub fn size_or(&mut self, key: &str, default: usize) -> Result<usize, String> {
        Ok(self.optional_size(key)?.unwrap_or(default))
    }

    pub fn layers(&mut self, key: &str) -> Result<usize, String> {
        self.count(key, 1, MAX_LAYERS)?.ok_or_else(|| self.lacks(key))
    }

    pub fn number_or(&mut self, key: &str, default: f64) -> Result<f64, String> {
        let number = |value: &Value| value.as_f64().filter(|number| (0.0..=f32::MAX.into()).contains(number));
        Ok(self.optional(key, "a number that is not negative", number)?.unwrap_or(default))
    }

    /// A list of exactly `N` numbers, each 1 if there is no list.
    pub fn multipliers<const N: usize>(&mut self, key: &str) -> Result<[f64; N], String> {
        let numbers = |value: &Value| {
            value.as_array()?.iter().map(Value::as_f64).collect::<Option<Vec<_>>>()?.try_into().ok()
        };
        Ok(self.optional(key, &format!("a list of {N} numbers"), numbers)?.unwrap_or([1.0; N]))
    }

    /// Whether a setting is there, and `null`.
    pub fn is_null(&self, key: &str) -> bool {
        self.entries.get(key).is_some_and(Value::is_null)
    }

    /// Python takes `null` for false.
    pub fn flag_or(&mut self, key: &str, default: bool) -> Result<bool, String> {
        let default = default && !self.entries.contains_key(key);
        Ok(self.optional(key, "true or false", Value::as_bool)?.unwrap_or(default))
    }

    /// Mamba2's least and greatest step, as our configuration has them.
    pub fn step_limits(&mut self, key: &str) -> Result<Option<[f64; 2]>, String> {
        let pair = |value: &Value| match &value.as_array()?[..] {
            [least, most] => Some([float(least)?, float(most)?]).filter(|&[least, most]| least <= most),
            _ => None,
        };
        let limits = self.optional(key, "two numbers in order", pair)?;
        let limits = limits.filter(|&limits| limits != [0.0, f64::INFINITY]);
        Ok(limits.map(|[least, most]| [least, most.min(f32::MAX.into())]))
    }

    /// Refuses any value of an option but those that are implemented. Upstream's default must be one.
    pub fn only<T: Into<Value>>(
        &mut self,
        key: &str,
        implemented: impl IntoIterator<Item = T>,
    ) -> Result<(), String> {
        let implemented = Vec::from_iter(implemented.into_iter().map(Into::into));
        match self.entries.remove(key) {
            None => Ok(()),
            Some(Value::Null) if !implemented.contains(&true.into()) => Ok(()),
            Some(value) if implemented.iter().any(|known| is_same(&value, known)) => Ok(()),
            Some(value) => {
                let known = Vec::from_iter(implemented.iter().map(Value::to_string)).join(" or ");
                Err(format!(
                    "`{}{key}` is {:.100}, but only {known} is implemented",
                    self.prefix,
                    value.to_string()
                ))
            }
        }
    }

    /// Passes over settings that do not change what the model computes. Spaces separate them.
    pub fn ignore(&mut self, keys: &str) {
        keys.split_whitespace().for_each(|key| drop(self.entries.remove(key)));
    }

    fn read_within<T>(
        prefix: String,
        config: Value,
        read: impl FnOnce(&mut Self) -> Result<T, String>,
    ) -> Result<T, String> {
        let entries = if let Value::Object(entries) = config { entries } else { Map::new() };
        let mut settings = Self { entries, prefix };
        let result = read(&mut settings)?;
        settings.ignore(HARMLESS);
        let Self { entries, prefix } = settings;
        match entries.into_iter().find(|(key, value)| !key.starts_with('_') && !value.is_null()) {
            None => Ok(result),
            Some((key, _)) if key.starts_with("quantization") => {
                Err(format!("has `{prefix}{key}`, but quantised weights are not implemented"))
            }
            Some((key, _)) if key.contains("expert") || key.starts_with("moe_") => {
                Err(format!("has `{prefix}{key}`, but a mixture of experts is not implemented"))
            }
            Some((key, _)) => Err(format!(
                "has the setting `{prefix}{key}`, which is not implemented: remove it if it does not change \
                 what the model computes"
            )),
        }
    }

    fn count(&mut self, key: &str, least: usize, most: usize) -> Result<Option<usize>, String> {
        let count =
            |value: &Value| value.as_u64()?.try_into().ok().filter(|count| (least..=most).contains(count));
        self.optional(key, &format!("a whole number from {least} to {most}"), count)
    }

    fn lacks(&self, key: &str) -> String {
        format!("lacks the setting `{}{key}`", self.prefix)
    }
}
