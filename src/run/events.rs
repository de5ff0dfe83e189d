//! TensorBoard's event files: its `Event` protocol buffers, each in a TFRecord frame.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
    time::{SystemTime, UNIX_EPOCH},
};

pub(super) const EVENTS_FOLDER: &str = "tensorboard";

// Each field's key: its number times 8, plus 0 for an integer, 1 for an f64, 2 for bytes or 5 for an f32.
const EVENT_TIME: u8 = 8 + 1;
const EVENT_STEP: u8 = 2 * 8;
const EVENT_VERSION: u8 = 3 * 8 + 2;
const EVENT_SUMMARY: u8 = 5 * 8 + 2;
const EVENT_SESSION: u8 = 7 * 8 + 2;
const SUMMARY_VALUE: u8 = 8 + 2;
const VALUE_TAG: u8 = 8 + 2;
const VALUE_NUMBER: u8 = 2 * 8 + 5;
/// A `SessionLog` whose status is `START`.
const SESSION_START: [u8; 2] = [8, 1];

pub(super) struct Events(File);

impl Events {
    /// Starts a file that tells TensorBoard to forget what earlier ones say from `first_step` on.
    pub fn create(folder: &Path, first_step: usize) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        // TensorBoard reads them in the order of their names, and several may start in one second.
        let name = format!("events.out.tfevents.{}.{:06}", now() as u64, fs::read_dir(folder)?.count());
        let mut events = Self(File::create(folder.join(name))?);
        events.write(0, &field(EVENT_VERSION, b"brain.Event:2"))?;
        events.write(first_step, &field(EVENT_SESSION, &SESSION_START))?;
        Ok(events)
    }

    pub fn scalars<'a>(
        &mut self,
        step: usize,
        scalars: impl Iterator<Item = (&'a str, f64)>,
    ) -> io::Result<()> {
        let value = |(tag, number): (&str, f64)| {
            let value =
                [&field(VALUE_TAG, tag.as_bytes())[..], &[VALUE_NUMBER], &(number as f32).to_le_bytes()];
            field(SUMMARY_VALUE, &value.concat())
        };
        self.write(step, &field(EVENT_SUMMARY, &Vec::from_iter(scalars.flat_map(value))))
    }

    pub fn file(&self) -> &File {
        &self.0
    }

    fn write(&mut self, step: usize, what: &[u8]) -> io::Result<()> {
        let event = [&[EVENT_TIME][..], &now().to_le_bytes(), &[EVENT_STEP], &integer(step), what].concat();
        let length = (event.len() as u64).to_le_bytes();
        self.0.write_all(&[&length[..], &checksum(&length), &event, &checksum(&event)].concat())
    }
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

fn field(key: u8, bytes: &[u8]) -> Vec<u8> {
    [&[key][..], &integer(bytes.len()), bytes].concat()
}

/// Seven bits to a byte, lowest first.
fn integer(mut value: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

/// TFRecord's masked CRC-32C.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
