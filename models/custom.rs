//! Users' blocks in a configuration, and the table of kinds by which a stored one is read.

use std::{
    any::{Any, TypeId, type_name},
    collections::BTreeMap,
    sync::{Mutex, PoisonError},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::Value;

use super::{BlockConfig, block_config::AnyConfig};
use crate::{Error, blocks::Stackable};

const NAME: &str = "BlockConfig";

static KINDS: Mutex<BTreeMap<&'static str, Kind>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy)]
struct Kind {
    id: TypeId,
    type_name: &'static str,
    read: fn(Value) -> serde_json::Result<Box<dyn AnyConfig>>,
}

impl Kind {
    fn of<C: Stackable>() -> Self {
        let read = |settings| Ok(Box::new(serde_json::from_value::<C>(settings)?) as Box<dyn AnyConfig>);
        Self { id: TypeId::of::<C>(), type_name: type_name::<C>(), read }
    }

    fn register(self, name: &'static str) -> Result<(), Error> {
        let known = *KINDS.lock().unwrap_or_else(PoisonError::into_inner).entry(name).or_insert(self);
        if known.id == self.id {
            return Ok(());
        }
        let found = format!("is {name:?} for both {} and {}", known.type_name, self.type_name);
        Err(Error::invalid(NAME, "NAME", found, "to differ, since a checkpoint tells them apart by it"))
    }
}

impl BlockConfig {
    /// A block of your own. This also [registers](Self::register) its kind.
    pub fn custom<C: Stackable>(config: C) -> Self {
        // If the name is taken, `validate` says so.
        Self::register::<C>().ok();
        Self::Custom(CustomConfig { config: Box::new(config), kind: Kind::of::<C>() })
    }

    /// Lets this process [load](crate::checkpoints::load) models with blocks of your kind, of which a
    /// checkpoint holds only the name and the settings. Another type with the same name is an error.
    pub fn register<C: Stackable>() -> Result<(), Error> {
        Kind::of::<C>().register(C::NAME)
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        if let Self::Custom(CustomConfig { config, kind }) = self {
            kind.register(config.name())?;
            config.validate()?;
            // Otherwise a run would train a model that it cannot load again.
            let reread = config.to_json().and_then(kind.read);
            if !reread.is_ok_and(|reread| reread.equals(&**config)) {
                let found = format!("is a {} that does not come back from JSON as it was", kind.type_name);
                return Err(Error::invalid(NAME, "config", found, "settings that a checkpoint can store"));
            }
            return Ok(());
        }
        self.get().validate()
    }
}

/// The configuration inside a [`BlockConfig::Custom`]. It is stored as its kind's `name` and its `settings`.
pub struct CustomConfig {
    pub(super) config: Box<dyn AnyConfig>,
    kind: Kind,
}

impl CustomConfig {
    /// The kind's [`Stackable::NAME`].
    pub fn name(&self) -> &'static str {
        self.config.name()
    }

    /// The configuration, if it is a `C`.
    pub fn get<C: Stackable>(&self) -> Option<&C> {
        (&*self.config as &dyn Any).downcast_ref()
    }
}

impl Clone for CustomConfig {
    fn clone(&self) -> Self {
        Self { config: self.config.boxed_clone(), kind: self.kind }
    }
}

impl PartialEq for CustomConfig {
    fn eq(&self, other: &Self) -> bool {
        self.config.equals(&*other.config)
    }
}

impl std::fmt::Debug for CustomConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.config.fmt(f)
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    name: String,
    settings: Value,
}

impl Serialize for CustomConfig {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let settings = self.config.to_json().map_err(ser::Error::custom)?;
        Stored { name: self.name().into(), settings }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for CustomConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Stored { name, settings } = Stored::deserialize(deserializer)?;
        let kind = KINDS.lock().unwrap_or_else(PoisonError::into_inner).get(&*name).copied();
        let Some(kind) = kind else {
            return Err(de::Error::custom(format!(
                "has the custom block {name:?}, which this program does not know: call `BlockConfig::register` \
                 with the type of its configuration first"
            )));
        };
        Ok(Self { config: (kind.read)(settings).map_err(de::Error::custom)?, kind })
    }
}
