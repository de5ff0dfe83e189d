//! Bounds what a template's fuel does not: the depth and the size of its values, and its time.
//!
//! A list that holds another twice is cheap to make, but the engine prints, compares and frees it by recursion.
//! So the source is [rewritten](super::rewrite) to pass each such value through one of the filters here.

use std::{
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use minijinja::{
    Error, ErrorKind, State, Value,
    value::{Rest, Tuple, ValueKind},
};

pub const BOUNDED: &str = "_bounded";
pub const STORED: &str = "_stored";
pub const CYCLED: &str = "_cycled";
pub const TOO_COSTLY: &str = "takes too much time or memory";
/// A record nests 100 levels at most, and a template may put a few around that.
const MAX_DEPTH: usize = 128;
/// A value may take this many bytes, written out, for each unit of the fuel that the template started with.
const BYTES_PER_FUEL: u64 = 4;
const ITEM_BYTES: u64 = 32;
const ITEMS_PER_FUEL: u64 = 4;

const STACK_BYTES: usize = 16 << 20;
/// Time is counted in ticks, so that it stands still while the process is suspended.
const TICK: Duration = Duration::from_millis(100);
const BASE_TICKS: usize = 50;
const BYTES_PER_TICK: usize = 20_000;

/// The value itself, unless it is too deep or too large.
pub fn bounded(state: &State, value: Value) -> Result<Value, Error> {
    if value.as_object().is_some() {
        let fuel = state.fuel_levels().map_or(0, |(consumed, left)| consumed + left);
        let mut size = Size { items: 0, bytes_left: fuel * BYTES_PER_FUEL };
        size.add(&value, 0)?;
        state.consume_fuel(size.items / ITEMS_PER_FUEL)?;
    }
    Ok(value)
}

/// What a namespace may hold: a copy that refers to nothing that can change, and so never to itself.
pub fn stored(state: &State, value: Value) -> Result<Value, Error> {
    copy(&bounded(state, value)?)
}

/// The arguments of `loop.cycle`. The engine divides by their number.
pub fn cycled(_: &Value, items: Rest<Value>) -> Result<Vec<Value>, Error> {
    if items.is_empty() { Err(refusal("`loop.cycle` needs at least one item".into())) } else { Ok(items.0) }
}

struct Size {
    items: u64,
    bytes_left: u64,
}

impl Size {
    fn add(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let bytes = ITEM_BYTES + value.as_str().map_or(0, str::len) as u64;
        self.items += 1;
        self.bytes_left = self.bytes_left.checked_sub(bytes).ok_or(ErrorKind::OutOfFuel)?;
        let Some(object) = value.as_object() else { return Ok(()) };
        if depth == MAX_DEPTH {
            return Err(refusal(format!("a value nests deeper than the limit of {MAX_DEPTH} levels")));
        }
        let mut add = |item: Value| self.add(&item, depth + 1);
        match value.kind() {
            ValueKind::Map => object
                .try_iter_pairs()
                .into_iter()
                .flatten()
                .flat_map(<[Value; 2]>::from)
                .try_for_each(&mut add),
            _ => object.try_iter().into_iter().flatten().try_for_each(add),
        }
    }
}

fn copy(value: &Value) -> Result<Value, Error> {
    let Some(object) = value.as_object() else { return Ok(value.clone()) };
    let items =
        || object.try_iter().into_iter().flatten().map(|item| copy(&item)).collect::<Result<Vec<_>, _>>();
    match value.kind() {
        // The engine does not export the type.
        _ if object.type_name().ends_with("Namespace") => {
            Err(refusal("a namespace cannot be stored in one".into()))
        }
        ValueKind::Map => {
            let entries = object.try_iter_pairs().into_iter().flatten();
            let entries = entries.map(|(key, value)| Ok((copy(&key)?, copy(&value)?)));
            entries.collect::<Result<Vec<_>, _>>().map(Value::from_pairs)
        }
        ValueKind::Seq if value.is_tuple() => Ok(Tuple::from(items()?).into()),
        ValueKind::Seq | ValueKind::Iterable => Ok(items()?.into()),
        _ => Ok(value.clone()),
    }
}

fn refusal(reason: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason)
}

/// Gives the engine a large stack and a deadline. One of its steps, such as a comparison, can take long for
/// little fuel, and nothing can interrupt it. So its thread is left behind, and the template is not run again.
#[derive(Default)]
pub struct Watchdog {
    has_stalled: AtomicBool,
}

impl Watchdog {
    /// `work` has an input of this many `bytes`.
    pub fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T, String> + Send + 'static,
    ) -> Result<T, String> {
        self.check()?;
        let (sender, receiver) = mpsc::sync_channel(1);
        let spawned = thread::Builder::new().stack_size(STACK_BYTES).spawn(move || sender.send(work()).ok());
        spawned.map_err(|error| format!("cannot be run: {error}"))?;
        for _ in 0..BASE_TICKS + bytes / BYTES_PER_TICK {
            match receiver.recv_timeout(TICK) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err("fails: the engine panicked".into()),
            }
        }
        self.has_stalled.store(true, Relaxed);
        Err(TOO_COSTLY.into())
    }

    pub fn check(&self) -> Result<(), String> {
        if self.has_stalled.load(Relaxed) { Err(TOO_COSTLY.into()) } else { Ok(()) }
    }
}
